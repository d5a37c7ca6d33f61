"""From an env's observations to the named arrays that a network reads."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_mx.arrays import OBSERVATIONS, Arrays, row_count, ungrouped
from ppo_mx.config import Config
from ppo_mx.envs.nesting import Path, is_nested, leaves, nested, path_name, with_placeholders
from ppo_mx.errors import InputError, RunError, suggest

SUPPORTED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class ObservationError(InputError):
    """An observation does not fit its space."""


class NamingFaults:
    """A context that puts the env's name to its faults. It is entered in every step, where a generator is too slow."""

    def __init__(self, env_name: str) -> None:
        self._name = env_name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, fault: BaseException | None, traceback: Any) -> None:
        if isinstance(fault, ObservationError):
            raise InputError(f"{self._name}: {fault}.") from None
        if isinstance(fault, SystemExit):
            raise RunError(f"{self._name} called sys.exit({'' if fault.code is None else repr(fault.code)}).") from None


class Leaf:
    """A picture becomes (channels, height, width), and stays uint8 if it is. Anything else becomes a float32 vector."""

    def __init__(self, path: Path, space: Any, config: Config, layout: str | None) -> None:
        """A saved policy gives the `layout`. Otherwise it is chosen here."""
        self.path, self.space = path, space
        self.is_picture = layout != "flat" and _is_picture(space, config, alone=not path)
        self.layout = (layout or _layout(space, config.picture_layout)) if self.is_picture else "flat"
        self.dtype = np.dtype(np.uint8 if self.is_picture and space.dtype == np.uint8 else np.float32)
        self.shape: tuple[int, ...] = (spaces.flatdim(space),)
        self.axes = tuple(range(len(space.shape)))
        """The order into which the env's axes are put."""
        if self.is_picture:
            if self.layout == "channels_last" and len(space.shape) > 2:
                self.axes = (*self.axes[:-3], self.axes[-1], *self.axes[-3:-1])
            *channels, height, width = (space.shape[axis] for axis in self.axes)
            self.shape = (math.prod(channels), height, width)
        self._batch_axes = (0, *(axis + 1 for axis in self.axes))
        self._plain_shape = self.shape if isinstance(space, spaces.Box) and len(space.shape) == 1 else None
        """That of a vector, which needs no more than a cast."""
        self._sizes = None
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self._sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(int)
            self._offsets = np.cumsum(self._sizes) - self._sizes

    def encode(self, values: Any) -> np.ndarray:
        """A batch of the env's values."""
        try:
            array = np.asarray(values)
        except ValueError:
            raise self._misfit("has parts of unequal shapes") from None
        if array.shape[1:] == self._plain_shape and array.dtype.kind == "f":
            return array.astype(np.float32, copy=False)
        if array.dtype.kind not in "fiub" or not array.ndim:
            raise self._misfit(f"is {repr(values[0] if array.ndim else values)[:80]}")
        if array.shape[1:] != self.space.shape and not (self.path and array.shape[1:] in self._near_shapes()):
            raise self._misfit(f"has the shape {array.shape[1:]}")
        if self.dtype == np.uint8 and array.dtype != np.uint8:
            self._refuse(array, (array != np.floor(array)) | (array < 0) | (array > 255))
        if self._sizes is not None:
            return self._one_hot(array.reshape(len(array), -1))
        if self.is_picture:
            array = array.transpose(self._batch_axes)
        return array.reshape(len(array), *self.shape).astype(self.dtype, copy=False)

    def _near_shapes(self) -> list[tuple[int, ...]]:
        """A part with one number may come as a scalar, or the other way round."""
        return [(), (1,)] if math.prod(self.space.shape) == 1 else []

    def _one_hot(self, array: np.ndarray) -> np.ndarray:
        choices = array.astype(float) - np.ravel(self.space.start)
        self._refuse(array, (choices != np.floor(choices)) | (choices < 0) | (choices >= self._sizes))
        encoded = np.zeros((len(array), *self.shape), self.dtype)
        encoded[np.arange(len(array))[:, None], choices.astype(int) + self._offsets] = 1
        return encoded

    def _refuse(self, array: np.ndarray, wrong: np.ndarray) -> None:
        if wrong.any():
            raise self._misfit(f"holds {array[wrong][0]:g}")

    def _misfit(self, fault: str) -> ObservationError:
        part = f"part {path_name(self.path)!r}" if self.path else "value"
        return ObservationError(f"the observation's {part} {fault}, but its space is {self.space}")

    def pick(self, observation: Any) -> Any:
        try:
            for key in self.path:
                observation = observation[key]
        except (LookupError, TypeError):
            raise self._misfit("is missing") from None
        return observation


def _layout(space: spaces.Box, chosen: str) -> str:
    """The channels are the axis beside a square, or else an end that is much shorter than the other two axes."""
    if chosen != "auto" or len(space.shape) < 3:
        return "channels_first" if chosen == "auto" else chosen
    first, middle, last = space.shape[-3:]
    if (first == middle) != (middle == last):
        return "channels_last" if first == middle else "channels_first"
    if 2 * min(first, last) <= min(middle, max(first, last)):
        return "channels_last" if last < first else "channels_first"
    if first == middle == last and space.dtype == bool:  # planes of objects, as in MinAtar and board games
        return "channels_last"
    raise InputError(
        f"The shape {space.shape} does not show which axis holds the channels. "
        "Set --picture-layout to channels_first or channels_last."
    )


def _is_picture(space: Space[Any], config: Config, alone: bool) -> bool:
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3, 4) or config.picture_layout == "flat":
        return False
    if config.network == "conv" or config.picture_layout != "auto":
        return alone or len(space.shape) > 2 or space.dtype == np.uint8
    return space.dtype == np.uint8 and space.high.max() == 255


class ObservationCodec:
    """An observation is one array, `observations`, unless it nests a picture or `flatten_observations` is off."""

    def __init__(self, space: Space[Any], config: Config, layouts: Mapping[str, str]) -> None:
        dropped = config.drop_observations
        names = [path_name(path[:end]) for path in leaves(space) for end in range(1, len(path) + 1)]
        for name in set(dropped) - set(names):
            raise InputError(f"drop_observations names {name!r}, which is no part of {space}.{suggest(name, names)}")
        self.space = with_placeholders(space, dropped)
        kept = {path: leaf for path, leaf in leaves(self.space).items() if path_name(path) not in dropped}
        for path, leaf in kept.items():
            if not isinstance(leaf, SUPPORTED):
                part = f" of the part {path_name(path)!r}" if path else ""
                cure = f"Leave it out with --drop-observations {path_name(path)}." if path else ""
                raise InputError(
                    f"The observation space {leaf}{part} is not supported. "
                    + (cure or "Use Box, Discrete, MultiDiscrete or MultiBinary, or a Tuple or Dict of them.")
                )
        if not kept:
            raise InputError(f"Nothing is left to observe in {space}.")
        self.leaves = [Leaf(path, leaf, config, layouts.get(path_name(path))) for path, leaf in kept.items()]
        has_picture = any(leaf.is_picture for leaf in self.leaves)
        if config.network == "conv" and not has_picture:
            raise InputError(f"network conv needs pictures, but the observation space is {space}.")
        self._is_nested = is_nested(space)
        self.in_parts = is_nested(space) and (has_picture or not config.flatten_observations)
        self.parts: dict[str, list[Leaf]] = {OBSERVATIONS: self.leaves}
        """The leaves that are joined in each array."""
        if self.in_parts:
            self.parts = {f"{OBSERVATIONS}.{path_name(leaf.path)}": [leaf] for leaf in self.leaves}
        self.shapes = {
            name: (sum(leaf.shape[0] for leaf in part), *part[0].shape[1:]) for name, part in self.parts.items()
        }
        self.dtypes = {name: part[0].dtype for name, part in self.parts.items()}
        self.images = [name for name, part in self.parts.items() if part[0].is_picture]
        self.is_ambiguous = any(leaf.shape == leaf.space.shape and leaf.axes[0] for leaf in self.leaves)
        """Whether encoding moves a picture's axes and yet keeps its shape."""

    def encode(self, observations: Sequence[Any]) -> Arrays:
        """A list of observations, or an array of them. The result may share an array's memory."""
        if not self._is_nested:
            return {OBSERVATIONS: self.leaves[0].encode(observations)}
        return {
            name: np.concatenate([leaf.encode([leaf.pick(row) for row in observations]) for leaf in part], axis=1)
            for name, part in self.parts.items()
        }

    def encode_batch(self, observations: Any) -> Arrays:
        """As `encode`, but also a tuple or dict of batches, as vector envs give them."""
        if not self._is_nested:
            return self.encode(observations)
        is_dict = isinstance(self.space, spaces.Dict) and isinstance(observations, dict)
        if not (is_dict or (isinstance(self.space, spaces.Tuple) and isinstance(observations, tuple))):
            return self.encode(observations)
        encoded = {name: [leaf.encode(leaf.pick(observations)) for leaf in part] for name, part in self.parts.items()}
        if len({len(array) for arrays in encoded.values() for array in arrays}) > 1:
            raise ObservationError("its parts have unequal lengths")
        return {name: np.concatenate(arrays, axis=1) for name, arrays in encoded.items()}

    def leading_axes(self, observations: Any) -> tuple[int, ...] | None:
        """Those of observations that are encoded already, as a rollout's are. None for anything else."""
        arrays = ungrouped({OBSERVATIONS: observations})
        if arrays.keys() != self.shapes.keys() or not all(isinstance(array, np.ndarray) for array in arrays.values()):
            return None
        leading = {array.shape[: -len(self.shapes[name])] for name, array in arrays.items()}
        fits = all(
            array.shape[-len(self.shapes[name]) :] == self.shapes[name]
            and array.dtype.kind in "fiub"
            and (self.dtypes[name] != np.uint8 or array.dtype == np.uint8)
            for name, array in arrays.items()
        )
        return leading.pop() if fits and len(leading) == 1 else None

    def read(self, observations: Any) -> tuple[Arrays, tuple[int, ...]]:
        """Rows and their leading axes, from observations that are encoded already or else from a batch of the env's."""
        if (leading := self.leading_axes(observations)) is not None:
            arrays = ungrouped({OBSERVATIONS: observations})
            return {name: arrays[name].reshape(-1, *shape) for name, shape in self.shapes.items()}, leading
        try:
            arrays = self.encode_batch(observations)
        except (ObservationError, TypeError, LookupError) as fault:
            shapes = " and ".join(f"{shape} {self.dtypes[name]}" for name, shape in self.shapes.items())
            raise InputError(
                f"Observations must be as a rollout holds them, with rows of {shapes}, or a batch as the env gives "
                f"them. Read as the env's, {fault if isinstance(fault, ObservationError) else 'these do not fit'}."
            ) from None
        return arrays, (row_count(arrays),)

    def examples(self, count: int) -> list[Any]:
        """Observations for checks. They are the same at every call."""
        rng = np.random.default_rng(0)
        found = leaves(self.space)
        return [nested(self.space, lambda path: _example(found[path], rng)) for _ in range(count)]


def _example(space: Any, rng: np.random.Generator) -> Any:
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":  # Bounds of 1e38 would overflow a network.
        return rng.normal(size=space.shape).clip(space.low, space.high).astype(space.dtype)
    if isinstance(space, spaces.Box):
        low = np.clip(0, space.low, space.high).astype(np.int64)
        return rng.integers(low, np.minimum(space.high, low + 255).astype(np.int64), endpoint=True).astype(space.dtype)
    if isinstance(space, spaces.MultiBinary):
        return rng.integers(2, size=space.shape, dtype=space.dtype)
    return space.start + rng.integers(space.n if isinstance(space, spaces.Discrete) else space.nvec)
