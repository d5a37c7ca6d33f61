import functools
import json

import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import ppo_mx
from frozen_presets.cartpole import config as cartpole
from helpers import TINY_FLAGS, assert_same_run, collect, collecting, column, needs_python_3_11, stop_at, tiny
from ppo_mx import errors
from ppo_mx.envs.make import time_limit
from ppo_mx.run_folder.folder import RunFolder
from toy_envs import Counter, vector_of_timed


def timed(mode, **settings):
    keys = {"info_keys": "time", "step_info_keys": "time", "action_masks": True, "memory": "gru", "memory_size": 2}
    return {"env_factory": vector_of_timed, "env_kwargs": {"mode": mode.value}, **keys, **settings}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_step_that_only_resets_is_no_sample_and_a_time_limit_bootstraps(cli, train, mode):
    def hook(rollout, predict):
        valid = rollout.valid[:, 0]
        assert valid.tolist() == [mode != AutoresetMode.NEXT_STEP or time % 4 != 3 for time in range(12)]
        times = np.arange(valid.sum()) % 3
        for seen in (rollout.observations[..., 0], rollout.times, rollout.next_observations[..., 0] - 1):
            assert seen[valid, 0].tolist() == times.tolist()
        assert (rollout.info["time"][valid, 0] - 1).tolist() == times.tolist()
        assert rollout.ended[valid, 0].tolist() == (times == 2).tolist()
        assert not rollout.terminated.any()
        assert not rollout.states[valid, 0][times == 0].any()
        following = predict(rollout.next_observations, rollout.next_states).values
        assert rollout.next_values[valid] == pytest.approx(following[valid], abs=1e-5)

    run = train(rollout_hook=hook, total_steps=1, horizon=12, **timed(mode))
    assert column(run, "step") == [18 if mode == AutoresetMode.NEXT_STEP else 24]
    assert {tuple(column(run, name, "episodes")[:6]) for name in ("return", "length", "time")} == {(3,) * 6}
    for cap, length in ((9, 3), (2, 2)):
        score = ppo_mx.evaluate(run, episodes=3, max_steps=cap)
        assert (score["lengths"], score["returns"], score["capped"]) == ([length] * 6, [length] * 6, 6)
        assert score["cut"] == 6 * (cap == 2)
    assert cli("record", run, "--output=play.gif", "--episodes=2").status == 0


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"workers": 2}, {"env_workers": 2}], ids=str)
def test_workers_share_a_vector_env_and_a_resume_says_that_episodes_begin_afresh(train, settings):
    run = train(**timed(AutoresetMode.NEXT_STEP, num_envs=3, total_steps=36, **settings))
    assert "a vector env cannot be replayed" in RunFolder(ppo_mx.resume(run, total_steps=72)).starts()[-1]["doubts"][0]
    assert column(run, "length", "episodes") == [3] * 24


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gymnasium", pytest.param("envpool", marks=needs_python_3_11)])
def test_cartpole_is_learned_by_its_id(cli, kind):
    run = ppo_mx.train(cartpole.replace(vector_env=kind, total_steps=35_000, eval_interval=0), "run", quiet=True)
    assert column(run, "return", "episodes") == column(run, "length", "episodes")
    assert ppo_mx.evaluate(run, episodes=13)["mean_return"] > 150
    assert ppo_mx.evaluate(run, episodes=3, vector_env="none")["mean_return"] > 150
    score = ppo_mx.evaluate(run, episodes=13, max_steps=7)
    assert (score["lengths"], score["capped"]) == ([7] * 13, 13)
    assert cli("record", run, "--output=play.gif", "--max-steps=3").status == 0


def pool(num_envs):
    import envpool

    return gym.wrappers.vector.RecordEpisodeStatistics(envpool.make("Pendulum-v1", "gymnasium", num_envs=num_envs))


@needs_python_3_11
def test_the_runs_seed_reaches_a_pool_from_a_factory(train):
    def first_observations(seed):
        with collecting(tiny(env_factory=pool, seed=seed)) as (collector, _):
            return collect(collector).inputs["observations"][0].tolist()

    assert first_observations(1) == first_observations(1) != first_observations(2)
    assert_same_run(train("once", env_factory=pool), train("again", env_factory=pool))


def test_a_vector_of_a_fixed_size_is_evaluated_as_it_is(train):
    run = train(env_factory=lambda: gym.make_vec("CartPole-v1", 2), callbacks=stop_at(1))
    assert [len(ppo_mx.evaluate(run, episodes=count)["returns"]) for count in (1, 5)] == [2, 6]


def test_ale_pys_own_vector_env_gives_the_raw_score_and_the_learner_its_sign():
    def games(num_envs):
        return AtariVectorEnv("ms_pacman", num_envs, img_height=36, img_width=36, max_num_frames_per_episode=500)

    with collecting(tiny(env_factory=games, num_envs=1, horizon=130, hidden_sizes=4)) as (collector, _):
        rollout = collect(collector)
    (episode,) = rollout.episodes
    assert episode.score == 10 * rollout.rewards[: episode.time + 1].sum() > 0


class TwoRewards(gym.vector.VectorWrapper):
    def step(self, actions):
        observations, rewards, *rest = self.env.step(actions)
        return observations, np.stack([rewards, rewards], axis=1), *rest


def wrapped(wrapper, *arguments):
    return {"env_factory": lambda num_envs: wrapper(SyncVectorEnv([Counter] * num_envs), *arguments)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_factory": lambda: SyncVectorEnv([Counter] * 3)}, "holds 3 envs, and this process needs 2"),
        (wrapped(gym.wrappers.vector.NormalizeReward), "Use --scale-rewards"),
        (wrapped(gym.wrappers.vector.NormalizeObservation), "Use --normalize-observations"),
        (wrapped(gym.wrappers.vector.ClipReward, 0, 0.5), "hides the raw score"),
        (wrapped(gym.wrappers.vector.DictInfoToList), "Remove the DictInfoToList wrapper"),
        ({"env_factory": lambda num_envs: AtariVectorEnv("pong", num_envs, episodic_life=True)}, "each lost life"),
        ({"vector_env": "gymnasium", "env": "ALE/Pong-v5", "env_kwargs": {"life_loss_info": True}}, "each lost life"),
        ({"env": "PongNoFrameskip-v4", "env_wrappers": "AtariPreprocessing(terminal_on_life_loss=True)"}, "lost life"),
        (wrapped(TwoRewards), "must be a single number"),
        (wrapped(lambda env: env) | {"paths": 2}, "paths needs non-vector envs"),
        (
            {
                "env_factory": lambda num_envs: gym.make_vec(
                    "Acrobot-v1", num_envs, wrappers=[gym.wrappers.NormalizeReward]
                )
            },
            "Use --scale-rewards",
        ),
        pytest.param(
            {"vector_env": "envpool", "env": "CartPol-v1"},
            "EnvPool has no env 'CartPol-v1'. Did you mean CartPole-v1",
            marks=needs_python_3_11,
        ),
        pytest.param(
            {"vector_env": "envpool", "env_kwargs": {"wind": 1}},
            "does not take these env_kwargs",
            marks=needs_python_3_11,
        ),
        pytest.param(
            {"vector_env": "envpool", "env": "Pong-v5", "env_kwargs": {"reward_clip": True}},
            "hides the raw score",
            marks=needs_python_3_11,
        ),
        ({"vector_env": "gymnasium", "env": "Acrobot-v1"}, "no vector entry point"),
        (
            {"vector_env": "gymnasium", "env_wrappers": "TimeLimit(max_episode_steps=5)"},
            "is for a single Gymnasium env",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(train, tmp_path, settings, message):
    with pytest.raises(ppo_mx.InputError, match=message):
        train(**settings)
    assert not (tmp_path / "run").exists()


def test_a_missing_envpool_is_named(cli, monkeypatch):
    monkeypatch.setitem(errors.EXTRAS, "envpool", ["not_installed"])
    assert "pip install '.[envpool]'" in cli("train", "discrete", *TINY_FLAGS, "--vector-env=envpool").err


def test_the_protocol_names_the_engine(cli, train):
    score = json.loads(cli("evaluate", train(), "--set", "vector_env=gymnasium", "--json").out)
    assert score["origin"]["protocol"]["vector_env"] == "gymnasium"


class Task(Counter):
    def __init__(self, index):
        self.index = index

    def pay(self, action):
        return 2.5 * self.index


def tasks(num_envs):
    return SyncVectorEnv([functools.partial(Task, index) for index in range(num_envs)])


def four_tasks():
    return tasks(4)


def time_limits(num_envs):
    """Gymnasium's own envs, which remember nothing, with returns of 1, 3, 5 and 7."""
    limits = range(1, 2 * num_envs, 2)
    return SyncVectorEnv([functools.partial(gym.make, "CartPole-v1", max_episode_steps=limit) for limit in limits])


@pytest.mark.parametrize(("factory", "mean"), [(tasks, 15), (four_tasks, 15), (time_limits, 4)])
def test_every_env_of_a_vector_counts_equally_in_a_score(train, factory, mean):
    run = train(env_factory=factory, num_envs=4, total_steps=1, eval_interval=1)
    assert column(run, "mean_return", "evaluations") == [mean]
    assert [ppo_mx.evaluate(run, episodes=count)["mean_return"] for count in (1, 10)] == [mean, mean]


class Longer(Task):
    @property
    def length(self):
        return 1 + self.index


@pytest.mark.parametrize("mode", AutoresetMode)
def test_an_env_that_has_played_its_episodes_waits_for_the_others(train, mode):
    def factory():
        return SyncVectorEnv([functools.partial(Longer, index) for index in (0, 3)], autoreset_mode=mode)

    assert ppo_mx.evaluate(train(env_factory=factory, total_steps=1), episodes=2)["lengths"] == [1, 1, 4, 4]


@pytest.mark.slow
@needs_python_3_11
def test_a_pools_stand_in_bounds_fit_gymnasiums_own(train):
    run = train(env="LunarLander-v3", vector_env="envpool", total_steps=1)
    assert ppo_mx.evaluate(run, episodes=1, vector_env="none", max_steps=5)["lengths"] == [5]


def test_an_ale_vector_env_from_outside_the_factory_is_refused(train):
    games = AtariVectorEnv("pong", 1)
    with pytest.raises(ppo_mx.InputError, match="inside env_factory"):
        train(env_factory=lambda: games)


def test_ale_pys_frame_limit_is_a_time_limit():
    assert time_limit(gym.make("ALE/Pong-v5")) == 108_000
