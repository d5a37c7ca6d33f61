import csv
import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from atari import AtariConfig
from atari.config import reference_scores
from ppo_mx import Config
from ppo_mx.analysis import formats, statistics
from ppo_mx.config.experiment import Experiment


def write_run(name, score, capped=0, kind=AtariConfig, changed=None, **settings):
    """Write a run of format 3, with a score as the first releases wrote it."""
    path = Path("runs", name)
    path.mkdir(parents=True)
    config = kind(**{"total_steps": 20} | settings)._validated()
    (path / "config.json").write_text(json.dumps({"format": 3} | Experiment(config).to_data()))
    (path / "run.json").write_text('{"starts": []}')
    (path / "metrics.csv").write_text(f"step,episodes,return_mean\n10,5,0\n20,10,{score}\n")
    details = {"mean_return": score, "step": 20, "episodes": 100, "capped": capped, "changed_settings": changed or {}}
    (path / "score.json").write_text(json.dumps(details))
    return path


def rows(cli, *flags):
    return list(csv.DictReader(cli("report", "runs", *flags, "--format=csv").out.splitlines()))


def numbers(cli, *flags):
    return {
        (row["measure"], row["env"], row["method"]): float(row["value"]) for row in rows(cli, *flags) if row["value"]
    }


def means(cli):
    return sorted((float(row["value"]), int(row["seeds"])) for row in rows(cli) if row["measure"] == "mean return")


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


@pytest.mark.parametrize(("capped", "stalled"), [(50, "DoubleDunk"), (51, "DoubleDunk and Qbert")])
def test_the_skill_counts_stalling_as_random_play(cli, capped, stalled):
    for game, score in zip(statistics.ATARI_5, (58_400, -1.44, 5979.1, 18_388.8, 8677.5), strict=True):
        write_run(game, score, capped={"DoubleDunk": 100, "Qbert": capped}.get(game, 0), env=game)
    found = numbers(cli)
    assert found["Atari-5, percent", "", "ppo"] == pytest.approx(111.8, abs=0.05)
    skill = found[f"Skill: Atari-5 with {stalled} as random play", "", "ppo"]
    assert skill == pytest.approx(70.7 if capped == 50 else 71.7 / 65.05**0.080485 - 1, abs=0.1)


def test_a_note_counts_the_capped_episodes_of_all_seeds(cli):
    write_run("first", 10, capped=3, seed=1)
    write_run("second", 10, capped=4, seed=2)
    assert "A time limit ended episodes of ppo on Breakout (7 of 200)." in cli("report", "runs").err


def test_the_skill_needs_no_run_of_double_dunk(cli):
    for game, score in {"BattleZone": 58_400, "NameThisGame": 5979.1, "Phoenix": 18_388.8, "Qbert": 8677.5}.items():
        write_run(game, score, env=game)
    found = numbers(cli)
    assert found["Skill: Atari-5 with DoubleDunk as random play", "", "ppo"] == pytest.approx(70.7, abs=0.1)
    assert ("Atari-5, percent", "", "ppo") not in found


def test_atari_3_val_of_a_human(cli):
    for game in statistics.ATARI_3_VAL:
        write_run(game, reference_scores()[game][1], env=game)
    assert numbers(cli)["Atari-3-Val, percent", "", "ppo"] == pytest.approx(101**0.950509 - 1)


def test_methods_are_compared_on_what_they_share(cli):
    for seed, (ours, theirs) in enumerate([(30.5, 1.7), (59.3, 40)]):
        write_run(f"a{seed}", ours, seed=seed, label="=new")
        write_run(f"deep/down/in/here/b{seed}", theirs, seed=seed, label="old")
    write_run("pong", 14.6, env="Pong", label="=new", gamma=0.9)
    found = numbers(cli)
    assert found["interquartile mean of the human-normalised score", "", "'=new"] == pytest.approx(4 / 3)
    assert found["probability of beating old", "", "'=new"] == 0.75
    outcome = cli("report", "runs", "--plots=plots")
    assert "44.90 (30.50 to 59.30) n=2, 100 episodes each" in outcome.out
    assert "evaluation of the last weights, on Breakout, Pong" in outcome.out
    assert outcome.out.splitlines()[0].split()[-2:] == ["=new", "old"]
    assert sorted(path.name for path in Path("plots").iterdir()) == ["curves.png", "profile.png"]


def test_repeats_of_a_seed_are_not_seeds(cli):
    for name in "abc":
        write_run(name, 5)
    assert means(cli) == [(5, 1)]
    assert cli("report", "runs").out.count("repeats seed 1 of") == 2


@pytest.mark.parametrize(
    ("seeds", "heading", "cell"),
    [(1, "", "0.00 n=1"), (2, " (worst to best seed)", "5.00 (0.00 to 10.00) n=2"), (5, " [95% interval]", "20.00 [")],
)
def test_the_heading_says_what_the_spread_is(cli, seeds, heading, cell):
    for seed in range(seeds):
        write_run(str(seed), 10 * seed, kind=Config, seed=seed)
    header, _, row = cli("report", "runs", "--format=markdown").out.splitlines()[:3]
    assert header == f"| env | method | mean return{heading} | shows |"
    assert row.startswith(f"| CartPole-v1 | ppo | {cell}")


def test_a_group_pools_what_it_is_given_and_notes_what_differs(cli):
    write_run("a", 10, kind=Config, gamma=0.5)
    write_run("b", 20, kind=Config, seed=2, env_kwargs={"sutton_barto_reward": True})
    write_run("c", 90, kind=Config, seed=3)
    assert means(cli) == [(10, 1), (20, 1), (90, 1)]
    assert "Runs that differ in env_kwargs, gamma are shown as separate methods." in cli("report", "runs").err
    group = ["--group", "=mine", "runs/a", "runs/b"]
    found = {row["method"]: (row["value"], row["seeds"]) for row in rows(cli, *group) if row["seeds"]}
    assert found == {"'=mine": ("15.0", "2"), "ppo": ("90.0", "1")}
    assert "=mine pools runs that differ in env_kwargs, gamma." in cli("report", *group).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--group runs", "a name and then paths"), ("--group a runs --group b runs", "in two groups"), ("", "at least")],
)
def test_a_wrong_group_is_refused(cli, flags, message):
    write_run("a", 10, kind=Config)
    outcome = cli("report", *flags.split())
    assert (outcome.status, message in outcome.err) == (2, True)


def test_a_report_of_an_old_study_shows_only_the_fresh_seeds(cli):
    write_run("trial-0000", 500, kind=Config, seed=1_000_000)
    write_run("final-0000-seed2000000", 20, kind=Config, seed=2_000_000)
    Path("runs/study.journal").touch()
    assert means(cli) == [(20, 1)]
    assert "selection runs (1)" in cli("plot", "runs", "--output=all.png").err
    assert cli("plot", "runs/trial-0000", "--output=trial.png").status == 0


def test_a_score_on_another_env_is_no_seed_of_that_env(cli):
    write_run("native", 20, env="Pong")
    write_run("visitor", -21, seed=2, changed={"env": "Pong"})
    write_run("other visitor", -19, env="Qbert", seed=3, changed={"env": "Pong"})
    assert means(cli) == [(-21, 1), (-19, 1), (20, 1)]


@pytest.mark.parametrize("target", [None, 400])
@pytest.mark.parametrize("form", ["text", "csv", "markdown", "latex"])
def test_an_unfinished_run_is_named_and_left_out(cli, form, target):
    settings = {"kind": Config, "total_steps": 60 if target else 20, "target_return": target}
    write_run("whole", 500, **settings)
    cut = write_run("cut", 62, seed=2, **settings)
    (cut / "metrics.csv").write_text("step,episodes,return_mean\n10,20,62\n")
    assert means(cli) == [(500, 1)]
    assert "cut is unfinished, at step 10" in cli("report", "runs", "--format", form).out


@pytest.mark.parametrize(
    "changed", [{"eval_max_steps": 5}, {"eval_deterministic": True}, {"env": "Pong"}, {"sticky_actions": 0.25}], ids=str
)
def test_different_protocols_never_share_a_mean(cli, changed):
    for seed, score in enumerate((60, 62, 675)):
        write_run(str(seed), score, seed=seed, changed=changed if score == 675 else {"eval_episodes": seed + 1})
    assert means(cli) == [(61, 2), (675, 1)]


@pytest.mark.parametrize("name", ["sticky_actions", "fire_on_reset", "fresh_start_on_life_loss"])
def test_nor_an_aggregate(cli, name):
    write_run("pong", 14.6, env="Pong", label="mine", **{name: 1})
    write_run("breakout", 1.7, label="mine", **{name: 0})
    assert sorted(float(row["value"]) for row in rows(cli) if "interquartile" in row["measure"]) == pytest.approx(
        [0, 1]
    )


def test_a_game_with_no_human_score_is_named_and_left_out(cli):
    for game, score in {"MsPacman": (307.3 + 6951.6) / 2, "Pong": 14.6, "Pooyan": 3000}.items():
        write_run(game, score, env=game)
    assert numbers(cli)["interquartile mean of the human-normalised score", "", "ppo"] == pytest.approx(0.75)
    assert "Pooyan is not in the interquartile mean" in cli("report", "runs").out


def test_a_methods_numbers_do_not_depend_on_its_rivals(cli):
    flags = "--reference", "CartPole-v1=0:500", "Acrobot-v1=-500:0"
    write_run("a", 250, kind=Config, label="mine")
    write_run("b", -100, kind=Config, label="mine", env="Acrobot-v1")
    alone = numbers(cli, *flags)
    assert alone["interquartile mean of the normalised score", "", "mine"] == pytest.approx(0.65)
    for number in range(3):
        write_run(f"rival{number}", 900 * number, kind=Config, label=f"rival {number}")
    together = numbers(cli, *flags, "--baseline=rival 1")
    assert alone.items() <= together.items()
    assert [measure for measure, _, _ in together if "beating" in measure] == ["probability of beating rival 1"] * 3


@pytest.mark.parametrize(
    ("seeds", "with_interval"), [(3, set()), (5, {"mean return", "interquartile mean of the score"})]
)
def test_no_interval_that_the_data_cannot_carry(cli, seeds, with_interval):
    for seed, label in itertools.product(range(seeds), "ab"):
        write_run(f"{label}{seed}", seed + 100 * (label == "a"), kind=Config, seed=seed, label=label)
    assert {row["measure"] for row in rows(cli) if row["low"]} == with_interval


def test_files_that_were_edited_are_read_or_refused(cli):
    run = write_run("run", float("nan"), kind=Config)
    assert "finite number as its mean_return" in cli("report", "runs").err
    (run / "score.json").unlink()
    (run / "evaluations.csv").write_text("step, mean_return, episodes\n20, 43.3, 10\n10, 9, 10\n")
    assert means(cli) == [(43.3, 1)]
    for text in ("step,mean_return\n20,nan\n", "step,Mean Return\n20,43.3\n", "step;mean_return\n20;43,3\n"):
        (run / "evaluations.csv").write_text(text)
        assert cli("report", "runs").status == 2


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
    assert written in write(pd.DataFrame({"label": [label], "score": [-2]})).splitlines()
