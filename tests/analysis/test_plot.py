import json
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure

import ppo_mx
from ppo_mx.analysis.figure import draw
from ppo_mx.run_folder.folder import RunFolder


@pytest.fixture
def runs(tmp_path):
    for name, seed, env in (("a", 1, "$x$<b>\x1b"), ("b", 2, "$x$<b>\x1b"), ("c", 1, "Other"), ("d", 2, "Other")):
        folder = RunFolder(tmp_path / "runs" / name)
        folder.path.mkdir(parents=True)
        (folder.path / "config.json").write_text(json.dumps({"format": 3, "seed": seed, "env": env, "total_steps": 30}))
        # The last line is still being written.
        folder.metrics.path.write_text(f"step,wall_seconds,return_mean\n10,60,\n20,120,{seed}\n30,180,5\n40,2")
    folder.metrics.path.write_text("step,wall_seconds,return_mean\n20,120,1\n")
    return tmp_path / "runs"


def test_seeds_form_one_curve_and_the_legend_stays_text(cli, runs):
    assert cli("plot", runs, "--against=time", "--output=plot.svg").status == 0
    texts = set(ElementTree.parse("plot.svg").getroot().itertext())
    assert {"$x$<b>", "Other", "ppo (1 to 2 seeds)", "ppo, unfinished (1 seed)"} <= texts
    assert "Line: mean of the seeds. Band: their range." in texts
    assert {"wall time, minutes", "training return"} <= texts


def test_a_users_log_axis_has_readable_ticks(runs):
    figure = ppo_mx.results(runs).plot("return_mean")
    figure.axes[0].set(yscale="log", ylim=(0.001, 1))
    figure.savefig("log.svg")
    texts = "".join(ElementTree.parse("log.svg").getroot().itertext())
    assert "$x$<b>" in texts
    assert "mathdefault" not in texts


def test_a_group_names_its_curves_and_keeps_envs_apart(cli, runs):
    assert cli("plot", "--group", "_mine", runs / "a", runs / "b", runs / "c", "--output=plot.svg").status == 0
    texts = set(ElementTree.parse("plot.svg").getroot().itertext())
    assert {"_mine (1 to 2 seeds)", "$x$<b>", "Other"} <= texts


@pytest.mark.parametrize(("name", "magic"), [("plot.png", b"\x89PNG"), ("plot.PDF", b"%PDF")])
def test_formats(cli, runs, tmp_path, name, magic):
    cli("plot", runs / "a", runs / "c", "--output", name)
    assert (tmp_path / name).read_bytes().startswith(magic)


def test_a_wrong_metric_gets_a_suggestion(cli, runs):
    outcome = cli("plot", runs, "--metric=return_man", "--output=plot.png")
    assert (outcome.status, "Did you mean return_mean?" in outcome.err) == (2, True)


def test_the_mean_is_drawn_only_where_all_runs_have_data():
    axes = Figure().subplots()
    draw(axes, [(np.array([0, 1, 2]), np.array([0, 2, 4])), (np.array([0, 1]), np.array([2, 4]))], {"color": "red"})
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[0, 1], [1, 3]], [[1, 2], [2, 4]]]


def test_a_band_of_five_seeds_is_narrower_than_their_range():
    axes = Figure().subplots()
    draw(axes, [(np.array([0, 1]), np.array([level, level])) for level in range(5)], {"color": "red"})
    heights = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert 0 < heights.min() < 2 < heights.max() < 4
