"""A run knows its code, and a stored policy is data."""

import importlib
import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import ppo_mx
from command import PPO_MX, PRETRAINED
from helpers import (
    ROOT,
    TINY,
    TINY_FLAGS,
    assert_same_run,
    column,
    run_process,
    saved_steps,
    started,
    wait_until,
    weights,
)
from ppo_mx.run_folder.folder import RunFolder

ENV = """
import itertools
import toy_envs
print("importing")
CALLS = itertools.count()

class Paid(toy_envs.Counter):
    def pay(self, action):
        print("paying")
        return {pay}
"""
MODULE = f"""
import ppo_mx
from paid.env import Paid

config = ppo_mx.Config(env_factory=Paid, gamma=0.5, **{TINY})
"""


def write_env(pay):
    Path("paid").mkdir(exist_ok=True)
    Path("paid/env.py").write_text(ENV.format(pay=pay))
    Path("idea.py").write_text(MODULE)


@pytest.mark.slow
def test_sweeps_and_plots_never_pool_two_codes(cli):
    write_env(1)
    assert "\nPaid " in cli("sweep", "idea.py", "--seeds=1", "--sweep-dir=first").out
    write_env(100)
    assert "has other code" in cli("sweep", "idea.py", "--seeds=1-2", "--sweep-dir=first").err
    cli("train", "idea.py", "--seed=2", "--run-dir=second")
    cli("plot", "first", "second", "--output=plot.svg")
    texts = [text for text in ElementTree.parse("plot.svg").getroot().itertext() if "seed" in text]
    assert [(text.split()[0], "code=" in text, text[-8:]) for text in texts] == [("idea", True, "(1 seed)")] * 2


@pytest.mark.slow
def test_every_trial_has_what_the_sweep_began_with():
    write_env(1)
    with started("sweep", "idea.py", "--seeds=1-2", "--jobs=1", "--sweep-dir=sweep") as process:
        wait_until(RunFolder("sweep/seed=1").path.exists)
        write_env(100)
        Path("idea.py").write_text(MODULE.replace("0.5", "0.9"))
        assert "paying" not in process.communicate()[0]
    assert (
        json.loads(Path("sweep/seed=2/score.json").read_text())["mean_return"],
        ppo_mx.load("sweep/seed=2").config.gamma,
    ) == (
        4,
        0.5,
    )


@pytest.mark.slow
def test_env_workers_evaluate_the_runs_own_copy(cli):
    write_env(1)
    editing = "\ncallbacks = [lambda iteration: open('paid/env.py', 'a').write('Paid.pay = lambda *_: 100\\n')]"
    Path("idea.py").write_text(MODULE + editing)
    cli("train", "idea.py", "--env-workers=2", "--eval-interval=64", "--run-dir=run")
    assert column("run", "mean_return", "evaluations") == [4, 4]


@pytest.mark.slow
def test_one_flag_takes_a_fix():
    write_env("1 / (next(CALLS) < 50)")
    assert run_process(*PPO_MX, "train", "idea.py", "--run-dir=run").returncode == 1
    write_env(1)
    again = run_process(*PPO_MX, "resume", "run")
    assert (again.returncode, "add --current-code" in again.stderr) == (1, True)
    assert run_process(*PPO_MX, "resume", "run", "--current-code").stdout == "run\n"
    write_env(2)
    scored = run_process(*PPO_MX, "evaluate", "run", "--json")
    assert (json.loads(scored.stdout)["mean_return"], "add --current-code" in scored.stderr) == (4, True)
    assert ppo_mx.evaluate("run", code="current")["mean_return"] == 8
    assert len(list(Path("run/modules").glob("earlier-*/paid.env.py"))) == 1


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_file_with_the_name_of_a_folder_of_the_run_does_not_hide_it(cli, monkeypatch, is_imported):
    write_env(1)
    cli("train", "idea.py", "--run-dir=run")
    shutil.rmtree("paid")
    Path("paid.py").write_text("")
    for name in ("idea", "paid", "paid.env"):
        monkeypatch.delitem(sys.modules, name)
    importlib.invalidate_caches()
    namesake = is_imported and importlib.import_module("paid")
    assert ppo_mx.evaluate("run")["mean_return"] == 4
    assert not is_imported or sys.modules["paid"] is namesake


def test_a_run_is_the_start_of_a_new_one(cli):
    write_env(1)
    cli("train", "idea.py", "--run-dir=run")
    shutil.rmtree("paid")
    assert cli("train", "run", "--run-dir=again").out == "again\n"
    assert_same_run(Path("run"), Path("again"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid env A B", "needs an env_factory that takes"),
        ("--grid huber-delta 1 2", "needs value_loss huber"),
    ],
)
def test_a_grid_that_can_change_nothing_is_refused(cli, flags, message):
    write_env(1)
    assert message in cli("sweep", "idea.py", *flags.split()).err


@pytest.mark.parametrize("edit", [{"normalize_observations": False}, {"activation": "relu"}], ids=str)
@pytest.mark.parametrize("command", ["evaluate", "resume"])
def test_an_edit_that_makes_another_policy_is_refused(cli, train, command, edit):
    file = train(normalize_observations=True) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    outcome = cli(command, file.parent)
    assert (outcome.status, "cannot change for a trained policy" in outcome.err) == (2, True)


STRANGER = f"""
import dataclasses, pathlib, ppo_mx
from ppo_mx.networks import MlpActorCritic
pathlib.Path("imported").touch()

@dataclasses.dataclass(frozen=True, kw_only=True)
class Theirs(ppo_mx.Config):
    width: int = 3

def narrow(num_outputs, config):
    return MlpActorCritic(num_outputs, hidden_sizes=[config.width])

config = Theirs(network_factory=narrow, **{TINY})
"""


@pytest.mark.slow
def test_a_strangers_policy_loads_acts_and_exports_with_no_import(cli):
    Path("stranger.py").write_text(STRANGER)
    cli("train", "stranger.py", "--width=5", "--run-dir=run")
    Path("imported").unlink()
    program = (
        "import command, ppo_mx; ppo_mx.load('run').act([[0] * 4]); command.main(['export', 'run', '--output=a.onnx'])"
    )
    assert run_process(sys.executable, "-c", program).stdout == "a.onnx\n"
    assert not Path("imported").exists()


def test_a_strangers_distribution_needs_no_import_either(cli):
    source = (
        (ROOT / "experiments/ideas/squashed_gaussian.py")
        .read_text()
        .replace("experiments.hyperparams.pendulum", "frozen_presets.continuous")
    )
    Path("stranger.py").write_text(source + "open('imported', 'w').close()")
    cli("train", "stranger.py", *TINY_FLAGS, "--run-dir=run")
    Path("imported").unlink()
    program = "import ppo_mx; a = ppo_mx.load('run').act([[0] * 3] * 99); print(0.5 < a.std(), abs(a).max() < 2)"
    assert run_process(sys.executable, "-c", program).stdout == "True True\n"
    assert not Path("imported").exists()


NOTEBOOK = f"""
import gymnasium, ppo_mx, sys
from ppo_mx.networks import MlpActorCritic

class Mine(MlpActorCritic):
    pass

def loss(F, data, config):
    return ppo_mx.ppo_loss(F, data, config)

made = dict(network_factory=lambda num_outputs: Mine(num_outputs), loss_function=loss)
config = ppo_mx.Config(env_factory=lambda: gymnasium.make("CartPole-v1"), **made, **{TINY})
"""


@pytest.mark.slow
def test_code_that_no_file_holds_trains_and_is_handed_to_resume(cli):
    first = run_process(
        sys.executable, "-c", NOTEBOOK + "print(ppo_mx.load(ppo_mx.train(config.replace(workers=2), 'run')).step)"
    )
    assert (first.stdout, "cannot save the code of" in first.stderr) == ("128\n", True)
    assert "code=config" in cli("resume", "run", "--total-steps=160", "--workers=1").err
    run_process(
        sys.executable, "-c", NOTEBOOK + "ppo_mx.resume('run', total_steps=160, workers=1, code=config)", check=True
    )
    assert saved_steps("run")[-1] == 160


def test_init_from_takes_weights_and_statistics_and_then_stands_alone(train):
    source = train("source", normalize_observations=True)
    expected = weights(source)
    run = train(init_from=source, normalize_observations=True, learning_rate=0, total_steps=32)
    shutil.rmtree(source)
    assert (weights(ppo_mx.resume(run, total_steps=64)) == expected).all()
    assert RunFolder(run).read_policy()["observation_moments"]["count"] == 128 + 64
    with pytest.raises(ppo_mx.InputError, match="activation relu"):
        train("other", init_from=run, normalize_observations=True, activation="relu")


def test_a_shipped_agent_is_a_start(cli):
    agent, flags = PRETRAINED / "pong", ["--learning-rate=0", "--total-steps=32", "--workers=1", "--run-dir=run"]
    assert cli("train", agent, f"--init-from={agent}", *TINY_FLAGS, *flags).status == 0
    assert (weights("run") == weights(agent)).all()


@pytest.mark.slow
def test_a_modules_callbacks_run_on_workers_and_see_evaluations(cli):
    Path("calling.py").write_text(
        f"import ppo_mx\nconfig = ppo_mx.Config(**{TINY})\n"
        "callbacks = [lambda it: it.evaluation and (it.log('seen', it.evaluation['episodes']), it.stop())]"
    )
    cli("train", "calling.py", "--workers=2", "--eval-interval=64", "--run-dir=run")
    assert (column("run", "seen"), saved_steps("run")[-1]) == ([None, 10], 64)


def test_a_standalone_preset_needs_no_experiments_package(cli):
    Path("mine.py").write_text(cli("presets", "--show=atari", "--standalone").out)
    program = "import mine, frozen_presets.atari as preset; print(mine.config == preset.config)"
    assert "frozen_presets" not in Path("mine.py").read_text()
    assert run_process(sys.executable, "-c", program).stdout == "True\n"
