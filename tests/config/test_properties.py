"""Whatever we parse gives a value or an InputError, and a config survives being saved."""

import json
import random
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import ppo_mx
from atari import AtariConfig
from helpers import TINY
from ppo_mx import Config, InputError, Schedule
from ppo_mx.analysis.runs import Run
from ppo_mx.cli.parser import parse_settings
from ppo_mx.cli.sweep import parse_seeds
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.metadata import PEER_HINTS, setting_called
from ppo_mx.config.schedules import scheduled_values, value_at
from ppo_mx.config.setting_types import field_types, to_flag
from ppo_mx.config.user_code import UserCode
from ppo_mx.run_folder.folder import RunFolder

FRAGMENTS = [
    *"0123579,,-.:@=()[]{}'\" e_",
    "1e9",
    "1e400",
    "nan",
    "inf",
    "none",
    "true",
    "cosine",
    "a",
    "0.5",
    "²",
    "\n",
    "9" * 40,
]
VALUES = [None, True, -1, 0, 3, 0.5, 1e308, 10**40, "", "x", "1,2", [], [1], [[1]], [0.1, "a"], {}, {"a": None}, [None]]


def text(rng):
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 5)))


def test_flags_give_a_config_that_round_trips():
    rng, names, accepted = random.Random(0), list(field_types(AtariConfig)), 0
    for _ in range(4000):
        name = rng.choice([rng.choice(names), "epsilon", "learning_rate", "env_kwargs"])
        with suppress(InputError):
            config = parse_settings(AtariConfig(), [f"--{name}", *(text(rng) for _ in range(rng.randint(0, 2)))])
            saved = json.loads(json.dumps(Experiment(config).to_data()))
            assert repr(Experiment.from_data(saved, UserCode()).config) == repr(config)
            assert np.isfinite(list(scheduled_values(config, 7).values())).all()
            if name != "label":  # which may be the word none
                assert repr(getattr(config.replace(**{name: to_flag(getattr(config, name))}), name)) == repr(
                    getattr(config, name)
                )
            accepted += 1
    assert accepted > 200


def test_seed_ranges():
    rng, accepted = random.Random(0), 0
    for _ in range(3000):
        with suppress(InputError):
            seeds = parse_seeds([text(rng)])
            assert min(seeds) >= 0 and len(set(seeds)) == len(seeds) <= 10_000
            accepted += 1
    assert accepted > 50


@pytest.mark.parametrize("name", ["config.json", "run.json"])
def test_edited_json(train, name):
    rng, folder, opened = random.Random(0), RunFolder(train()), 0
    original = json.loads((folder.path / name).read_text())
    for _ in range(600):
        data = json.loads(json.dumps(original))
        part = data if name == "config.json" or rng.random() < 0.2 else data["starts"][0]
        part[rng.choice(list(part))] = rng.choice(VALUES)
        (folder.path / name).write_text(json.dumps(data) if rng.random() < 0.9 else text(rng))
        with suppress(InputError):
            Run.read(folder)
            assert isinstance(folder.read_experiment().validated().config, Config)
            opened += 1
    assert opened > 30


def test_edited_tables(train):
    rng, table, opened = random.Random(0), RunFolder(train()).episodes, 0
    original = table.path.read_text()
    for _ in range(500):
        start = rng.randrange(len(original))
        table.path.write_text(original[:start] + text(rng) + original[start + rng.randint(0, 9) :])
        with suppress(InputError):
            kept = [row["step"] for row in table.rows() if row["step"] <= 100]
            table.column("return")
            table.rewind(100)
            assert [row["step"] for row in table.rows()] == kept
            opened += 1
    assert opened > 50


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("1,0,100,cosine", [1, 0.853553, 0.5, 0]),
        ("1,0.01,exponential", [1, 0.01**0.125, 0.01**0.25, 0.1]),
        ("0@0,1@25,0.5@75", [0, 1, 0.75, 0.5]),
    ],
)
def test_schedule_shapes(typed, values):
    schedule = Config(epsilon=typed).epsilon
    assert [value_at(schedule, step, 200) for step in (0, 25, 50, 100)] == pytest.approx(values)
    assert isinstance(schedule, Schedule)


@dataclass(frozen=True, kw_only=True)
class Mine(Config):
    data: Path = Path("a")
    sizes: tuple[int, ...] = (1, 2)


def test_numpy_numbers_paths_and_tuples_work():
    config = parse_settings(Mine(**TINY, learning_rate=np.float32(1e-3)), ["--data=b/c", "--sizes", "3", "4"])
    loaded = ppo_mx.load(ppo_mx.train(config, "run")).config
    assert (loaded.learning_rate, loaded.data, loaded.sizes) == (1e-3, Path("b/c"), (3, 4))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("n_steps", "horizon"),
        ("clip_range_vf", "value_clip_range"),
        ("ent_coef", "entropy_weight"),
        ("vf_coef", "value_weight"),
    ],
)
def test_other_libraries_names_lead_to_ours(theirs, ours):
    with pytest.raises(InputError, match=f"called {ours}"):
        Config(**{theirs: 1})


@pytest.mark.parametrize(
    ("theirs", "hint"),
    [
        ("anneal_lr", "learning_rate takes a schedule"),
        ("clip_vloss", "give it CleanRL's clip_coef"),
        ("vf_coef", "halve CleanRL's"),
        ("normalize", "normalize_observations and scale_rewards"),
        ("eval_freq", "Multiply a callback's value by n_envs"),
    ],
)
def test_a_hint_says_how_their_value_changes(theirs, hint):
    with pytest.raises(InputError, match=hint):
        Config(**{theirs: 1})


@pytest.mark.parametrize("theirs", PEER_HINTS)
def test_each_hint_names_our_setting(theirs):
    ours = setting_called(theirs, Config)
    with pytest.raises(InputError, match=rf"named {theirs}\. .*\b{ours}\b"):
        Config(**{theirs: 1})


@pytest.mark.parametrize("flag", ["--anneal-lr", "--no-anneal-lr"])
def test_the_hint_for_anneal_lr_gives_a_schedule_that_works(flag):
    with pytest.raises(InputError, match=r"--learning-rate takes a schedule.* 2\.5e-4,0"):
        parse_settings(Config(), [flag])
    assert parse_settings(Config(), ["--learning-rate", "2.5e-4,0"]).learning_rate == Schedule(2.5e-4, 0)
