"""Settings reach the training that users run. Each is seen from outside, on a network whose outputs are known."""

import gymnasium as gym
import numpy as np
import pytest

import ppo_mx
from helpers import column, toy
from ppo_mx.run.saved import load_agent
from ppo_mx.run_folder.folder import RunFolder
from ppo_mx.runtime.engine import mx
from toy_envs import Counter, Endless, Toy

STILL = {"learning_rate": 0, "total_steps": 32}


class Leaning(mx.gluon.HybridBlock):
    """Logits 0 and 0.01, and a value of 0, whatever it sees."""

    def __init__(self):
        super().__init__()
        leaning = mx.init.Constant(mx.nd.array([0, 0.01]))
        self.logits = mx.gluon.nn.Dense(2, weight_initializer="zeros", bias_initializer=leaning)
        self.value = mx.gluon.nn.Dense(1, weight_initializer="zeros")

    def hybrid_forward(self, F, observations):
        return self.logits(observations), self.value(observations)


class PaysForOne(Toy):
    def pay(self, action):
        return float(action)


def test_epsilon_is_in_the_ratio(train):
    # At epsilon 1 the actions are uniform whatever the logits are, so no update can move the ratio.
    moved = [
        max(column(train(str(epsilon), env=toy("Cue"), epsilon=epsilon, learning_rate=0.05), "approx_kl"))
        for epsilon in (0.5, 1)
    ]
    assert moved[0] > 1e-4
    assert moved[1] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("value_clip_range", [None, 1])
@pytest.mark.parametrize(("kind", "error"), [("squared", 1), ("huber", 0.5 * (1 - 0.25))])
def test_the_value_loss_is_the_one_asked_for(train, kind, error, value_clip_range):
    settings = {"value_loss": kind, "huber_delta": 0.5, "value_clip_range": value_clip_range}
    run = train(env_factory=Toy, network_factory=Leaning, **STILL, **settings)
    assert column(run, "value_loss") == pytest.approx([error])


@pytest.mark.parametrize(("rule", "score"), [("greedy", 1), ("mixture", pytest.approx(0.5, abs=0.25))])
def test_the_epsilon_rule_picks_the_actions(train, rule, score):
    run = train(env_factory=PaysForOne, network_factory=Leaning, epsilon=1e-9, epsilon_rule=rule, **STILL)
    assert column(run, "return_mean") == [score]


def test_standardising_by_rollout_keeps_the_differences_between_minibatches(train):
    def logged(name, rule, size):
        settings = {"standardize_advantages": rule, "minibatch_size": size, "value_weight": 0, "entropy_weight": 0}
        run = train(f"{rule}{size}", env_factory=PaysForOne, network_factory=Leaning, **STILL, **settings)
        return column(run, name)[0]

    assert logged("policy_loss", "rollout", 1) == pytest.approx(0, abs=1e-6)
    # Every sample pulls towards action 1, by |(-1/2, 1/2)|. By minibatch, a pair of equal actions pulls nowhere.
    assert logged("grad_norm", "rollout", 2) == pytest.approx(0.5**0.5, abs=0.05)
    assert logged("grad_norm", "minibatch", 2) < 0.5


def two_steps():
    return gym.wrappers.TimeLimit(Endless(), 2)


def test_a_truncation_restarts_the_reward_scalers_return(train):
    moments = RunFolder(train(env_factory=two_steps, scale_rewards=True, gamma=1)).read_policy()["return_moments"]
    assert (moments["mean"], moments["variance"]) == pytest.approx((1.5, 0.25))


class SeedLog(Counter):
    seeds = ()

    def reset(self, *, seed=None, options=None):
        SeedLog.seeds += (seed,)
        return super().reset(seed=seed)


def test_evaluations_share_no_seed_with_training_or_each_other(train, monkeypatch):
    def seeds_of(work):
        monkeypatch.setattr(SeedLog, "seeds", ())
        work()
        return set(SeedLog.seeds)

    training = seeds_of(lambda: train(env_factory=SeedLog))
    periodic = seeds_of(lambda: train("evaluated", env_factory=SeedLog, eval_interval=128)) - training
    final = seeds_of(lambda: load_agent("run").evaluate()) - training - periodic
    assert (len(periodic - {None}), len(final)) == (1, 1)  # An evaluation seeds its first episode.


def test_it_learns_from_images(train):
    settings = {"conv_filters": (8, 8, 8), "hidden_sizes": 32, "num_envs": 8, "minibatch_size": 64}
    policy = ppo_mx.load(train(env=toy("Spot"), total_steps=2048, learning_rate=2e-3, **settings))
    images = np.zeros((2, 1, 36, 36), np.uint8)
    images[0, :, 8:16, 8:16] = images[1, :, 8:16, 20:28] = 255
    assert policy.act(np.repeat(images, 50, axis=0)).reshape(2, 50).mean(axis=1) == pytest.approx([0, 1], abs=0.1)
