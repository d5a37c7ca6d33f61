"""Atari preprocessing, one idea to a wrapper. `wrap` puts them together.

Each also works alone, on Gymnasium's own Atari envs too.
An edit here takes effect with `--backend wrappers`. The default back end does the same work in ale-py's C++.
"""

from collections import deque
from typing import Any

import cv2
import gymnasium as gym
import numpy as np

from atari.config import AtariConfig
from atari.rules import FreshStarts, crop, learner_signals, lost_life, opening_press
from ppo_mx.errors import InputError

NOOP = 0
CHANNEL_COUNTS = (1, 3)
Reset = tuple[np.ndarray, dict[str, Any]]
Step = tuple[np.ndarray, Any, bool, bool, dict[str, Any]]


def wrap(env: gym.Env, config: AtariConfig) -> gym.Env:
    """Preprocess a game that advances one frame a step."""
    env = RandomStart(env, config.noop_max, config.fire_on_reset)
    env = gym.wrappers.TimeLimit(env, config.max_frames)
    env = FrameSkip(env, config.frame_skip, config.max_pool)
    env = Resize(env, config.frame_height, config.frame_width, config.crop)
    env = FrameStack(env, config.frame_stack)
    env = LearnerSignals(env, config.clip_rewards, config.terminal_on_life_loss, config.root_rewards)
    each_life = config.fresh_start_on_life_loss
    each_game = config._fires_again
    if each_life or each_game:
        env = FreshStart(env, config.frame_stack, config.fire_on_reset, each_life, each_game)
    return env


class RandomStart(gym.Wrapper):
    """Begin with FIRE, then idle: fewer than `noop_max` frames in all, as in ale-py's vector env."""

    def __init__(self, env: gym.Env, noop_max: int = 30, fire: bool = True) -> None:
        super().__init__(env)
        self._noop_max = noop_max
        self._press = opening_press(env.get_wrapper_attr("get_action_meanings")(), fire)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        frame, info = self.env.reset(seed=seed, options=options)
        frame_count = int(self.np_random.integers(max(self._noop_max, 1)))
        actions = [NOOP] * frame_count
        if self._press is not None:
            actions = [self._press, *actions[1:]]
        for action in actions:
            frame, _, terminated, truncated, info = self.env.step(action)
            if terminated or truncated:
                frame, info = self.env.reset()
        return frame, info


class FrameSkip(gym.Wrapper):
    """Hold each action for `skip` frames, and sum their rewards. With `max_pool`, show the maximum of the last two."""

    def __init__(self, env: gym.Env, skip: int = 4, max_pool: bool = True) -> None:
        super().__init__(env)
        self._skip = skip
        self._max_pool = max_pool
        self.metadata = {**env.metadata, "render_fps": env.metadata.get("render_fps", 60) / skip}

    def step(self, action: int) -> Step:
        frames: deque[np.ndarray] = deque(maxlen=2)
        total_reward = 0.0
        for _ in range(self._skip):
            frame, reward, terminated, truncated, info = self.env.step(action)
            frames.append(frame)
            total_reward += float(reward)
            if terminated or truncated:
                break
        if self._max_pool:
            frame = np.maximum(frames[0], frames[-1])
        return frame, total_reward, terminated, truncated, info


class Resize(gym.ObservationWrapper):
    """Shrink the screen by area averaging, then drop the margins. Frames become (channels, height, width)."""

    def __init__(
        self, env: gym.Env, height: int = 84, width: int = 84, margins: tuple[int, ...] = (0, 0, 0, 0)
    ) -> None:
        super().__init__(env)
        if not _is_screen(env.observation_space):
            raise InputError(
                f"Resize takes a screen of (height, width) or (height, width, 3), not {env.observation_space}. "
                "Apply it before FrameStack."
            )
        self._size = (width, height)
        self._margins = margins
        blank_screen = np.zeros(env.observation_space.shape or (), np.uint8)
        self.observation_space = gym.spaces.Box(0, 255, self.observation(blank_screen).shape, np.uint8)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        resized = cv2.resize(observation, self._size, interpolation=cv2.INTER_AREA)
        return crop(_channels_first(resized), self._margins)


class FrameStack(gym.Wrapper):
    """Show the last `count` frames as (channels, height, width), oldest first. A game begins with blank ones."""

    def __init__(self, env: gym.Env, count: int = 4) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box):
            raise InputError(f"FrameStack takes frames, not {space}.")
        self._is_screen = _is_screen(space)
        self._frames: deque[np.ndarray] = deque(maxlen=count)
        self._count = count
        low = np.concatenate([self._arrange(space.low)] * count)
        high = np.concatenate([self._arrange(space.high)] * count)
        self.observation_space = gym.spaces.Box(low, high, dtype=low.dtype.type)

    def _arrange(self, frame: np.ndarray) -> np.ndarray:
        if self._is_screen:
            return _channels_first(frame)
        return frame

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        frame, info = self.env.reset(seed=seed, options=options)
        frame = self._arrange(frame)
        for _ in range(self._count - 1):
            self._frames.append(np.zeros_like(frame))
        self._frames.append(frame)
        return np.concatenate(self._frames), info

    def step(self, action: int) -> Step:
        frame, reward, terminated, truncated, info = self.env.step(action)
        self._frames.append(self._arrange(frame))
        return np.concatenate(self._frames), reward, terminated, truncated, info


class LearnerSignals(gym.Wrapper):
    """Tell the learner, through `info`, of clipped rewards and lost lives. The game itself is unchanged."""

    def __init__(
        self, env: gym.Env, clip_rewards: bool = True, terminal_on_life_loss: bool = True, root_rewards: bool = False
    ) -> None:
        super().__init__(env)
        self._clip_rewards = clip_rewards
        self._terminal_on_life_loss = terminal_on_life_loss
        self._root_rewards = root_rewards
        self._lives = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        frames, info = self.env.reset(seed=seed, options=options)
        self._lives = info["lives"]
        return frames, info

    def step(self, action: int) -> Step:
        frames, reward, terminated, truncated, info = self.env.step(action)
        life_lost = lost_life(self._lives, info["lives"], terminated or truncated)
        self._lives = info["lives"]
        signals = learner_signals(
            reward, life_lost, self._clip_rewards, self._terminal_on_life_loss, self._root_rewards
        )
        return frames, reward, terminated, truncated, {**info, **signals, "life_lost": life_lost}


class FreshStart(gym.Wrapper):
    """Open `each_game` with FIRE, and begin `each_life` as a game begins. `frame_stack` is that of `env`."""

    def __init__(
        self, env: gym.Env, frame_stack: int = 1, fire: bool = True, each_life: bool = True, each_game: bool = False
    ) -> None:
        super().__init__(env)
        press = opening_press(env.get_wrapper_attr("get_action_meanings")(), fire)
        self._starts = FreshStarts(1, frame_stack, press, each_game)  # a batch of one env
        self._each_life = each_life
        self._lives = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        self._starts.begin_games()
        frames, info = self.env.reset(seed=seed, options=options)
        self._lives = info["lives"]
        return frames, info

    def step(self, action: int) -> Step:
        action = self._starts.with_presses(np.array([action])).item()
        frames, reward, terminated, truncated, info = self.env.step(action)
        life_lost = lost_life(self._lives, info["lives"], terminated or truncated)
        self._lives = info["lives"]
        self._starts.count_step(life_lost & self._each_life)
        self._starts.blank_earlier_lives(frames[np.newaxis])
        return frames, reward, terminated, truncated, info


def _is_screen(space: gym.Space) -> bool:
    """Return whether frames are laid out as the console's screen is: (height, width), with any channels last."""
    shape = space.shape or ()
    if len(shape) == 3:
        return shape[0] not in CHANNEL_COUNTS and shape[2] in CHANNEL_COUNTS
    return len(shape) == 2


def _channels_first(screen: np.ndarray) -> np.ndarray:
    return np.atleast_3d(screen).transpose(2, 0, 1)
