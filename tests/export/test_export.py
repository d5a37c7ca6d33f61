import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import ppo_mx
from helpers import FRAMES, VECTORS
from ppo_mx.export import network
from ppo_mx.networks import ActorCritic, nn
from ppo_mx.runtime.engine import mx

FAR = spaces.Box(990, 1010, (2, 2), np.float32)
BOUNDED = spaces.Box(np.float32([-0.1, 2]), np.float32([0.1, 6]))
NORMALISED = {"normalize_observations": True, "observation_clip": 1.5, "scale_rewards": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("observations", "actions", "settings"),
    [
        (VECTORS, spaces.Discrete(3, start=-1), {}),
        (FRAMES, spaces.Discrete(4), {}),
        (FRAMES, spaces.Discrete(4), {"center_pictures": True, "residual_blocks": 1}),
        (spaces.Box(0, 255, (40, 44, 3), np.uint8), spaces.MultiDiscrete([2, 3]), {}),
        (FAR, BOUNDED, NORMALISED),
        (FAR, BOUNDED, {**NORMALISED, "action_bounding": "tanh", "baseline": "fitted"}),
        (spaces.Dict(a=spaces.Discrete(3), b=VECTORS), spaces.MultiBinary(2), {}),
        (spaces.Box(0, 255, (2, 40, 40, 3), np.uint8), spaces.Box(-2, 2, (2,), np.int32), {"normalize_pictures": True}),
        (VECTORS, BOUNDED, {"gsde_interval": 4, "value_bins": 21, "scale_rewards": True}),
    ],
    ids=["mlp", "conv", "centered", "channels last", "gaussian", "fitted", "dict", "stack", "gsde"],
)
def test_onnxruntime_agrees_with_load(cli, train_on, observations, actions, settings):
    run = train_on(observations, actions, learning_rate=0.002, **settings)
    assert cli("export", run, "--output", "out/policy.onnx").out == "out/policy.onnx\n"
    session, policy = onnxruntime.InferenceSession("out/policy.onnx"), ppo_mx.load(run)
    observations.seed(0)
    for size in (1, 7):
        batch = [observations.sample() for _ in range(size)]
        rows = batch if isinstance(observations, spaces.Box) else [spaces.flatten(observations, row) for row in batch]
        inputs = {"observations": np.array(rows, np.uint8 if observations.dtype == np.uint8 else np.float32)}
        if isinstance(observations, spaces.Dict):
            inputs = dict(zip(("observations.a", "observations.b"), np.hsplit(inputs["observations"], 2), strict=True))
        chosen, values = session.run(["actions", "values"], inputs)
        assert chosen == pytest.approx(policy.act(batch, deterministic=True), abs=1e-5)
        assert values == pytest.approx(policy.value(batch), rel=1e-3, abs=1e-4)
        assert actions.contains(chosen[0])


def with_two_layer_gru(num_outputs):
    def trunk():
        layers = nn.HybridSequential()
        layers.add(nn.HybridLambda(lambda F, x: x.reshape((0, 2, 2))), mx.gluon.rnn.GRU(3, 2, "NTC", input_size=2))
        return layers

    return ActorCritic(num_outputs, trunk, shared_trunk=True)


def test_a_file_that_does_not_run_is_not_kept(cli, train, tmp_path):
    outcome = cli("export", train(network_factory=with_two_layer_gru), "--output=policy.onnx")
    assert (outcome.status, (tmp_path / "policy.onnx").exists()) == (2, False)


def test_a_mistranslation_is_caught(cli, train, monkeypatch):
    monkeypatch.setattr(network, "_exportable_form", lambda node: node.inputs[0] if node.op == "Activation" else None)
    assert "converts this network incorrectly" in cli("export", train(), "--output=policy.onnx").err


@pytest.mark.parametrize("settings", [{"memory": "gru"}, {"memory": "lstm", "gsde_interval": 2}], ids=str)
def test_memory_is_an_input_and_an_output(cli, train_on, settings):
    assert cli("export", train_on(VECTORS, BOUNDED, memory_size=4, **settings), "--output=policy.onnx").status == 0
    session = onnxruntime.InferenceSession("policy.onnx")
    assert (session.get_inputs()[-1].name, session.get_outputs()[-1].name) == ("states", "next_states")
