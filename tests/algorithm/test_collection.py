import gymnasium as gym
import numpy as np
import pytest

import ppo_mx
from helpers import assert_same_run, collect, collecting, column, tiny, toy
from ppo_mx import seeds
from toy_envs import Counter


def counters(num_envs):
    if not num_envs:
        return Counter()
    return gym.vector.SyncVectorEnv([Counter] * num_envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)


@pytest.mark.parametrize(
    "settings",
    [{}, {"env_workers": 2}, {"env_factory": counters}, {"env": toy("ReusedArray")}],
    ids=["local", "workers", "native", "reused array"],
)
def test_no_sample_spans_two_episodes_and_none_is_lost(settings):
    with collecting(tiny(**{"env": toy("Counter"), "num_envs": 3, "horizon": 5} | settings)) as (collector, _):
        seen = np.concatenate([collect(collector).inputs["observations"].copy() for _ in range(2)])
    assert seen[..., 0].T.tolist() == [[0, 1, 2, 3, 0, 1, 2, 3, 0, 1]] * 3


@pytest.mark.parametrize("settings", [{}, {"paths": 5}])
def test_env_workers_change_nothing(train, settings):
    assert_same_run(train("here", num_envs=3, **settings), train("there", num_envs=3, env_workers=2, **settings))


def test_whole_episodes_do_not_favour_short_ones(train):
    run = train(env=toy("ShortOrLong"), paths=200, num_envs=64, total_steps=1, minibatch_size=1000)
    lengths = column(run, "length", "episodes")
    assert len(lengths) == 200
    assert column(run, "step") == [sum(lengths)]
    assert lengths.count(20) == pytest.approx(100, abs=20)


def test_a_path_is_cut_at_its_limit_and_bootstraps():
    with collecting(tiny(env=toy("Endless"), paths=3, max_path_length=4)) as (collector, _):
        rollout = collect(collector)
    assert rollout.valid.sum(axis=0).tolist() == [8, 4]
    assert not rollout.terminated.any()
    assert {key: last["observations"][0] for key, last in rollout.successors.items()} == {
        (3, 0): 4,
        (3, 1): 4,
        (7, 0): 4,
    }


def test_no_env_seed_is_shared():
    keys = [(seed, stream, *position) for seed in (1, 2) for stream in seeds.Stream for position in np.ndindex(8, 20)]
    assert len({seeds.integer_seed(*key) for key in keys}) == len(keys)


def test_the_seeds_of_saved_runs_stay():
    assert [seeds.integer_seed(1, seeds.Stream(stream), 2, 3) for stream in range(4)] == [
        760074092,
        1791180609,
        2026042590,
        392355275,
    ]
    assert seeds.generator(1, seeds.Stream.TRAINING, 256, 0).integers(10**6) == 220557


def test_a_factory_must_build_a_new_env_each_time(train):
    env = Counter()
    with pytest.raises(ppo_mx.InputError, match="same env twice"):
        train(env_factory=lambda: env)


def test_watching_changes_nothing(train, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    assert_same_run(train("watched", watch=True, total_steps=32), train(total_steps=32))
