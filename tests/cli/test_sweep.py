import csv
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from atari import AtariConfig
from benchmarks.shared_sweep import share_a_sweep
from command import PPO_MX
from helpers import TINY, TINY_FLAGS, column, is_gone, saved_steps, started, tiny, toy, wait_until
from ppo_mx.cli.scheduler import Claim, Job, Outcome, PlannedRun, make_slots, plan_for_children, run_jobs
from ppo_mx.cli.sweep import _parse_grid, parse_seeds
from ppo_mx.config.experiment import Experiment
from ppo_mx.parallel.children import child_environment
from ppo_mx.run_folder.folder import RunFolder


def table(folder):
    with Path(folder, "scores.csv").open() as file:
        return list(csv.DictReader(file))


def means(folder):
    return [(float(row["value"]), int(row["seeds"])) for row in table(folder) if row["seeds"]]


def test_seeds_as_people_type_them():
    assert parse_seeds(["1-3,7", "2", "9"]) == [1, 2, 3, 7, 9]


@pytest.mark.slow
def test_one_failure_does_not_stop_the_others(cli, tmp_path):
    sweep = ["sweep", "cartpole", *TINY_FLAGS, "--seeds=1", "--sweep-dir=sweep", "--grid", "learning-rate", "1e30", "0"]
    outcome = cli(*sweep)
    assert (outcome.status, "1 of 2 runs failed" in outcome.err) == (1, True)
    scored, _, failed = table("sweep")
    assert (failed["measure"], "learning_rate=1e+30_seed=1 is unfinished" in failed["shows"]) == ("left out", True)
    assert (scored["method"], scored["seeds"]) == ("cartpole  learning_rate=0", "1")
    assert f"{float(scored['value']):.2f}" in outcome.out
    assert cli("report", "sweep", "--format=csv").out == Path("sweep/scores.csv").read_text()
    assert "error: " in Path("sweep/learning_rate=1e+30_seed=1.log").read_text()
    assert (tmp_path / "sweep/curves.png").exists()
    assert "has gamma 0.99, not 0.5" in cli(*sweep, "--gamma=0.5").err


@pytest.mark.slow
def test_an_interrupted_sweep_skips_and_resumes(cli):
    sweep = ["sweep", "cartpole", *TINY_FLAGS, "--total-steps=6400", "--seeds=1-2", "--jobs=1", "--sweep-dir=sweep"]
    with started(*sweep) as process:
        wait_until(lambda: column("sweep/seed=2", "step"))
        (child,) = process.children()
        process.terminate()
        assert process.wait(60) == 130
        assert is_gone(child)
    Path("sweep/seed=2/score.json").write_text(cli("evaluate", "sweep/seed=2", "--json").out)
    outcome = cli(*sweep)
    assert "1 of 2 runs are finished" in outcome.err
    assert "Resuming seed=2" in outcome.err
    assert (outcome.status, saved_steps("sweep/seed=2")[-1]) == (0, 6400)
    before = Path("sweep/scores.csv").read_text()
    assert cli(*sweep, "--seeds=1").status == 0
    assert Path("sweep/scores.csv").read_text() == before


@pytest.mark.slow
def test_copies_share_a_sweep_and_take_up_the_runs_of_one_that_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])
    outcome = share_a_sweep(tmp_path, copies=2, runs=3, kills=1, steps=3200, ppo_mx=PPO_MX)
    assert outcome == (1, 3, True)


@pytest.mark.parametrize(("kills", "outcome", "attempts"), [(1, Outcome.STOPPED, 2), (9, Outcome.FAILED, 3)])
def test_a_killed_job_is_started_again_and_can_be_stopped(monkeypatch, kills, outcome, attempts):
    def kill_or_stop():
        if job.attempts > kills:
            return True
        for child in set(psutil.Process().children()) - earlier_children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        return False

    monkeypatch.setattr("ppo_mx.cli.scheduler.SECONDS_BETWEEN_CHECKS", 0.01)
    earlier_children = set(psutil.Process().children())
    run = PlannedRun(plan_for_children(Experiment(tiny(total_steps=1e9))), RunFolder("run"))
    outcomes = []
    job = Job(run, Claim(run.folder.path), outcomes.append, kill_or_stop)
    jobs = iter([job])
    run_jobs(lambda: next(jobs, None), 1)
    assert (outcomes, job.attempts) == ([outcome], attempts)


def test_each_slot_has_its_own_gpu_first(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [slot.gpus[:2] for slot in make_slots(2)] == [["4", "5"], ["6", "7"]]
    assert [slot.gpus[0] for slot in make_slots(5)] == ["4", "5", "6", "7", "4"]


@pytest.mark.slow
def test_booleans_are_two_points_and_the_table_tells_of_cut_episodes(cli):
    flags = ["--env", toy("Endless"), "--eval-max-steps=3", "--seeds=1", "--grid", "scale-rewards", "true", "false"]
    outcome = cli("sweep", "cartpole", *TINY_FLAGS, *flags, "--eval-episodes=2")
    assert (outcome.status, outcome.out.count("2 of 2 capped")) == (0, 2)
    assert "No run has logged a value of return_mean" in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP])
def test_no_run_outlives_its_sweep(number):
    with started(
        "sweep", "cartpole", *TINY_FLAGS, "--total-steps=1e9", "--env-workers=1", "--seeds=1", "--sweep-dir=sweep"
    ) as process:
        wait_until(lambda: column("sweep/seed=1", "step"))
        family = process.children(recursive=True)
        process.send_signal(number)
        wait_until(lambda: all(map(is_gone, family)))
    assert len(family) == 2


PRICED = """
import pathlib, toy_envs

class Priced(toy_envs.Toy):
    def __init__(self):
        self.price = float(pathlib.Path("prices.csv").read_text())

    def pay(self, action):
        return self.price
"""
VALUES = f"import ppo_mx, priced\nconfig = ppo_mx.Config(env_factory=priced.Priced, seed=1, gamma=0.5, **{TINY})\n"


@pytest.mark.slow
def test_a_sweep_goes_on_after_edits_that_change_nothing_and_is_refused_after_others(cli):
    def sweep(*flags, source="values.py"):
        for name in ("values", "plain", "priced"):  # as in a new process
            sys.modules.pop(name, None)
        return cli("sweep", source, "--seeds=1", "--init-from=pre/s1", *flags)

    Path("prices.csv").write_text("3")
    Path("priced.py").write_text(PRICED)
    Path("values.py").write_text(VALUES)
    cli("train", "values.py", "--run-dir=pre/s1")
    sweep()
    (folder,) = Path("runs").iterdir()

    Path("priced.py").write_bytes(f"# A comment.{PRICED}".replace("\n", "\r\n").encode())
    Path("plain.py").write_text(VALUES.replace("seed=1, gamma=0.5", "seed=7"))
    assert "1 of 1 runs are finished" in sweep("--init-from=pre/s1/").err
    outcome = sweep("--gamma=0.5", "--init-from=pre/s1/", "--seeds=1-2", "--sweep-dir", folder, source="plain.py")
    assert "1 of 2 runs are finished" in outcome.err
    assert means(folder) == [(3, 2)]

    Path("prices.csv").write_text("100")
    outcome = sweep("--sweep-dir", folder)
    assert (outcome.status, "prices.csv" in outcome.err, outcome.out) == (2, True, "")
    sweep()
    (new_folder,) = set(Path("runs").iterdir()) - {folder}
    assert means(new_folder) == [(100, 1)]

    assert cli("resume", "pre/s1", "--total-steps=256").status == 0
    outcome = sweep("--sweep-dir", new_folder)
    assert (outcome.status, "init_from" in outcome.err, outcome.out) == (2, True, "")


def test_a_grid_over_an_idle_setting_is_refused(cli):
    outcome = cli("sweep", "cartpole", "--grid", "clone-weight", "1", "2")
    assert (outcome.status, "can change nothing" in outcome.err, Path("runs").exists()) == (2, True, False)


def test_the_points_of_a_grid_over_hardware_are_no_repeats_of_a_seed(cli, monkeypatch):
    def create_only(next_job, slot_count):
        for job in iter(next_job, None):
            job.run.plan.create(job.run.folder)

    monkeypatch.setattr("ppo_mx.cli.sweep.run_jobs", create_only)
    cli("sweep", "cartpole", "--seeds=1", "--sweep-dir=sweep", "--grid", "threads", "1", "2")
    rows = csv.DictReader(cli("report", "sweep", "--each-run", "--format=csv").out.splitlines())
    assert [row["method"] for row in rows] == ["threads=1", "threads=2"]


def test_a_grid_takes_a_named_set_of_games():
    assert _parse_grid([["env", "atari-3-val", "Pong"]], AtariConfig()) == {
        "env": ["Assault", "MsPacman", "YarsRevenge", "Pong"]
    }
    assert len(_parse_grid([["env=atari-57"]], AtariConfig())["env"]) == 57
