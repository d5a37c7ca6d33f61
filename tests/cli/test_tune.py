import csv
import math
import re
from pathlib import Path

import optuna
import pytest

from helpers import TINY, started, tiny, wait_until
from ppo_mx import InputError
from ppo_mx.analysis.statistics import Reference
from ppo_mx.cli.scheduler import Outcome, PlannedRun
from ppo_mx.cli.study import FIRST_FINAL_SEED, Study, parse_search_space
from ppo_mx.config.experiment import Experiment

MODULE = f"""
import dataclasses, ppo_mx, toy_envs

@dataclasses.dataclass(frozen=True, kw_only=True)
class Dial(ppo_mx.Config):
    dial: int = 0

class Paid(toy_envs.Toy):
    def __init__(self, config):
        self.dial = config.dial

    def pay(self, action):
        return 6 / self.dial

config = Dial(env_factory=Paid, dial=5, log_interval=1, **{TINY})
search = {{"dial": [0, 1, 2], "gamma": "0.5:0.9"}}
"""


def trials():
    with Path("study/trials.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_study_survives_a_kill_a_twin_and_failures_and_finds_the_best(cli):
    Path("dial.py").write_text(MODULE)
    tune = ["tune", "dial.py", "--trials=6", "--search", "learning-rate", "log:1e-5:1e-2", "--study-dir=study"]
    tune += ["--finalists=2", "--final-seeds=1", "--jobs=2", "--epochs=1"]
    with started(*tune) as process:
        wait_until(lambda: list(Path("study").glob("trial-*/config.json")))
        process.kill()
    with started(*tune, "--jobs=1") as twin:
        outcome = cli(*tune, "--jobs=1")
        said = outcome.err + twin.communicate()[1]
    assert (outcome.status, twin.returncode, "Resuming trial-" in said) == (0, 0, True)
    trained = re.findall(r"^(\S+) scored", said, re.MULTILINE)
    assert len(trained) == len(set(trained))
    assert len(trials()) == 6
    assert {(row["dial"], row["state"], row["score"]) for row in trials() if row["state"] != "pruned"} <= {
        ("0", "fail", ""),
        ("1", "complete", "6.0"),
        ("2", "complete", "3.0"),
    }
    assert (
        {row["state"] for row in trials()} >= {"fail", "complete"},
        len(list(Path("study").glob("final-*/config.json"))),
    ) == (
        True,
        2,
    )
    best = Experiment.of_file(Path("study/best.py")).config
    assert (best.dial, best.epochs, 1e-5 <= best.learning_rate <= 1e-2, 0.5 <= best.gamma <= 0.9) == (1, 1, True, True)
    assert Path("study/importance.png").stat().st_size
    assert "other ranges" in cli(*tune, "--search", "dial", "1:4").err
    assert "has epochs 1, not 2" in cli(*tune, "--epochs=2").err

    *finalists, left_out = csv.DictReader(cli("report", "study", "--each-run", "--format=csv").out.splitlines())
    assert [int(row["seed"]) for row in finalists] == [FIRST_FINAL_SEED] * 2
    fresh = sorted(float(row["fresh_seeds_mean"]) for row in trials() if row["fresh_seeds_mean"])
    assert sorted(float(row["mean_return"]) for row in finalists) == fresh
    assert "selection runs" in left_out["shows"]


@pytest.fixture
def search(tmp_path, monkeypatch):
    """A study whose runs are stood in for by `result(config)`, which gives a score or an Outcome."""

    def run(job, result):
        score = result(job.run.plan.experiment.config)
        if isinstance(score, Outcome):
            return score
        job.run.folder.path.mkdir()
        job.run.folder.metrics.path.write_text(f"step,return_mean\n50,{score}\n")
        if job.should_stop():
            return Outcome.STOPPED
        scores[job.run.folder.path] = score
        return Outcome.SCORED

    def call(result, count, prune=False, envs=(), **space):
        base = Experiment(tiny(total_steps=100))
        study = Study(tmp_path, base, parse_search_space(space, [], base.config), prune, dict(envs))
        for job in iter(lambda: study.next_job(count), None):
            job.on_end(run(job, result))
        return study

    scores = {}
    monkeypatch.setattr(PlannedRun, "score", lambda run: scores.get(run.folder.path))
    return call


def states(study):
    return [trial.state.name for trial in study.optuna.trials]


def test_a_trial_below_the_median_is_stopped(search):
    levels = iter([1, 2, 3, 4, 5, 9, 0])
    assert states(search(lambda config: next(levels), 7, True, epochs="1:9")) == ["COMPLETE"] * 6 + ["PRUNED"]


def test_the_search_leaves_a_region_that_fails(search):
    study = search(lambda config: Outcome.FAILED if config.gamma > 0.75 else -abs(config.gamma - 0.6), 45, gamma="0:1")
    assert states(study)[-20:].count("COMPLETE") >= 15


def test_the_setting_that_matters_leads_though_half_the_trials_are_pruned(search):
    study = search(
        lambda config: math.sin(3 * config.gamma), 30, True, gamma="0:1", gae_lambda="0:1", value_weight="0:1"
    )
    assert states(study).count("PRUNED") >= 8
    assert study.importances()["gamma"] > 0.5


def test_a_trial_that_is_lost_to_a_full_disk_runs_again(search, tmp_path):
    assert not search(lambda config: Outcome.LOST, 4, gamma="0:1").is_over()
    with (tmp_path / "study.journal").open("a") as journal:
        journal.write('{"op_code": 5, "torn')
    assert states(search(lambda config: config.gamma, 4, gamma="0:1")) == ["COMPLETE"] * 4


def test_a_trial_on_several_envs_scores_their_normalised_mean(search):
    envs = {"CartPole-v1": Reference(0, 500), "Acrobot-v1": Reference(-500, 0)}
    study = search(lambda config: 250 if config.env == "CartPole-v1" else -100, 1, envs=envs, gamma="0:1")
    assert study.optuna.best_value == pytest.approx(0.65)


def test_a_study_in_sqlite_goes_on(search, tmp_path):
    old = optuna.create_study(storage=f"sqlite:///{tmp_path}/study.db", study_name="ppo_mx", direction="maximize")
    old.optimize(lambda trial: 7 + 0 * trial.suggest_float("gamma", 0, 1), n_trials=2)
    assert [trial.value for trial in search(lambda config: 1, 3, gamma="0:1").optuna.trials] == [7, 7, 1]


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ("", "Name what to search"),
        ("gamma 0.9:0.5", "LOW must be below HIGH"),
        ("gamma log:0:1", "above 0"),
        ("gamma 0:2", "--gamma"),
    ],
)
def test_a_wrong_search_is_refused(cli, search, message):
    outcome = cli("tune", "cartpole", *(["--search", *search.split()] if search else []))
    assert (outcome.status, message in outcome.err, Path("runs").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("space", "edited"),
    [({"gamma": "0:1"}, "a.txt"), ({"epochs": "1:1000"}, "a.txt"), ({"data": ["b.txt", "c.txt"]}, "b.txt")],
)
def test_a_search_stops_when_its_data_changes(space, edited):
    def train_next():
        job = study.next_job(30)
        job.run.plan.create(job.run.folder)
        job.on_end(Outcome.STOPPED)
        return job.run.plan.experiment.config.data

    for name in ("a.txt", "b.txt", "c.txt"):
        Path(name).write_text(name)
    base = Experiment(tiny(data="a.txt"))
    study = Study(Path(), base, parse_search_space(space, [], base.config), False, {})
    assert (edited,) in [train_next() for _ in range(5)]
    Path(edited).write_text("edited")
    with pytest.raises(InputError, match=r"data has changed since it began \(data.0\)"):
        list(iter(train_next, None))
    assert states(study)[-1] == "RUNNING"
