"""The real emulator."""

import json
import os
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest

import ppo_mx
from atari import AtariConfig, make_env, native, wrappers
from atari.games import find_game
from atari.rules import learner_signals, unwrap_reward
from command import PPO_MX
from helpers import TINY_FLAGS, collect, collecting, column, run_process


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"env": "Pong", "frame_height": 78, "frame_width": 60, "crop": (12, 6, 0, 0)},
        {"env": "MsPacman", "grayscale": False, "frame_stack": 2, "frame_skip": 3, "max_pool": False},
        {"fresh_start_on_life_loss": True},
        {"fresh_start_on_life_loss": True, "grayscale": False, "frame_stack": 3, "crop": (12, 6, 0, 0)},
    ],
    ids=str,
)
def test_both_back_ends_give_the_same_frames_and_rewards(settings):
    config = AtariConfig(noop_max=0, **settings)
    with closing(make_env(config)) as ours, closing(make_env(config, num_envs=1)) as native:
        assert np.array_equal(ours.reset(seed=1)[0], native.reset(seed=1)[0][0])
        rewarded = False
        for action in np.random.default_rng(1).integers(ours.action_space.n, size=400):
            frames, reward, over, _, info = ours.step(action)
            native_frames, rewards, native_over, _, native_info = native.step(np.array([action]))
            assert (reward, over) == (rewards[0], native_over[0])
            assert all(info[key] == native_info[key][0] for key in ("learner_reward", "learner_terminated"))
            assert np.array_equal(ours.reset()[0] if over else frames, native_frames[0])
            rewarded |= reward != 0
        assert rewarded


@pytest.mark.slow
@pytest.mark.parametrize("chance", [0, 0.25])
@pytest.mark.parametrize("num_envs", [None, 1], ids=["wrappers", "native"])
def test_sticky_actions_lose_that_fraction_of_one_frame_taps(num_envs, chance):
    """With no ball served, only the paddle can change the image."""
    noop, right, left, taps = 0, 2, 3, 400
    bare = {"frame_skip": 1, "frame_stack": 1, "max_pool": False, "noop_max": 0, "fire_on_reset": False}
    with closing(make_env(AtariConfig(sticky_actions=chance, **bare), num_envs=num_envs)) as env:

        def paddle_after(first):
            for action in [first] + [noop] * 11:
                frames = env.step(np.array([action]) if num_envs else action)[0]
            return np.average(range(5, 79), weights=frames.squeeze()[76, 5:79])

        env.reset(seed=1)
        places = [paddle_after(noop)]
        for _ in range(taps):
            places.append(paddle_after(right if places[-1] < 42 else left))
    assert np.mean(np.diff(places) == 0) == pytest.approx(chance, rel=0.2)


def test_fresh_starts_serve_every_ball_of_each_env():
    with closing(make_env(AtariConfig(fresh_start_on_life_loss=True), num_envs=2)) as games:
        games.reset(seed=[1, 2])
        lives_lost, games_over = np.zeros(2, int), np.zeros(2, int)
        while not games_over.all():
            stacks, _, over, truncated, info = games.step(np.array([0, 2]))  # Neither ever fires.
            assert not truncated.any()
            begins = info["learner_terminated"] | over
            assert (~stacks[:, -2].any(axis=(1, 2))).tolist() == begins.tolist()
            lives_lost += info["learner_terminated"] & (games_over == 0)
            games_over += over
    assert lives_lost.tolist() == [4, 4]


def test_a_lost_life_leaves_the_bricks():
    env = make_env(AtariConfig())
    env.reset(seed=0)
    rng, lives, bricks, score, over = np.random.default_rng(3), [5], [], 0, False
    while not over:
        _, reward, over, _, info = env.step(rng.integers(4))
        score += reward
        lives += [info["lives"]] * bool(info["learner_terminated"])
        bricks.append(np.unpackbits(env.unwrapped.ale.getRAM()[:36]).sum())
    assert lives == [5, 4, 3, 2, 1]
    assert score > 0
    assert bricks == sorted(bricks, reverse=True)
    assert bricks[-1] < bricks[0]


@pytest.mark.parametrize(
    ("name", "rom", "sticky"),
    [
        ("Breakout", "breakout", 0),
        ("breakout", "breakout", 0),
        ("ALE/Breakout-v5", "breakout", 0.25),
        ("BreakoutNoFrameskip-v4", "breakout", 0),
        ("MsPacman", "ms_pacman", 0),
        ("ms_pacman", "ms_pacman", 0),
        ("Q*bert", "qbert", 0),
        ("SPACE INVADERS", "space_invaders", 0),
    ],
)
def test_game_names(name, rom, sticky):
    assert (find_game(name).rom, AtariConfig(env=name)._validated().sticky_actions) == (rom, sticky)


@pytest.mark.parametrize("name", ["Qbert-v4", "Qbert-v0", "SpaceInvadersDeterministic-v4"])
def test_an_id_with_another_frame_skip_is_refused(name):
    with pytest.raises(ppo_mx.InputError, match="implies a frame skip of"):
        AtariConfig(env=name)._validated()


@pytest.mark.slow
def test_a_new_id_brings_its_sticky_actions(cli):
    cli("train", "atari", *TINY_FLAGS, "--total-steps=32", "--env=Pong", "--run-dir=run")
    assert "sticky actions 0.25" in cli("train", "run", "--env=ALE/Pong-v5").err
    assert (
        ppo_mx.evaluate("run", env="ALE/Pong-v5", episodes=1, max_steps=1)["changed_settings"]["sticky_actions"] == 0.25
    )
    assert AtariConfig(sticky_actions=0.1)._changed(env="ALE/Pong-v5").sticky_actions == 0.1


@pytest.mark.parametrize("num_envs", [None, 1], ids=["wrappers", "native"])
def test_sticky_actions_do_not_swallow_the_opening_fire(num_envs):
    """The paddle stays put, so only a ball that was served can cost a life or score."""
    with closing(make_env(AtariConfig(sticky_actions=0.25), num_envs=num_envs)) as env:
        env.reset(seed=1)
        for _ in range(25):
            env.reset()
            steps = (env.step(np.array([0]) if num_envs else 0) for _ in range(100))
            assert any(reward or info["lives"] < 5 for _, reward, _, _, info in steps)


def test_one_step_is_four_frames():
    env = make_env(AtariConfig(env="ALE/Breakout-v5"))
    env.reset(seed=0)
    before = env.unwrapped.ale.getEpisodeFrameNumber()
    env.step(0)
    assert env.unwrapped.ale.getEpisodeFrameNumber() == before + 4


@pytest.mark.slow
def test_a_standard_rollout_takes_29_megabytes():
    with collecting(AtariConfig(num_envs=8)) as (collector, _):
        assert collect(collector).inputs["observations"].nbytes == 28_901_376


def test_a_run_trains_and_says_how(cli):
    trained = cli("train", "atari", *TINY_FLAGS, "--total-steps=32", "--env=ALE/Qbert-v5", "--run-dir=run")
    assert "sticky actions 0.25" in trained.err
    assert "float32" in trained.err or "bfloat16" in trained.err
    assert np.isfinite(column("run", "loss")).all()
    assert ppo_mx.load("run").action_space.n == 6


def test_a_policy_that_never_fires_ends_at_the_cap(cli):
    cli("train", "atari", *TINY_FLAGS, "--total-steps=32", "--run-dir=run")
    result = json.loads(cli("evaluate", "run", "--json", "--episodes=2", "--set", "max_frames=80").out)
    assert (result["capped"], result["lengths"], result["deterministic"]) == (2, [20, 20], False)


def test_the_full_action_space_modes_and_difficulties():
    for backend in ("native", "wrappers"):
        with collecting(AtariConfig(num_envs=1, full_action_space=True, backend=backend)) as (collector, _):
            assert collector.envs.spaces.actions.sizes == [18]
    paddles = [
        make_env(AtariConfig(noop_max=0, difficulty=level)).reset(seed=0)[0][-1, 75:78].sum() for level in (0, 1)
    ]
    assert paddles[0] > paddles[1]
    screens = [make_env(AtariConfig(env="Freeway", noop_max=0, mode=mode)).reset(seed=0)[0] for mode in (0, 3)]
    assert not np.array_equal(*screens)


def test_root_rewards():
    assert learner_signals(np.array([-4, 0, 9]), False, False, False, True)["learner_reward"].tolist() == [-2, 0, 3]


@pytest.mark.slow
def test_a_native_score_does_not_depend_on_the_cores_or_the_threads(cli):
    cli("train", "atari", *TINY_FLAGS, "--total-steps=32", "--run-dir=run", "--sticky-actions=0.25")
    score = ppo_mx.evaluate("run", episodes=6, max_steps=300)
    command = [*PPO_MX, "evaluate", "run", "--episodes=6", "--max-steps=300", "--set", "threads=2", "--json"]
    alone = run_process("taskset", "--cpu-list", min(os.sched_getaffinity(0)), *command)
    assert json.loads(alone.stdout)["lengths"] == score["lengths"]
    assert len(set(score["lengths"])) > 2


@pytest.mark.slow
def test_a_native_score_does_not_depend_on_how_often_training_reseeds(cli, monkeypatch):
    cli("train", "atari", *TINY_FLAGS, "--total-steps=32", "--run-dir=run", "--sticky-actions=0.25")
    monkeypatch.setattr("ppo_mx.run.evaluation.MAX_NATIVE_ENVS", 1)
    lengths = ppo_mx.evaluate("run", episodes=3)["lengths"]
    monkeypatch.setattr(native, "REPLAYED_STEPS", 0)
    monkeypatch.setattr(native, "FEWEST_STEPS_BETWEEN_SEEDS", 1)
    assert ppo_mx.evaluate("run", episodes=3)["lengths"] == lengths


def test_a_counter_that_rolls_over_takes_no_points_on_the_wrappers():
    env = make_env(AtariConfig(env="Asterix", noop_max=0))
    env.reset(seed=0)
    for address, digits in {96: 0x50, 95: 0x99, 94: 0x99}.items():
        env.unwrapped.ale.setRAM(address, digits)
    assert env.step(0)[1] == 999_950
    steps = (env.step(action) for action in np.random.default_rng(0).integers(9, size=500))
    assert next((reward, info["learner_reward"]) for _, reward, _, _, info in steps if reward) == (50, 1)


def test_a_counter_that_rolls_over_takes_no_points_on_the_native_back_end(monkeypatch):
    """Its memory cannot be written to, so this puts in the reward that ale-py gives."""
    with closing(make_env(AtariConfig(env="Asterix"), num_envs=1)) as env:
        env.reset(seed=0)
        stacks, _, *rest = env._emulate(np.array([0]), [0])
        monkeypatch.setattr(env, "_emulate", lambda *_: (stacks, np.int32([-999_950]), *rest))
        _, rewards, _, _, info = env.step(np.array([0]))
    assert (rewards.tolist(), info["learner_reward"].tolist()) == ([50], [1])


@pytest.mark.parametrize(
    ("rom", "given", "won"), [("atlantis", -99_999_800, 200), ("frogger", -9_999, 1), ("skiing", -16_000, -16_000)]
)
def test_other_counters_and_real_penalties(rom, given, won):
    assert unwrap_reward(given, rom) == won


class Inverted(gym.ObservationWrapper):
    def observation(self, observation):
        return 255 - observation


def test_make_env_gives_the_env_that_the_run_played():
    plain = AtariConfig(noop_max=0, num_envs=1, horizon=1)
    config = plain.replace(env_wrappers=[Inverted])
    frames = make_env(config).reset(seed=0)[0]
    assert np.array_equal(frames, 255 - make_env(plain).reset(seed=0)[0])
    for played in (config, config.replace(env_factory=lambda: make_env(config))):
        with collecting(played) as (collector, _):
            assert np.array_equal(collector.inputs["observations"][0], frames)


@pytest.fixture(scope="module", params=["rgb", "grayscale"])
def gymnasiums_breakout(request):
    return gym.make("ale_py:ALE/Breakout-v5", obs_type=request.param, frameskip=1)


@pytest.mark.parametrize("name", ["RandomStart", "FrameSkip", "Resize", "FrameStack", "LearnerSignals", "FreshStart"])
def test_each_wrapper_works_alone_on_gymnasiums_env(gymnasiums_breakout, name):
    env = getattr(wrappers, name)(gymnasiums_breakout)
    assert env.reset()[0] in env.observation_space
    assert env.step(0)[0] in env.observation_space


def test_gymnasiums_frames_are_stacked_as_channels(gymnasiums_breakout):
    env = wrappers.FrameStack(gymnasiums_breakout, 4)
    env.reset()
    frames = env.step(0)[0]
    screen = np.atleast_3d(gymnasiums_breakout.unwrapped._get_obs())
    assert frames.shape == (4 * screen.shape[2], 210, 160)
    assert np.array_equal(frames[-1], screen[:, :, -1])
    with pytest.raises(ppo_mx.InputError, match="before FrameStack"):
        wrappers.Resize(env)
