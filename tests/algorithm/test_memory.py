import gymnasium as gym
import numpy as np
import pytest

import ppo_mx
from helpers import (
    FRAMES,
    collect_batch,
    collecting,
    column,
    flatten,
    learner,
    needs_bfloat16,
    tiny,
    toy,
    update,
    weights,
)
from ppo_mx.networks import Memory, nn
from ppo_mx.runtime import compiled
from ppo_mx.runtime.engine import mx
from toy_envs import Toy

ONE_PASS = {"epochs": 1, "num_minibatches": 1, "log_interval": 1}


class Sum(mx.gluon.rnn.HybridRecurrentCell):
    def state_info(self, batch_size=0):
        return [{"shape": (batch_size, 1)}]

    def hybrid_forward(self, F, inputs, states):
        return states[0] + inputs, [states[0] + inputs]


class Summing(nn.HybridBlock):
    """Its value is the sum of the episode's observations, and with two layers the sum of those sums."""

    def __init__(self, layers=1):
        super().__init__()
        self.logits, self.sums = nn.Dense(2), nn.HybridSequential()
        self.sums.add(*(Memory(Sum()) for _ in range(layers)))

    def hybrid_forward(self, F, observations):
        return self.logits(observations), self.sums(observations)


class Ones(Toy):
    length = None

    def observe(self):
        return np.ones(1, np.float32)


def summing(limit, horizon, layers=1, **settings):
    made = {"env_factory": lambda: gym.wrappers.TimeLimit(Ones(), limit), "network_factory": lambda: Summing(layers)}
    return collecting(tiny(**made, num_envs=1, horizon=horizon, gamma=1, gae_lambda=0, **ONE_PASS, **settings))


@pytest.mark.parametrize(("layers", "values"), [(1, [1, 2, 1, 2]), (2, [1, 3, 1, 3])])
def test_each_layers_state_is_blank_at_an_episodes_start(layers, values):
    with summing(2, 4, layers) as (collector, agent):
        assert collect_batch(collector, agent).old_values.tolist() == values


def test_a_cut_episode_bootstraps_from_the_state_before_the_reset():
    with summing(2, 3) as (collector, agent):
        assert collect_batch(collector, agent)["value_targets"].tolist() == [1 + 2, 1 + 3, 1 + 2]


@pytest.mark.parametrize("eager", [False, True])
def test_padding_counts_in_nothing(eager):
    with summing(3, 4, standardize_advantages="none", eager=eager) as (collector, agent):
        batch = collect_batch(collector, agent)
    metrics = update(learner(agent), batch | {"advantages": np.arange(1.0, 5), "value_targets": np.zeros(4)})
    assert (metrics["policy_loss"], metrics["value_loss"]) == pytest.approx((-2.5, (1 + 4 + 9 + 1) / 4))


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["lstm", "gru"])
@pytest.mark.parametrize(
    "settings", [{"sequence_length": 5}, {"paths": 3}, {"shared_trunk": True, "env_workers": 1}], ids=str
)
def test_every_first_ratio_is_one(train, memory, settings):
    run = train(memory=memory, memory_size=8, learning_rate=0.05, clip_range=1e-4, **ONE_PASS, **settings)
    assert max(column(run, "clip_fraction")) == 0


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_the_fused_layer_matches_eager_cells_in_micro_batches_too(train, memory, monkeypatch):
    settings = {"memory": memory, "memory_size": 8, "sequence_length": 6, "optimizer": "sgd", "learning_rate": 0.3}
    expected = weights(train("eager", eager=True, **settings))
    monkeypatch.setattr(compiled, "MAX_MICRO_BATCH_ROWS", 8)
    assert weights(train(**settings)) == pytest.approx(expected, abs=1e-4)


@needs_bfloat16
def test_memory_after_a_bfloat16_trunk(train_on):
    run = train_on(
        FRAMES, memory="lstm", memory_size=8, precision="bfloat16", horizon=8, learning_rate=0.01, **ONE_PASS
    )
    assert column(run, "approx_kl") == pytest.approx([0, 0], abs=1e-6)
    assert np.isfinite(flatten(ppo_mx.load(run)._agent.model.state())).all()


@pytest.mark.parametrize(("memory", "score"), [("gru", 1), ("none", 0.5)])
def test_only_memory_recalls(train, memory, score):
    settings = {"num_envs": 16, "horizon": 12, "minibatch_size": 96, "learning_rate": 0.01, "total_steps": 4000}
    run = train(env=toy("Recall"), memory=memory, memory_size=8, hidden_sizes=8, **settings)
    assert ppo_mx.evaluate(run, episodes=200)["mean_return"] == pytest.approx(score, abs=0.1)


def test_a_policy_takes_and_returns_its_state(train):
    policy = ppo_mx.load(train(env_factory=Ones, network_factory=Summing))
    _, states = policy.act_with_memory([[1], [5]])
    _, states = policy.act_with_memory([[1], [1]], states, starts=[False, True])
    assert (states.tolist(), policy.value([[1], [1]], states).tolist()) == ([[2], [1]], [3, 2])
    with pytest.raises(ppo_mx.InputError, match="act_with_memory"):
        policy.act([[1]])
