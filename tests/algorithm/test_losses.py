import math

import pytest

from ppo_mx import Config, ppo_loss
from ppo_mx.algorithm import loss as losses
from ppo_mx.arrays import Fields
from ppo_mx.runtime.engine import mx

nd = mx.nd


def value_and_gradient(function, first, *others, **options):
    first = nd.array([first])
    first.attach_grad()
    with mx.autograd.record():
        result = function(nd, first, *(nd.array([other]) for other in others), **options)
    result.backward()
    return result.asscalar(), first.grad.asscalar()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1, 2, -2, -2),  # The two terms tie, and must not count twice.
        (1.1, 2, -2.2, -2.2),
        (1.5, 2, -2.4, 0),
        (0.5, 2, -1, -1),
        (1.5, -2, 3, 3),
        (0.5, -2, 1.6, 0),
    ],
)
def test_clipped_surrogate(ratio, advantage, loss, gradient):
    found = value_and_gradient(losses.clipped_surrogate_loss, math.log(ratio), advantage, 0.2)
    assert found == pytest.approx((loss, gradient), abs=1e-6)


@pytest.mark.parametrize(("advantage", "loss"), [(2, -2.4), (-2, 2 * math.exp(20))])
def test_an_action_that_was_all_but_impossible_does_not_overflow(advantage, loss):
    def surrogate(F, log_probs, old_log_probs, *others):
        return losses.clipped_surrogate_loss(F, losses.log_ratio(F, log_probs, old_log_probs), *others)

    assert value_and_gradient(surrogate, -1, -200, advantage, 0.2) == pytest.approx((loss, 0))


@pytest.mark.parametrize(
    ("value", "delta", "loss", "gradient"),
    [(3, None, 9, 6), (0.5, 1, 0.125, 0.5), (1, 1, 0.5, 1), (3, 1, 2.5, 1), (-3, 2, 4, -2)],
)
def test_value_error(value, delta, loss, gradient):
    assert value_and_gradient(losses.value_error, value, 0, huber_delta=delta) == (loss, gradient)


@pytest.mark.parametrize(
    ("value", "delta", "loss", "gradient"),
    [
        (1, None, 4, -4),  # a tie
        (2.5, None, 2.25, 0),  # too far towards the target
        (0, None, 9, -6),  # away from it
        (2.5, 1, 1, 0),
        (0, 1, 2.5, -1),
    ],
)
def test_clipped_value_loss_from_1_towards_3(value, delta, loss, gradient):
    def clipped_loss(F, values, old_values, targets, clip_range):
        data = Fields({"values": values, "value_targets": targets})
        return losses.ScalarValue(delta).clipped_error(F, data, losses.clip_values(F, values, old_values, clip_range))

    assert value_and_gradient(clipped_loss, value, 1, 3, 0.5) == (loss, gradient)


def test_diagnostics():
    log_ratios = nd.log(nd.array([1, 2, 0.9, 0.7]))
    assert losses.approximate_kl(nd, log_ratios).asnumpy()[:2] == pytest.approx([0, 1 - math.log(2)])
    zeros = dict.fromkeys(["old_log_probs", "advantages", "entropy", "values", "value_targets"], nd.zeros(4))
    data = Fields(
        zeros | {"log_probs": log_ratios, "clip_range": nd.full(4, 0.2), "entropy_weight": 0, "value_weight": 0}
    )
    assert ppo_loss(nd, data, Config())["clip_fraction"].asnumpy().tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("formula", [losses.value_error, losses.log_ratio])
def test_a_column_is_not_broadcast_against_a_row(formula):
    with pytest.raises(mx.MXNetError):
        formula(nd, nd.zeros((3, 1)), nd.zeros(3))


def test_a_misspelt_field_of_data_gets_a_suggestion():
    with pytest.raises(AttributeError, match="Did you mean advantages"):
        _ = Fields({"advantages": [0], "values": [0]}).advantage
