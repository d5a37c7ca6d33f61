import math

import numpy as np
import pytest
from scipy import integrate, stats

from experiments.ideas.squashed_gaussian import SquashedGaussian
from ppo_mx.algorithm.action_distribution import ActionDistribution, Sampler
from ppo_mx.distributions import Beta, Gaussian, _standard_normals
from ppo_mx.runtime.engine import mx

nd = mx.nd
LOGITS = np.log([[1.0, 3.0]]) + 7


def probabilities(distribution, logits, actions, epsilon):
    outputs = nd.array(np.repeat(logits, len(actions), axis=0))
    epsilon = nd.full(len(actions), epsilon) if epsilon else None
    return np.exp(distribution.log_prob(nd, outputs, nd.array(actions), epsilon).asnumpy())


@pytest.mark.parametrize(("epsilon", "first"), [(None, 0.25), (1e-20, 0.25), (0.4, 0.35), (1, 0.5)])
def test_mixture_probabilities(epsilon, first):
    assert probabilities(ActionDistribution([2]), LOGITS, [[0], [1]], epsilon) == pytest.approx(
        [first, 1 - first], abs=1e-5
    )


@pytest.mark.parametrize("epsilon", [1e-30, 0.5, 1])
def test_extreme_logits_have_finite_gradients(epsilon):
    logits = nd.array([[-200, 200]])
    logits.attach_grad()
    with mx.autograd.record():
        log_prob = ActionDistribution([2]).log_prob(nd, logits, nd.array([[0]]), nd.array([epsilon]))
    log_prob.backward()
    assert log_prob.asscalar() == pytest.approx(math.log(epsilon / 2))
    assert np.isfinite(logits.grad.asnumpy()).all()


@pytest.mark.parametrize("epsilon", [0, 0.3, 1])
@pytest.mark.parametrize("sizes", [[4], [2, 3], [2, 2], [3, 3, 2]])
def test_frequencies_match_the_log_probabilities(sizes, epsilon):
    rng, distribution = np.random.default_rng(0), ActionDistribution(sizes)
    logits = 2 * rng.normal(size=(1, sum(sizes)))
    samples, _ = distribution.sample(np.repeat(logits, 40_000, axis=0), rng, epsilon, greedy=False)
    actions, counts = np.unique(samples, axis=0, return_counts=True)
    assert counts / 40_000 == pytest.approx(probabilities(distribution, logits, actions, epsilon), abs=0.01)


def test_the_greedy_rule_takes_the_best_action_unless_it_explores():
    samples, _ = ActionDistribution([2]).sample(
        np.repeat(LOGITS, 20_000, axis=0), np.random.default_rng(0), 0.2, greedy=True
    )
    assert samples.mean() == pytest.approx(0.9, abs=0.01)


def test_entropy_adds_over_choices():
    entropy = ActionDistribution([2, 4]).entropy(nd, nd.array([[*LOGITS[0], 0, 0, 0, 0]]))
    assert entropy.asscalar() == pytest.approx(0.562335 + math.log(4), abs=1e-5)


@pytest.mark.parametrize("options", [2, 3])
def test_equal_choices_give_the_sums_of_single_ones_with_masks_too(options):
    rng = np.random.default_rng(0)
    masks = rng.random((20, 3, options)) < 0.6
    actions = rng.integers(options, size=(20, 3, 1))
    np.put_along_axis(masks, actions, True, axis=2)
    arrays = [*(3 * rng.normal(size=(2, 20, 3, options))), masks, actions]

    def terms_and_gradient(count, *arrays):
        distribution = ActionDistribution([options] * count)
        old, logits, masks, actions = (nd.array(array.reshape(20, -1)) for array in arrays)
        logits.attach_grad()
        with mx.autograd.record():
            outputs = distribution.masked(nd, logits, masks)
            terms = nd.stack(
                distribution.log_prob(nd, outputs, actions),
                distribution.entropy(nd, outputs),
                distribution.kl(nd, distribution.masked(nd, old, masks), outputs),
            )
        terms.backward()
        return terms.asnumpy(), logits.grad.asnumpy()

    terms, gradient = terms_and_gradient(3, *arrays)
    singles = [terms_and_gradient(1, *(array[:, choice] for array in arrays)) for choice in range(3)]
    assert terms == pytest.approx(sum(terms for terms, _ in singles), abs=1e-4)
    assert gradient == pytest.approx(np.hstack([gradient for _, gradient in singles]), abs=1e-4)


def test_the_weights_of_gsde_are_standard_normal():
    weights = _standard_normals(0, (3, 6667)).ravel()
    assert stats.kstest(weights, "norm").pvalue > 0.01
    assert abs(np.corrcoef(weights[:10_000], weights[10_001:])[0, 1]) < 0.04


def test_gaussian_by_hand():
    outputs = nd.array([[0, 1, 0, math.log(2)]])  # means 0 and 1, deviations 1 and 2
    gaussian = ActionDistribution([], Sampler(Gaussian(2)))
    expected = -0.5 - 2 - math.log(2) - math.log(2 * math.pi)
    assert gaussian.log_prob(nd, outputs, nd.array([[1, 5]])).asscalar() == pytest.approx(expected)
    assert gaussian.entropy(nd, outputs).asscalar() == pytest.approx(1 + math.log(2) + math.log(2 * math.pi))
    samples, _ = gaussian.sample(np.repeat(outputs.asnumpy(), 20_000, axis=0), np.random.default_rng(0), 0, False)
    assert [*samples.mean(axis=0), *samples.std(axis=0)] == pytest.approx([0, 1, 1, 2], abs=0.04)


@pytest.mark.parametrize(("log_std", "bounded"), [(100, 2), (-100, -5), (0.5, 0.5)])
def test_the_log_std_is_bounded(log_std, bounded):
    gaussian = Gaussian(1, log_std)
    gaussian.initialize()
    assert gaussian(nd.zeros((2, 1)))[1].asnumpy().tolist() == [[bounded]] * 2


def test_a_mixed_action_adds_its_parts():
    mixed, outputs = ActionDistribution([2], Sampler(Gaussian(1))), nd.array([[*LOGITS[0], 1, math.log(2)]])
    expected = math.log(0.75) - 0.5 - math.log(2) - 0.5 * math.log(2 * math.pi)
    assert mixed.log_prob(nd, outputs, nd.array([[1, 3]])).asscalar() == pytest.approx(expected)
    # From (1/2, 1/2) and N(0, 1): 0.143841 for the choice, and log 2 + 2/8 - 1/2 for the Gaussian.
    assert mixed.kl(nd, nd.zeros((1, 4)), outputs).asscalar() == pytest.approx(0.143841 + 0.443147, abs=1e-5)


@pytest.mark.parametrize(("epsilon", "first"), [(1e-9, 0.119203), (0.5, 0.309601)])
def test_masks_hold_in_densities_and_samples(epsilon, first):
    distribution, masks, logits = (
        ActionDistribution([4]),
        np.array([[True, False, True, False]]),
        np.array([[1.0, 2, 3, 4]]),
    )
    outputs, expected = distribution.masked(nd, nd.array(logits), nd.array(masks)), [first, 0, 1 - first, 0]
    log_probs = [
        distribution.log_prob(nd, outputs, nd.array([[a]]), nd.array([epsilon]), nd.array(masks)) for a in (0, 2)
    ]
    assert [each.exp().asscalar() for each in log_probs] == pytest.approx(expected[::2], abs=1e-5)
    assert distribution.entropy(nd, outputs).asscalar() == pytest.approx(0.365334, abs=1e-5)
    rng = np.random.default_rng(0)
    samples, _ = distribution.sample(logits.repeat(40_000, 0), rng, epsilon, masks=masks.repeat(40_000, 0))
    assert np.bincount(samples.ravel().astype(int), minlength=4) / 40_000 == pytest.approx(expected, rel=0.05)
    assert distribution.sample(logits, rng, greedy=True, masks=masks)[0].tolist() == [[2]]


def test_one_legal_action_among_many_is_certain():
    distribution, logits, masks = ActionDistribution([992]), nd.full((1, 992), -17), nd.one_hot(nd.array([5]), 992)
    logits.attach_grad()
    with mx.autograd.record():
        outputs = distribution.masked(nd, logits, masks)
        total = distribution.log_prob(nd, outputs, nd.array([[5]])) + distribution.entropy(nd, outputs)
    total.backward()
    assert (total.asscalar(), logits.grad.abs().max().asscalar()) == pytest.approx((0, 0), abs=1e-9)


@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (2.0, 5.0), (40.0, 1.2)])
def test_beta_against_scipy(alpha, beta):
    ours, theirs = ActionDistribution([], Sampler(Beta(1))), stats.beta(alpha, beta, loc=-1, scale=2)
    outputs, other = nd.array([[alpha, beta]]), stats.beta(3, 2, loc=-1, scale=2)
    kl = integrate.quad(lambda x: theirs.pdf(x) * (theirs.logpdf(x) - other.logpdf(x)), -1, 1)[0]
    assert ours.log_prob(nd, outputs, nd.array([[0.75]])).asscalar() == pytest.approx(theirs.logpdf(0.5), abs=1e-3)
    assert ours.entropy(nd, outputs).asscalar() == pytest.approx(theirs.entropy(), abs=1e-3)
    assert ours.kl(nd, outputs, nd.array([[3, 2]])).asscalar() == pytest.approx(kl, abs=1e-3)
    rows, rng = outputs.asnumpy().repeat(20_000, axis=0), np.random.default_rng(0)
    assert stats.kstest(ours.sample(rows, rng)[1].ravel(), theirs.cdf).statistic < 0.012
    assert ours.sample(rows[:1], rng, greedy=True)[1].item() == pytest.approx(theirs.mean(), abs=1e-6)


# By numerical integration. An action in [-1, 1] cannot have more than log 2.
@pytest.mark.parametrize(("mean", "log_std", "entropy"), [(0, 0, 0.6698), (0, 2, -7.074), (1.5, -1, -1.3187)])
def test_the_entropy_of_a_tanh_action_is_the_bounded_actions(mean, log_std, entropy):
    exact, estimated = (ActionDistribution([], Sampler(kind)) for kind in (Gaussian(1, tanh=True), SquashedGaussian(1)))
    mx.random.seed(0)
    outputs = nd.array([[mean, log_std]] * 100_000)
    assert exact.entropy(nd, outputs[:1]).asscalar() == pytest.approx(entropy, rel=0.06)
    assert estimated.entropy(nd, outputs).mean().asscalar() == pytest.approx(entropy, rel=0.02)
