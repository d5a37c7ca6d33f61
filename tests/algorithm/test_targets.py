"""From env to value target, with a critic whose value is the observation."""

from contextlib import closing

import numpy as np
import pytest

from helpers import tiny, training_envs
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.collector import Collector
from ppo_mx.algorithm.targets import make_batch
from toy_envs import Toy


class TwoThenFive(Toy):
    """The first episode shows 2 and then 5. Later ones begin at 100."""

    episodes = 0

    def __init__(self, terminated, truncated):
        self.flags = terminated, truncated

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return np.array([2 if self.episodes == 1 else 100], np.float32), {}

    def step(self, action):
        return np.array([5], np.float32), 1, *self.flags, {}


def targets(flags, horizon, **settings):
    config = tiny(env_factory=lambda: TwoThenFive(*flags), num_envs=1, gamma=0.9, **settings)
    with closing(training_envs(config)) as envs:
        agent = Agent(config, envs.spaces)
        shift = 3 if agent.normalizer else 0
        if agent.normalizer:
            agent.normalizer.update(np.array([[2.0], [4.0]]))
        agent.model.forward = lambda inputs: (np.zeros((len(inputs), 2)), inputs[:, 0] + shift)
        collector = Collector(envs, horizon, None, 1)
        collector.start()
        rollout = collector.collect(lambda seen: agent.decide(seen, np.random.default_rng(0)), 0)
        return make_batch(rollout, agent).value_targets


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("horizon", [1, 3])
@pytest.mark.parametrize(("flags", "target"), [((False, True), 5.5), ((True, False), 1), ((True, True), 1)])
def test_only_termination_stops_the_bootstrap(flags, target, horizon, normalize):
    assert targets(flags, horizon, normalize_observations=normalize)[0] == pytest.approx(target)


def test_the_horizon_bootstraps():
    assert targets((False, False), 1) == pytest.approx([5.5])


@pytest.mark.parametrize(("value_target", "expected"), [("gae", 5.5), ("returns", 1 + 0.9 * 5.5)])
def test_value_targets(value_target, expected):
    assert targets((False, False), 2, gae_lambda=0, value_target=value_target)[0] == pytest.approx(expected)
