import dataclasses
import math

import numpy as np
import pytest
from gymnasium import spaces

from helpers import FRAMES, SCHEDULED, VECTORS, flatten, new_agent, random_batch, tiny
from ppo_mx.algorithm.learner import Learner
from ppo_mx.backend.buffers import FlatArrays
from ppo_mx.backend.engine import mx
from ppo_mx.backend.optimizers import Adam

NARROW_BOX = spaces.Box(-0.1, 0.1, (2,), np.float32)
ONE_STEP = {"epochs": 1, "num_minibatches": 1}


def update(agent, batch, **scheduled):
    return Learner(agent.model, agent.config).update(batch, SCHEDULED | scheduled, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("observations", "actions", "settings"),
    [
        *((VECTORS, spaces.Discrete(3), {"epsilon": epsilon}) for epsilon in (0, 0.3, 1)),
        (VECTORS, spaces.Discrete(3), {"epsilon": 0.3, "epsilon_rule": "greedy"}),
        (VECTORS, spaces.MultiDiscrete([2, 3]), {"epsilon": 0.3}),
        (VECTORS, spaces.MultiBinary(3), {}),
        (FRAMES, spaces.Discrete(4), {"epsilon": 0.1}),
        *((VECTORS, NARROW_BOX, {"action_bounding": bounding}) for bounding in ("clip", "tanh")),
        *((VECTORS, NARROW_BOX, {"initial_log_std": log_std}) for log_std in (-100, 100)),
    ],
)
def test_the_first_ratio_is_one_and_actions_are_legal(observations, actions, settings):
    agent = new_agent(tiny(**ONE_STEP, **settings), observations, actions)
    batch = random_batch(agent, 24, agent.config.epsilon)
    metrics = update(agent, batch, epsilon=agent.config.epsilon, clip_range=1e-5)
    assert metrics["clip_fraction"] == 0
    assert math.isfinite(metrics["loss"])
    assert all(actions.contains(action) for action in agent.spaces.actions.decode(batch.actions))


def test_the_loss_by_hand():
    config = tiny(**ONE_STEP, standardize_advantages="none", value_weight=0.5, entropy_weight=0.1)
    agent = new_agent(config)
    agent.model.restore({name: 0 * array for name, array in agent.model.state().items()})
    batch = dataclasses.replace(random_batch(agent, 2), advantages=np.array([1, 3]), value_targets=np.array([2, 4]))
    metrics = update(agent, batch)
    assert [metrics[name] for name in ("policy_loss", "value_loss", "entropy")] == pytest.approx([-2, 10, math.log(2)])
    assert metrics["loss"] == pytest.approx(-2 + 5 - 0.1 * math.log(2))


@pytest.mark.parametrize(("rule", "policy_loss"), [("none", -2), ("rollout", 0), ("minibatch", 0)])
def test_advantages_are_standardised_as_asked(rule, policy_loss):
    agent = new_agent(tiny(epochs=1, minibatch_size=2, standardize_advantages=rule))
    batch = dataclasses.replace(random_batch(agent, 4), advantages=np.array([0.0, 1, 2, 5]))
    assert update(agent, batch, learning_rate=0)["policy_loss"] == pytest.approx(policy_loss, abs=1e-6)


def test_a_learning_rate_of_zero_changes_nothing():
    agent = new_agent(tiny(weight_decay=0.1))
    before = flatten(agent.model.state())
    update(agent, random_batch(agent, 32), learning_rate=0)
    assert np.array_equal(flatten(agent.model.state()), before)


def test_a_duplicated_batch_gives_the_same_update():
    once, twice = (new_agent(tiny(**ONE_STEP)) for _ in range(2))
    batch = random_batch(once, 20)
    doubled = type(batch)(*(np.concatenate([array, array]) for array in dataclasses.astuple(batch)))
    assert update(once, batch) == pytest.approx(update(twice, doubled), abs=1e-6)
    assert flatten(once.model.state()) == pytest.approx(flatten(twice.model.state()), abs=1e-6)


@pytest.mark.parametrize(
    ("samples", "settings", "sizes"),
    [(65, {"minibatch_size": 64}, [33, 32]), (5, {"minibatch_size": 64}, [5]), (7, {"num_minibatches": 3}, [3, 2, 2])],
)
def test_every_sample_is_used_once_an_epoch(samples, settings, sizes):
    agent = new_agent(tiny(epochs=1, **settings))
    minibatches = list(Learner(agent.model, agent.config)._minibatches(samples, np.random.default_rng(0)))
    assert [len(indices) for indices in minibatches] == sizes
    assert sorted(np.concatenate(minibatches)) == list(range(samples))
    update(agent, dataclasses.replace(random_batch(agent, samples), advantages=np.ones(samples)))
    assert agent.model.is_finite()


@pytest.mark.parametrize(("target_kl", "steps"), [(None, 10), (1e-7, 1)])
def test_a_target_kl_ends_the_epochs(target_kl, steps):
    agent = new_agent(tiny(epochs=10, num_minibatches=1, target_kl=target_kl))
    assert update(agent, random_batch(agent, 32))["gradient_steps"] == steps


def adam_after_one_step(gradients, **settings):
    weights = FlatArrays({"a": (1,), "b": (1,)}, mx.cpu())
    weights.restore({"a": 2, "b": 2})
    adam = Adam(weights, tiny(**settings), mx.cpu())
    adam.gradients.restore(dict(zip("ab", gradients, strict=True)))
    adam.step(0.1, adam.reduce_gradient())
    return flatten(weights.state()), flatten(adam.state()["means"]) / (1 - 0.9)


def test_the_gradient_norm_is_global():
    assert adam_after_one_step((3, 4), max_grad_norm=0.5)[1] == pytest.approx([0.3, 0.4])


def test_weight_decay_joins_the_gradient():
    weights, gradients = adam_after_one_step((3, -4), max_grad_norm=None, weight_decay=0.5)
    assert gradients == pytest.approx([4, -3])
    assert weights == pytest.approx([1.9, 2.1], abs=1e-4)
