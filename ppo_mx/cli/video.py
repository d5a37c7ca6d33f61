"""Filming a policy."""

import math
import os
from collections.abc import Iterator
from contextlib import closing
from ctypes.util import find_library
from pathlib import Path
from typing import Any

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
from PIL import Image

from ppo_mx import seeds
from ppo_mx.envs.make import make_rendering_env
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.policy import Policy
from ppo_mx.run.saved import SavedAgent

DEFAULT_FPS = 30


def film(saved: SavedAgent, episodes: int, path: Path) -> None:
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(driver, "dummy")
    if not os.environ.get("DISPLAY") and find_library("OSMesa"):
        os.environ.setdefault("MUJOCO_GL", "osmesa")
    with closing(make_rendering_env(saved.recipe)) as env:
        if hasattr(env.unwrapped, "mujoco_renderer") and not os.environ.keys() & {"DISPLAY", "MUJOCO_GL"}:
            raise InputError("MuJoCo needs OSMesa to draw with no display. On Debian: sudo apt install libosmesa6")
        saved.agent.spaces.check_same(Spaces(env.observation_space, env.action_space, saved.recipe.config))
        write = _write_gif if path.suffix == ".gif" else _write_mp4
        write(_frames(saved, env, episodes), env.metadata.get("render_fps") or DEFAULT_FPS, path)


def _frames(saved: SavedAgent, env: gym.Env[Any, Any], episodes: int) -> Iterator[Any]:
    config = saved.recipe.config
    policy = Policy(saved.agent, saved.step, config.seed)
    for episode in range(episodes):
        observation, _ = env.reset(seed=seeds.integer_seed(config.seed, seeds.Stream.FINAL_EVALUATION, episode, 0))
        yield env.render()
        for _ in range(config.eval_max_steps):
            observation, _, terminated, truncated, _ = env.step(policy.act([observation], config.eval_deterministic)[0])
            yield env.render()
            if terminated or truncated:
                break


def _write_mp4(frames: Iterator[np.ndarray], fps: float, path: Path) -> None:
    first = next(frames)
    with closing(imageio_ffmpeg.write_frames(str(path), first.shape[1::-1], fps=fps, macro_block_size=2)) as encoder:
        encoder.send(None)
        encoder.send(first.tobytes())
        for frame in frames:
            encoder.send(frame.tobytes())


def _write_gif(frames: Iterator[np.ndarray], fps: float, path: Path) -> None:
    # A GIF counts in hundredths of a second, and browsers need at least two. Frames are repeated or dropped to fit.
    hundredths = max(math.floor(100 / fps), 2)
    ticks_per_frame = 100 / fps / hundredths
    pictures = (
        Image.fromarray(frame)
        for index, frame in enumerate(frames)
        for _ in range(math.ceil(index * ticks_per_frame), math.ceil((index + 1) * ticks_per_frame))
    )
    next(pictures).save(path, save_all=True, append_images=pictures, duration=10 * hundredths, loop=0)
