"""What the fields say about their settings."""

from dataclasses import dataclass

import pytest

from atari import AtariConfig
from helpers import tiny
from ppo_mx import Config, InputError, Schedule
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.metadata import (
    FieldHelp,
    action_settings,
    field_help,
    fixed_settings,
    refuse_idle_setting,
    setting_names,
)
from ppo_mx.envs.probe import probe_env


@dataclass(frozen=True, kw_only=True)
class Mine(Config):
    threads: int | None = 2
    bonus: float | Schedule = 0.1
    """Added to 10% of
    the rewards."""
    größe: int = 3  # A size.
    # Shaping
    shaped: bool = True


def test_roles():
    assert setting_names(Config, "task") == ["env", "env_factory", "vector_env", "env_kwargs", "env_wrappers"]
    assert setting_names(AtariConfig, "task", "seed")[-3:] == ["seed", "mode", "difficulty"]
    assert {"eval_deterministic", "sticky_actions", "backend"} < set(setting_names(AtariConfig, "protocol"))
    assert {"gamma", "clip_rewards", "frame_height"} < set(setting_names(AtariConfig, "method"))


def test_what_shapes_the_actions_is_fixed_too():
    assert "activation" in action_settings(Config)
    assert "hidden_sizes" not in action_settings(Config)
    assert {"hidden_sizes", *action_settings(Config)} < set(fixed_settings(Config))


def test_a_subclass_adds_method_settings_and_keeps_its_bases_metadata():
    assert setting_names(Mine, "method")[-3:] == ["bonus", "größe", "shaped"]
    assert "threads" in setting_names(Mine, "hardware")
    with pytest.raises(InputError, match="threads cannot be 257: the limit is 256"):
        Mine(threads=257)._validated()


def test_help_comes_from_the_source():
    described = field_help(Mine)
    assert described["gamma"] == FieldHelp("Targets", "The discount factor.")
    assert described["threads"] == field_help(Config)["threads"]
    assert described["bonus"] == FieldHelp("", "Added to 10% of the rewards.")
    assert described["größe"] == FieldHelp("", "A size.")
    assert described["shaped"] == FieldHelp("Shaping", "")


def test_the_suite():
    assert (Config()._suite.name, Config()._suite.source_folder) == ("", None)
    suite = AtariConfig(env="ALE/Pong-v5")._suite
    assert (suite.name, suite.source_folder.name) == ("atari", "atari")
    assert suite.benchmark_task() == ("Pong", (-20.7, 14.6))
    assert suite.preprocessing()["sticky_actions"] == 0.25


def vary(name, *variants):
    experiments = [Experiment(tiny(**settings)) for settings in variants]
    refuse_idle_setting(name, [(experiment, probe_env(experiment)) for experiment in experiments])


def update(learner, batch):
    pass


@pytest.mark.parametrize(
    ("name", "idle", "need", "effective"),
    [
        ("clone_weight", {}, "auxiliary_interval", {"auxiliary_interval": 2}),
        ("auxiliary_epochs", {}, "auxiliary_interval", {"update_function": update}),
        ("huber_delta", {}, "value_loss huber", {"value_loss": "huber"}),
        ("horizon", {"paths": 2}, "paths none", {}),
        ("adam_epsilon", {"optimizer": "sgd"}, "optimizer adam or soap or rmsprop", {}),
        ("sgd_momentum", {}, "optimizer sgd", {"optimizer": "mxnet.optimizer:NAG"}),
        ("sequence_length", {}, "memory lstm or gru", {"memory": "gru"}),
        ("value_weight", {"baseline": "fitted"}, "baseline critic", {}),
        ("fresh_advantages", {"epochs": 1}, "more than one epoch", {"epochs": 2}),
        ("observation_clip", {}, "normalize_observations or normalize_pictures", {"normalize_observations": True}),
        ("flatten_observations", {}, "a Dict or Tuple observation", {"env": "Blackjack-v1"}),
        ("initial_log_std", {}, "Gaussian actions", {"env": "Pendulum-v1"}),
        ("eval_epsilon", {"env": "Pendulum-v1"}, "discrete actions", {}),
    ],
)
def test_varying_a_setting_with_no_effect_is_refused(name, idle, need, effective):
    with pytest.raises(InputError, match=f"Varying {name} can change nothing here: it needs {need}\\."):
        vary(name, idle)
    vary(name, idle, effective)
