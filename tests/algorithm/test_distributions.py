import math

import numpy as np
import pytest

from ppo_mx.algorithm.distributions import Categorical, Gaussian
from ppo_mx.backend.engine import mx

nd = mx.nd
LOGITS = np.log([[1.0, 3.0]]) + 7


def probabilities(distribution, logits, actions, epsilon):
    outputs = nd.array(np.repeat(logits, len(actions), axis=0))
    epsilon = None if epsilon is None else nd.array([epsilon])
    return np.exp(distribution.log_prob(nd, outputs, nd.array(actions), epsilon).asnumpy())


@pytest.mark.parametrize(("epsilon", "first"), [(None, 0.25), (0, 0.25), (0.4, 0.35), (1, 0.5)])
def test_mixture_probabilities(epsilon, first):
    assert probabilities(Categorical([2]), LOGITS, [[0], [1]], epsilon) == pytest.approx([first, 1 - first], abs=1e-5)


@pytest.mark.parametrize("epsilon", [0, 0.5, 1])
def test_extreme_logits_have_finite_gradients(epsilon):
    logits = nd.array([[-200, 200]])
    logits.attach_grad()
    with mx.autograd.record():
        log_prob = Categorical([2]).log_prob(nd, logits, nd.array([[0]]), nd.array([epsilon]))
    log_prob.backward()
    assert log_prob.asscalar() == pytest.approx(math.log(epsilon / 2) if epsilon else -400)
    assert np.isfinite(logits.grad.asnumpy()).all()


@pytest.mark.parametrize("epsilon", [0, 0.3, 1])
@pytest.mark.parametrize("sizes", [[4], [2, 3]])
def test_frequencies_match_the_log_probabilities(sizes, epsilon):
    rng, distribution = np.random.default_rng(0), Categorical(sizes)
    logits = 2 * rng.normal(size=(1, sum(sizes)))
    samples = distribution.sample(np.repeat(logits, 40_000, axis=0), rng, epsilon, greedy=False)
    actions, counts = np.unique(samples, axis=0, return_counts=True)
    assert counts / 40_000 == pytest.approx(probabilities(distribution, logits, actions, epsilon), abs=0.01)


def test_the_greedy_rule_takes_the_best_action_unless_it_explores():
    samples = Categorical([2]).sample(np.repeat(LOGITS, 20_000, axis=0), np.random.default_rng(0), 0.2, greedy=True)
    assert samples.mean() == pytest.approx(0.9, abs=0.01)


def test_entropy_adds_over_choices():
    entropy = Categorical([2, 4]).entropy(nd, nd.array([[*LOGITS[0], 0, 0, 0, 0]]))
    assert entropy.asscalar() == pytest.approx(0.562335 + math.log(4), abs=1e-5)


def test_gaussian_by_hand():
    outputs = nd.array([[0, 1, 0, math.log(2)]])  # means 0 and 1, deviations 1 and 2
    gaussian = Gaussian(2, 0.0)
    expected = -0.5 - 2 - math.log(2) - math.log(2 * math.pi)
    assert gaussian.log_prob(nd, outputs, nd.array([[1, 5]])).asscalar() == pytest.approx(expected)
    assert gaussian.entropy(nd, outputs).asscalar() == pytest.approx(1 + math.log(2) + math.log(2 * math.pi))
    samples = gaussian.sample(np.repeat(outputs.asnumpy(), 20_000, axis=0), np.random.default_rng(0), 0, False)
    assert [*samples.mean(axis=0), *samples.std(axis=0)] == pytest.approx([0, 1, 1, 2], abs=0.04)


@pytest.mark.parametrize(("log_std", "bounded"), [(100, 2), (-100, -5), (0.5, 0.5)])
def test_the_log_std_is_bounded(log_std, bounded):
    gaussian = Gaussian(1, log_std)
    gaussian.initialize()
    assert gaussian(nd.zeros((1, 1))).asnumpy().tolist() == [[0, bounded]]
