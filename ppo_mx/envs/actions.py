"""From a policy's squashed samples to the env's actions, and from the env's masks to the policy's.

A batch of samples is (B, K) float32: the discrete choices, each counted from 0, and then the real numbers.
An encoded mask is one row of booleans: each option of each choice, side by side.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_mx.envs.nesting import Path, children, describe_part, is_nested, leaves, nested
from ppo_mx.errors import InputError

MAX_BOX_CHOICES = 4096
MASK_KEY = "action_mask"


class Choices:
    """A part of an action that consists of integers, each of which is an independent choice."""

    def __init__(self, space: Any, sizes: Any, starts: Any) -> None:
        self.space = space
        self.sizes = [int(size) for size in np.ravel(sizes)]
        self.starts = np.ravel(starts).astype(np.int64)
        self.width = len(self.sizes)
        self._has_starts = bool(self.starts.any())
        self._batch_shape = (-1, *space.shape)

    def decode(self, samples: np.ndarray) -> np.ndarray:
        """Return a batch of the space's values."""
        if self._has_starts:
            samples = samples.astype(np.int64) + self.starts
        return samples.astype(self.space.dtype).reshape(self._batch_shape)


class Reals:
    """A part of an action that consists of floats. Samples from -1 to 1 are scaled to the bounds, and clipped."""

    def __init__(self, space: spaces.Box) -> None:
        self.space = space
        self.width = space.low.size
        self._low = space.low.astype(np.float64)
        self._high = space.high.astype(np.float64)
        self.centre = self._high / 2 + self._low / 2  # Bounds at the float limit would overflow in a sum.
        self.radius = self._high / 2 - self._low / 2
        self._batch_shape = (-1, *space.shape)

    def decode(self, samples: np.ndarray) -> np.ndarray:
        """Return a batch of the space's values."""
        scaled = self.centre + self.radius * samples.reshape(self._batch_shape)
        # Clipping last also catches a bound overshot by rounding. np.clip is slower.
        return np.minimum(np.maximum(scaled, self._low), self._high).astype(self.space.dtype)


def _make_leaf(path: Path, space: Space[Any]) -> Choices | Reals:
    if isinstance(space, spaces.Discrete):
        return Choices(space, space.n, space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return Choices(space, space.nvec, space.start)
    if isinstance(space, spaces.MultiBinary):
        return Choices(space, np.full(space.shape, 2), np.zeros(space.shape))
    if isinstance(space, spaces.Box) and space.is_bounded():
        if np.issubdtype(space.dtype, np.floating):
            return Reals(space)
        sizes = space.high.astype(np.float64) - space.low + 1
        if sizes.max() <= MAX_BOX_CHOICES:
            return Choices(space, sizes, space.low)
    raise InputError(
        f"The action space {describe_part(space, path)} is not supported. "
        "Use Discrete, MultiDiscrete, MultiBinary, a Box of floats with finite bounds, "
        f"a Box of integers with up to {MAX_BOX_CHOICES:,} values each, or a Dict or Tuple of them."
    )


class ActionCodec:
    """Turns samples into actions. In between they are *packed*: the env's values in one array, which can be saved."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self._is_nested = is_nested(space)
        found = {path: _make_leaf(path, leaf) for path, leaf in leaves(space).items()}
        choices = {path: leaf for path, leaf in found.items() if isinstance(leaf, Choices)}
        reals = {path: leaf for path, leaf in found.items() if isinstance(leaf, Reals)}
        self.leaves: dict[Path, Choices | Reals] = {**choices, **reals}
        self.sizes: list[int] = []
        """How many options each discrete choice has."""
        for choice in choices.values():
            self.sizes.extend(choice.sizes)
        self.columns: dict[Path, slice] = {}
        """Where each leaf lies in a sample."""
        self.width = 0
        for path, leaf in self.leaves.items():
            self.columns[path] = slice(self.width, self.width + leaf.width)
            self.width += leaf.width
        self.real_count = self.width - len(self.sizes)
        self._first_options = np.cumsum([0, *self.sizes[:-1]])
        self.flat_mask_shape: tuple[int] | None = None
        """The shape of a mask that is in its encoded order already. The order of a nested space's parts may differ."""
        if not self._is_nested:
            self.flat_mask_shape = (sum(self.sizes),)

    def refuse_stand_in_bounds(self) -> None:
        """Raise an InputError for a bound at the limit of its float type or of float32, which stands for infinity."""
        for path, leaf in self.leaves.items():
            if not isinstance(leaf, Reals):
                continue
            limit = min(float(np.finfo(leaf.space.dtype.name).max), float(np.finfo(np.float32).max))
            if (np.abs([leaf.space.low, leaf.space.high]) >= limit).any():
                raise InputError(
                    f"The action space {describe_part(leaf.space, path)} has a bound at the float limit, which stands "
                    "for infinity. Actions are scaled to their bounds, so give it realistic bounds with a wrapper."
                )

    def pack(self, samples: np.ndarray) -> np.ndarray:
        """Return the packed actions. The leaves of a nested action lie side by side in its row."""
        if not self._is_nested:
            return self.leaves[()].decode(samples)
        decoded = [leaf.decode(samples[:, self.columns[path]]) for path, leaf in self.leaves.items()]
        return np.concatenate([batch.reshape(len(samples), -1) for batch in decoded], axis=1, dtype=np.float64)

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        """Return an action for each row, which the env is free to change. Nested ones come in an array of objects."""
        if not self._is_nested:
            return packed.copy()
        batches = self._unpack_leaves(packed)
        actions = np.empty(len(packed), object)
        for row in range(len(packed)):
            actions[row] = nested(self.space, {path: batch[row] for path, batch in batches.items()})
        return actions

    def unpack_batch(self, packed: np.ndarray) -> Any:
        """Return the actions as a vector env takes them."""
        if not self._is_nested:
            return packed
        return nested(self.space, self._unpack_leaves(packed))

    def _unpack_leaves(self, packed: np.ndarray) -> dict[Path, np.ndarray]:
        return {
            path: packed[:, self.columns[path]].astype(leaf.space.dtype).reshape(len(packed), *leaf.space.shape)
            for path, leaf in self.leaves.items()
        }

    def decode(self, samples: np.ndarray) -> np.ndarray:
        """Return the env's action for each sample."""
        return self.unpack(self.pack(samples))

    def first_legal(self, count: int, masks: np.ndarray | None) -> np.ndarray:
        """Return samples that take the first legal option of each choice, for rows that no policy chooses for."""
        samples = np.zeros((count, self.width), np.float32)
        if masks is not None:
            for choice, legal in enumerate(np.split(masks, np.cumsum(self.sizes)[:-1], axis=1)):
                samples[:, choice] = legal.argmax(axis=1)
        return samples

    def has_legal_action(self, masks: np.ndarray) -> np.ndarray:
        """Return for each encoded mask whether every choice has a legal option."""
        return np.logical_or.reduceat(masks, self._first_options, axis=1).all(axis=1)


def given_masks(observation: Any, info: Mapping[str, Any]) -> list[Any]:
    """Return the masks that one env's info and observation hold."""
    return [source[MASK_KEY] for source in (info, observation) if isinstance(source, Mapping) and MASK_KEY in source]


def combine_masks(masks: Sequence[Any], codec: ActionCodec, declared: Space[Any]) -> np.ndarray:
    """Return the encoded mask of the actions that are legal in all of the env's masks."""
    if not masks:
        raise InputError(
            f'action_masks needs info["{MASK_KEY}"], observation["{MASK_KEY}"] or action_masks() from the env.'
        )
    return functools.reduce(np.logical_and, [encode_mask(mask, codec, declared) for mask in masks])


def encode_mask(mask: Any, codec: ActionCodec, declared: Space[Any] | None = None) -> np.ndarray:
    """Encode a mask that is nested as the space is, or flat in the order in which the env has `declared` its parts."""
    if declared is None:
        declared = codec.space
    try:
        if type(mask) is np.ndarray and mask.shape == codec.flat_mask_shape:  # the quick, usual case
            flat = mask
        else:
            by_leaf = _split_mask(mask, codec, declared, ())
            flat = np.concatenate([by_leaf[path] for path in codec.leaves if path in by_leaf])
        is_valid = flat.dtype == bool or (flat.dtype.kind in "fiu" and ((flat == 0) | (flat == 1)).all())
    except (LookupError, TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise InputError(
            f"A mask for {codec.space} must have a 0 or 1 for each option of each discrete action: rows of "
            f"{codec.sizes}, or one row of {sum(codec.sizes)}. But this is {repr(mask)[:80]}."
        )
    return flat.astype(bool)


def _split_mask(mask: Any, codec: ActionCodec, space: Space[Any], path: Path) -> dict[Path, np.ndarray]:
    """Return a flat mask for each discrete leaf of the part at `path`. Raise a ValueError if the mask does not fit."""
    sizes = {}
    for leaf_path in leaves(space, path):
        leaf = codec.leaves[leaf_path]
        if isinstance(leaf, Choices):
            sizes[leaf_path] = leaf.sizes
    if not sizes:
        return {}

    is_flat = not isinstance(mask, Mapping) and np.isscalar(mask[0])
    if is_nested(space) and not is_flat:
        if isinstance(space, spaces.Dict) != isinstance(mask, Mapping) or len(mask) > len(children(space)):
            raise ValueError(mask)
        discrete_keys = {leaf_path[len(path)] for leaf_path in sizes}
        by_leaf = {}
        for key, child in children(space).items():
            if key in discrete_keys:
                by_leaf.update(_split_mask(mask[key], codec, child, (*path, key)))
        return by_leaf

    # Either one row for the whole part, or a row for each choice of a leaf.
    rows = _mask_rows(mask)
    row_lengths = [len(row) for row in rows]
    ends = np.cumsum([sum(leaf_sizes) for leaf_sizes in sizes.values()])
    if row_lengths != [ends[-1]] and row_lengths != sizes.get(path):
        raise ValueError(mask)
    return dict(zip(sizes, np.split(np.concatenate(rows), ends[:-1]), strict=True))


def _mask_rows(mask: Any) -> list[np.ndarray]:
    """Return the innermost rows of a mask, in order."""
    if isinstance(mask, np.ndarray):
        is_row = mask.ndim == 1 and mask.dtype != object
    else:
        is_row = all(np.isscalar(item) for item in mask)
    if is_row:
        return [np.asarray(mask)]
    rows = []
    for item in mask:
        if item is not None:
            rows.extend(_mask_rows(item))
    return rows
