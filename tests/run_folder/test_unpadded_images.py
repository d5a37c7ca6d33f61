"""A run of format 3 on 64x64 images, whose network never saw their last rows and columns, stays as it was."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import ppo_mx
from helpers import column

SAMPLE = Path(__file__).parents[1] / "format_3" / "images_64"
FRAMES = (np.arange(2 * 64 * 64) % 251).astype(np.uint8).reshape(2, 1, 64, 64)
# What the release that made the sample gave, before and after it had resumed it.
VALUES = pytest.approx([-0.139557, -0.177648], rel=1e-3)
FINAL_VALUES = pytest.approx([-0.130812, -0.170067], rel=1e-3)
LOSSES = pytest.approx([-0.0178919, -0.0178660, -0.0178290], rel=1e-3)


def test_it_loads_and_exports(cli):
    policy = ppo_mx.load(SAMPLE)
    assert policy.value(FRAMES) == VALUES
    assert policy.to_gluon().trunk[3].weight.shape == (4, 2 * 4 * 4)
    assert cli("export", SAMPLE, "--output=policy.onnx").status == 0
    assert onnxruntime.InferenceSession("policy.onnx").run(["values"], {"observations": FRAMES})[0] == VALUES


@pytest.mark.slow
def test_it_resumes_and_can_be_fine_tuned():
    run = ppo_mx.resume(shutil.copytree(SAMPLE, "run"), total_steps=24, quiet=True)
    assert column(run, "loss") == LOSSES
    policy = ppo_mx.load(run)
    assert policy.value(FRAMES) == FINAL_VALUES
    heir = ppo_mx.train(policy.config.replace(init_from=run, total_steps=8), "heir", quiet=True)
    assert ppo_mx.load(heir).to_gluon().trunk[3].weight.shape == (4, 2 * 4 * 4)
