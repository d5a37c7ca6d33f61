"""Atari preprocessing, one idea to a wrapper. `atari.envs.wrap` puts them together."""

from collections import deque
from typing import Any

import cv2
import gymnasium as gym
import numpy as np

from atari.fresh_starts import FreshStarts, opening_press
from atari.signals import learner_signals, lost_life

NOOP = 0
Reset = tuple[np.ndarray, dict[str, Any]]
Step = tuple[np.ndarray, Any, bool, bool, dict[str, Any]]


class RandomStart(gym.Wrapper):
    """Begin with FIRE, then idle: fewer than `noop_max` frames in all, as in ale-py's vector env."""

    def __init__(self, env: gym.Env, noop_max: int, fire: bool) -> None:
        super().__init__(env)
        self._noop_max = noop_max
        press = opening_press(env.get_wrapper_attr("get_action_meanings")(), fire)
        self._opening = [] if press is None else [press]

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        frame, info = self.env.reset(seed=seed, options=options)
        idle_frames = int(self.np_random.integers(max(self._noop_max, 1))) - len(self._opening)
        for action in self._opening + [NOOP] * idle_frames:
            frame, _, terminated, truncated, info = self.env.step(action)
            if terminated or truncated:
                frame, info = self.env.reset()
        return frame, info


class FrameSkip(gym.Wrapper):
    """Hold each action for `skip` frames, and sum their rewards."""

    def __init__(self, env: gym.Env, skip: int, max_pool: bool) -> None:
        super().__init__(env)
        self._skip = skip
        self._pooled = 2 if max_pool else 1
        self.metadata = {**env.metadata, "render_fps": env.metadata.get("render_fps", 60) / skip}

    def step(self, action: int) -> Step:
        frames: deque[np.ndarray] = deque(maxlen=self._pooled)
        total = 0.0
        for _ in range(self._skip):
            frame, reward, terminated, truncated, info = self.env.step(action)
            frames.append(frame)
            total += float(reward)
            if terminated or truncated:
                break
        return np.maximum(frames[0], frames[-1]), total, terminated, truncated, info


class Resize(gym.ObservationWrapper):
    """Shrink the screen by area averaging, then drop the margins. Frames become (channels, height, width)."""

    def __init__(self, env: gym.Env, height: int, width: int, margins: tuple[int, ...]) -> None:
        super().__init__(env)
        self._size = (width, height)
        self._margins = margins
        shape = self.observation(np.zeros(env.observation_space.shape or (), np.uint8)).shape
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        resized = cv2.resize(observation, self._size, interpolation=cv2.INTER_AREA)
        return crop(np.atleast_3d(resized).transpose(2, 0, 1), self._margins)


def crop(frames: np.ndarray, margins: tuple[int, ...]) -> np.ndarray:
    top, bottom, left, right = margins
    return frames[..., top : frames.shape[-2] - bottom, left : frames.shape[-1] - right]


class FrameStack(gym.Wrapper):
    """The last `count` frames along the channels, oldest first. A game begins with blank ones."""

    def __init__(self, env: gym.Env, count: int) -> None:
        super().__init__(env)
        channels, *size = env.observation_space.shape or ()
        self._frames: deque[np.ndarray] = deque(maxlen=count)
        self._count = count
        self.observation_space = gym.spaces.Box(0, 255, (count * channels, *size), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        frame, info = self.env.reset(seed=seed, options=options)
        self._frames.extend([np.zeros_like(frame)] * (self._count - 1) + [frame])
        return np.concatenate(self._frames), info

    def step(self, action: int) -> Step:
        frame, reward, terminated, truncated, info = self.env.step(action)
        self._frames.append(frame)
        return np.concatenate(self._frames), reward, terminated, truncated, info


class LearnerSignals(gym.Wrapper):
    """Tell the learner, through `info`, of clipped rewards and lost lives. The game itself is unchanged."""

    def __init__(
        self, env: gym.Env, clip_rewards: bool, terminal_on_life_loss: bool, root_rewards: bool = False
    ) -> None:
        super().__init__(env)
        self._rules = (clip_rewards, terminal_on_life_loss, root_rewards)
        self._lives = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        frames, info = self.env.reset(seed=seed, options=options)
        self._lives = info["lives"]
        return frames, info

    def step(self, action: int) -> Step:
        frames, reward, terminated, truncated, info = self.env.step(action)
        life_lost = lost_life(self._lives, info["lives"], terminated or truncated)
        self._lives = info["lives"]
        signals = learner_signals(reward, life_lost, *self._rules)
        return frames, reward, terminated, truncated, info | signals | {"life_lost": life_lost}


class FreshStart(gym.Wrapper):
    """Open `each_game` with FIRE, and begin `each_life` as a game begins. It goes outside `LearnerSignals`."""

    def __init__(self, env: gym.Env, frame_stack: int, fire: bool, each_life: bool, each_game: bool) -> None:
        super().__init__(env)
        press = opening_press(env.get_wrapper_attr("get_action_meanings")(), fire)
        self._starts, self._each_life = FreshStarts(1, frame_stack, press, each_game), each_life

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        self._starts.begin_games()
        return self.env.reset(seed=seed, options=options)

    def step(self, action: int) -> Step:
        frames, reward, terminated, truncated, info = self.env.step(self._starts.pressed(np.array([action])).item())
        self._starts.count_step(info["life_lost"] & self._each_life)
        self._starts.blank_earlier_lives(frames[None])
        return frames, reward, terminated, truncated, info
