"""From a policy's squashed samples to actions that the env accepts.

A batch of samples is (B, K) float32: the discrete choices, each counted from 0, and then the real numbers.
"""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_mx.envs.nesting import Path, is_nested, leaves, nested, path_name
from ppo_mx.errors import InputError

MAX_BOX_CHOICES = 4096


class Choices:
    def __init__(self, space: Any, sizes: Any, starts: Any) -> None:
        self.space = space
        self.sizes = [int(size) for size in np.ravel(sizes)]
        self.starts = np.ravel(starts).astype(np.int64)
        self.width, self._has_starts, self._shape = len(self.sizes), self.starts.any(), (-1, *space.shape)

    def decode(self, samples: np.ndarray) -> np.ndarray:
        choices = samples.astype(np.int64) + self.starts if self._has_starts else samples
        return choices.astype(self.space.dtype).reshape(self._shape)


class Reals:
    """They are clipped to [-1, 1] and stretched over the bounds."""

    def __init__(self, space: spaces.Box) -> None:
        self.space = space
        self.width = space.low.size
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        self.centre, self.radius = (high + low) / 2, (high - low) / 2
        self._low, self._high, self._dtype, self._shape = low, high, space.dtype, (-1, *space.shape)

    def decode(self, samples: np.ndarray) -> np.ndarray:
        unit = samples.reshape(self._shape)
        # Clipping last also catches a bound overshot by rounding.
        return np.minimum(np.maximum(self.centre + self.radius * unit, self._low), self._high).astype(self._dtype)


def _leaf(path: Path, space: Space[Any]) -> Choices | Reals:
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
        f"The action space {space}{f' of the part {path_name(path)!r}' if path else ''} is not supported. "
        "Use Discrete, MultiDiscrete, MultiBinary, a Box of floats with finite bounds, "
        f"a Box of integers with up to {MAX_BOX_CHOICES:,} values each, or a Dict or Tuple of them."
    )


class ActionCodec:
    def __init__(self, space: Space[Any]) -> None:
        self.space, self._is_nested = space, is_nested(space)
        found = {path: _leaf(path, leaf) for path, leaf in leaves(space).items()}
        self.leaves = dict(sorted(found.items(), key=lambda item: isinstance(item[1], Reals)))
        self.sizes = [size for leaf in self.leaves.values() if isinstance(leaf, Choices) for size in leaf.sizes]
        """How many options each discrete choice has."""
        ends = np.cumsum([leaf.width for leaf in self.leaves.values()]).tolist()
        self.columns = {
            path: slice(end - self.leaves[path].width, end) for path, end in zip(self.leaves, ends, strict=True)
        }
        self.width = ends[-1]
        self.real_count = self.width - len(self.sizes)

    def pack(self, samples: np.ndarray) -> np.ndarray:
        """The env's actions in one array of numbers, which can be saved. Nested ones lie leaf by leaf in a row."""
        if not self._is_nested:
            return self.leaves[()].decode(samples)
        decoded = [leaf.decode(samples[:, self.columns[path]]) for path, leaf in self.leaves.items()]
        return np.concatenate([leaf.reshape(len(samples), -1) for leaf in decoded], axis=1, dtype=np.float64)

    def _unpack_leaves(self, packed: np.ndarray) -> dict[Path, np.ndarray]:
        return {
            path: packed[:, self.columns[path]].astype(leaf.space.dtype).reshape(len(packed), *leaf.space.shape)
            for path, leaf in self.leaves.items()
        }

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        """One action for each row, which the env is free to change. Dicts and tuples come in an array of objects."""
        if not self._is_nested:
            return packed.copy()
        batches, actions = self._unpack_leaves(packed), np.empty(len(packed), object)
        for row in range(len(packed)):
            actions[row] = nested(self.space, {path: batch[row] for path, batch in batches.items()}.__getitem__)
        return actions

    def unpack_batch(self, packed: np.ndarray) -> Any:
        """As a vector env takes them."""
        return nested(self.space, self._unpack_leaves(packed).__getitem__) if self._is_nested else packed

    def decode(self, samples: np.ndarray) -> np.ndarray:
        return self.unpack(self.pack(samples))

    def first_legal(self, count: int, masks: np.ndarray | None) -> np.ndarray:
        """Samples for rows that no policy chooses for."""
        samples = np.zeros((count, self.width), np.float32)
        for choice, legal in enumerate(() if masks is None else np.split(masks, np.cumsum(self.sizes)[:-1], axis=1)):
            samples[:, choice] = legal.argmax(axis=1)
        return samples

    def has_legal_action(self, masks: np.ndarray) -> np.ndarray:
        """(B,), for a batch of encoded masks."""
        return np.logical_or.reduceat(masks, np.cumsum([0, *self.sizes[:-1]]), axis=1).all(axis=1)
