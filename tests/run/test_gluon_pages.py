"""The manual's ways from a Gluon agent into a run, and back."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import ppo_mx
from helpers import ROOT, TINY_FLAGS
from ppo_mx.networks import nd


def last_example(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)[-1]


def test_a_classic_agent_goes_on_from_its_weights(cli):
    Path("classic.py").write_text(last_example("migrating.md"))
    agent_class = runpy.run_path("classic.py")["Agent"]
    block = agent_class(2)
    block.initialize()
    block(nd.ones((1, 4)))
    block.save_parameters("agent.params")
    assert cli("train", "classic.py", "--run-dir=run", *TINY_FLAGS, "--total-steps=32").status == 0
    trained = ppo_mx.load("run").to_gluon(agent_class(2))
    change = np.abs((trained.dense.weight.data() - block.dense.weight.data()).asnumpy()).max()
    assert 0 < change < 0.005


def test_a_shipped_agent_becomes_a_block():
    Path("example.py").write_text(last_example("python.md"))
    names = runpy.run_path("example.py", {"ppo_mx": ppo_mx})
    assert names["logits"].asnumpy() == pytest.approx(names["policy"].predict([[0, 0, 0.1, 0]]).outputs, rel=1e-4)
    assert nd.load("cartpole.params")["policy_head.weight"].shape[0] == 2
