import math

import numpy as np
import pytest

from ppo_mx.algorithm.distributions import Distribution
from ppo_mx.algorithm.network import Spread
from ppo_mx.backend.engine import mx

nd = mx.nd
LOGITS = np.log([[1.0, 3.0]]) + 7


def probabilities(distribution, logits, actions, epsilon):
    outputs = nd.array(np.repeat(logits, len(actions), axis=0))
    epsilon = None if epsilon is None else nd.full(len(actions), epsilon)
    return np.exp(distribution.log_prob(nd, outputs, nd.array(actions), epsilon).asnumpy())


@pytest.mark.parametrize(("epsilon", "first"), [(None, 0.25), (0, 0.25), (0.4, 0.35), (1, 0.5)])
def test_mixture_probabilities(epsilon, first):
    assert probabilities(Distribution([2]), LOGITS, [[0], [1]], epsilon) == pytest.approx([first, 1 - first], abs=1e-5)


@pytest.mark.parametrize("epsilon", [0, 0.5, 1])
def test_extreme_logits_have_finite_gradients(epsilon):
    logits = nd.array([[-200, 200]])
    logits.attach_grad()
    with mx.autograd.record():
        log_prob = Distribution([2]).log_prob(nd, logits, nd.array([[0]]), nd.array([epsilon]))
    log_prob.backward()
    assert log_prob.asscalar() == pytest.approx(math.log(epsilon / 2) if epsilon else -400)
    assert np.isfinite(logits.grad.asnumpy()).all()


@pytest.mark.parametrize("epsilon", [0, 0.3, 1])
@pytest.mark.parametrize("sizes", [[4], [2, 3]])
def test_frequencies_match_the_log_probabilities(sizes, epsilon):
    rng, distribution = np.random.default_rng(0), Distribution(sizes)
    logits = 2 * rng.normal(size=(1, sum(sizes)))
    samples = distribution.sample(np.repeat(logits, 40_000, axis=0), rng, epsilon, greedy=False)
    actions, counts = np.unique(samples, axis=0, return_counts=True)
    assert counts / 40_000 == pytest.approx(probabilities(distribution, logits, actions, epsilon), abs=0.01)


def test_the_greedy_rule_takes_the_best_action_unless_it_explores():
    samples = Distribution([2]).sample(np.repeat(LOGITS, 20_000, axis=0), np.random.default_rng(0), 0.2, greedy=True)
    assert samples.mean() == pytest.approx(0.9, abs=0.01)


def test_entropy_adds_over_choices():
    entropy = Distribution([2, 4]).entropy(nd, nd.array([[*LOGITS[0], 0, 0, 0, 0]]))
    assert entropy.asscalar() == pytest.approx(0.562335 + math.log(4), abs=1e-5)


def test_gaussian_by_hand():
    outputs = nd.array([[0, 1, 0, math.log(2)]])  # means 0 and 1, deviations 1 and 2
    gaussian = Distribution([], 2)
    expected = -0.5 - 2 - math.log(2) - math.log(2 * math.pi)
    assert gaussian.log_prob(nd, outputs, nd.array([[1, 5]])).asscalar() == pytest.approx(expected)
    assert gaussian.entropy(nd, outputs).asscalar() == pytest.approx(1 + math.log(2) + math.log(2 * math.pi))
    samples = gaussian.sample(np.repeat(outputs.asnumpy(), 20_000, axis=0), np.random.default_rng(0), 0, False)
    assert [*samples.mean(axis=0), *samples.std(axis=0)] == pytest.approx([0, 1, 1, 2], abs=0.04)


@pytest.mark.parametrize(("log_std", "bounded"), [(100, 2), (-100, -5), (0.5, 0.5)])
def test_the_log_std_is_bounded(log_std, bounded):
    spread = Spread(1, log_std)
    spread.initialize()
    assert spread(nd.zeros((2, 1)))[0].asnumpy().tolist() == [[bounded]] * 2


def test_a_mixed_action_adds_its_parts():
    mixed, outputs = Distribution([2], 1), nd.array([[*LOGITS[0], 1, math.log(2)]])
    expected = math.log(0.75) - 0.5 - math.log(2) - 0.5 * math.log(2 * math.pi)
    assert mixed.log_prob(nd, outputs, nd.array([[1, 3]])).asscalar() == pytest.approx(expected)
    # From (1/2, 1/2) and N(0, 1): 0.143841 for the choice, and log 2 + 2/8 - 1/2 for the Gaussian.
    assert mixed.kl(nd, nd.zeros((1, 4)), outputs).asscalar() == pytest.approx(0.143841 + 0.443147, abs=1e-5)


@pytest.mark.parametrize(("epsilon", "first"), [(0, 0.119203), (0.5, 0.309601)])
def test_masks_hold_in_densities_and_samples(epsilon, first):
    distribution, masks, logits = Distribution([4]), np.array([[True, False, True, False]]), np.array([[1.0, 2, 3, 4]])
    outputs, expected = distribution.masked(nd, nd.array(logits), nd.array(masks)), [first, 0, 1 - first, 0]
    log_probs = [
        distribution.log_prob(nd, outputs, nd.array([[a]]), nd.array([epsilon]), nd.array(masks)) for a in (0, 2)
    ]
    assert [each.exp().asscalar() for each in log_probs] == pytest.approx(expected[::2], abs=1e-5)
    assert distribution.entropy(nd, outputs).asscalar() == pytest.approx(0.365334, abs=1e-5)
    rng = np.random.default_rng(0)
    samples = distribution.sample(logits.repeat(40_000, 0), rng, epsilon, masks=masks.repeat(40_000, 0))
    assert np.bincount(samples.ravel().astype(int), minlength=4) / 40_000 == pytest.approx(expected, rel=0.05)
    assert distribution.sample(logits, rng, greedy=True, masks=masks).tolist() == [[2]]


def test_one_legal_action_among_many_is_certain():
    distribution, logits, masks = Distribution([992]), nd.full((1, 992), -17), nd.one_hot(nd.array([5]), 992)
    logits.attach_grad()
    with mx.autograd.record():
        outputs = distribution.masked(nd, logits, masks)
        total = distribution.log_prob(nd, outputs, nd.array([[5]])) + distribution.entropy(nd, outputs)
    total.backward()
    assert (total.asscalar(), logits.grad.abs().max().asscalar()) == pytest.approx((0, 0), abs=1e-9)
