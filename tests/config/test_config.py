import json

import pytest

from command import SHIPPED
from ppo_mx import Config, InputError, Schedule
from ppo_mx.cli.parser import parse_settings
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.schedules import value_at
from ppo_mx.config.setting_types import field_types, to_flag
from ppo_mx.config.user_code import UserCode


@pytest.mark.parametrize("typed", [1e6, "1e6", "1E6", "1_000_000", "1,000,000", "1000000.0"])
def test_step_counts(typed):
    steps = Config(total_steps=typed).total_steps
    assert (steps, type(steps)) == (1_000_000, int)


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [
        ("--total_steps 1e6", "total_steps", 1_000_000),
        ("--total-steps=1_000", "total_steps", 1000),
        ("--epsilon 0.1", "epsilon", 0.1),
        ("--epsilon 1,0.1,9e5", "epsilon", Schedule(1, 0.1, 900_000)),
        ("--learning-rate 1e-3 0", "learning_rate", Schedule(1e-3, 0)),
        ("--hidden-sizes 32 16", "hidden_sizes", (32, 16)),
        ("--hidden-sizes [32,16]", "hidden_sizes", (32, 16)),
        ("--max-grad-norm None", "max_grad_norm", None),
        ("--target-return -200", "target_return", -200),
        ("--scale-rewards", "scale_rewards", True),
        ("--no-eval-deterministic", "eval_deterministic", False),
        ("--shared-trunk false", "shared_trunk", False),
        ("--no_shared_trunk", "shared_trunk", False),
        ("--no-scale-rewards --scale-rewards", "scale_rewards", True),
        ("--gamma 0.5 --gamma 0.9", "gamma", 0.9),
        ("--target-return -1e3", "target_return", -1000),
        ("--target-return=-.5", "target_return", -0.5),
        ("--hidden-sizes=32 16", "hidden_sizes", (32, 16)),
        ("--hidden-sizes", "hidden_sizes", ()),
        ("--env-kwargs a=-1 b=x_y", "env_kwargs", {"a": -1, "b": "x_y"}),
        ("--label=--x_y", "label", "--x_y"),
        ("--label -high", "label", "-high"),
        ("--data a/*.csv,b/[0-9].txt c", "data", ("a/*.csv", "b/[0-9].txt", "c")),
    ],
)
def test_flags(flags, name, expected):
    assert parse_settings(Config(), flags.split()) == Config(**{name: expected})


@pytest.mark.parametrize(
    "settings",
    [{"gamma": 1.5}, {"horizon": 0}, {"epochs": 2.5}, {"epsilon": Schedule(2, 0)}, {"learning_rate": float("nan")}],
    ids=str,
)
def test_a_wrong_value_is_named(settings):
    with pytest.raises(InputError, match=f"^{next(iter(settings))} "):
        Config(**settings)


def test_a_misspelt_field_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean learning_rate"):
        Config().replace(learnig_rate=1)


@pytest.mark.parametrize(("step", "epsilon"), [(0, 1), (450_000, 0.55), (900_000, 0.1), (5_000_000, 0.1)])
def test_a_linear_schedule(step, epsilon):
    assert value_at(Schedule(1, 0.1, 900_000), step, 10_000_000) == pytest.approx(epsilon)


@pytest.mark.parametrize("preset", SHIPPED.names())
def test_a_preset_survives_json_and_flags(preset):
    data = SHIPPED.find(preset).validated().to_data()
    saved = Experiment.from_data(json.loads(json.dumps(data)), UserCode())
    config = saved.config
    assert saved.to_data() == data
    assert config.replace(**{name: to_flag(getattr(config, name)) for name in field_types(type(config))}) == config
