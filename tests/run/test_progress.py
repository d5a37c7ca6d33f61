"""What a run shows: its progress, the published runs beside it, and the notes of a sick run."""

import dataclasses
import json
import re
import sys

import pytest

import ppo_mx
from benchmarks import publish
from helpers import ROOT, TINY_FLAGS, tiny
from ppo_mx import Config, Schedule
from ppo_mx.config.experiment import Experiment, base_config
from ppo_mx.run import health, published
from ppo_mx.run.planning import plan_run
from ppo_mx.run.progress import ProgressReport
from ppo_mx.run.published import Curve, published_curves
from ppo_mx.run_folder.folder import RunFolder

METRICS = {
    "step": 400,
    "steps_per_second": 100,
    "return_mean": 31.0,
    "entropy": 0.6931,
    "policy_kl": 0.0123,
    "approx_kl": 0.0001,
    "clip_fraction": 0.07,
    "explained_variance": 0.5,
}
CURVES = [Curve([0, 1000], [0, 100]), Curve([200, 600], [10, 30]), Curve([0, 300], [0, 999])]


def test_the_speed_and_the_time_left_count_a_slow_iteration_in_full(capsys):
    """Three iterations of 100 steps take a second each and the fourth takes five, which makes 400 steps in 8 s."""
    progress = ProgressReport(Config(total_steps=1000), [], quiet=False)
    for step, speed in [(100, 100), (200, 100), (300, 100), (400, 20)]:
        progress.show({"step": step, "steps_per_second": speed, "return_mean": None}, logged=step == 400)
    assert capsys.readouterr().err == "step 400/1,000  return -  50 steps/s  0:00:12 left\n"


def test_a_line_has_the_diagnostics_and_the_runs_that_cover_its_step(capsys):
    ProgressReport(Config(total_steps=1000), CURVES, quiet=False).show(METRICS, logged=True)
    assert capsys.readouterr().err == (
        "step 400/1,000  return 31.0 (2 published runs: 20.0 to 40.0)  "
        "entropy 0.693  KL 0.012  clipped 7%  explained variance 0.50  100 steps/s  0:00:06 left\n"
    )


def test_the_live_view_fits_80_columns(capsys, monkeypatch):
    for name, value in {"COLUMNS": "80", "TERM": "xterm", "FORCE_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    progress = ProgressReport(Config(total_steps=200_000_000), [], quiet=False)
    progress.show(METRICS | {"step": 100_000_000, "steps_per_second": 10_000}, logged=False)
    progress.close()
    lines = re.sub(r"\x1b\[[?\d;]*\w", "", capsys.readouterr().err).splitlines()
    assert lines[-3].rstrip().endswith(" step 100,000,000/200,000,000  10,000 steps/s  2:46:40 left")
    assert lines[-2:] == ["return 31.0", "entropy 0.693  KL 0.012  clipped 7%  explained variance 0.50"]


# Published runs


@pytest.fixture
def publish_run(train, tmp_path, monkeypatch):
    """Train a tiny run, and make it the only published one."""

    def call(**settings):
        entries = publish.gather([RunFolder(train("published", **settings))])
        (tmp_path / "published.json").write_text(json.dumps(entries))
        monkeypatch.setattr(published, "CURVES_FILE", tmp_path / "published.json")

    return call


def count_published(config):
    plan = plan_run(Experiment(config))
    return len(published_curves(dataclasses.replace(plan.record, library="newer"), plan.experiment.config))


def test_published_runs_are_those_that_train_alike(publish_run):
    publish_run()
    for settings in [{"seed": 7}, {"label": "x"}, {"eval_deterministic": False}, {"threads": 2}, {"total_steps": 64}]:
        assert count_published(tiny(**settings)) == 1, settings
    for settings in [{"gamma": 0.9}, {"env": "Acrobot-v1"}, {"env_kwargs": {"sutton_barto_reward": True}}]:
        assert count_published(tiny(**settings)) == 0, settings


def test_the_end_counts_where_it_stretches_a_schedule(publish_run, capsys):
    config = tiny(learning_rate=Schedule(1e-3, 1e-4))
    publish_run(learning_rate=config.learning_rate)
    short = ppo_mx.train(config.replace(total_steps=64), "short")
    ppo_mx.resume(short, total_steps=128)
    assert "published run" not in capsys.readouterr().err
    ppo_mx.train(config, "same")
    assert re.search(r"step 128/128  return (\S+) \(1 published run: \1\)", capsys.readouterr().err)


def test_every_kept_run_is_published():
    """If this fails, run `python -m benchmarks.publish`."""
    counts = {}
    for run in publish.kept_runs():
        record = run.read_record().with_facts({"code": {}, "data": {}})  # The oldest folders do not say.
        counts[run.path.name] = len(published_curves(record, base_config(run.read_settings())))
    assert min(counts.values()) > 0, counts
    assert (counts["cartpole"], counts["breakout"], counts["pong"]) == (10, 3, 2)


# Sick runs


def notes_of(metric, values, total_steps=1000, has_discrete_actions=True):
    check = health.HealthCheck(total_steps, has_discrete_actions)
    return [note for step, value in enumerate(values, 1) for note in check.notes({"step": step, metric: value})]


@pytest.mark.parametrize(("metric", "well", "sick"), [("value_std", 0.1, 0), ("policy_kl", 0.1, 3), ("entropy", 1, 0)])
def test_a_symptom_is_named_once_and_only_if_it_lasts(metric, well, sick):
    assert notes_of(metric, [sick, sick, well, well, well] * 4) == []
    (note,) = notes_of(metric, [well] * 5 + [sick] * 20)
    assert re.fullmatch(rf"Warning at step 8: .*\({metric} is {sick}, .*learning_rate.*", note)


def test_one_update_that_wrecks_a_discrete_policy_is_named():
    (note,) = notes_of("policy_kl", [0.01, 7.3, 0.01, 6.2])
    assert note.startswith("Warning at step 2: one update")
    assert notes_of("policy_kl", [0.01, 7.3, 0.01], has_discrete_actions=False) == []


def test_a_line_shows_an_epsilon_above_zero(capsys):
    ProgressReport(Config(total_steps=1000), [], quiet=False).show(METRICS | {"epsilon": 0.987}, logged=True)
    assert "return 31.0  epsilon 0.99  entropy" in capsys.readouterr().err


def test_a_long_evaluation_within_a_run_says_that_it_is_going_on(cli, monkeypatch):
    monkeypatch.setattr("ppo_mx.run.progress.EVALUATION_NOTE_SECONDS", 0)
    assert (
        "Evaluating: 0/1 episodes"
        in cli("train", "discrete", *TINY_FLAGS, "--eval-interval=999", "--eval-episodes=1").err
    )


def test_low_entropy_is_healthy_late_in_a_run_and_in_a_density():
    assert notes_of("entropy", [1] * 20 + [0] * 80, total_steps=100) == []
    assert notes_of("entropy", [-1] * 20, has_discrete_actions=False) == []


def test_no_kept_run_is_sick():
    for run in publish.kept_runs():
        check = health.HealthCheck(run.read_settings()["total_steps"], has_discrete_actions=True)
        assert [note for row in run.metrics.rows() for note in check.notes(row)] == []


def test_a_dead_network_is_named_while_epsilon_hides_it(cli):
    flags = ["--total-steps=384", "--activation=relu", "--hidden-sizes=4,4,4", "--learning-rate=10", "--epsilon=0.99"]
    outcome = cli("train", "discrete", *TINY_FLAGS, *flags)
    assert outcome.status == 0
    assert outcome.err.count("the network gives every observation the same value") == 1
    assert health.GUIDE in outcome.err


def test_the_manual_states_each_threshold():
    page = (ROOT / health.GUIDE).read_text()
    for symptom in (health.DEAD_NETWORK, health.LARGE_UPDATES, health.WRECKING_UPDATE, health.COLLAPSED_ENTROPY):
        assert f"`{symptom.metric}` {symptom.side} {symptom.threshold:g}" in page
