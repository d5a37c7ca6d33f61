"""Run folders of formats 3 and 4, stopped halfway. Every release loads and resumes them, so never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ppo_mx
from helpers import column
from ppo_mx.run_folder.folder import RunFolder

TESTS = Path(__file__).parents[1]
EXPECTED = {}
for folder in ("format_3", "format_4"):
    for name, expected in json.loads((TESTS / folder / "expected.json").read_text()).items():
        EXPECTED[f"{folder}/{name}"] = expected


def outputs_on_a_ramp(run):
    policy = ppo_mx.load(run)
    size = policy.observation_space.shape[0]
    return policy.predict(np.linspace(0, 1, 2 * size, dtype=np.float32).reshape(2, size)).outputs.ravel().tolist()


@pytest.mark.parametrize("name", EXPECTED)
def test_it_answers_and_reports_as_it_did_and_resumes_whole(cli, name):
    if name == "format_3/team":
        pytest.importorskip("mpe2.simple_spread_v4")  # It needs Python 3.11.
    assert outputs_on_a_ramp(TESTS / name) == pytest.approx(EXPECTED[name]["outputs"], rel=1e-3, abs=1e-4)
    assert f"{EXPECTED[name]['score']:,.1f} +-" in cli("report", TESTS / name, "--each-run").out
    outcome = cli("resume", shutil.copytree(TESTS / name, "run"))
    assert (outcome.status, "Fresh episodes" in outcome.err) == (0, False)
    assert column("run", "loss") == pytest.approx(EXPECTED[name]["losses"], rel=5e-3, abs=1e-4)


def test_a_resume_says_that_the_library_has_changed_since_an_earlier_release(cli):
    run = shutil.copytree(TESTS / "format_3/own_update", "run")
    cli("resume", run)
    assert "library code" in RunFolder(run).starts()[-1]["doubts"][-1]
    cli("resume", run, "--total-steps=512")
    assert "not bit for bit" not in str(RunFolder(run).starts()[-1]["doubts"])


@pytest.mark.parametrize("folder", ["format_3", "format_4"])
def test_its_constants_its_history_and_its_waiting_rollouts_are_kept(folder):
    run = Path(shutil.copytree(TESTS / folder / "constant_and_auxiliary", "run"))
    record = RunFolder(run).read_record()
    assert record.method["constants"] == {"sample.BONUS": "100"}
    assert (record.library == "unknown") == (folder == "format_3")
    assert record.method["changes"] == [{"step": 32, "values": {"total_steps": 128}, "before": {"total_steps": 32}}]
    score = ppo_mx.evaluate(run)
    assert (score["mean_return"], score["origin"]["changed_files"]) == (100 * score["mean_length"], {})
    ppo_mx.resume(run)
    assert [value is not None for value in column(run, "auxiliary_kl")] == [False, False, True, False]
    assert RunFolder(run).read_record().method["changes"] == record.method["changes"]
