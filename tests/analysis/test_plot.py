from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure

from ppo_mx.analysis.figure import draw
from ppo_mx.analysis.scores import summarize
from ppo_mx.config.user_code import UserCode
from ppo_mx.run_folder.folder import RunFolder


@pytest.fixture
def runs(tmp_path):
    for name, seed, env in (("a", 1, "$x$<b>"), ("b", 2, "$x$<b>"), ("c", 1, "Other")):
        folder = RunFolder(tmp_path / "runs" / name)
        folder.path.mkdir(parents=True)
        folder.write_experiment({"seed": seed, "env": env, "gamma": 0.9}, UserCode())
        # The last line is still being written.
        folder.metrics.path.write_text(f"step,wall_seconds,return_mean\n10,60,\n20,120,{seed}\n30,180,5\n40,2")
    return tmp_path / "runs"


def test_seeds_form_one_curve_and_the_legend_stays_text(cli, runs):
    assert cli("plot", runs, "--against=time", "--output=plot.svg").status == 0
    texts = set(ElementTree.parse("plot.svg").getroot().itertext())
    assert {"env=$x$<b> (2 seeds)", "env=Other (1 seed)", "wall time, minutes"} <= texts


@pytest.mark.parametrize(("name", "magic"), [("plot.png", b"\x89PNG"), ("plot.PDF", b"%PDF")])
def test_formats(cli, runs, tmp_path, name, magic):
    cli("plot", runs / "a", runs / "c", "--output", name)
    assert (tmp_path / name).read_bytes().startswith(magic)


def test_a_wrong_metric_gets_a_suggestion(cli, runs):
    outcome = cli("plot", runs, "--metric=return_man", "--output=plot.png")
    assert (outcome.status, "Did you mean return_mean?" in outcome.err) == (2, True)


def test_the_curve_is_the_mean_of_the_runs_that_have_come_so_far():
    axes = Figure().subplots()
    draw(axes, [(np.array([0, 2]), np.array([0, 4])), (np.array([0, 1]), np.array([2, 4]))])
    assert axes.lines[0].get_xydata().tolist() == [[0, 1], [1, 3], [2, 4]]


def test_scores_by_hand():
    summary = summarize([0, 1, 3, 100])
    assert (summary["mean"], summary["iqm"]) == (26, 2)
    assert 0 <= summary["mean_low"] < 26 < summary["mean_high"] <= 100
    assert summarize([7])["mean_low"] is None
