"""Filming a policy."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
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
from ppo_mx.envs.interface import EnvPlan
from ppo_mx.envs.make import env_name, make_rendering_env, time_limit
from ppo_mx.envs.open import open_in_process
from ppo_mx.errors import InputError
from ppo_mx.run.announcement import announce_code
from ppo_mx.run.evaluation import Group, naming_evaluation_errors, step_cap
from ppo_mx.run.saved import SavedAgent

DEFAULT_FPS = 30
BORDER = 2
BORDER_COLOR = (40, 90, 200)  # It shows where a black image ends.


def film(saved: SavedAgent, experiment: Experiment, path: Path, shows_observations: bool = False) -> None:
    """Play the policy for `eval_episodes` episodes, and write them to an .mp4 or .gif file."""
    codec = saved.agent.spaces.observations
    if shows_observations and not codec.images:
        raise InputError(f"--observations shows images, and this agent sees none: its space is {codec.space}.")
    shown_parts = codec.images if shows_observations else []
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if not os.environ.get("DISPLAY") and find_library("OSMesa"):
        os.environ.setdefault("MUJOCO_GL", "osmesa")
    announce_code(experiment)
    with experiment.code.in_use(), closing(make_rendering_env(experiment)) as env:
        is_mujoco = hasattr(env.unwrapped, "mujoco_renderer") or env.metadata.get("is_mujoco")
        if is_mujoco and "DISPLAY" not in os.environ and "MUJOCO_GL" not in os.environ:
            raise InputError("MuJoCo needs OSMesa to draw with no display. On Debian: sudo apt install libosmesa6")
        frames = _play(saved, experiment, env, shown_parts)
        fps = env.metadata.get("render_fps") or DEFAULT_FPS
        if path.suffix == ".gif":
            _write_gif(frames, fps, path)
        else:
            _write_mp4(frames, fps, path)


class _Camera:
    """Renders the env that it is called with, and keeps the frames as RGB bytes."""

    def __init__(self) -> None:
        self.frames: list[np.ndarray] = []
        self._shape: tuple[int, ...] | None = None

    def __call__(self, env: Any) -> None:
        rendered = env.render()
        if isinstance(env, VectorEnv) and rendered is not None:
            rendered = rendered[0]
        if not _is_image(rendered):
            given = "None"
            if rendered is not None:
                given = f"{np.asarray(rendered).dtype} of shape {np.shape(rendered)}"
            raise InputError(f"{env_name(env)}: render() must give (height, width, 3) integers up to 255, not {given}.")
        frame = np.atleast_3d(rendered)
        if self._shape is not None and frame.shape != self._shape:
            raise InputError(f"{env_name(env)}: render() gave frames of {self._shape} and then {frame.shape}.")
        self._shape = frame.shape
        height, width, _ = frame.shape
        rgb = np.broadcast_to(frame[..., :3], (height, width, 3))
        self.frames.append(rgb.astype(np.uint8, order="C"))


def _is_image(rendered: Any) -> bool:
    """Return whether this is a grey, RGB or RGBA image of integers from 0 to 255."""
    if np.ndim(rendered) not in (2, 3):
        return False
    frame = np.atleast_3d(rendered)
    if frame.dtype.kind not in "iu" or frame.size == 0 or frame.shape[2] not in (1, 3, 4):
        return False
    return bool(frame.min() >= 0 and frame.max() <= 255)


def _play(saved: SavedAgent, experiment: Experiment, env: Any, shown_parts: Sequence[str]) -> Iterator[np.ndarray]:
    """Yield the frames of the episodes, beside these parts of the observation. A vector env's first env plays."""
    config = experiment.config
    camera = _Camera()
    env_count = 1
    if isinstance(env, VectorEnv):
        env_count = env.num_envs
    plan = EnvPlan(
        range(env_count),
        config.seed,
        seeds.Stream.FINAL_EVALUATION,
        step_cap(config, time_limit(env)),
        spaces=saved.agent.spaces,
        env_state=saved.env_state,
        episodes_in_a_row=config.eval_episodes,
        camera=camera,
    )
    quotas = [0] * env_count
    quotas[0] = config.eval_episodes
    group = Group(saved.agent, open_in_process(experiment, plan, env), quotas, np.random.default_rng(config.seed))
    with naming_evaluation_errors():
        group.reset()
        seen: list[np.ndarray] = []
        while True:
            *endings, latest = camera.frames
            camera.frames.clear()
            for frame in endings:  # The agent never sees an episode's last frame.
                yield _side_by_side(frame, seen)
            seen = [group.inputs[name][0].copy() for name in shown_parts]
            yield _side_by_side(latest, seen)
            if not group.active:
                return
            group.step(group.choose(config.eval_deterministic, config.eval_epsilon))


def _side_by_side(frame: np.ndarray, images: Sequence[np.ndarray]) -> np.ndarray:
    """Return the env's frame with each of the agent's (channels, height, width) images to its right."""
    if not images:
        return frame
    panels = [frame, *(_tile_channels(image, len(frame)) for image in images)]
    height = max(len(panel) for panel in panels)
    padded = [np.pad(panel, ((0, height - len(panel)), (0, 0), (0, 0))) for panel in panels]
    return np.hstack(padded)


def _tile_channels(image: np.ndarray, height: int) -> np.ndarray:
    """Return a grid of about this height with a grey tile for each channel, from black at the least to white."""
    channels, tile_height, tile_width = image.shape
    columns = math.ceil(math.sqrt(channels))
    rows = math.ceil(channels / columns)
    zoom = max(round(height / rows / tile_height), 1)  # A whole number keeps every pixel.
    levels = image.astype(float) - image.min()
    grey = (levels * 255 / (levels.max() or 1)).astype(np.uint8)
    grey = grey.repeat(zoom, axis=1).repeat(zoom, axis=2)

    cell_height = tile_height * zoom + BORDER
    cell_width = tile_width * zoom + BORDER
    grid = Image.new("RGB", (columns * cell_width + BORDER, rows * cell_height + BORDER), BORDER_COLOR)
    for index, channel in enumerate(grey):
        row, column = divmod(index, columns)
        grid.paste(Image.fromarray(channel), (column * cell_width + BORDER, row * cell_height + BORDER))
    return np.asarray(grid)


def _write_mp4(frames: Iterator[np.ndarray], fps: float, path: Path) -> None:
    frames = map(_with_even_sides, frames)
    first = next(frames)
    height, width, _ = first.shape
    written = 0
    with closing(imageio_ffmpeg.write_frames(str(path), (width, height), fps=fps, macro_block_size=2)) as encoder:
        encoder.send(None)
        for frame in itertools.chain([first], frames):
            encoder.send(frame.tobytes())
            written += 1
    # The encoder's exit status is not passed on, so a full disk shows only in the file.
    if _count_frames(path) < written:
        raise OSError("the video came out incomplete, as when the disk is full")


def _with_even_sides(frame: np.ndarray) -> np.ndarray:
    """Pad a frame as H.264 needs. The encoder would blur it to that size, with a warning."""
    height, width, _ = frame.shape
    return np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)))


def _count_frames(path: Path) -> int:
    """Return the number of frames in an MP4 file, or 0 if it cannot be decoded."""
    try:
        frames, _ = imageio_ffmpeg.count_frames_and_secs(path)
    except (OSError, RuntimeError):
        return 0
    return frames


def _write_gif(frames: Iterator[np.ndarray], fps: float, path: Path) -> None:
    # A GIF counts in hundredths of a second, and browsers need at least two for each image.
    hundredths = max(math.floor(100 / fps), 2)
    images = _resample(frames, images_per_frame=100 / fps / hundredths)
    first = next(images)
    first.save(path, save_all=True, append_images=images, duration=10 * hundredths, loop=0)
    # Reading to the last image fails if the file was cut short.
    with Image.open(path) as written:
        written.seek(written.n_frames - 1)  # type: ignore[attr-defined]


def _resample(frames: Iterator[np.ndarray], images_per_frame: float) -> Iterator[Image.Image]:
    """Yield the frames as images, repeating or dropping some to give this many for each frame on average."""
    count = 0
    for seen, frame in enumerate(frames, start=1):
        while count < seen * images_per_frame:
            yield Image.fromarray(frame)
            count += 1
