import csv
import json
from pathlib import Path

import numpy as np
import pytest

from atari import AtariConfig
from atari.scores import reference_scores
from ppo_mx.analysis import formats, statistics
from ppo_mx.config.experiment import Experiment
from ppo_mx.run_folder.folder import RunFolder


def write_run(name, score, capped=0, **settings):
    folder, experiment = RunFolder(Path("runs", name)), Experiment(AtariConfig(**settings)._settled())
    folder.path.mkdir(parents=True)
    folder.write_experiment(experiment.to_data(), experiment.code)
    folder.metrics.path.write_text(f"step,return_mean\n10,0\n20,{score}\n")
    details = {"mean_return": score, "step": 20, "episodes": 100, "capped": capped}
    (folder.path / "score.json").write_text(json.dumps(details))


def numbers(cli):
    rows = csv.DictReader(cli("report", "runs", "--format=csv").out.splitlines())
    return {(row["measure"], row["env"], row["method"]): float(row["value"]) for row in rows}


def test_statistics_by_hand():
    ours, theirs = [np.array([1.0, 2, 3, 100]), np.array([0.0, 4, 5, 6])], [np.array([2.0, 2]), np.array([9.0])]
    assert statistics.pooled_interquartile_mean(ours) == 3.5
    assert statistics.probability_of_improvement(ours, theirs) == (0.625 + 0) / 2
    assert statistics.performance_profile(ours, np.array([-1, 3, 100])).tolist() == [1, 0.5, 0]


def test_the_bootstrap_keeps_each_env():
    assert statistics.stratified_interval(statistics.pooled_interquartile_mean, [np.zeros(2), np.full(2, 8.0)]) == (
        4,
        4,
    )
    assert statistics.stratified_interval(statistics.pooled_interquartile_mean, [np.array([0.0, 2])]) == (0, 2)


def test_atari_5_of_published_scores(cli):
    scores = {"battle_zone": 21_270, "ALE/DoubleDunk-v5": -2.4, "NameThisGame": 5993, "Phoenix": 7940, "Q*bert": 15_094}
    for number, (game, score) in enumerate(scores.items()):
        write_run(str(number), score, env=game, sticky_actions=0.25)
    assert numbers(cli)["Atari-5, percent", "", "ppo"] == pytest.approx(68.8, abs=0.05)
    assert len(reference_scores()) == 57


@pytest.mark.parametrize(("capped", "warned"), [(50, False), (51, True)])
def test_an_atari_5_score_that_rests_on_capped_games_is_flagged(cli, capped, warned):
    for game in statistics.ATARI_5:
        write_run(game, 0, capped={"DoubleDunk": capped, "Qbert": 3}.get(game, 0), env=game)
    notes = cli("report", "runs").err
    assert f"a time limit ended episodes of ppo on DoubleDunk ({capped}), Qbert (3)." in notes
    assert ("most games of ppo on DoubleDunk ran to the time limit" in notes) == warned


def test_methods_are_compared_and_gaps_are_named(cli):
    for seed, (ours, theirs) in enumerate([(30.5, 1.7), (59.3, 40)]):
        write_run(f"a{seed}", ours, seed=seed, label="=new")
        write_run(f"b{seed}", theirs, seed=seed, label="old", sticky_actions=0.25)
    write_run("pong", 14.6, env="Pong", label="=new", gamma=0.9)
    found = numbers(cli)
    assert found["interquartile mean of the human-normalised score", "", "'=new"] == pytest.approx(1.5)
    assert found["probability of beating old", "", "'=new"] == 0.75
    outcome = cli("report", "runs", "--plots=plots")
    for warning in ("differ in sticky_actions: 0, 0.25", "old has no run on Pong", "too few seeds"):
        assert warning in outcome.err
    assert "44.90 [30.50, 59.30] n=2" in outcome.out
    assert sorted(path.name for path in Path("plots").iterdir()) == ["curves.png", "profile.png"]


def test_repeats_of_a_seed_are_not_seeds(cli):
    for name in "abc":
        write_run(name, 5)
    assert {method for _, _, method in numbers(cli)} == {"ppo [a]", "ppo [b]", "ppo [c]"}


@pytest.mark.parametrize(
    ("write", "label", "written"),
    [
        (formats.as_csv, "=1+1", "'=1+1,-2"),
        (formats.as_markdown, "a|b <i> *c* [d](e) _f g_h", r"| a\|b \<i\> \*c\* [d\](e) \_f g_h | -2 |"),
        (formats.as_latex, r"[a] \b 5% x_y & $^", r"{[}a] \textbackslash{}b 5\% x\_y \& \$\textasciicircum{} & -2 \\"),
        (formats.as_text, "a\n\x1b[b", "a  [b   -2"),
    ],
)
def test_labels_stay_text(write, label, written):
    assert written in write([["label", "score"], [label, -2]]).splitlines()
