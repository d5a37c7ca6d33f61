"""Named arrays, which carry samples from an env's step to the loss. A new field is one more name."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]

OBSERVATIONS = "observations"
"""The whole observation. One that is kept in parts has a name for each, such as `observations.image`."""
MASKS = "action_masks"
GLOBAL_STATE = "global_state"
"""What a central critic reads: the state of the whole env, and then the agent's own number, one-hot."""
STATES = "states"
"""All that a network's memory holds before a step, side by side."""
SEQUENCE_STARTS = "sequence_starts"
"""Marks the rows that take their state from `states`. Any other row goes on from the row before it."""
SEQUENCE_POSITIONS = "sequence_positions"
"""Numbers that rise by 1 along an env's steps, so that sequences are found again in any selection of rows."""
Tensor = Any
"""An NDArray or a Symbol. A formula takes `F`, which is `mx.nd` or `mx.sym` to match."""


def take(arrays: Mapping[str, np.ndarray], index: Any) -> Arrays:
    """An array with no axes holds for every row, so it is kept."""
    return {name: array[index] if array.ndim else array for name, array in arrays.items()}


def stack(rows: Sequence[Mapping[str, np.ndarray]]) -> Arrays:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def concatenate(batches: Sequence[Mapping[str, np.ndarray]]) -> Arrays:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def row_count(arrays: Mapping[str, np.ndarray]) -> int:
    return len(next(iter(arrays.values())))


def is_observation(name: str) -> bool:
    """`next_observations` and its like count too."""
    return name.partition(".")[0].rpartition("_")[2] == OBSERVATIONS


class Parts(tuple[Any, ...]):
    """An observation's parts by name. It is a tuple because Gluon hands a block no dict."""

    _names: list[str]

    def __new__(cls, parts: Mapping[str, Any]) -> "Parts":
        self = super().__new__(cls, parts.values())
        self._names = list(parts)
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (dict(self.items()),)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self._names:
            raise KeyError(f"The observation has no part {key!r}. It has: {', '.join(self._names)}.")
        return super().__getitem__(self._names.index(key) if isinstance(key, str) else key)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def keys(self) -> list[str]:
        return list(self._names)

    def values(self) -> list[Any]:
        return list(self)

    def items(self) -> Iterable[tuple[str, Any]]:
        return zip(self._names, self, strict=True)


def grouped(arrays: Mapping[str, Any], name: str) -> Any:
    """The array of that name, or the parts that it is kept in."""
    if name in arrays:
        return arrays[name]
    parts = {key.removeprefix(f"{name}."): array for key, array in arrays.items() if key.startswith(f"{name}.")}
    if not parts:
        raise KeyError(f"There is no {name!r}. There are: {', '.join(arrays)}.")
    return Parts(parts)


def ungrouped(values: Mapping[str, Any]) -> dict[str, Any]:
    """Each part gets a name of its own."""
    arrays: dict[str, Any] = {}
    for name, value in values.items():
        in_parts = isinstance(value, Parts | dict)
        arrays |= {f"{name}.{key}": part for key, part in value.items()} if in_parts else {name: value}
    return arrays


def whole_names(arrays: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.partition(".")[0] for name in arrays))


def frozen(arrays: Arrays) -> Arrays:
    """Made read-only, so that a user may keep them and a snapshot need not copy them."""
    for array in arrays.values():
        array.flags.writeable = False
    return arrays


def zero_scalars(arrays: Mapping[str, np.ndarray]) -> tuple[str, ...]:
    return tuple(name for name, array in arrays.items() if not array.ndim and not array)


def all_finite(array: np.ndarray) -> bool:
    """A sum of squares is the quickest look at a small array. Only an overflow needs a second one."""
    return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())
