"""Filming a policy."""

import math
import os
from collections.abc import Iterator
from contextlib import closing
from ctypes.util import find_library
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np
from gymnasium.vector import VectorEnv
from PIL import Image

from ppo_mx import seeds
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.in_process import open_in_process
from ppo_mx.envs.interface import EnvPlan
from ppo_mx.envs.layers import env_name
from ppo_mx.envs.make import make_rendering_env
from ppo_mx.errors import InputError
from ppo_mx.run.announcement import announce_code
from ppo_mx.run.evaluation import Group, naming_evaluation_errors
from ppo_mx.run.saved import SavedAgent

DEFAULT_FPS = 30


def film(saved: SavedAgent, experiment: Experiment, path: Path) -> None:
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(driver, "dummy")
    if not os.environ.get("DISPLAY") and find_library("OSMesa"):
        os.environ.setdefault("MUJOCO_GL", "osmesa")
    announce_code(experiment)
    with experiment.code.in_use(), closing(make_rendering_env(experiment)) as env:
        is_mujoco = hasattr(env.unwrapped, "mujoco_renderer") or env.metadata.get("is_mujoco")
        if is_mujoco and not os.environ.keys() & {"DISPLAY", "MUJOCO_GL"}:
            raise InputError("MuJoCo needs OSMesa to draw with no display. On Debian: sudo apt install libosmesa6")
        write = _write_gif if path.suffix == ".gif" else _write_mp4
        write(_frames(saved, experiment, env), env.metadata.get("render_fps") or DEFAULT_FPS, path)


class _Camera:
    def __init__(self) -> None:
        self.frames: list[np.ndarray] = []
        self._shape: tuple[int, ...] | None = None

    def __call__(self, env: Any) -> None:
        rendered = env.render()
        rendered = rendered[0] if isinstance(env, VectorEnv) and rendered is not None else rendered
        frame = np.atleast_3d(rendered)
        is_bytes = frame.dtype.kind in "iu" and frame.size and 0 <= frame.min() <= frame.max() <= 255
        if not is_bytes or np.ndim(rendered) not in (2, 3) or frame.shape[2] not in (1, 3, 4):
            given = "None" if rendered is None else f"{frame.dtype} of shape {np.shape(rendered)}"
            raise InputError(f"{env_name(env)}: render() must give (height, width, 3) integers up to 255, not {given}.")
        if frame.shape != (self._shape or frame.shape):
            raise InputError(f"{env_name(env)}: render() gave frames of {self._shape} and then {frame.shape}.")
        self._shape = frame.shape
        self.frames.append(np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)).astype(np.uint8, order="C"))


def _frames(saved: SavedAgent, experiment: Experiment, env: Any) -> Iterator[np.ndarray]:
    config, camera, size = experiment.config, _Camera(), env.num_envs if isinstance(env, VectorEnv) else 1
    plan = EnvPlan(
        range(size),
        config.seed,
        seeds.Stream.FINAL_EVALUATION,
        config.eval_max_steps,
        spaces=saved.agent.spaces,
        env_state=saved.env_state,
        episodes_in_a_row=config.eval_episodes,
        camera=camera,
    )
    quotas = [config.eval_episodes] + [0] * (size - 1)
    group = Group(saved.agent, open_in_process(experiment, plan, env), quotas, np.random.default_rng(config.seed))
    with naming_evaluation_errors():
        group.reset()
        while group.active:
            group.step(group.choose(config.eval_deterministic))
            yield from camera.frames
            camera.frames.clear()


def _write_mp4(frames: Iterator[np.ndarray], fps: float, path: Path) -> None:
    first, count = next(frames), 1
    with closing(imageio_ffmpeg.write_frames(str(path), first.shape[1::-1], fps=fps, macro_block_size=2)) as encoder:
        encoder.send(None)
        encoder.send(first.tobytes())
        for frame in frames:
            encoder.send(frame.tobytes())
            count += 1
    # The encoder's exit status is not passed on, so a full disk shows only in the file.
    try:
        is_whole = sum(1 for _ in imageio_ffmpeg.read_frames(str(path), output_params=["-s", "2x2"])) - 1 >= count
    except (OSError, RuntimeError):
        is_whole = False
    if not is_whole:
        raise OSError("the video came out incomplete, as when the disk is full")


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
    with Image.open(path) as written:
        written.seek(written.n_frames - 1)  # type: ignore[attr-defined]
