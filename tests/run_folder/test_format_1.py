"""Run folders of format 1, stopped halfway. Every release loads and resumes them, so they are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ppo_mx
from helpers import column
from ppo_mx.run_folder.folder import RunFolder

SAMPLES = Path(__file__).parents[1] / "format_1"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_it_loads_and_answers_as_it_did(name):
    policy = ppo_mx.load(SAMPLES / name, checkpoint="best")
    space = policy.observation_space
    ramp = np.linspace(0, 255 if name == "atari" else 1, 3 * np.prod(space.shape))
    observations = ramp.reshape(3, *space.shape).astype(space.dtype)
    np.testing.assert_allclose(policy.act(observations, deterministic=True), EXPECTED[name]["actions"], atol=1e-4)
    np.testing.assert_allclose(policy.value(observations), EXPECTED[name]["values"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", EXPECTED)
def test_it_resumes_whole(cli, name):
    run = shutil.copytree(SAMPLES / name, "run")
    outcome = cli("resume", run)
    assert (outcome.status, "Fresh episodes" in outcome.err) == (0, False)
    assert column(run, "loss")[:2] == column(SAMPLES / name, "loss")
    assert column(run, "loss")[2:] == pytest.approx(EXPECTED[name]["losses_after_resume"], rel=2e-3, abs=1e-4)
    assert column(run, "learning_rate") == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    (training,) = RunFolder(run).checkpoints.read_first_whole([256], ("training.safetensors",))
    assert training["optimizers"][""]["count"] == 16
