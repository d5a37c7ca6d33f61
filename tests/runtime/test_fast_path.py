"""Every speed-up, against `eager`: imperative float32 Gluon with autograd."""

import sys

import numpy as np
import pytest
from gymnasium import spaces

from helpers import (
    FRAMES,
    VECTORS,
    column,
    flatten,
    learner,
    needs_bfloat16,
    new_agent,
    random_batch,
    run_process,
    tiny,
    update,
    weights,
)
from ppo_mx import ppo_loss
from ppo_mx.arrays import ungrouped
from ppo_mx.networks import ActorCritic
from ppo_mx.runtime import compiled, open_runtime
from ppo_mx.runtime.engine import mx

nn = mx.gluon.nn


def own_block(num_outputs):
    def trunk():
        layers = nn.HybridSequential()
        layers.add(nn.Conv2D(8, 4, 2), nn.LeakyReLU(0.1), nn.Conv2D(8, 3, padding=1, activation="relu"))
        layers.add(nn.MaxPool2D(), nn.Dense(16), nn.LayerNorm(), nn.Activation("tanh"))
        return layers

    return ActorCritic(num_outputs, trunk, shared_trunk=True, input_scale=1 / 255)


class TangledTrunk(mx.gluon.HybridBlock):
    """One layer used twice, one with no bias, and a tanh whose input is also read by a sum."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.last = nn.Dense(8, use_bias=False), nn.Dense(8), nn.Dense(8)

    def hybrid_forward(self, F, features):
        for layer in (self.first, self.twice, self.twice):
            features = F.Activation(layer(features), "tanh")
        features = self.last(features)
        return features + self.twice(F.Activation(features, "tanh"))


def tangled_block(num_outputs):
    return ActorCritic(num_outputs, TangledTrunk, shared_trunk=True)


CASES = {
    "mlp": (VECTORS, spaces.Discrete(3), {"value_clip_range": 0.2, "weight_decay": 0.01}),
    "gaussian": (VECTORS, spaces.Box(-1, 1, (2,)), {"value_loss": "huber"}),
    "conv": (FRAMES, spaces.Discrete(4), {}),
    "ragged frames": (spaces.Box(0, 255, (3, 46, 39), np.uint8), spaces.Discrete(4), {"shared_trunk": False}),
    "untiled": (FRAMES, spaces.Discrete(4), {"conv_kernels": (7, 4, 3)}),
    "centered": (FRAMES, spaces.Discrete(4), {"center_pictures": True}),
    "ragged centered": (spaces.Box(0, 255, (3, 46, 39), np.uint8), spaces.Discrete(4), {"center_pictures": True}),
    "standardised": (FRAMES, spaces.Discrete(4), {"normalize_pictures": True, "layer_norm": True}),
    "residual, bins": (
        FRAMES,
        spaces.Discrete(4),
        {"residual_blocks": 1, "value_bins": 21, "scale_rewards": True, "value_clip_range": 0.2},
    ),
    "parts": (spaces.Dict(a=FRAMES, b=VECTORS), spaces.Tuple([spaces.Discrete(2), VECTORS]), {"epsilon": 0.2}),
    "many actions": (VECTORS, spaces.Discrete(40), {"action_masks": True, "epsilon": 0.2}),
    "groups of choices": (VECTORS, spaces.MultiDiscrete([2, 2, 2, 2, 9, 9, 3]), {"epsilon": 0.2}),
    "wide gaussian": (VECTORS, spaces.Box(-1, 1, (9,)), {}),
    "gsde": (VECTORS, VECTORS, {"gsde_interval": 4}),
    "beta": (VECTORS, VECTORS, {"distribution": "beta"}),
    "deviations": (VECTORS, VECTORS, {"state_dependent_std": True, "action_bounding": "tanh"}),
    "prelu": (VECTORS, spaces.Discrete(3), {"activation": "prelu"}),
    "layer norm": (VECTORS, VECTORS, {"layer_norm": True, "hidden_sizes": (5, 7)}),
    "shared": (VECTORS, spaces.Discrete(3), {"shared_trunk": True}),
    "tangled": (VECTORS, spaces.Discrete(3), {"network_factory": tangled_block}),
    "own block": (FRAMES, spaces.Discrete(4), {"network_factory": own_block}),
}


def prepare(case, epochs=1):
    observations, actions, settings = CASES[case]
    config = tiny(epochs=epochs, num_minibatches=1, standardize_advantages="none", **settings)
    agent, plain = (new_agent(config.replace(eager=eager), observations, actions) for eager in (False, True))
    for name, normalizer in (*agent.normalizers.items(), *plain.normalizers.items()):
        normalizer.update(np.random.default_rng(0).integers(256, size=(9, *agent.model.input_shapes[name])))
    return agent, plain, random_batch(agent, 19)  # 19 rows leave a spare one in the executor.


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def updated(agent, batch, bfloat16=False):
    ppo = learner(agent, bfloat16)
    update(ppo, batch)
    return ppo.optimizers[""].gradients.state()


def output_errors(runtime, reference, batch):
    inputs = ungrouped({"observations": batch.observations})
    found, expected = (each.outputs(inputs, ["outputs", "values"]) for each in (runtime, reference))
    return [error(found[name], expected[name]) for name in found]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_updates_and_the_outputs_after_them(case):
    agent, plain, batch = prepare(case, epochs=3)
    start = flatten(plain.model.state())
    assert update(learner(agent), batch) == pytest.approx(update(learner(plain), batch), rel=2e-3, abs=1e-5)
    assert error(flatten(agent.model.state()) - start, flatten(plain.model.state()) - start) < 2e-3
    assert max(output_errors(agent.runtime, plain.runtime, batch)) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("in_micro_batches", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_float32_gradients(case, in_micro_batches, monkeypatch):
    if in_micro_batches:
        monkeypatch.setattr(compiled, "MAX_MICRO_BATCH_ROWS", 8)
    agent, plain, batch = prepare(case)
    expected = updated(plain, batch)
    for name, gradient in updated(agent, batch).items():
        assert error(gradient, expected[name]) < 1e-4, name


def test_a_layer_norm_with_learned_scales_trains_as_matrix_products(monkeypatch):
    graphs, program = [], compiled.Program
    monkeypatch.setattr(compiled, "Program", lambda symbol, *rest: graphs.append(symbol) or program(symbol, *rest))
    agent, plain, batch = prepare("layer norm")
    rng = np.random.default_rng(0)
    state = {name: rng.normal(0, 0.3, array.shape).astype(np.float32) for name, array in plain.model.state().items()}
    agent.model.restore(state)
    plain.model.restore(state)
    expected = updated(plain, batch)
    for name, gradient in updated(agent, batch).items():
        assert error(gradient, expected[name]) < 1e-4, name
    assert any("L2Normalization" in graph.tojson() and "LayerNorm" not in graph.tojson() for graph in graphs)


@pytest.mark.parametrize(("flags", "sigmoids"), [({"avx2"}, (4, 2, 3, 3)), ({"avx512bw"}, (0, 0, 0, 0))])
def test_tanh_between_dense_layers_becomes_a_sigmoid_without_avx512(flags, sigmoids, monkeypatch):
    graphs, program = [], compiled.Program
    monkeypatch.setattr(compiled, "cpu_flags", lambda: flags)
    monkeypatch.setattr(compiled, "Program", lambda symbol, *rest: graphs.append(symbol) or program(symbol, *rest))
    for case, count in zip(("mlp", "shared", "gsde", "tangled"), sigmoids, strict=True):
        test_float32_gradients(case, False, monkeypatch)
        assert graphs[-1].tojson().count('"sigmoid"') == count, case


def test_buffers_that_the_device_does_not_share_give_the_same_run(train, monkeypatch):
    shared = train("shared", minibatch_size=12)
    monkeypatch.setattr("ppo_mx.algorithm.agent.context", lambda *_: mx.cpu(1))  # It takes the path of a GPU.
    assert weights(train(minibatch_size=12)) == pytest.approx(weights(shared), abs=1e-6)

    def making_an_array(F, data, config):
        return {"loss": ppo_loss(F, data, config)["loss"] + F.zeros(len(data.values))}

    eager = train("eager", minibatch_size=12, eager=True, loss_function=making_an_array)
    assert weights(eager) == pytest.approx(weights(shared), abs=1e-5)


@needs_bfloat16
@pytest.mark.parametrize("case", CASES)
def test_bfloat16_gradients(case):
    agent, plain, batch = prepare(case)
    expected, found = updated(plain, batch), updated(agent, batch, bfloat16=True)
    assert 1e-5 < error(flatten(found), flatten(expected)) < 0.1
    # Rounding flips a few ReLUs, which weighs more in a single array.
    assert max(error(found[name], expected[name]) for name in found) < 0.25


@needs_bfloat16
@pytest.mark.parametrize("case", CASES)
def test_bfloat16_outputs_follow_the_weights(case):
    agent, _, batch = prepare(case, epochs=3)
    narrow = open_runtime(agent.model, bfloat16=True)
    for _ in range(2):
        assert 1e-5 < max(output_errors(narrow, agent.runtime, batch)) < 0.03
        updated(agent, batch)


@needs_bfloat16
def test_a_bfloat16_rollout_is_played_by_the_weights_that_are_updated(train_on):
    settings = {"precision": "bfloat16", "horizon": 4, "epochs": 1, "learning_rate": 0.01, "log_interval": 1}
    assert column(train_on(FRAMES, **settings), "approx_kl") == pytest.approx([0] * 4, abs=1e-5)


@needs_bfloat16
def test_bfloat16_never_rounds_a_vector_observation():
    agent, _, _ = prepare("mlp")
    weights = agent.model.state()
    weights["network.trunk.0.weight"][:] = 0
    weights["network.trunk.0.weight"][:, 0] = 1
    weights["network.trunk.0.bias"][:] = -1000
    agent.model.restore(weights)
    observations = np.zeros((2, *VECTORS.shape), np.float32)
    observations[:, 0] = [999.5, 1000.5]  # Both would round to 1000.
    found, expected = (
        runtime.outputs({"observations": observations}, ["outputs"])["outputs"]
        for runtime in (open_runtime(agent.model, bfloat16=True), agent.runtime)
    )
    assert error(found, expected) < 0.03


@needs_bfloat16
def test_a_residual_sum_stays_in_bfloat16():
    agent, _, batch = prepare("residual, bins")
    graph, _ = open_runtime(agent.model, bfloat16=True)._optimized(agent.model.symbol, batch)
    sums = [[source.op for source, _ in node.inputs] for node in graph.nodes() if node.op == "elemwise_add"]
    assert sums == [["Activation", "Convolution"]]


@needs_bfloat16
def test_a_block_of_ones_own_gets_the_fast_path():
    agent, _, batch = prepare("own block")
    graph, tilings = open_runtime(agent.model, bfloat16=True)._optimized(agent.model.symbol, batch)
    assert [tiling.size for tiling in tilings.values()] == [2]
    assert "bfloat16" in graph.to_json()


@pytest.mark.slow
@pytest.mark.parametrize("limit", [("DNNL_MAX_CPU_ISA", "AVX2"), ("MXNET_MKLDNN_ENABLED", "0")])
def test_frames_are_right_in_the_layouts_of_other_cpus(limit, monkeypatch):
    monkeypatch.setenv(*limit)
    tests = [f"{__file__}::test_float32_gradients[{case}-False]" for case in ("standardised", "ragged centered")]
    assert "2 passed" in run_process(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *tests).stdout


def test_frames_of_one_column_of_tiles():
    config = tiny(conv_filters=(16,), conv_kernels=(4,), conv_strides=(4,), picture_layout="channels_first")
    space = spaces.Box(0, 255, (2, 12, 4), np.uint8)
    agent, plain = (new_agent(config.replace(eager=eager), space, spaces.Discrete(2)) for eager in (False, True))
    assert max(output_errors(agent.runtime, plain.runtime, random_batch(agent, 3))) < 1e-5
