"""Named arrays, which carry samples from an env's step to the loss. A new field is one more name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]

OBSERVATIONS = "observations"
"""The whole observation. One that is kept in parts has a name for each, such as `observations.image`."""
MASKS = "action_masks"
STATES = "states"
"""All that a network's memory holds before a step, side by side."""
SEQUENCE_STARTS = "sequence_starts"
"""Marks the rows that take their state from `states`. Any other row goes on from the row before it."""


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
    return name.partition(".")[0] == OBSERVATIONS


class Parts(tuple[Any, ...]):
    """An observation's parts by name. It is a tuple because Gluon hands a block no dict."""

    _names: list[str]

    def __new__(cls, parts: Mapping[str, Any]) -> "Parts":
        self = super().__new__(cls, parts.values())
        self._names = list(parts)
        return self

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


def ungrouped(name: str, value: Any) -> dict[str, Any]:
    return {f"{name}.{key}": part for key, part in value.items()} if isinstance(value, Parts | dict) else {name: value}


class Fields:
    """Named arrays as users read them: `data.values` or `data["values"]`. A dict's own `values` would be in the way."""

    def __init__(self, arrays: dict[str, Any]) -> None:
        self._arrays = arrays

    def __getitem__(self, name: str) -> Any:
        return grouped(self._arrays, name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def keys(self) -> list[str]:
        return list(dict.fromkeys(name.partition(".")[0] for name in self._arrays))

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __or__(self, changes: Mapping[str, Any]) -> "Fields":
        return Fields(self._arrays | dict(changes))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self)})"
