from ppo_mx.run.progress import ProgressReport


def test_the_speed_and_the_time_left_count_a_slow_iteration_in_full(capsys):
    """Three iterations of 100 steps take a second each and the fourth takes five, which makes 400 steps in 8 s."""
    progress = ProgressReport(0, 1000, quiet=False)
    for step, speed in [(100, 100), (200, 100), (300, 100), (400, 20)]:
        progress.show({"step": step, "steps_per_second": speed, "return_mean": None}, logged=step == 400)
    assert capsys.readouterr().err == "step 400/1,000  return -  50 steps/s  0:00:12 left\n"
