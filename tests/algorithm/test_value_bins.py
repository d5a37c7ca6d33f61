import math

import numpy as np
import pytest

import ppo_mx
from helpers import column, new_agent, tiny
from ppo_mx import InputError, ppo_loss
from ppo_mx.algorithm.value_bins import bin_values, target_histogram
from ppo_mx.arrays import Fields
from ppo_mx.networks import MlpActorCritic, nn
from ppo_mx.run_folder.folder import RunFolder
from ppo_mx.runtime.engine import mx
from toy_envs import Toy

BINNED = {"value_bins": 101, "scale_rewards": True}


def histogram(targets, bins=101):
    return target_histogram(mx.nd, mx.nd.array(targets), bins).asnumpy()


def test_a_target_is_a_gaussian_over_the_bins():
    # sqrt(1 + 3) - 1 = 1 is the edge after bin 59 of 100. One bin is 4/3 deviations, and two are 8/3.
    (shares,) = histogram([3], 100)
    assert shares[58:62] == pytest.approx([0.08738, 0.40879, 0.40879, 0.08738], abs=1e-4)
    assert histogram([-3], 100)[0] == pytest.approx(shares[::-1], abs=1e-5)


def test_a_histograms_mean_is_its_target():
    targets = [-25, -3, -0.7, 0, 0.7, 1, 3, 10, 25]
    assert histogram(targets) @ bin_values(101) == pytest.approx(targets, abs=2e-4)
    near_zero = np.linspace(-0.7, 0.7, 57)
    assert histogram(near_zero) @ bin_values(101) == pytest.approx(near_zero, abs=3e-3)


def test_a_target_past_the_range_counts_as_its_end():
    far, end = histogram([1e6, 35])
    assert far == pytest.approx(end)
    assert far.sum() == pytest.approx(1)


@pytest.mark.parametrize(("value", "has_gradient"), [(1, True), (1.4, True), (2.5, False), (0, True), (9, True)])
def test_the_clip_cuts_the_gradient_from_1_towards_3(value, has_gradient):
    log_probs = mx.nd.full((1, 101), -math.log(101))
    log_probs.attach_grad()
    numbers = {"values": value, "old_values": 1, "value_targets": 3, "value_clip_range": 0.5, "value_weight": 1}
    zeros = dict.fromkeys(("log_probs", "old_log_probs", "advantages", "clip_range", "entropy", "entropy_weight"), 0)
    data = Fields({name: mx.nd.array([x]) for name, x in (numbers | zeros).items()} | {"value_log_probs": log_probs})
    with mx.autograd.record():
        loss = ppo_loss(mx.nd, data, tiny(value_clip_range=0.5, **BINNED))["loss"]
    loss.backward()
    assert loss.asscalar() == pytest.approx(math.log(101))
    assert log_probs.grad.asnumpy() == pytest.approx(-histogram([3]) * has_gradient)


class PaysThreeOnAverage(Toy):
    def pay(self, action):
        return float(self.np_random.choice([1, 5]))


def test_the_learned_value_is_the_mean_return(train):
    settings = {"horizon": 128, "num_minibatches": 1, "total_steps": 6144, "learning_rate": "0.02:0"}
    run = train(env_factory=PaysThreeOnAverage, **settings, **BINNED)
    assert ppo_mx.load(run).value([Toy().reset(seed=0)[0]]) == pytest.approx([3], abs=0.3)
    assert column(run, "value_loss")[-1] < 2.2  # Two Gaussians of 0.75 bins have 1.9 nats, and 101 even bins 4.6.


def frozen_value(num_outputs):
    block = MlpActorCritic(num_outputs)
    block.value_head.collect_params().setattr("lr_mult", 0)
    return block


def test_what_a_factory_sets_on_the_value_head_holds(train):
    trained = RunFolder(train(network_factory=frozen_value, **BINNED)).read_policy()["weights"]
    assert trained["network.value_head.bias"].tolist() == [0] * 101
    assert trained["network.policy_head.bias"].any()


def with_own_head():
    block = MlpActorCritic(2)
    block.value_head = nn.Dense(101, weight_initializer="ones")
    return block


def test_a_value_head_of_ones_own_is_kept():
    weights = new_agent(tiny(network_factory=with_own_head, **BINNED)).model.state()
    assert weights["network.value_head.weight"].tolist() == np.ones((101, 64)).tolist()


class OneValue(mx.gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.inner = MlpActorCritic(2)

    def hybrid_forward(self, F, observations):
        return self.inner(observations)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network_factory": OneValue}, r"logits of shape \(B, 101\)"),
        ({"scale_rewards": False}, "scale-rewards true"),
        ({"value_loss": "huber"}, "loss of their own"),
        ({"value_bins": 5}, "at least 21"),
    ],
)
def test_what_cannot_go_with_bins_is_refused(train, settings, message):
    with pytest.raises(InputError, match=message):
        train(**BINNED | settings)


@pytest.mark.parametrize("bins", [21, 101])
@pytest.mark.parametrize("reward", [1, -300])
def test_one_reward_after_5000_steps_fits_into_the_bins(bins, reward):
    agent = new_agent(tiny(value_bins=bins, scale_rewards=True))
    agent.reward_scaler.update(np.append(np.zeros(4999), reward))
    agent.reward_scaler.update(np.zeros(5000))
    scale = agent.copy().reward_scale
    value = histogram([reward / scale], bins) @ bin_values(bins)
    assert value * scale == pytest.approx([reward], rel=0.005)
