"""Editing a hyperparameter module: an edit takes effect and is shown, or it is refused."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import pytest

import ppo_mx
from command import PRESETS
from frozen_presets import cartpole
from helpers import TINY_FLAGS
from ppo_mx import Config, InputError, Schedule
from ppo_mx.run_folder.folder import RunFolder

SHORT = [*TINY_FLAGS, "--total-steps=32", "--run-dir=run"]
FACTORY = """
from ppo_mx.networks import MlpActorCritic

def own(num_outputs):
    return MlpActorCritic(num_outputs)

def extended(default_network):
    return default_network

config = config.replace(layer_norm=True).replace(network_factory={})
"""


def write(source, name="mine.py"):
    Path(name).write_text(f"from frozen_presets.cartpole import config\n{source}\n")
    return name


def saved(run="run"):
    return json.loads(Path(run, "config.json").read_text())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "lr = 3e-4",
            "line 2: `lr` is never read, so it changes nothing. Write: config = config.replace(learning_rate",
        ),
        ("learning_rate: float = 3e-4", "`learning_rate` is never read"),
        ("GAMMA, other = 0.9, 1", "`GAMMA` is never read"),
        ("if True:\n    n_steps = 9", "replace(horizon="),
        ("gamma = 0.9\ndef discount(gamma):\n    return gamma", "`gamma` is never read"),
        ("gamma = 0.9\ndiscount = config.gamma", "`gamma` is never read"),
        ("lr = 1e-3\nconfig = config.replace(learning_rate=lr)\nlr = 3e-4", "line 4: `lr` is never read"),
        ("def loss_function(F, data, config): ...", "`loss_function` is never read"),
        ("config.replace(gamma=0.9)", "line 2: this makes a new config and discards it"),
        ("config.extend()", "discards it"),
        ("import dataclasses\ndataclasses.replace(config, gamma=0.9)", "discards it"),
        ("import ppo_mx\nppo_mx.Config(gamma=0.9)", "discards it"),
        ("cfg = config.replace(gamma=0.9)", "`cfg` is never used"),
        ("base = config\nconfig = base.replace(gamma=0.9)\nconfig = base.replace(epochs=1)", "line 3: this config is"),
        ("config.learning_rate = 3e-4", "config = config.replace(learning_rate=...)"),
        ("config.lr = 3e-4", "config = config.replace(learning_rate=...)"),
        ("from lossy import config", "lossy.py, line 2"),
    ],
)
def test_an_edit_without_effect_is_refused(cli, source, message):
    write("config.replace(gamma=0.9)", "lossy.py")
    outcome = cli("train", write(source), *SHORT)
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert message in outcome.err


@pytest.mark.parametrize(
    "source",
    [
        "gamma = 0.5\ngamma = 0.9\nconfig = config.replace(gamma=gamma)",
        "def discount():\n    return GAMMA\nGAMMA = 0.9\nconfig = config.replace(gamma=discount())",
        "other = config.replace(gamma=0.9)\nconfig = other",
        "_spare = config.replace(gamma=0.5)\nconfig = config.replace(gamma=0.9)",
        "for seed in (1, 2):\n    config = config.replace(gamma=0.9)\n'a'.replace('a', 'b')\n[].extend([])",
        "config = config.replace(gamma=0.9)\nif __name__ == '__main__':\n    seed = 3",
        "def env_factory(): ...\nconfig = config.replace(gamma=0.9, env_factory='mine:env_factory')",
        "def rollout_hook(): ...\nconfig = config.replace(gamma=0.9)",
        "from variants import far as config",
        "import variants as others\nconfig = others.far",
        "from variants import *\nconfig = far",
    ],
)
def test_an_edit_that_is_used_is_accepted(source):
    write("far = config.replace(gamma=0.9)", "variants.py")
    assert PRESETS.find(write(source), ["--rollout-hook", "mine:rollout_hook"]).config.gamma == 0.9


@pytest.mark.slow
def test_an_edit_without_effect_is_refused_on_a_resume_too(cli):
    cli("train", write(""), *SHORT)
    write("lr = 3e-4")
    outcome = cli("resume", "run", "--current-code", "--total-steps=64")
    assert (outcome.status, "`lr` is never read" in outcome.err) == (2, True)


def test_assignment_names_replace_in_a_subclass_too():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Mine(Config):
        bonus: int = 1

    with pytest.raises(InputError, match=r"replace\(bonus="):
        Mine().bonus = 2


def test_a_run_begins_with_its_file_and_what_differs_from_its_preset(cli):
    same = cartpole.config.replace(num_envs=2, horizon=16, total_steps=32, eval_interval=0)
    settings = ", ".join(f"{name}={getattr(same, name)}" for name in ("num_envs", "total_steps", "eval_interval"))
    module = write(f"config = config.replace({settings})")
    lines = cli("train", module, "--horizon=16", f"--gamma={same.gamma}", "--run-dir=run").err.splitlines()
    assert lines[0] == f"Loaded {Path(module).absolute()}. Changed from the preset cartpole:"
    assert lines[1:5] == [
        f"  {name} {getattr(same, name)} (was {getattr(cartpole.config, name)})"
        for name in ("total_steps", "num_envs", "horizon", "eval_interval")
    ]
    assert lines[5].startswith("Training")
    assert cli("train", "run", "--seed=2", "--run-dir=again").err.startswith(
        "Loaded run. Changed from that run:\n  seed 2 (was 1)\nTraining"
    )
    assert RunFolder("again").read_record().source == "mine"


@pytest.mark.parametrize("place", ["script", "module", "working folder"])
def test_a_preset_that_is_edited_in_a_clone_and_installed_elsewhere_is_refused(place, monkeypatch):
    copies = Path(shutil.copytree(Path(cartpole.__file__).parent, "clone/frozen_presets")).absolute()
    source = "cartpole"
    if place == "script":
        monkeypatch.setattr(sys, "argv", ["clone/experiments/cartpole.py"])
    elif place == "module":
        source = write("", "clone/mine.py")
    else:
        monkeypatch.chdir("clone")
    assert PRESETS.find(source).config == cartpole.config
    with (copies / "cartpole.py").open("a") as file:
        file.write("config = config.replace(gamma=0.5)\n")
    with pytest.raises(InputError, match="pip install -e"):
        PRESETS.find(source)


def test_a_shipped_agent_goes_on_playing_well(cli):
    flags = ["--total-steps=4096", "--epochs=2", "--eval-interval=0", "--run-dir=run"]
    outcome = cli("train", "pretrained:cartpole", "--init-from=pretrained:cartpole", *flags)
    assert "  epsilon 0 (was 1,0,20000)\n" in outcome.err
    assert "  learning_rate 0.0001,0 (was 0.001,0)\n" in outcome.err
    assert {row["return"] for row in RunFolder("run").episodes.rows()} == {500}


def test_fine_tuning_sets_aside_only_the_schedules_that_were_there_before():
    new = Config(epsilon=Schedule(1, 0.01, 100), learning_rate=Schedule(3e-4, 1e-4, 100), clip_range=Schedule(0.2, 0))
    tuned = new.replace(init_from="run")
    assert tuned == dataclasses.replace(new, init_from="run", epsilon=0.01, learning_rate=Schedule(3e-5, 1e-5, 100))
    assert tuned.replace(init_from="other").learning_rate == tuned.learning_rate
    assert Config(**vars(tuned)) == tuned
    explicit = new.replace(init_from="run", epsilon=new.epsilon, learning_rate=new.learning_rate)
    assert explicit == dataclasses.replace(new, init_from="run")
    assert Config(epsilon=0.1).replace(init_from="run") == Config(epsilon=0.1, init_from="run")


@pytest.mark.parametrize(("factory", "is_used"), [("own", False), ("extended", True)])
def test_a_setting_that_the_factory_ignores_is_not_recorded(cli, factory, is_used):
    outcome = cli("train", write(FACTORY.format(factory)), *SHORT)
    assert saved()["layer_norm"] == is_used
    assert ("  layer_norm true" in outcome.err) == is_used


def test_a_setting_that_the_factory_ignores_is_refused_as_a_flag(cli):
    outcome = cli("train", write(FACTORY.format("own")), "--hidden-sizes=8", *SHORT)
    assert (outcome.status, "--hidden-sizes can change nothing" in outcome.err) == (2, True)
    assert PRESETS.find("mine.py").replace(central_critic=True, hidden_sizes=8).validated().config.hidden_sizes == (8,)


def test_a_run_that_recorded_an_ignored_setting_still_resumes(cli, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("ppo_mx.config.experiment.ignored_by_factory", lambda config: [])
        cli("train", write(FACTORY.format("own")), *SHORT)
    ppo_mx.resume("run", total_steps=64, quiet=True)
    assert (saved()["layer_norm"], saved()["total_steps"]) == (True, 64)
