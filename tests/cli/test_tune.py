import csv
from pathlib import Path

import pytest

from helpers import TINY, started, tiny, wait_until
from ppo_mx.cli.search_space import read_search_space
from ppo_mx.cli.study import Study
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


def test_a_study_survives_a_kill_a_twin_and_failures_and_finds_the_best(cli):
    Path("dial.py").write_text(MODULE)
    tune = ["tune", "dial.py", "--trials=6", "--search", "learning-rate", "log:1e-5:1e-2", "--study-dir=study"]
    tune += ["--finalists=2", "--final-seeds=1", "--jobs=2", "--epochs=1"]
    with started(*tune) as process:
        wait_until(lambda: list(Path("study").glob("trial-*/config.json")))
        assert "Another process" in cli(*tune).err
        process.kill()
    outcome = cli(*tune)
    assert (outcome.status, "Resuming trial-" in outcome.err) == (0, True)
    assert len(trials()) == 6
    assert {(row["dial"], row["state"], row["score"]) for row in trials() if row["state"] != "pruned"} <= {
        ("0", "fail", ""),
        ("1", "complete", "6.0"),
        ("2", "complete", "3.0"),
    }
    assert ({row["state"] for row in trials()} >= {"fail", "complete"}, len(list(Path("study").glob("final-*/")))) == (
        True,
        2,
    )
    best = Experiment.of_file(Path("study/best.py")).config
    assert (best.dial, best.epochs, 1e-5 <= best.learning_rate <= 1e-2, 0.5 <= best.gamma <= 0.9) == (1, 1, True, True)
    assert Path("study/importance.png").stat().st_size
    assert "other ranges" in cli(*tune, "--search", "dial", "1:4").err


def test_a_trial_below_the_median_is_stopped(tmp_path):

    base = Experiment(tiny(total_steps=100))
    study, stopped = Study(tmp_path, base, read_search_space({"epochs": "1:9"}, [], base.config), prune=True), []
    for trial, level in zip(study.trials(7), [1, 2, 3, 4, 5, 9, 0], strict=True):
        trial.folder.path.mkdir()
        trial.folder.metrics.path.write_text(f"step,return_mean\n50,{level}\n")
        stopped.append(study.should_stop(trial))
        if not stopped[-1]:
            trial.folder.checkpoints.path(100).mkdir(parents=True)
            (trial.folder.path / "score.json").write_text(f'{{"step": 100, "mean_return": {level}}}')
        study.record(trial)
    assert stopped == [False] * 6 + [True]
    assert [trial.state.name for trial in study.optuna.trials[-2:]] == ["COMPLETE", "PRUNED"]


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ("", "Name what to search"),
        ("gamma 0.9:0.5", "must rise"),
        ("gamma log:0:1", "above 0"),
        ("gamma 0:2", "--gamma"),
    ],
)
def test_a_wrong_search_is_refused(cli, search, message):
    outcome = cli("tune", "cartpole", *(["--search", *search.split()] if search else []))
    assert (outcome.status, message in outcome.err, Path("runs").exists()) == (2, True, False)
