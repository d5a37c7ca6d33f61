import math

import numpy as np
import pytest
from gymnasium import spaces

import helpers
from helpers import FRAMES, VECTORS, flatten, learner, new_agent, random_batch, tiny
from ppo_mx.algorithm.minibatches import minibatch_count, minibatches

NARROW_BOX = spaces.Box(-0.1, 0.1, (2,), np.float32)
ONE_STEP = {"epochs": 1, "num_minibatches": 1}


def update(agent, batch, learning_rate=1e-3):
    return helpers.update(learner(agent), batch, learning_rate)


@pytest.mark.parametrize(
    ("observations", "actions", "settings"),
    [
        *((VECTORS, spaces.Discrete(3), {"epsilon": epsilon}) for epsilon in (0, 0.3, 0.9)),
        (VECTORS, spaces.Discrete(3), {"epsilon": 0.3, "epsilon_rule": "greedy"}),
        (VECTORS, spaces.MultiDiscrete([2, 3]), {"epsilon": 0.3}),
        (VECTORS, spaces.MultiBinary(3), {}),
        (FRAMES, spaces.Discrete(4), {"epsilon": 0.1}),
        *((VECTORS, NARROW_BOX, {"action_bounding": bounding}) for bounding in ("clip", "tanh")),
        (VECTORS, NARROW_BOX, {"distribution": "beta"}),
        (VECTORS, NARROW_BOX, {"state_dependent_std": True}),
        *((VECTORS, NARROW_BOX, {"initial_log_std": log_std}) for log_std in (-100, 100)),
    ],
)
def test_the_first_ratio_is_one_and_actions_are_legal(observations, actions, settings):
    agent = new_agent(tiny(**ONE_STEP, clip_range=1e-5, **settings), observations, actions)
    batch = random_batch(agent, 24)
    metrics = update(agent, batch)
    assert metrics["clip_fraction"] == 0
    assert math.isfinite(metrics["loss"])
    assert all(actions.contains(action) for action in agent.spaces.actions.decode(batch["actions"]))


def test_the_loss_by_hand():
    config = tiny(**ONE_STEP, standardize_advantages="none", value_weight=0.5, entropy_weight=0.1)
    agent = new_agent(config)
    agent.model.restore({name: 0 * array for name, array in agent.model.state().items()})
    batch = random_batch(agent, 2) | {"advantages": np.array([1, 3]), "value_targets": np.array([2, 4])}
    metrics = update(agent, batch)
    assert [metrics[name] for name in ("policy_loss", "value_loss", "entropy")] == pytest.approx([-2, 10, math.log(2)])
    assert metrics["loss"] == pytest.approx(-2 + 5 - 0.1 * math.log(2))


@pytest.mark.parametrize(("rule", "policy_loss"), [("none", -2), ("minibatch", 0)])
def test_advantages_are_standardised_as_asked(rule, policy_loss):
    agent = new_agent(tiny(epochs=1, minibatch_size=2, standardize_advantages=rule))
    batch = random_batch(agent, 4) | {"advantages": np.array([0.0, 1, 2, 5])}
    assert update(agent, batch, learning_rate=0)["policy_loss"] == pytest.approx(policy_loss, abs=1e-6)


def test_a_learning_rate_of_zero_changes_nothing():
    agent = new_agent(tiny(weight_decay=0.1))
    before = flatten(agent.model.state())
    update(agent, random_batch(agent, 32), learning_rate=0)
    assert np.array_equal(flatten(agent.model.state()), before)


def test_a_duplicated_batch_gives_the_same_update():
    once, twice = (new_agent(tiny(**ONE_STEP)) for _ in range(2))
    batch = random_batch(once, 20)
    doubled = batch.take(np.arange(40) % 20)
    assert update(once, batch) == pytest.approx(update(twice, doubled), abs=1e-6)
    assert flatten(once.model.state()) == pytest.approx(flatten(twice.model.state()), abs=1e-6)


@pytest.mark.parametrize(
    ("samples", "settings", "sizes"),
    [(65, {"minibatch_size": 64}, [33, 32]), (5, {"minibatch_size": 64}, [5]), (7, {"num_minibatches": 3}, [3, 2, 2])],
)
def test_every_sample_is_used_once_an_epoch(samples, settings, sizes):
    agent = new_agent(tiny(epochs=1, **settings))
    count = minibatch_count(agent.config, samples, length=1)
    parts = [rows for rows, _ in minibatches(np.arange(samples)[:, None], 1, count, np.random.default_rng(0))]
    assert [len(indices) for indices in parts] == sizes
    assert sorted(np.concatenate(parts)) == list(range(samples))
    update(agent, random_batch(agent, samples) | {"advantages": np.ones(samples)})
    assert agent.model.is_finite()


@pytest.mark.parametrize(("target_kl", "steps"), [(None, 10), (1e-7, 1)])
def test_a_target_kl_ends_the_epochs(target_kl, steps):
    agent = new_agent(tiny(epochs=10, num_minibatches=1, target_kl=target_kl))
    assert update(agent, random_batch(agent, 32))["gradient_steps"] == steps
