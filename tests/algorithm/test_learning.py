"""Agents really learn."""

import json

import pytest

import ppo_mx
from frozen_presets.continuous import config as continuous
from frozen_presets.discrete import config as discrete
from helpers import toy


def learn(preset, env, steps=10_000, **settings):
    config = preset.replace(env=toy(env), total_steps=steps, eval_interval=0, **settings)
    return ppo_mx.load(ppo_mx.train(config, "run", quiet=True), seed=0)


def test_values_are_discounted():
    assert learn(discrete, "Chain").value([[0], [1], [2]]) == pytest.approx([2.9701, 1.99, 1], abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "observations", "best", "value"),
    [
        ("Cue", [[0], [1]], [0, 1], 1),
        ("FarCue", [[1000], [1001]], [0, 1], 500),
        ("Offset", [-1, 0, 1], [1, 0, -1], 1),
        ("Patience", [[0]], [1], 0.99),
    ],
)
def test_the_discrete_preset(env, observations, best, value):
    policy = learn(discrete, env)
    assert policy.act(observations, deterministic=True).tolist() == best
    assert policy.value(observations) == pytest.approx([value] * len(best), rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"action_bounding": "tanh", "baseline": "fitted", "paths": 1000}])
def test_the_continuous_preset(settings):
    actions = learn(continuous, "Target", 20_000, **settings).act([[0], [1]], deterministic=True)
    assert actions.ravel() == pytest.approx([3, 4], abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "flags", "least"),
    [("cartpole", [], 475), ("continuous", ["--env=InvertedPendulum-v5", "--total-steps=50_000"], 900)],
)
def test_real_envs(cli, preset, flags, least):
    assert cli("train", preset, "--run-dir=run", "--eval-interval=0", *flags).status == 0
    assert json.loads(cli("evaluate", "run", "--json").out)["mean_return"] >= least
