import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import ppo_mx
from helpers import FRAMES, VECTORS

FAR = spaces.Box(990, 1010, (2, 2), np.float32)
BOUNDED = spaces.Box(np.float32([-0.1, 2]), np.float32([0.1, 6]))
NORMALISED = {"normalize_observations": True, "scale_rewards": True}


@pytest.mark.parametrize(
    ("observations", "actions", "settings"),
    [
        (VECTORS, spaces.Discrete(3, start=-1), {}),
        (FRAMES, spaces.Discrete(4), {}),
        (FRAMES, spaces.Discrete(4), {"center_pictures": True}),
        (spaces.Box(0, 255, (40, 44, 3), np.uint8), spaces.MultiDiscrete([2, 3]), {}),
        (FAR, BOUNDED, NORMALISED),
        (FAR, BOUNDED, {**NORMALISED, "action_bounding": "tanh", "baseline": "fitted"}),
        (spaces.Dict(a=spaces.Discrete(3), b=VECTORS), spaces.MultiBinary(2), {}),
    ],
    ids=["mlp", "conv", "centered", "channels last", "gaussian", "fitted", "dict"],
)
def test_onnxruntime_agrees_with_load(cli, train_on, observations, actions, settings):
    run = train_on(observations, actions, learning_rate=0.002, **settings)
    assert cli("export", run, "--output", "out/policy.onnx").out == "out/policy.onnx\n"
    session, policy = onnxruntime.InferenceSession("out/policy.onnx"), ppo_mx.load(run)
    observations.seed(0)
    for size in (1, 7):
        batch = [observations.sample() for _ in range(size)]
        rows = batch if isinstance(observations, spaces.Box) else [spaces.flatten(observations, row) for row in batch]
        inputs = np.array(rows, np.uint8 if observations.dtype == np.uint8 else np.float32)
        chosen, values = session.run(["actions", "values"], {"observations": inputs})
        assert chosen == pytest.approx(policy.act(batch, deterministic=True), abs=1e-5)
        assert values == pytest.approx(policy.value(batch), rel=1e-3, abs=1e-4)
        assert actions.contains(chosen[0])
