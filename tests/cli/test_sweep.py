import csv
import signal
from pathlib import Path

import pytest

from benchmarks.shared_sweep import share_a_sweep
from command import PPO_MX
from helpers import TINY_FLAGS, column, is_gone, saved_steps, started, toy, wait_until
from ppo_mx.cli.grid import read_seeds
from ppo_mx.cli.trials import lanes
from ppo_mx.parallel.children import child_environment


def test_seeds_as_people_type_them():
    assert read_seeds(["1-3,7", "2", "9"]) == [1, 2, 3, 7, 9]


@pytest.mark.slow
def test_one_failure_does_not_stop_the_others(cli, tmp_path):
    sweep = ["sweep", "cartpole", *TINY_FLAGS, "--seeds=1", "--sweep-dir=sweep", "--grid", "learning-rate", "1e30", "0"]
    outcome = cli(*sweep)
    assert (outcome.status, "1 of 2 runs failed" in outcome.err) == (1, True)
    with (tmp_path / "sweep/scores.csv").open() as file:
        scored, failed = csv.DictReader(file)
    assert failed["left_out"] == "learning_rate=1e+30_seed=1"
    assert (failed["seeds"], scored["settings"], scored["seeds"]) == ("0", "learning_rate=0", "1")
    assert f"{float(scored['mean']):.2f}" in outcome.out
    assert (tmp_path / "sweep/curves.png").exists()
    assert "has gamma 0.98, not 0.5" in cli(*sweep, "--gamma=0.5").err


@pytest.mark.slow
def test_an_interrupted_sweep_skips_and_resumes(cli):
    sweep = ["sweep", "cartpole", *TINY_FLAGS, "--total-steps=6400", "--seeds=1-2", "--jobs=1", "--sweep-dir=sweep"]
    with started(*sweep) as process:
        wait_until(lambda: column("sweep/seed=2", "step"))
        (trial,) = process.children()
        process.terminate()
        assert process.wait(60) == 130
        assert is_gone(trial)
    Path("sweep/seed=2/score.json").write_text(cli("evaluate", "sweep/seed=2", "--json").out)
    outcome = cli(*sweep)
    assert "1 of 2 runs are finished" in outcome.err
    assert "Resuming seed=2" in outcome.err
    assert (outcome.status, saved_steps("sweep/seed=2")[-1]) == (0, 6400)
    table = Path("sweep/scores.csv").read_text()
    assert cli(*sweep, "--seeds=1").status == 0
    assert Path("sweep/scores.csv").read_text() == table


@pytest.mark.slow
def test_copies_share_a_sweep_and_take_up_the_runs_of_one_that_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])
    outcome = share_a_sweep(tmp_path, copies=2, runs=3, kills=1, steps=3200, ppo_mx=PPO_MX)
    assert outcome == (1, 3, True)


def test_each_lane_has_its_own_gpu_first(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [lane.gpus[:2] for lane in lanes(2)] == [["4", "5"], ["6", "7"]]
    assert [lane.gpus[0] for lane in lanes(5)] == ["4", "5", "6", "7", "4"]


@pytest.mark.slow
def test_booleans_are_two_points_and_the_table_tells_of_cut_episodes(cli):
    flags = ["--env", toy("Endless"), "--eval-max-steps=3", "--seeds=1", "--grid", "scale-rewards", "true", "false"]
    outcome = cli("sweep", "cartpole", *TINY_FLAGS, *flags, "--eval-episodes=2")
    assert (outcome.status, outcome.out.count("2 of 2 episodes")) == (0, 2)
    assert "have no return_mean" in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP])
def test_no_trial_outlives_its_sweep(number):
    with started(
        "sweep", "cartpole", *TINY_FLAGS, "--total-steps=1e9", "--env-workers=1", "--seeds=1", "--sweep-dir=sweep"
    ) as process:
        wait_until(lambda: column("sweep/seed=1", "step"))
        family = process.children(recursive=True)
        process.send_signal(number)
        wait_until(lambda: all(map(is_gone, family)))
    assert len(family) == 2
