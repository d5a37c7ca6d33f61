"""The shipped agents open and play well."""

import json
import shutil

import pytest

import ppo_mx
from command import PPO_MX, PRETRAINED
from helpers import run_process
from ppo_mx.run_folder.folder import RunFolder

# The least to score within 600 steps. Random play scores under 2 in a whole game of Breakout, and loses at Pong.
OPENING_SCORES = {"breakout": 20, "pong": 4}


@pytest.mark.parametrize("name", OPENING_SCORES)
def test_it_plays_well_on_a_cpu_without_bfloat16(name, monkeypatch):
    monkeypatch.setenv("DNNL_MAX_CPU_ISA", "AVX2")
    result = run_process(*PPO_MX, "evaluate", PRETRAINED / name, "--episodes=2", "--max-steps=600", "--json")
    assert json.loads(result.stdout)["mean_return"] >= OPENING_SCORES[name]


@pytest.mark.parametrize("name", OPENING_SCORES)
def test_it_is_the_end_of_its_run(name):
    policy, last = ppo_mx.load(PRETRAINED / name), list(RunFolder(PRETRAINED / name).metrics.rows())[-1]
    assert policy.step == last["step"]
    assert last["step"] == policy.config.total_steps or last["return_mean"] >= policy.config.target_return


@pytest.mark.parametrize("name", OPENING_SCORES)
def test_it_is_small(name):
    assert sum(file.stat().st_size for file in (PRETRAINED / name).rglob("*")) < 10_000_000


def test_resuming_one_is_refused(cli):
    outcome = cli("resume", shutil.copytree(PRETRAINED / "breakout", "run"), "--total-steps=2e7", "--workers=1")
    assert (outcome.status, "holds only a policy" in outcome.err) == (2, True)
