"""`ppo_mx.results`, and the commands that call it, on folders that are written without training."""

import io
import json
import re
from pathlib import Path

import pytest

from atari import AtariConfig
from atari.config import reference_scores
from ppo_mx import Config, InputError
from ppo_mx.analysis.results import results
from ppo_mx.config.experiment import Experiment, with_defaults
from ppo_mx.run_folder.folder import RunFolder, write_json
from ppo_mx.run_folder.record import record_from_settings

METRICS = ["return_mean", "entropy", "policy_kl", "clip_fraction", "explained_variance"]
BASE = Config(total_steps=20)
ATARI = AtariConfig(total_steps=20)
DOPAMINE = ATARI.replace(protocol="dopamine")


def write_run(name, score=5, base=BASE, record=(), result=(), **settings):
    folder = RunFolder(Path("runs", name))
    folder.path.mkdir(parents=True)
    data = Experiment(base.replace(**settings)._validated()).to_data()
    write_json(folder.path / "config.json", {"format": 4} | data)
    facts = record_from_settings(with_defaults(data)).to_data() | {"format": 4, "changes": []}
    write_json(folder.path / "run.json", facts | {"status": "finished", "step": 20, "source": "base"} | dict(record))
    folder.metrics.path.write_text(f"step,{','.join(METRICS)}\n10,0,1,1,1,1\n20,{score},1,1,1,1\n")
    folder.episodes.path.write_text(f"step,return,length\n20,{score},3\n")
    details = {"mean_return": score, "step": 20, "episodes": 10, "changed_settings": {}}
    write_json(folder.path / "score.json", details | dict(result))
    return folder


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_runs_lists_status_progress_return_error_and_what_differs(cli):
    write_run("a", 7, epochs=2)
    write_run("b", record={"status": "failed", "error": "NaN\nloss", "step": 10}, seed=2)
    live = write_run("c", "", record={"status": "running", "step": 0}, seed=3)
    write_run("d", record={"status": "running", "step": 10, "selection": True}, seed=4)
    with live.lock():
        rows = json.loads(cli("runs", "--json").out)
    assert [[row[key] for key in ("status", "step", "return", "error", "epochs")] for row in rows] == [
        ["finished", 20, 7, None, 2],
        ["failed", 20, 5, "NaN\nloss", BASE.epochs],
        ["running", 20, None, None, BASE.epochs],
        ["killed", 20, 5, None, BASE.epochs],
    ]
    assert "gamma" not in rows[0]
    _, first, second, third, _ = cli("runs", "runs").out.splitlines()
    assert first.split() == ["runs/a", "finished", "20/20", "7.00", "CartPole-v1", "1", "base", "epochs=2"]
    assert (second.endswith("NaN loss"), "killed" in third) == (True, True)


def test_runs_prints_each_setting_as_it_was_given(cli):
    write_run("a", num_minibatches=4, target_kl=0.5)
    write_run("b", seed=2**62 + 1)
    rows = json.loads(cli("runs", "--json").out)
    assert repr([(row["seed"], row["num_minibatches"]) for row in rows]) == repr([(1, 4), (2**62 + 1, None)])


def test_looking_at_a_lock_takes_and_makes_nothing(monkeypatch):
    folder = write_run("a", record={"status": "running"})
    monkeypatch.setattr("ppo_mx.run_folder.folder.locked", None)
    assert results("runs").runs["status"].tolist() == ["killed"]
    assert not (folder.path / ".lock").exists()


def test_a_run_that_ends_while_it_is_listed_is_not_killed():
    file = write_run("a", record={"status": "running"}).path / "run.json"
    found = results("runs")
    file.write_text(file.read_text().replace("running", "finished"))
    assert found.runs["status"].tolist() == ["finished"]


def test_every_frame_has_the_same_methods_and_a_seed_once():
    write_run("a", 10)
    write_run("b", 30, seed=2)
    write_run("copy", 10)
    write_run("mine", 50, record={"source": "mine"}, gamma=0.5)
    found = results("runs")
    assert found.runs["method"].tolist() == ["base", "base", "base", "mine"]
    for frame, column in ((found.metrics, "return_mean"), (found.episodes, "return"), (found.scores, "mean_return")):
        last = frame[frame["step"] == 20]
        assert last[["method", "seed", column]].to_numpy().tolist() == [
            ["base", 1, 10],
            ["base", 2, 30],
            ["mine", 1, 50],
        ]
        assert set(frame["env"]) == {"CartPole-v1"}
    assert list(found.evaluations) == ["method", "env", "seed", "step"]
    assert found.table().query("measure == 'mean return'")["value"].tolist() == [20, 50]
    assert results(groups={"all": "runs"}).scores["method"].unique().tolist() == ["all"]


@pytest.mark.parametrize(
    ("other", "names"),
    [
        ({"record": {"source": "mine"}, "gamma": 0.5}, ["base", "mine"]),
        ({"record": {"library": "new"}, "gamma": 0.5, "threads": 1}, ["base  gamma=0.99", "base  gamma=0.5"]),
        ({"record": {"library": "new"}}, ["base  library=unknown", "base  library=new"]),
        ({"label": "Ours", "gamma": 0.5}, ["base", "Ours"]),
        ({"env_kwargs": {"x" * 90: 1}}, ["base  env_kwargs=none", "base (method 2)"]),
    ],
)
def test_a_method_is_named_by_its_source_and_then_by_what_differs(other, names):
    write_run("1")
    write_run("2", **other)
    assert results("runs").runs["method"].tolist() == names


def test_a_shipped_agent_is_found_and_shown_by_its_name():
    write_run("a")
    assert legend(results("runs", "pretrained:cartpole").plot()) == ["base (1 seed)", "pretrained:cartpole (1 seed)"]
    with pytest.raises(InputError, match="Did you mean pretrained:cartpole"):
        results("pretrained:cartpol")


@pytest.mark.parametrize("command", ["runs", "report", "plot --output=plot.svg"])
def test_damaged_folders_are_named_and_left_out(cli, command):
    write_run("whole", 123)
    damage = {"config.json": "{", "run.json": "[]", "metrics.csv": "step;return_mean\n20;0,5\n"}
    for seed, (name, text) in enumerate(damage.items(), start=2):
        folder = write_run(f"bad-{name}", 777, seed=seed)
        (folder.path / name).write_text(text)
    (folder.path / "score.json").unlink()
    (write_run("bare", 777, seed=9).path / "config.json").unlink()
    name, *flags = command.split()
    outcome = cli(name, "runs", *flags)
    assert outcome.status == 0
    for text in ("bare is not a run folder", *(f"bad-{name}/{name}" for name in damage)):
        assert text in outcome.out + outcome.err
    if flags:
        assert "base (1 seed)" in Path("plot.svg").read_text()
    else:
        assert ("123.00" in outcome.out, "777" in outcome.out) == (True, False)
    assert cli(name, "runs/bad-config.json", *flags).status == 2
    assert cli(name, "runs", "typo", *flags).status == 2


def test_the_mean_and_median_are_over_the_games_means():
    for game, levels in {"Pong": (0, 1), "Qbert": (2,), "Breakout": (3, 5, 13)}.items():
        random, human = reference_scores()[game]
        for seed, level in enumerate(levels):
            write_run(f"{game}{seed}", random + level * (human - random), ATARI, env=game, seed=seed)
    values = results("runs").table().set_index("measure")["value"]
    measures = [f"{name} of the human-normalised score" for name in ("interquartile mean", "mean", "median")]
    assert values[measures].tolist() == pytest.approx([2.75, 9.5 / 3, 2])


@pytest.mark.parametrize(
    ("base", "changed", "shows"),
    [
        (DOPAMINE, {}, ", under the dopamine protocol"),
        (DOPAMINE, {"eval_epsilon": 0.5}, " (eval_epsilon=0.5)"),
        (DOPAMINE.replace(env_wrappers=["ClipReward"]), {}, ""),
        (ATARI, {"protocol": "dopamine", "noop_max": 0}, ", scored but not trained under the dopamine protocol"),
    ],
)
def test_tables_name_the_protocol_only_where_it_held(base, changed, shows):
    write_run("a", base=base, result={"changed_settings": changed})
    assert results("runs").scores["shows"].tolist() == [f"evaluation of the last weights{shows}"]


def test_two_protocols_never_share_a_mean_even_in_a_group():
    write_run("a", 1, DOPAMINE)
    write_run("b", 9, ATARI.replace(protocol="machado"), seed=2)
    assert results(groups={"all": "runs"}).table().query("measure == 'mean return'")["value"].tolist() == [1, 9]


@pytest.mark.parametrize("options", [{"format": "text"}, {"format": "latex"}, {"format": "text", "each_run": True}])
def test_a_score_of_cut_episodes_is_marked(options):
    write_run("a", result={"cut": 3})
    assert "5.0" in re.search(r"(\S+)( n=1, 10 episodes each)?, 3 cut short", results("runs").table(**options))[1]


def test_the_latex_table_has_booktabs_rules_and_its_details_in_a_note():
    for game in ("Pong", "Qbert"):
        for seed in (1, 2):
            write_run(f"{game}{seed}", seed, DOPAMINE, env=game, seed=seed, label="a--b_c")
    lines = results("runs").table("latex").splitlines()
    assert lines[2:6] == [
        r"\toprule",
        r"env & a-{}-b\_c \\",
        r"\midrule",
        r"Pong & 1.50 (1.00 to 2.00) \\",
    ]
    assert "Cells: mean return (worst to best seed)." in lines[9]
    assert "under the dopamine protocol. Seeds: 2, 10 episodes each." in lines[9]


def test_each_env_and_metric_has_a_panel_and_each_method_one_colour():
    write_run("a", base=ATARI, env="Pong", label="first")
    for game in ("Pong", "Breakout"):
        write_run(game, base=ATARI, env=game, label="second")
    figure = results("runs").plot(["entropy", "return"], against="frames")
    assert [axes.get_title() for axes in figure.axes] == ["Breakout", "Pong"] * 2
    assert [axes.get_ylabel()[:7] for axes in figure.axes] == ["entropy"] * 2 + ["trainin"] * 2
    breakout, pong = figure.axes[:2]
    assert breakout.lines[0].get_xdata().tolist() == [40, 80]
    assert breakout.lines[0].get_color() == pong.lines[legend(figure).index("second (1 seed)")].get_color()
    assert (len(figure.legends), figure.get_figwidth()) == (1, 5.5)


def test_one_run_gets_an_overview_unless_metrics_are_named(cli):
    write_run("a")
    assert len(results("runs").plot().axes) == len(METRICS)
    assert cli("plot", "runs", "--metric=entropy", "--metric=clip_fraction", "--output=two.svg").status == 0
    svg = Path("two.svg").read_text()
    assert [label in svg for label in ("entropy", "clip fraction", "explained")] == [True, True, False]
    assert cli("plot", "runs", "--against=frames", "--output=two.svg").status == 2


@pytest.mark.parametrize(
    ("kl", "epsilon", "scales"), [(0.01, 0.5, ["linear", "log", "linear"]), (0, 0, ["linear", "linear"])]
)
def test_the_overview_shows_an_epsilon_above_0_and_a_positive_kl_on_a_log_axis(kl, epsilon, scales):
    folder = write_run("a")
    folder.metrics.path.write_text(f"step,return_mean,policy_kl,epsilon\n10,1,{kl},{epsilon}\n20,2,0,0\n")
    assert [axes.get_yscale() for axes in results("runs").plot().axes] == scales


def test_a_very_negative_explained_variance_does_not_flatten_its_curve():
    write_run("a").metrics.path.write_text("step,explained_variance\n10,-100\n20,0.9\n")
    assert results("runs").plot("explained_variance").axes[0].get_ylim() == (-1, 1.05)


def test_a_figure_fits_a_column_has_no_type_3_fonts_and_shows_in_a_notebook():
    write_run("a", label="A long label " * 20)
    figure = results("runs").plot("return_mean")
    pdf = io.BytesIO()
    figure.savefig(pdf, format="pdf")
    assert (b"/Type3" in pdf.getvalue(), b"/FontFile2" in pdf.getvalue()) == (False, True)
    assert b"/MediaBox [ 0 0 234 " in pdf.getvalue()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert figure.legends[0].get_window_extent().width < figure.bbox.width


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ({"record": {"status": "Finished"}}, "its status cannot be 'Finished'"),
        ({"record": {"task": {"env": None}}}, "env must be text"),
        ({"result": {"episodes": "n/a"}}, "score.json is not valid output"),
    ],
)
def test_an_entry_of_the_wrong_kind_is_named(edits, cause):
    write_run("whole")
    write_run("edited", seed=2, **edits)
    assert cause in results("runs").table("text")


def test_a_log_that_a_spreadsheet_has_sorted_and_saved_reads_the_same():
    write_run("a").metrics.path.write_bytes(b"\xef\xbb\xbfstep,return_mean,\r\n2.00E+01,5,\r\n10,0,\r\n,,\r\n")
    found = results("runs")
    assert found.runs["return"].tolist() == [5]
    assert list(found.metrics) == ["method", "env", "seed", "step", "return_mean"]
    assert found.plot().axes[0].lines[0].get_xydata().tolist() == [[10, 0], [20, 5]]
