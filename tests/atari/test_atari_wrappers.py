"""Our wrappers, on a scripted game."""

import gymnasium as gym
import numpy as np
import pytest

import helpers
from atari import AtariConfig
from atari.wrappers import Resize, wrap

PLAIN = {"noop_max": 0, "fire_on_reset": False, "frame_skip": 1, "frame_height": 2, "frame_width": 2}


class Scripted(gym.Env):
    """Each game is a list of (shade, reward, lives) frames, and ends on its last. The last game repeats."""

    observation_space = gym.spaces.Box(0, 255, (4, 4), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, *games):
        self.games, self.pressed = list(games), []

    def get_action_meanings(self):
        return ["NOOP", "FIRE"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frames = list(self.games.pop(0) if len(self.games) > 1 else self.games[0])
        frame, *_, info = self._advance()
        return frame, info

    def step(self, action):
        self.pressed.append(action)
        return self._advance()

    def _advance(self):
        shade, reward, lives = self.frames.pop(0)
        return np.full((4, 4), shade, np.uint8), reward, not self.frames, False, {"lives": lives}


def showing(*shades):
    return [(shade, 0, 1) for shade in shades]


def collect(steps, *games, **settings):
    unmade = list(games)
    config = AtariConfig(
        env_factory=lambda config: wrap(unmade.pop(0), config), num_envs=len(games), **PLAIN | settings
    )
    with helpers.collecting(config.replace(horizon=steps, network="mlp")) as (collector, agent):
        act = agent.act
        agent.act = lambda *given: act(*given) | {"squashed": np.zeros((len(games), 1))}
        return helpers.collect(collector)


def stack(rollout, time, env=0):
    return rollout.inputs["observations"][time, env, :, 0, 0].tolist()


def test_the_learner_sees_lives_and_signs_and_the_log_sees_games():
    rollout = collect(3, Scripted([(0, 0, 3), (0, 1, 2), (0, 4, 1), (0, 7, 0)]))
    assert rollout.rewards.ravel().tolist() == [1, 1, 1]
    assert rollout.terminated.all()
    assert [episode.score for episode in rollout.episodes] == [12]


def test_both_signals_can_be_turned_off():
    game = Scripted([(0, 0, 3), (0, 1, 2), (0, 4, 1), (0, 7, 0)])
    rollout = collect(3, game, clip_rewards=False, terminal_on_life_loss=False)
    assert rollout.rewards.ravel().tolist() == [1, 4, 7]
    assert rollout.terminated.ravel().tolist() == [False, False, True]


@pytest.mark.parametrize(("fire", "pressed"), [(True, [1, 0, 1, 0, 0, 0]), (False, [0, 0, 0, 0, 0])])
def test_a_fresh_start_blanks_the_last_life_and_fires_once(fire, pressed):
    first_life = [(1, 0, 2)] * (2 if fire else 1)  # The opening press takes a frame.
    game = Scripted(first_life + showing(*range(3, 10)))
    rollout = collect(5, game, fresh_start_on_life_loss=True, fire_on_reset=fire)
    assert [stack(rollout, time) for time in (1, 2, 3, 4)] == [[0, 0, 0, 3], [0, 0, 3, 4], [0, 3, 4, 5], [3, 4, 5, 6]]
    assert game.pressed == pressed


def test_a_fresh_start_is_not_carried_into_the_next_game():
    game = Scripted([(1, 0, 2), (1, 0, 2), *showing(2, 2)], showing(5, 6, 7))
    env = wrap(game, AtariConfig(**PLAIN | {"fresh_start_on_life_loss": True, "fire_on_reset": True}))
    env.reset(seed=0)
    assert env.step(0)[-1]["learner_terminated"]
    env.reset()
    assert env.step(0)[0][:, 0, 0].tolist() == [0, 0, 6, 7]
    assert game.pressed == [1, 0, 1, 0]


def test_a_game_that_ends_just_after_a_lost_life():
    rollout = collect(3, Scripted([(9, 0, 2), (9, 1, 1), (9, 0, 1)], showing(1, 1, 1)))
    assert stack(rollout, 2) == [0, 0, 0, 1]
    assert len(rollout.episodes) == 1


def test_a_game_that_ends_during_the_opening_presses():
    rollout = collect(2, Scripted(showing(9, 9), showing(1, 1, 1)), fire_on_reset=True)
    assert stack(rollout, 0) == [0, 0, 0, 1]
    assert len(rollout.episodes) == 1


def test_a_game_begins_with_fire_and_a_random_wait():
    lengths = set()
    for seed in range(40):
        game = Scripted(showing(*[0] * 40))
        wrap(game, AtariConfig(**PLAIN | {"noop_max": 5, "fire_on_reset": True})).reset(seed=seed)
        assert game.pressed == [1] + [0] * (len(game.pressed) - 1)
        lengths.add(len(game.pressed))
    assert lengths == {1, 2, 3, 4}


def test_the_skip_pools_its_own_last_frames():
    game = Scripted([(0, 0, 1), (90, 1, 1), (1, 1, 1), (50, 1, 1), (40, 1, 1), (7, 2, 1)])
    env = wrap(game, AtariConfig(**PLAIN | {"frame_skip": 4}))
    env.reset(seed=0)
    (first, *first_rest), (last, *last_rest) = (env.step(0)[:3] for _ in range(2))
    assert (first[-1, 0, 0], *first_rest) == (50, 4, False)
    assert (last[-1, 0, 0], *last_rest) == (7, 2, True)


def test_a_stack_holds_one_game_of_one_env():
    rollout = collect(4, Scripted(showing(9, 9, 9, 9), showing(1, 1, 1)), Scripted(showing(2, 3, 4, 5, 6, 7)))
    assert stack(rollout, 2) == [0, 9, 9, 9]
    assert stack(rollout, 3) == [0, 0, 0, 1]
    assert stack(rollout, 3, env=1) == [2, 3, 4, 5]


def test_the_frame_cap_is_no_death():
    rollout = collect(2, Scripted(showing(*range(9))), max_frames=2)
    assert (rollout.ended[1, 0], rollout.terminated[1, 0]) == (True, False)


def test_resizing_averages_and_then_crops():
    frame = 2 * np.arange(16, dtype=np.uint8).reshape(4, 4)
    assert Resize(Scripted(), 2, 2, (1, 0, 0, 0)).observation(frame).tolist() == [[[21, 25]]]
