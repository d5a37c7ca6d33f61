"""Envs as users really write them."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import ppo_mx
from helpers import (
    TINY_FLAGS,
    VECTORS,
    assert_same_run,
    collect,
    collecting,
    column,
    new_agent,
    saved_steps,
    stop_at,
    tiny,
    toy,
)
from ppo_mx.run.announcement import describe_network
from toy_envs import CountBonus, Counter, Cue, SavedCountBonus


def images(shape, dtype=np.uint8):
    return spaces.Box(0, 255, shape, dtype)


@pytest.mark.parametrize(
    ("space", "settings", "said"),
    [
        (images((4, 40, 40, 3)), {}, "conv on (12, 40, 40) uint8, divided by 255"),
        (images((4, 96, 96, 1)), {}, "conv on (4, 96, 96) uint8, divided by 255"),
        (images((8, 8, 3), np.float32), {}, "mlp on (192,) float32, unscaled"),
        (
            images((40, 40, 3), np.float32),
            {"network": "conv", "observation_scale": 0.01},
            "conv on (3, 40, 40) float32, divided by 100",
        ),
        (images((7, 7, 20)), {}, "small conv on (20, 7, 7) uint8, standardised"),
        (images((20, 7, 7)), {}, "small conv on (20, 7, 7) uint8, standardised"),
        (images((12, 70, 80)), {}, "conv on (12, 70, 80) uint8, divided by 255"),
        (images((50, 41, 40)), {"picture_layout": "channels_first"}, "conv on (50, 41, 40) uint8, divided by 255"),
        (images((7, 7, 3)), {}, "small conv on (3, 7, 7) uint8, standardised"),
        (
            spaces.Dict(a=images((40, 40)), b=VECTORS),
            {},
            "conv on a (1, 40, 40) uint8, divided by 255; b (3,) float32, unscaled",
        ),
    ],
)
def test_what_was_guessed_is_said(space, settings, said):
    assert describe_network(new_agent(tiny(**settings), space)) == said


def test_planes_of_objects_come_last_and_other_shapes_are_not_guessed_at():
    (leaf,) = new_agent(tiny(network="conv"), spaces.Box(0, 1, (10, 10, 10), bool)).spaces.observations.leaves
    assert leaf.axes == (2, 0, 1)
    for shape in ((50, 41, 40), (10, 10, 10), (4, 84, 4)):
        with pytest.raises(ppo_mx.InputError, match="Set --picture-layout"):
            new_agent(tiny(), images(shape))


def giving(space, observation=None, reset=None, step=None):
    class Odd(gym.Env):
        observation_space, action_space = space, spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return observation, {}

        def step(self, action):
            return step or (observation, 0, False, False, {})

    Odd.reset = reset or Odd.reset
    return Odd


ZEROS = np.zeros(3, np.float32)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (giving(images((40, 40)), np.full((40, 40), 0.2)), "holds 0.2"),
        (giving(spaces.MultiDiscrete([3, 3]), [0, 3]), "Odd: the observation's value holds 3"),
        (giving(spaces.Discrete(5), -1), "holds -1"),
        (giving(spaces.Dict(arm=VECTORS), {"arm": np.zeros(2)}), r"part 'arm' has the shape \(2,\)"),
        (giving(VECTORS, ZEROS, reset=lambda self: ZEROS), "differs from Gym's"),
        (giving(VECTORS, ZEROS, step=(ZEROS, 0, False, {})), "step returned 4 values"),
        (giving(VECTORS, ZEROS, step=(ZEROS, 0, False, False, None)), "None as its info"),
        (giving(VECTORS, ZEROS, step=(ZEROS, None, False, False, {})), "the reward None"),
        (giving(VECTORS, ZEROS, step=(ZEROS, np.ones(2), False, False, {})), "not a single number"),
        (giving(spaces.Discrete(10**10), 0), "GB of memory"),
        (lambda: gym.wrappers.NormalizeObservation(Counter()), "Use --normalize-observations"),
    ],
)
def test_an_env_that_breaks_its_contract_is_named(train, tmp_path, env, message):
    with pytest.raises(ppo_mx.InputError, match=message):
        train(env_factory=env)
    assert not (tmp_path / "run").exists()


def test_saved_state_between_episodes_resumes_exactly(cli, train):
    run = train(env_wrappers=[SavedCountBonus], callbacks=stop_at(64))
    assert "exact only if" not in cli("resume", run).err
    assert_same_run(run, train("calm", env_wrappers=[SavedCountBonus]))


def test_unknown_state_is_never_called_exact(cli, train):
    assert "exact only if CountBonus" in cli("resume", train(env_wrappers=[CountBonus], callbacks=stop_at(64))).err


class Signalling(Counter):
    def step(self, action):
        observation, _, *flags, _ = super().step(action)
        return observation, 100, *flags, {"learner_reward": 1, "time": self.time, "action_mask": [1, 0]}

    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": [0, 1]}


def vector_of_signalling(num_envs):
    same_step = gym.vector.AutoresetMode.SAME_STEP
    return gym.vector.SyncVectorEnv([Signalling] * num_envs, autoreset_mode=same_step) if num_envs else Signalling()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"env_factory": vector_of_signalling}, {"env_factory": Signalling}, {"env_factory": Signalling, "env_workers": 1}],
)
def test_last_infos_and_first_masks_go_with_their_own_episode(settings):
    with collecting(tiny(horizon=6, action_masks=True, info_keys=["time"], epsilon=1, **settings)) as (collector, _):
        rollout = collect(collector)
    assert rollout.rewards.tolist() == [[1, 1]] * 6
    assert rollout.actions[:, 0, 0].tolist() == [1, 0, 0, 0, 1, 0]
    assert [(episode.score, episode.info) for episode in rollout.episodes] == [(400, {"time": 4})] * 2


def test_info_keys_become_columns(train):
    run = train(env_factory=Signalling, info_keys="time,absent", total_steps=32)
    assert (column(run, "time", "episodes"), column(run, "time_mean"), column(run, "absent_mean")) == (
        [4] * 8,
        [4],
        [None],
    )


class SometimesSucceeding(Counter):
    def step(self, action):
        *results, _ = super().step(action)
        return *results, {"is_success": True} if self.cue else {}


def test_a_mean_over_some_episodes_is_not_the_mean(cli):
    flags = ["--env-factory=test_own_env:SometimesSucceeding", "--info-keys=is_success", "--eval-interval=128"]
    assert "no number in info['is_success']" in cli("train", "discrete", *TINY_FLAGS, *flags, "--run-dir=run").err
    assert set(column("run", "is_success", "episodes")) == {1, None}
    assert column("run", "is_success_mean")[-1] is column("run", "is_success_mean", "evaluations")[-1] is None


class Cornered(Counter):
    """No action is legal at `dead_end`."""

    def __init__(self, dead_end):
        self.dead_end = dead_end

    def action_masks(self):
        return np.array([self.time != self.dead_end, False])


def test_a_mask_with_no_legal_action_stops_the_run_unless_it_is_final(train):
    assert saved_steps(train("final", env_factory=Cornered, env_kwargs={"dead_end": 4}, action_masks=True)) == [128]
    with pytest.raises(ppo_mx.RunError, match="Env 0 gave a mask with no legal action at step 4"):
        train(env_factory=Cornered, env_kwargs={"dead_end": 2}, action_masks=True)


class Quitting(Counter):
    steps = 0

    def step(self, action):
        self.steps += 1
        return sys.exit() if self.steps == 40 else super().step(action)


def test_sys_exit_in_a_step_is_a_failure(cli):
    outcome = cli("train", "discrete", *TINY_FLAGS, "--env-factory=test_own_env:Quitting", "--run-dir=run")
    assert (outcome.status, saved_steps("run")) == (1, [64])


def test_keywords_and_wrappers_are_typed_as_flags(cli):
    flags = [
        "--env=FrozenLake-v1",
        "--env-kwargs",
        "map_name=8x8",
        "is_slippery=false",
        "--env-wrappers=TimeLimit(max_episode_steps=2)",
    ]
    assert "mlp on (64,)" in cli("train", "discrete", *TINY_FLAGS, *flags, "--run-dir=run").err
    assert set(column("run", "length", "episodes")) == {2}


class Drawn(Cue):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    frame = None

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def render(self):
        return self.frame


@pytest.mark.parametrize(
    "frame", [np.full((16, 16, 4), (200, 0, 0, 255), np.uint8), np.full((16, 16, 3), (200, 0, 0)), None]
)
def test_frames_are_right_or_refused(cli, train, monkeypatch, frame):
    import imageio_ffmpeg

    monkeypatch.setattr(Drawn, "frame", frame)
    outcome = cli("record", train(env=toy("Drawn").replace("toy_envs", __name__)), "--output=film.mp4")
    if frame is None:
        assert (outcome.status, "not None" in outcome.err) == (2, True)
    else:
        assert list(list(imageio_ffmpeg.read_frames("film.mp4"))[1][:3]) == pytest.approx([200, 0, 0], abs=5)


@pytest.mark.parametrize(
    "space", [spaces.Dict(a=VECTORS), spaces.MultiBinary(3), spaces.Tuple([VECTORS] * 2), VECTORS], ids=str
)
def test_a_policy_asks_for_a_batch(space):
    policy = ppo_mx.Policy(new_agent(tiny(), space), 0)
    for single in (space.sample(), (space.sample(), {})):
        with pytest.raises(ppo_mx.InputError, match="takes a batch"):
            policy.act(single)


class Forbidding(Counter):
    def __init__(self, action_space, mask):
        self.action_space, self.action_masks = action_space, lambda: mask


@pytest.mark.parametrize(
    ("space", "mask", "legal"),
    [
        (spaces.MultiDiscrete([3, 2]), [1, 0, 1, 0, 1], {(0, 1), (2, 1)}),
        (spaces.MultiDiscrete([3, 2]), ([1, 0, 1], [0, 1]), {(0, 1), (2, 1)}),
        (spaces.MultiBinary(2), [[1, 1], [1, 0]], {(0, 0), (1, 0)}),
    ],
    ids=["flat", "nested", "binary"],
)
def test_masks_of_several_choices(train, space, mask, legal):
    settings = {"env_factory": lambda: Forbidding(space, mask), "action_masks": True, "epsilon": 0.5}
    run = train(**settings, epochs=1, num_minibatches=1, clip_range=1e-5, total_steps=32)
    assert (column(run, "entropy"), column(run, "clip_fraction")) == (pytest.approx([np.log(2)], abs=1e-3), [0])
    assert set(map(tuple, ppo_mx.load(run, seed=0).act(np.ones((50, 1)), masks=[mask] * 50))) == legal
    with collecting(tiny(**settings)) as (collector, _):
        actions = collector.collect(np.random.default_rng(0), 0.5, 0).actions
    assert set(map(tuple, actions.reshape(-1, 2))) == legal


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.MultiDiscrete([2, 4]), [[1, 1, 1, 1], [1, 1]]),
        (spaces.MultiDiscrete([3, 3]), np.ones((3, 2))),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3)), {"a": [1, 1, 1], "b": [1, 1]}),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2)), {"a": [1, 1, 1, 1]}),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]), ([1, 1, 1], [1, 1])),
    ],
    ids=str,
)
def test_a_mask_of_the_right_size_and_the_wrong_shape_is_refused(train, space, mask):
    with pytest.raises(ppo_mx.InputError, match="A mask for"):
        train(env_factory=lambda: Forbidding(space, mask), action_masks=True)


class MaskedThreeWays(gym.Wrapper):
    observation_space = spaces.Dict(time=spaces.Discrete(1), action_mask=spaces.MultiBinary(4))
    action_space = spaces.Discrete(4)
    seen = {"time": 0, "action_mask": np.int8([0, 1, 1, 1])}, {"action_mask": [1, 0, 1, 1]}

    def reset(self, **options):
        return self.seen

    def step(self, action):
        return self.seen[0], 0, False, False, self.seen[1]

    def action_masks(self):
        return [1, 1, 1, 0]


def test_an_action_is_legal_only_if_every_mask_allows_it():
    with collecting(tiny(env_wrappers=[MaskedThreeWays], action_masks=True)) as (collector, _):
        assert set(collect(collector).actions.ravel()) == {2}


@pytest.mark.parametrize(
    ("observations", "actions", "settings"),
    [
        (spaces.Box(0, 1, (30_000,)), spaces.Discrete(2), {"baseline": "fitted"}),
        (VECTORS, spaces.Discrete(100_000), {"num_envs": 1024, "horizon": 128}),
    ],
)
def test_what_cannot_fit_in_memory_is_refused(train_on, monkeypatch, observations, actions, settings):
    monkeypatch.setattr("ppo_mx.parallel.hardware.free_memory", lambda: 16e9)
    with pytest.raises(ppo_mx.InputError, match="GB of memory"):
        train_on(observations, actions, **settings)
