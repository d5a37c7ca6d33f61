"""Running normalisation and the fitted baseline."""

import numpy as np
import pytest

import ppo_mx
from helpers import column, toy
from ppo_mx.algorithm.normalization import (
    FittedBaseline,
    ObservationNormalizer,
    RewardScaler,
    baseline_features,
    running_returns,
)


@pytest.mark.parametrize("seed", range(3))
def test_running_moments_equal_those_of_all_samples(seed):
    samples = np.random.default_rng(seed).normal(1000, 3, size=(50, 2))
    running = ObservationNormalizer((2,), 10)
    for part in np.split(samples, [1, 8, 30]):
        running.update(part)
    assert running.mean == pytest.approx(samples.mean(axis=0))
    assert running.variance == pytest.approx(samples.var(axis=0))


def test_normalised_observations_are_clipped():
    normalizer = ObservationNormalizer((1,), 3)
    normalizer.update(np.array([[1.0], [5.0]]))
    assert normalizer(np.array([[7.0], [1e6], [-1e6]])).ravel() == pytest.approx([2, 3, -3])


def test_running_returns_restart_with_each_episode():
    ended = np.array([[False], [True], [False], [True], [False]])
    returns, carried = running_returns(np.ones((5, 1)), ended, np.zeros(1), 0.5)
    assert returns.ravel().tolist() == [1, 1.5, 1, 1.5, 1]
    assert carried == [1]


@pytest.mark.parametrize(("returns", "scale"), [([1, 5], 2), ([50, 50], 5), ([0, 0], 1)])
def test_reward_scale(returns, scale):
    scaler = RewardScaler()
    scaler.update(np.array(returns, float))
    assert scaler.scale == scale


def test_baseline_features():
    assert baseline_features(np.array([[2, -30]]), np.array([50])).tolist() == [[2, -10, 4, 100, 0.5, 0.25, 0.125, 1]]


def test_ridge_fit_by_hand():
    # One sample with features f = (1, 1, 0, 0, 0, 1) gives f y / (f.f + ridge).
    baseline, sample = FittedBaseline(1, ridge=1.0), (np.ones((1, 1)), np.zeros(1))
    assert baseline.predict(*sample) == [0]
    baseline.fit(*sample, np.array([8.0]))
    assert baseline.coefficients == pytest.approx([2, 2, 0, 0, 0, 2])
    assert baseline.predict(*sample) == pytest.approx([6])


def test_the_baseline_predicts_before_it_is_refitted(train):
    run = train(env=toy("Counter"), baseline="fitted", value_target="returns", paths=4, gamma=0.5, log_interval=1)
    first, second, *_ = column(run, "explained_variance")
    assert first == pytest.approx(0, abs=1e-9)
    assert second > 0.9
    assert ppo_mx.load(run).value([[0.0]]) == pytest.approx([1.875], abs=0.05)
