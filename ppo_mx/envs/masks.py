"""From the masks that an env gives to one row of booleans: each option of each choice, side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_mx.envs.actions import ActionCodec, Choices
from ppo_mx.envs.nesting import Path, children, is_nested, leaves
from ppo_mx.errors import InputError

KEY = "action_mask"


def given_masks(observation: Any, info: Mapping[str, Any]) -> list[Any]:
    return [source[KEY] for source in (info, observation) if isinstance(source, Mapping) and KEY in source]


def legal_in_all(masks: Sequence[Any], codec: ActionCodec, declared: Space[Any]) -> np.ndarray:
    if not masks:
        raise InputError(f'action_masks needs info["{KEY}"], observation["{KEY}"] or action_masks() from the env.')
    return np.logical_and.reduce([encode_mask(mask, codec, declared) for mask in masks])


def encode_mask(mask: Any, codec: ActionCodec, declared: Space[Any] | None = None) -> np.ndarray:
    """It is nested as the space is, or else flat in the order in which the env has `declared` its parts."""
    try:
        found = _by_leaf(mask, codec, codec.space if declared is None else declared, ())
        flat = np.concatenate([found[path] for path in codec.leaves if path in found])
    except (LookupError, TypeError, ValueError):
        flat = np.array([None])
    if flat.dtype.kind not in "fiub" or not ((flat == 0) | (flat == 1)).all():
        raise InputError(
            f"A mask for {codec.space} has a 0 or 1 for each option of each choice: rows of {codec.sizes}, "
            f"or one row of {sum(codec.sizes)}. But this is {repr(mask)[:80]}."
        )
    return flat.astype(bool)


def _rows(mask: Any) -> list[np.ndarray]:
    is_row = mask.ndim == 1 and mask.dtype != object if isinstance(mask, np.ndarray) else all(map(np.isscalar, mask))
    return [np.asarray(mask)] if is_row else [row for item in mask if item is not None for row in _rows(item)]


def _by_leaf(mask: Any, codec: ActionCodec, space: Space[Any], path: Path) -> dict[Path, np.ndarray]:
    sizes = {at: leaf.sizes for at in leaves(space, path) if isinstance(leaf := codec.leaves[at], Choices)}
    if not sizes:
        return {}
    is_flat = not isinstance(mask, Mapping) and np.isscalar(mask[0])
    if is_nested(space) and not is_flat:
        if isinstance(space, spaces.Dict) != isinstance(mask, Mapping) or len(mask) > len(children(space)):
            raise ValueError(mask)
        inner = [(key, child) for key, child in children(space) if any(at[len(path)] == key for at in sizes)]
        return {at: row for key, child in inner for at, row in _by_leaf(mask[key], codec, child, (*path, key)).items()}
    rows, ends = _rows(mask), np.cumsum([sum(each) for each in sizes.values()])
    if [len(row) for row in rows] not in ([ends[-1]], sizes.get(path)):
        raise ValueError(mask)
    return dict(zip(sizes, np.split(np.concatenate(rows), ends[:-1]), strict=True))
