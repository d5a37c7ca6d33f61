import numpy as np
import pytest

from ppo_mx import gae
from ppo_mx.algorithm.metrics import value_metrics
from ppo_mx.algorithm.minibatches import standardize


def one_env(*columns):
    return [np.array(column)[:, None] for column in columns]


def test_gae_by_hand():
    # The TD errors are 1 + 0.5 * 2 - 1 = 1, 2 + 0.5 * 4 - 2 = 2 and 3 + 0.5 * 6 - 4 = 2.
    arrays = one_env([1, 2, 3], [1, 2, 4], [2, 4, 6], [False] * 3, [False] * 3)
    assert gae(*arrays, 0.5, 0.5).ravel().tolist() == [1.625, 2.5, 2]


def test_integer_rewards_and_boolean_flags():
    arrays = one_env([1, 1], [0, 0], [0, 0], [False, True], [False, True])
    assert gae(*arrays, 0.9, 1).ravel() == pytest.approx([1.9, 1])


def test_nothing_crosses_a_truncation():
    arrays = one_env([1, 100], [0, 0], [4, 0], [False, False], [True, False])
    assert gae(*arrays, 0.5, 1).ravel().tolist() == [3, 100]


@pytest.mark.parametrize("seed", range(5))
def test_lambda_one_gives_the_discounted_return(seed):
    rewards, values = np.random.default_rng(seed).normal(size=(2, 10, 3))
    never = np.zeros((9, 3), bool)
    advantages = gae(rewards[:9], values[:9], values[1:], never, never, 0.9, 1)
    assert advantages[0] + values[0] == pytest.approx(0.9 ** np.arange(9) @ rewards[:9] + 0.9**9 * values[9])


def test_unequal_shapes_are_refused():
    table = np.zeros((3, 1))
    with pytest.raises(ValueError, match="one shape"):
        gae(table, table.ravel(), table, table, table, 0.9, 1)


@pytest.mark.parametrize(("given", "expected"), [([1, 3], [-1, 1]), ([5, 5, 5], [0, 0, 0]), ([2], [2])])
def test_standardize(given, expected):
    assert standardize(np.array(given, float)) == pytest.approx(expected)


def test_value_metrics():
    targets = np.array([0.0, 2.0])
    assert value_metrics(targets, targets) == {"explained_variance": 1, "value_std": targets.std()}
    assert value_metrics(targets / 2, targets)["explained_variance"] == 0.75
    assert value_metrics(targets, np.ones(2))["explained_variance"] is None
    assert value_metrics(np.full(2, 0.3), targets) == {"explained_variance": pytest.approx(0), "value_std": 0}
