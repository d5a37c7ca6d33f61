"""Every speed-up, against an imperative float32 Gluon block with autograd and gluon.Trainer."""

import numpy as np
import pytest
from gymnasium import spaces

from helpers import FRAMES, SCHEDULED, VECTORS, column, flatten, new_agent, random_batch, tiny, weights
from ppo_mx.algorithm.learner import Learner
from ppo_mx.algorithm.objective import behaviour_log_prob, ppo_objective
from ppo_mx.backend import engine
from ppo_mx.backend.compiled import program
from ppo_mx.backend.engine import mx
from ppo_mx.backend.model import PolicyBlock
from ppo_mx.networks import ActorCritic
from ppo_mx.parallel.hardware import cpu_flags

nn = mx.gluon.nn
needs_bfloat16 = pytest.mark.skipif("avx512bw" not in cpu_flags(), reason="bfloat16 needs AVX-512")


def own_block(num_outputs):
    def trunk():
        layers = nn.HybridSequential()
        layers.add(nn.Conv2D(8, 4, 2), nn.LeakyReLU(0.1), nn.Conv2D(8, 3, padding=1, activation="relu"))
        layers.add(nn.MaxPool2D(), nn.Dense(16), nn.LayerNorm(), nn.Activation("tanh"))
        return layers

    return ActorCritic(num_outputs, trunk, shared_trunk=True, input_scale=1 / 255)


CASES = {
    "mlp": (VECTORS, spaces.Discrete(3), {"value_clip_range": 0.2, "weight_decay": 0.01}),
    "gaussian": (VECTORS, spaces.Box(-1, 1, (2,)), {"value_loss": "huber"}),
    "conv": (FRAMES, spaces.Discrete(4), {}),
    "ragged frames": (spaces.Box(0, 255, (3, 46, 39), np.uint8), spaces.Discrete(4), {"shared_trunk": False}),
    "untiled": (FRAMES, spaces.Discrete(4), {"conv_kernels": (7, 4, 3)}),
    "centered": (FRAMES, spaces.Discrete(4), {"center_pictures": True}),
    "own block": (FRAMES, spaces.Discrete(4), {"network_factory": own_block}),
}


class PlainGluon:
    def __init__(self, agent):
        self.config = agent.config
        self.block = PolicyBlock(agent.config, agent.spaces)
        self.block.initialize()
        with mx.autograd.train_mode():  # Otherwise oneDNN rearranges the weights.
            self.block(mx.nd.zeros((1, *agent.spaces.observations.shape)))
        self.parameters = self.block._collect_params_with_prefix()
        for name, array in agent.model.state().items():
            self.parameters[name].set_data(array)
        options = {"learning_rate": 1e-3, "epsilon": self.config.adam_epsilon, "wd": self.config.weight_decay}
        self.trainer = mx.gluon.Trainer(self.block.collect_params(), "adam", options)

    def backward(self, batch):
        size = len(batch.actions)
        arrays = vars(batch) | {"shares": np.full(size, 1 / size)} | {key: [item] for key, item in SCHEDULED.items()}
        inputs = {name: mx.nd.array(array) for name, array in arrays.items()}
        common = mx.nd, self.config, self.block.distribution
        inputs["old_log_probs"] = behaviour_log_prob(*common, inputs["old_outputs"], inputs)
        with mx.autograd.record():
            loss, _ = ppo_objective(*common, *self.block(inputs["observations"]), inputs)
        loss.backward()
        return {name: parameter.grad().asnumpy() for name, parameter in self.parameters.items()}

    def step(self):
        gradients = [parameter.grad() for parameter in self.parameters.values()]
        mx.gluon.utils.clip_global_norm(gradients, self.config.max_grad_norm)
        self.trainer.step(1)

    def weights(self):
        return flatten({name: parameter.data().asnumpy() for name, parameter in self.parameters.items()})


def prepare(case, epochs=1):
    observations, actions, settings = CASES[case]
    config = tiny(epochs=epochs, num_minibatches=1, standardize_advantages="none", **settings)
    agent = new_agent(config, observations, actions)
    return agent, PlainGluon(agent), random_batch(agent, 19)  # 19 rows leave a spare one in the executor.


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def updated(agent, batch, bfloat16=False):
    learner = Learner(agent.model, agent.config, bfloat16)
    learner.update(batch, SCHEDULED, np.random.default_rng(0))
    return learner.adam.gradients.state()


@pytest.mark.parametrize("case", CASES)
def test_updates_and_the_outputs_after_them(case):
    agent, plain, batch = prepare(case, epochs=3)
    start = plain.weights()
    updated(agent, batch)
    for _ in range(3):
        plain.backward(batch)
        plain.step()
    assert error(flatten(agent.model.state()) - start, plain.weights() - start) < 2e-3
    expected = plain.block(mx.nd.array(batch.observations))
    for ours, theirs in zip(agent.model.forward(batch.observations), expected, strict=True):
        assert error(ours, theirs.asnumpy()) < 2e-3


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_float32_gradients(case, in_pieces, monkeypatch):
    if in_pieces:
        monkeypatch.setattr(program, "MAX_PIECE_ROWS", 8)
    agent, plain, batch = prepare(case)
    expected = plain.backward(batch)
    for name, gradient in updated(agent, batch).items():
        assert error(gradient, expected[name]) < 1e-4, name


def test_buffers_that_the_device_does_not_share_give_the_same_run(train, monkeypatch):
    shared = train("shared", minibatch_size=12)
    monkeypatch.setattr(engine, "context", lambda *_: mx.cpu(1))  # It takes the path of a GPU.
    assert weights(train(minibatch_size=12)) == pytest.approx(weights(shared), abs=1e-6)


@needs_bfloat16
@pytest.mark.parametrize("case", CASES)
def test_bfloat16_gradients(case):
    agent, plain, batch = prepare(case)
    expected, found = plain.backward(batch), updated(agent, batch, bfloat16=True)
    assert 1e-5 < error(flatten(found), flatten(expected)) < 0.1
    # Rounding flips a few ReLUs, which weighs more in a single array.
    assert max(error(found[name], expected[name]) for name in found) < 0.25


@needs_bfloat16
@pytest.mark.parametrize("case", CASES)
def test_bfloat16_outputs_follow_the_weights(case):
    agent, _, batch = prepare(case, epochs=3)
    actor = agent.model.inference(bfloat16=True)
    for _ in range(2):
        actor.cast_weights()
        for ours, exact in zip(actor(batch.observations), agent.model.forward(batch.observations), strict=True):
            assert 1e-5 < error(ours, exact) < 0.03
        updated(agent, batch)


@needs_bfloat16
def test_a_bfloat16_rollout_is_played_by_the_weights_that_are_updated(train_on):
    settings = {"precision": "bfloat16", "horizon": 4, "epochs": 1, "learning_rate": 0.01, "log_interval": 1}
    assert column(train_on(FRAMES, **settings), "approx_kl") == pytest.approx([0] * 4, abs=1e-5)


@needs_bfloat16
def test_a_block_of_ones_own_gets_the_fast_path():
    symbol, tiling = prepare("own block")[0].model.optimized(bfloat16=True)
    assert tiling.size == 2
    assert "bfloat16" in symbol.tojson(remove_amp_cast=False)
