"""From env to value target, with a critic whose value is the observation."""

import numpy as np
import pytest

from helpers import collect_batch, collecting, tiny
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
    config = tiny(env_factory=lambda: TwoThenFive(*flags), num_envs=1, horizon=horizon, gamma=0.9, **settings)
    with collecting(config) as (collector, agent):
        shift = 3 if agent.normalizers else 0
        for normalizer in agent.normalizers.values():
            normalizer.update(np.array([[2.0], [4.0]]))
        agent.runtime.outputs = lambda inputs, names: {
            "outputs": np.zeros((len(inputs["observations"]), 2)),
            "values": inputs["observations"][:, 0] + shift,
        }
        return collect_batch(collector, agent)["value_targets"]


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


def test_value_targets_have_a_lambda_of_their_own():
    assert targets((False, False), 2, gae_lambda=0, value_lambda=0.5)[0] == pytest.approx(5.5 + 0.9 * 0.5 * 0.5)
