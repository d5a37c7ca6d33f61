"""Run folders of format 2, stopped halfway. Every release loads and resumes them, so they are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ppo_mx
from helpers import column
from ppo_mx.run_folder.migrations import upgraded_archive

SAMPLES = Path(__file__).parents[1] / "format_2"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


def values_on_a_ramp(run):
    policy = ppo_mx.load(run)
    space = policy.observation_space
    if space.shape is None:
        return policy.value([{"image": np.full((7, 7, 3), 2, np.uint8), "direction": 1}]).tolist()
    ramp = np.linspace(0, space.high.max().clip(1, 255), 3 * np.prod(space.shape))
    return policy.value(ramp.reshape(3, *space.shape).astype(space.dtype)).tolist()


@pytest.mark.parametrize("name", EXPECTED)
def test_it_answers_as_it_did_and_resumes_whole(cli, name):
    assert values_on_a_ramp(SAMPLES / name) == pytest.approx(EXPECTED[name]["values"], rel=1e-3, abs=1e-4)
    outcome = cli("resume", shutil.copytree(SAMPLES / name, "run"))
    assert (outcome.status, "Fresh episodes" in outcome.err) == (0, False)
    assert column("run", "loss") == pytest.approx(EXPECTED[name]["losses"], rel=5e-3, abs=1e-4)


def test_pictures_and_atari_ids_keep_the_meaning_that_they_had():
    def box(*shape):
        return {"kind": "Box", "low": np.zeros(shape, np.uint8)}

    space = {"kind": "Dict", "keys": ["grid", "view"], "parts": [box(7, 7, 20), box(50, 41, 40)]}
    config = {"env": "Qbert-v4", "noop_max": 30}
    policy = upgraded_archive({"format": 2, "config": config, "spaces": {"observation": space}})
    assert policy["spaces"]["layouts"] == {"grid": "channels_first", "view": "channels_last"}
    assert policy["config"]["env"] == "QbertNoFrameskip-v4"
