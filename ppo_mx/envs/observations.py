"""From an env's observations to the named arrays that a network reads."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_mx.arrays import OBSERVATIONS, Arrays, Shapes, row_count, ungrouped
from ppo_mx.config import Config
from ppo_mx.envs.nesting import Path, describe_part, is_nested, leaves, nested, path_name, with_placeholders
from ppo_mx.errors import InputError, suggest

SUPPORTED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class ObservationError(InputError):
    """An observation does not fit its space. The message is a clause, which the catcher puts into a sentence."""


class Leaf:
    """Encodes one leaf of an observation.

    An image becomes (channels, height, width), and stays uint8 if it is. Anything else becomes a float32 vector,
    which is one-hot for discrete values.
    """

    def __init__(self, path: Path, space: Any, config: Config, layout: str | None) -> None:
        """A saved policy gives the `layout`. Otherwise it is chosen here."""
        self.path = path
        self.space = space
        self.is_image = layout != "flat" and _is_image(space, config, is_whole_observation=not path)
        self.layout = "flat"
        self.dtype: np.dtype[Any] = np.dtype(np.float32)
        self.shape: tuple[int, ...] = (spaces.flatdim(space),)
        self.axes = tuple(range(len(space.shape)))
        """The order into which the env's axes are put."""
        if self.is_image:
            self.layout = layout or _choose_layout(space, config.picture_layout)
            if space.dtype == np.uint8:
                self.dtype = np.dtype(np.uint8)
            if self.layout == "channels_last" and len(space.shape) > 2:
                *stack_axes, height_axis, width_axis, channel_axis = self.axes
                self.axes = (*stack_axes, channel_axis, height_axis, width_axis)
            *channels, height, width = [space.shape[axis] for axis in self.axes]
            self.shape = (math.prod(channels), height, width)
        self._batch_axes = [0] + [axis + 1 for axis in self.axes]
        self._is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
        self._is_discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        if self._is_discrete:
            self._sizes = np.ravel(_option_counts(space)).astype(int)
            self._offsets = np.cumsum(self._sizes) - self._sizes

    def pick(self, observation: Any) -> Any:
        """Return this leaf's value in a nested observation, or in a nested batch."""
        try:
            for key in self.path:
                observation = observation[key]
        except (LookupError, TypeError):
            raise self._error("is missing") from None
        return observation

    def encode(self, values: Any) -> np.ndarray:
        """Encode a batch of the env's values."""
        try:
            array = np.asarray(values)
        except ValueError:
            raise self._error("has parts of unequal shapes") from None
        if self._is_vector and array.shape[1:] == self.shape and array.dtype.kind == "f":  # the quick, usual case
            return array.astype(np.float32, copy=False)

        if array.ndim == 0:
            raise self._error(f"is {repr(values)[:80]}")
        if array.dtype.kind not in "fiub":
            raise self._error(f"is {repr(values[0])[:80]}")
        if not self._takes_shape(array.shape[1:]):
            raise self._error(f"has the shape {array.shape[1:]}")
        if self._is_discrete:
            return self._one_hot(array.reshape(len(array), -1))
        if self.dtype == np.uint8 and array.dtype != np.uint8:
            self._refuse_values(array, (array != np.floor(array)) | (array < 0) | (array > 255))
        if self.is_image:
            array = array.transpose(self._batch_axes)
        return array.reshape(len(array), *self.shape).astype(self.dtype, copy=False)

    def _takes_shape(self, shape: tuple[int, ...]) -> bool:
        """Return whether a value may have this shape. A part with one number may be a scalar or a vector."""
        if shape == self.space.shape:
            return True
        return bool(self.path) and math.prod(self.space.shape) == 1 and shape in ((), (1,))

    def _one_hot(self, array: np.ndarray) -> np.ndarray:
        choices = array.astype(float) - np.ravel(self.space.start)
        self._refuse_values(array, (choices != np.floor(choices)) | (choices < 0) | (choices >= self._sizes))
        encoded = np.zeros((len(array), *self.shape), self.dtype)
        encoded[np.arange(len(array))[:, None], choices.astype(int) + self._offsets] = 1
        return encoded

    def _refuse_values(self, array: np.ndarray, is_wrong: np.ndarray) -> None:
        if is_wrong.any():
            raise self._error(f"holds {array[is_wrong][0]:g}")

    def _error(self, problem: str) -> ObservationError:
        part = "value"
        if self.path:
            part = f"part {path_name(self.path)!r}"
        return ObservationError(f"the observation's {part} {problem}, but its space is {self.space}")


def _option_counts(space: Any) -> Any:
    if isinstance(space, spaces.Discrete):
        return space.n
    return space.nvec


def _is_image(space: Space[Any], config: Config, is_whole_observation: bool) -> bool:
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3, 4) or config.picture_layout == "flat":
        return False
    if config.network == "conv" or config.picture_layout != "auto":
        return is_whole_observation or len(space.shape) > 2 or space.dtype == np.uint8
    return space.dtype == np.uint8 and space.high.max() == 255


def _choose_layout(space: spaces.Box, setting: str) -> str:
    """Return where an image's channels are: beside a square, or else at an end that is much shorter than the rest."""
    if setting != "auto":
        return setting
    if len(space.shape) < 3:
        return "channels_first"
    first, middle, last = space.shape[-3:]
    if first == middle and middle != last:
        return "channels_last"
    if middle == last and first != middle:
        return "channels_first"
    if 2 * last <= min(first, middle):
        return "channels_last"
    if 2 * first <= min(middle, last):
        return "channels_first"
    if first == middle == last and space.dtype == bool:  # planes of objects, as in MinAtar and board games
        return "channels_last"
    raise InputError(
        f"The shape {space.shape} does not show which axis holds the channels. "
        "Set --picture-layout to channels_first or channels_last."
    )


class ObservationCodec:
    """Encodes whole observations.

    The result is one array, `observations`. If the space nests an image, or `flatten_observations` is off, it is an
    array for each leaf.
    """

    def __init__(self, space: Space[Any], config: Config, layouts: Mapping[str, str]) -> None:
        dropped = config.drop_observations
        _check_dropped_names(space, dropped)
        self.space = with_placeholders(space, dropped)
        self.leaves = []
        for path, leaf_space in leaves(self.space).items():
            if path_name(path) not in dropped:
                _check_supported(leaf_space, path)
                self.leaves.append(Leaf(path, leaf_space, config, layouts.get(path_name(path))))
        if not self.leaves:
            raise InputError(f"Nothing is left to observe in {space}.")
        has_image = any(leaf.is_image for leaf in self.leaves)
        if config.network == "conv" and not has_image:
            raise InputError(f"network conv needs images, but the observation space is {space}.")

        self._is_nested = is_nested(space)
        self.in_parts = self._is_nested and (has_image or not config.flatten_observations)
        self.parts: dict[str, list[Leaf]] = {OBSERVATIONS: self.leaves}
        """The leaves that are joined in each array."""
        if self.in_parts:
            self.parts = {f"{OBSERVATIONS}.{path_name(leaf.path)}": [leaf] for leaf in self.leaves}
        self.shapes: Shapes = {}
        for name, part in self.parts.items():
            width = sum(leaf.shape[0] for leaf in part)
            self.shapes[name] = (width, *part[0].shape[1:])
        self.dtypes = {name: part[0].dtype for name, part in self.parts.items()}
        self.images = [name for name, part in self.parts.items() if part[0].is_image]
        self.is_ambiguous = any(leaf.shape == leaf.space.shape and leaf.axes[0] != 0 for leaf in self.leaves)
        """Whether encoding moves an image's axes and yet keeps its shape."""

    def encode(self, observations: Sequence[Any]) -> Arrays:
        """Encode a list of observations, or an array of them. The result may share an array's memory."""
        if not self._is_nested:
            return {OBSERVATIONS: self.leaves[0].encode(observations)}
        encoded = {}
        for leaf in self.leaves:
            encoded[leaf] = leaf.encode([leaf.pick(observation) for observation in observations])
        return self._join_leaves(encoded)

    def encode_batch(self, observations: Any) -> Arrays:
        """Encode what `encode` takes, or a tuple or dict of batches, as vector envs give them."""
        if not self._is_nested:
            return {OBSERVATIONS: self.leaves[0].encode(observations)}
        is_dict = isinstance(self.space, spaces.Dict) and isinstance(observations, dict)
        is_tuple = isinstance(self.space, spaces.Tuple) and isinstance(observations, tuple)
        if not (is_dict or is_tuple):
            return self.encode(observations)
        encoded = {leaf: leaf.encode(leaf.pick(observations)) for leaf in self.leaves}
        if len({len(array) for array in encoded.values()}) > 1:
            raise ObservationError("its parts have unequal lengths")
        return self._join_leaves(encoded)

    def _join_leaves(self, encoded: dict[Leaf, np.ndarray]) -> Arrays:
        joined = {}
        for name, part in self.parts.items():
            joined[name] = np.concatenate([encoded[leaf] for leaf in part], axis=1)
        return joined

    def leading_axes(self, observations: Any) -> tuple[int, ...] | None:
        """Return the batch axes of observations that are encoded already, as a rollout's are, or else None."""
        arrays = ungrouped({OBSERVATIONS: observations})
        if arrays.keys() != self.shapes.keys():
            return None
        leading = set()
        for name, array in arrays.items():
            shape = self.shapes[name]
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub":
                return None
            if array.shape[-len(shape) :] != shape:
                return None
            if self.dtypes[name] == np.uint8 and array.dtype != np.uint8:
                return None
            leading.add(array.shape[: -len(shape)])
        if len(leading) > 1 or () in leading:  # With no batch axis, it may be a batch of the env's.
            return None
        return leading.pop()

    def read(self, observations: Any) -> tuple[Arrays, tuple[int, ...]]:
        """Return rows and their leading axes, from observations that are encoded already or a batch of the env's."""
        leading = self.leading_axes(observations)
        if leading is not None:
            arrays = ungrouped({OBSERVATIONS: observations})
            rows = {}
            for name, shape in self.shapes.items():
                rows[name] = arrays[name].reshape(-1, *shape).astype(self.dtypes[name], copy=False)
            return rows, leading
        try:
            arrays = self.encode_batch(observations)
            return arrays, (row_count(arrays),)
        except ObservationError as error:
            problem = str(error)
        except (TypeError, LookupError):
            problem = "these do not fit"
        shapes = " and ".join(f"{shape} {self.dtypes[name]}" for name, shape in self.shapes.items())
        raise InputError(
            f"Observations must be as a rollout holds them, with rows of {shapes}, or a batch as the env gives them. "
            f"Read as a batch from the env, {problem}."
        )

    def examples(self, count: int) -> list[Any]:
        """Return observations for checks. They are the same at every call."""
        rng = np.random.default_rng(0)
        examples = []
        for _ in range(count):
            values = {path: _example(leaf_space, rng) for path, leaf_space in leaves(self.space).items()}
            examples.append(nested(self.space, values))
        return examples


def _check_dropped_names(space: Space[Any], dropped: tuple[str, ...]) -> None:
    names = []
    for path in leaves(space):
        for end in range(1, len(path) + 1):
            names.append(path_name(path[:end]))
    for name in dropped:
        if name not in names:
            raise InputError(f"drop_observations names {name!r}, which is not a part of {space}.{suggest(name, names)}")


def _check_supported(space: Space[Any], path: Path) -> None:
    if isinstance(space, SUPPORTED):
        return
    advice = "Use Box, Discrete, MultiDiscrete or MultiBinary, or a Tuple or Dict of them."
    if path:
        advice = f"Leave it out with --drop-observations {path_name(path)}."
    raise InputError(f"The observation space {describe_part(space, path)} is not supported. {advice}")


def _example(space: Any, rng: np.random.Generator) -> Any:
    """Return a modest value of a leaf. A sample from bounds of 1e38 would overflow a network."""
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":
        return rng.normal(size=space.shape).clip(space.low, space.high).astype(space.dtype)
    if isinstance(space, spaces.Box):
        low = np.clip(0, space.low, space.high).astype(np.int64)
        high = np.minimum(space.high, low + 255).astype(np.int64)
        return rng.integers(low, high, endpoint=True).astype(space.dtype)
    if isinstance(space, spaces.MultiBinary):
        return rng.integers(2, size=space.shape, dtype=space.dtype)
    return space.start + rng.integers(_option_counts(space))
