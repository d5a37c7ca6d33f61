"""What real runs and evaluations record of themselves, and how a report reads that."""

import csv
import json
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import ppo_mx
from helpers import TINY, TINY_FLAGS, column, run_process, stop_at
from ppo_mx.config.experiment import Experiment
from ppo_mx.run.planning import plan_run
from ppo_mx.run_folder.folder import RunFolder


def means(cli, *runs):
    rows = csv.DictReader(cli("report", *runs, "--format=csv").out.splitlines())
    return {(row["method"], row["shows"]): (float(row["value"]), int(row["seeds"])) for row in rows if row["seeds"]}


def test_every_evaluation_is_kept_and_says_what_it_shows(cli, train):
    settings = {"eval_interval": 1, "eval_episodes": 3, "eval_deterministic": False, "learning_rate": 0.3}
    runs = [train(f"runs/{seed}", seed=seed, **settings) for seed in (1, 2)]
    last = np.mean([column(run, "mean_return", "evaluations")[-1] for run in runs])
    best = np.mean([ppo_mx.evaluate(run, checkpoint="best")["mean_return"] for run in runs])
    ppo_mx.evaluate(runs[0], max_steps=3)
    assert means(cli, "runs") == {
        ("ppo", "evaluation of the last weights (eval_max_steps=none)"): (last, 2),
        ("ppo", "evaluation of the best checkpoint (eval_max_steps=none)"): (best, 2),
        ("ppo", "evaluation of the last weights (eval_max_steps=3)"): (3, 1),
    }
    many = [ppo_mx.evaluate(run, episodes=count)["mean_return"] for run in runs for count in (9, 2)][::2]
    assert (np.mean(many), 2) in means(cli, "runs").values()


def test_a_score_of_other_weights_is_left_out(cli, train):
    first, second = (train(f"runs/{seed}", seed=seed) for seed in (1, 2))
    (second / "score.json").write_text(json.dumps(ppo_mx.evaluate(first)))
    assert "score.json scores weights that are neither" in cli("report", "runs").out
    assert {shows: seeds for (_, shows), (_, seeds) in means(cli, "runs").items()} == {
        "evaluation of the last weights (eval_deterministic=true, eval_epsilon=0)": 1,
        "last training episodes": 1,
    }


def test_a_run_with_another_history_is_another_method(cli, train):
    source = train("source", total_steps=32)
    train("runs/straight")
    ppo_mx.resume(train("runs/extended", seed=2, total_steps=64), total_steps=128)
    ppo_mx.resume(train("runs/interrupted", seed=3, callbacks=stop_at(64)))
    train("runs/stopped", seed=4, callbacks=stop_at(64))
    train("runs/early heir", init_from=source)
    train("runs/late heir", init_from=ppo_mx.resume(source, total_steps=64), seed=2)
    (train("runs/forgetful", seed=5) / "run.json").write_text("{")
    relabelled = train("runs/relabelled", seed=6, gamma=0.5) / "config.json"
    relabelled.write_text(relabelled.read_text().replace('"gamma": 0.5', '"gamma": 0.99'))
    assert sorted(seeds for _, seeds in means(cli, "runs").values()) == [1] * 5 + [2]
    assert "forgetful/run.json cannot be read" in cli("report", "runs").out


def test_a_short_evaluation_does_not_replace_a_longer_one(cli, train):
    run = train(eval_interval=128, eval_episodes=50)
    (final,) = column(run, "mean_return", "evaluations")
    (run / "score.json").write_text(cli("evaluate", run, "--episodes=1", "--json").out)
    assert list(means(cli, run).values()) == [(final, 1)]
    longer = ppo_mx.evaluate(run, episodes=51)["mean_return"]
    assert list(means(cli, run).values()) == [(longer, 1)]


def fail(iteration):
    if iteration.step >= 64:
        raise ZeroDivisionError


def interrupt(iteration):
    if iteration.step >= 96:
        signal.raise_signal(signal.SIGINT)


def test_a_backup_and_a_crashed_first_try_are_no_further_seeds(cli, train):
    with pytest.raises(ZeroDivisionError):
        train("runs/0 first try", seed=2, callbacks=[fail])
    runs = [train(f"runs/{seed}", seed=seed) for seed in (1, 2, 3, 4)]
    shutil.copytree(runs[0], "runs/backup/1")
    expected = np.mean([column(run, "return_mean")[-1] for run in runs])
    assert means(cli, "runs") == {("ppo", "last training episodes"): (pytest.approx(expected), 4)}
    cli("plot", "runs", "--output=plot.svg")
    assert re.findall(r">([^<]*seeds?\))<", Path("plot.svg").read_text()) == ["ppo (4 seeds)"]
    expected = np.mean([ppo_mx.evaluate(run)["mean_return"] for run in runs])
    assert list(means(cli, "runs/backup", *runs).values()) == [(pytest.approx(expected), 4)]


def test_seeds_on_a_vector_env_that_are_extended_alike_are_one_method(cli, train):
    runs = [train(f"runs/{seed}", seed=seed, vector_env="gymnasium") for seed in (1, 2, 3)]
    assert len({column(run, "step")[-1] for run in runs}) > 1
    for run in runs:
        assert cli("resume", run, "--total-steps=256").status == 0
    assert [seeds for _, seeds in means(cli, "runs").values()] == [3]


def test_a_run_that_ctrl_c_stopped_is_an_unfinished_row(cli, train):
    with pytest.raises(KeyboardInterrupt):
        train(total_steps=10_000, callbacks=[interrupt])
    (row,) = csv.DictReader(cli("report", "run", "--each-run", "--format=csv").out.splitlines())
    returns = column("run", "return", "episodes")
    assert (row["step"], row["episodes"], row["shows"]) == (
        "96",
        str(len(returns)),
        "last training episodes, unfinished",
    )
    assert float(row["mean_return"]) == pytest.approx(np.mean(returns))


OTHER_LOSS = """
import ppo_mx
from experiments.hyperparams.atari_fast import config

def doubled(F, data, config):
    return {"loss": 2 * ppo_mx.ppo_loss(F, data, config)["loss"]}

config = config.replace(loss_function=doubled)
"""


def test_only_a_label_that_the_user_chose_joins_a_preset_and_a_module_built_on_it(cli):
    Path("other_loss.py").write_text(OTHER_LOSS)
    Path("preset.py").write_text("from experiments.hyperparams.atari_fast import config")

    def methods(folder, **label):
        for source, game in (("other_loss.py", "Pong"), ("preset.py", "Breakout")):
            experiment = Experiment.of_file(Path(source)).replace(env=game, num_envs=2, workers=1, **label)
            plan_run(experiment).create(RunFolder(Path(folder, game)))
        rows = csv.DictReader(cli("report", folder, "--each-run", "--format=csv").out.splitlines())
        return [row["method"] for row in rows]

    assert len(set(methods("plain"))) == 2
    assert methods("labelled", label="mine") == ["mine", "mine"]


PAID = """
import pathlib, toy_envs

BONUS = 1
{at_import}

class Paid(toy_envs.Toy):
    def __init__(self):
        self.price = {price}

    def pay(self, action):
        return BONUS * self.price
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("at_import", "price"),
    [
        ("", "float(open('price' + '.txt').read())"),
        ("PRICE = float(pathlib.Path('price' + '.txt').read_text())", "PRICE"),
    ],
)
def test_runs_and_scores_on_other_data_or_code_are_kept_apart(cli, at_import, price):
    Path("paid.py").write_text(PAID.format(at_import=at_import, price=price))
    Path("idea.py").write_text("import ppo_mx, paid\nconfig = ppo_mx.Config(env_factory=paid.Paid)")
    for seed, pay in enumerate((3, 3, 70)):
        Path("price.txt").write_text(str(pay))
        cli("train", "idea.py", *TINY_FLAGS, "--eval-interval=999", f"--seed={seed}", f"--run-dir=runs/{seed}")
    assert sorted(means(cli, "runs").values()) == [(3, 2), (70, 1)]
    cli("evaluate", "runs/0")
    Path("paid.py").write_text(PAID.format(at_import="", price=5))
    cli("evaluate", "runs/1", "--current-code")
    assert sorted(means(cli, "runs").values()) == [(3, 2), (5, 1), (70, 1), (70, 1)]


@pytest.mark.slow
def test_a_constant_that_a_script_has_set_reaches_every_process(cli):
    Path("paid.py").write_text(PAID.format(at_import="", price=17))
    Path("script.py").write_text(
        f"import ppo_mx, paid\nconfig = ppo_mx.Config(env_factory=paid.Paid, env_workers=1, **{TINY})\n"
        "ppo_mx.train(config, 'runs/plain')\npaid.BONUS = 100\nppo_mx.train(config.replace(seed=2), 'runs/raised')\n"
        "print(ppo_mx.evaluate('runs/plain', env_workers=0)['mean_return'], paid.BONUS)"
    )
    result = run_process(sys.executable, "script.py")
    assert result.stdout == "17.0 100\n", result.stderr
    assert (
        column("runs/raised", "return_mean")[-1] == ppo_mx.evaluate("runs/raised", env_workers=0)["mean_return"] == 1700
    )
    assert sorted(means(cli, "runs").values()) == [(17, 1), (1700, 1)]


def test_a_package_that_pip_put_on_the_path_is_not_the_users_code(cli, monkeypatch):
    Path("target/tool-1.0.dist-info").mkdir(parents=True)
    Path("target/tool-1.0.dist-info/RECORD").write_text("tool.py,sha256=x,0\n")
    Path("target/tool.py").touch()
    Path("target/mine.py").write_text("import tool")
    monkeypatch.syspath_prepend("target")
    Path("idea.py").write_text("import ppo_mx, mine\nconfig = ppo_mx.Config()")
    cli("train", "idea.py", *TINY_FLAGS, "--run-dir=run")
    assert sorted(path.name for path in Path("run/modules").iterdir()) == ["idea.py", "mine.py"]
