"""The rollout as a hook and an advantage function see it."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ppo_mx.algorithm.transitions import Transitions
from ppo_mx.arrays import MASKS, Arrays, frozen, ungrouped
from ppo_mx.errors import InputError, RunError
from ppo_mx.fields import Fields

TABLES = ("actions", "outputs", "values", "next_values", "rewards", "terminated", "ended", "times", "valid")


def _joined(tables: list[np.ndarray]) -> np.ndarray:
    """The ranks' envs side by side. Rollouts of whole episodes differ in length."""
    if len(tables) == 1:
        return tables[0].view()
    longest = max(map(len, tables))
    return np.hstack([np.pad(table, [(0, longest - len(table))] + [(0, 0)] * (table.ndim - 1)) for table in tables])


def _following(parts: Sequence[Transitions], name: str) -> np.ndarray:
    return _joined([part.following(name) for part in parts])


def _dense(key: str, table: np.ndarray, valid: np.ndarray) -> np.ndarray:
    places = [place for place, value in np.ndenumerate(table) if valid[place] and value is not None]
    shapes = {table[place].shape for place in places}
    if len(shapes) > 1:
        raise InputError(f"info[{key!r}] must keep one shape, but it has had {' and '.join(map(str, shapes))}.")
    dense = np.full((*table.shape, *next(iter(shapes), ())), np.nan)
    dense[~valid] = 0
    for place in places:
        dense[place] = table[place]
    return dense


class Rollout(Fields):
    """T steps of N rows, each an env or one of its agents, as NumPy arrays of the shape (T, N, ...).

    Only `rewards` may be changed. `rollout.NAME = array` adds a field, which reaches the batch and the loss.
    Rewards and values always share their units: the env's in a hook, and the learner's in an advantage function.
    """

    observations: Any
    """Not yet normalised. Pictures are (channels, height, width), and anything else is a vector."""
    next_observations: Any
    """What followed each step, before any reset."""
    actions: np.ndarray
    """(T, N, K): each discrete choice counted from 0, and then the continuous distribution's raw sample."""
    outputs: np.ndarray
    """(T, N, P): the logits, masked, and then each parameter of the continuous distribution."""
    rewards: np.ndarray
    values: np.ndarray
    next_values: np.ndarray
    """The values of `next_observations`, and 0 where the episode terminated."""
    terminated: np.ndarray
    """True where nothing follows, so that there is no value to bootstrap from."""
    ended: np.ndarray
    """True where the episode terminated or was cut, so that the next row belongs to another."""
    times: np.ndarray
    """Steps since the episode began."""
    valid: np.ndarray
    """False where a row took no step: it was resetting, absent, or past its last path. Nothing is learned there."""
    info: Mapping[str, np.ndarray]
    """By `step_info_keys`. It holds NaN where a step's info lacked the key."""
    action_masks: np.ndarray
    """With `action_masks`: true for each legal option."""
    global_state: np.ndarray
    """With `central_critic`, what the value reads. `next_global_state` has what followed."""
    states: np.ndarray
    """With memory, the state before each step. `next_states` has the one after it."""

    def __init__(self, parts: Sequence[Transitions], reserved: Collection[str], value_scale: float = 1.0) -> None:
        arrays = {name: _joined([part.inputs[name] for part in parts]) for name in parts[0].inputs}
        arrays |= {name: _joined([getattr(part, name) for part in parts]) for name in TABLES}
        arrays |= {name: arrays[name] * value_scale for name in ("values", "next_values")}
        infos = {
            key: _dense(key, _joined([part.infos[key] for part in parts]), arrays["valid"]) for key in parts[0].infos
        }
        successors = {f"next_{name}": partial(_following, parts, name) for name in parts[0].inputs if name != MASKS}
        super().__init__({**frozen(arrays), **successors, "rewards": arrays["rewards"].copy(), "info": infos})
        self._parts, self._changed = parts, {"rewards": None}
        self._reserved = {*reserved, *self} - {"rewards", "next_observations"}
        for name, array in parts[0].added.items():
            self._arrays[name] = _joined([part.added[name] for part in parts]) if array.ndim else array

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._reserved or not str(name).isidentifier():
            raise InputError(f"You may change a rollout's rewards and add fields of new names, but not {name!r}.")
        shape = self.valid.shape
        for key, part in ungrouped({name: value}).items():
            array, is_table = np.array(part), name in ("rewards", "advantages", "value_targets")
            fits = array.shape == shape if is_table else not array.ndim or array.shape[:2] == shape
            if not fits or array.dtype.kind not in "fiub":
                raise InputError(
                    f"The rollout's {name} must be numbers whose shape {'is' if is_table else 'begins with'} (T, N), "
                    f"here {shape}, but they are {array.dtype} of shape {array.shape}."
                )
            self._arrays[key], self._changed[key] = array.astype(np.float64) if is_table else array, None

    def __setattr__(self, name: str, value: Any) -> None:
        (super().__setattr__ if name.startswith("_") else self.__setitem__)(name, value)

    def _changes(self, owner: str) -> list[Arrays]:
        """For each rank."""
        changed, valid = {name: self._arrays[name] for name in self._changed}, self.valid
        for name, array in changed.items():
            if array.dtype.kind == "f" and not np.isfinite(array[valid] if array.ndim else array).all():
                gaps = [
                    f" Some steps have no info[{key!r}]." for key, table in self.info.items() if np.isnan(table).any()
                ]
                raise RunError(f"{owner} left a NaN or infinite number in {name}.{''.join(gaps)}")
        ends = np.cumsum([part.valid.shape[1] for part in self._parts])
        return [
            {name: array[:length, end - width : end] if array.ndim else array for name, array in changed.items()}
            for end, (length, width) in zip(ends, (part.valid.shape for part in self._parts), strict=True)
        ]
