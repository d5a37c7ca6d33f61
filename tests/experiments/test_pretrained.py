"""The shipped agents open and play well."""

import json
import re
import shutil
import sys

import pytest

import ppo_mx
from command import PPO_MX, PRETRAINED
from helpers import ROOT, run_process
from ppo_mx.run_folder.folder import RunFolder

# The least to score within 600 steps. Random play scores under 2 in a whole game of Breakout, and loses at Pong.
OPENING_SCORES = {"breakout": 15, "breakout-sticky": 10, "pong": 4}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPENING_SCORES)
def test_it_plays_well_on_a_cpu_without_bfloat16(name, monkeypatch):
    monkeypatch.setenv("DNNL_MAX_CPU_ISA", "AVX2")
    result = run_process(*PPO_MX, "evaluate", PRETRAINED / name, "--episodes=2", "--max-steps=600", "--json")
    assert json.loads(result.stdout)["mean_return"] >= OPENING_SCORES[name]


@pytest.mark.parametrize("name", OPENING_SCORES)
def test_it_is_the_end_of_its_run(name):
    policy, last = ppo_mx.load(PRETRAINED / name), list(RunFolder(PRETRAINED / name).metrics.rows())[-1]
    assert policy.step == last["step"]
    assert last["step"] == policy.config.total_steps


@pytest.mark.parametrize("name", OPENING_SCORES)
def test_it_is_small(name):
    assert sum(file.stat().st_size for file in (PRETRAINED / name).rglob("*")) < 10_000_000


def test_resuming_one_is_refused(cli):
    outcome = cli("resume", shutil.copytree(PRETRAINED / "breakout", "run"), "--total-steps=2e7", "--workers=1")
    assert (outcome.status, "holds only a policy" in outcome.err) == (2, True)


def test_an_exported_agent_plays_with_none_of_our_code(cli):
    assert cli("export", PRETRAINED / "breakout", "--output=breakout.onnx").status == 0
    example = ROOT / "experiments/play_onnx.py"
    assert not re.search(r"import (ppo_mx|atari|mxnet|gymnasium)|from (ppo_mx|atari)", example.read_text())
    game = run_process(sys.executable, "-I", example, "breakout.onnx", 2000)
    assert float(game.stdout) >= 100
    assert "Removing initializer" not in game.stderr
