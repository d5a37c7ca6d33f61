"""Named arrays, which carry samples from an env's step to the loss. A new field is one more name.

Inside ppo_mx they are flat dicts, in which each part of an observation has a name of its own. The classes at the end
are what users get: they group the parts, and are read as `data.values` or `data["values"]`.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ppo_mx.errors import InputError, suggest

Arrays = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]
Tensor = Any
"""An NDArray or a Symbol. A formula takes `F`, which is `mx.nd` or `mx.sym` to match."""
FieldsT = TypeVar("FieldsT", bound="Fields")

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
ENV_INDICES = "env_indices"
CLOCK = "clock"


def take(arrays: Mapping[str, np.ndarray], index: Any) -> Arrays:
    """Index each array. An array with no axes holds for every row, so it is kept."""
    return {name: array[index] if array.ndim else array for name, array in arrays.items()}


def stack(rows: Sequence[Mapping[str, np.ndarray]]) -> Arrays:
    """Stack single rows into arrays with a new first axis."""
    stacked = {}
    for name in rows[0]:
        stacked[name] = np.array([row[name] for row in rows])
    return stacked


def concatenate(batches: Sequence[Mapping[str, np.ndarray]]) -> Arrays:
    """Join batches along their first axis."""
    joined = {}
    for name in batches[0]:
        joined[name] = np.concatenate([batch[name] for batch in batches])
    return joined


def row_count(arrays: Mapping[str, np.ndarray]) -> int:
    return len(next(iter(arrays.values())))


def split_rows(arrays: Mapping[str, np.ndarray]) -> list[Arrays]:
    """Return each row of the arrays by name, as views."""
    rows: list[Arrays] = [{} for _ in range(row_count(arrays))]
    for name, array in arrays.items():
        for row, view in zip(rows, array, strict=True):
            row[name] = view
    return rows


def frozen(arrays: Arrays) -> Arrays:
    """Make the arrays read-only, so that a user may keep them and a snapshot need not copy them."""
    for array in arrays.values():
        array.flags.writeable = False
    return arrays


def zero_scalars(arrays: Mapping[str, np.ndarray]) -> tuple[str, ...]:
    """Return the names of the arrays that have no axes and are 0."""
    return tuple(name for name, array in arrays.items() if not array.ndim and not array)


def to_numpy(value: Any) -> np.ndarray:
    """Return an NDArray, or whatever NumPy reads, as a NumPy array."""
    if hasattr(value, "asnumpy"):
        return value.asnumpy()
    return np.asarray(value)


def all_finite(array: np.ndarray) -> bool:
    """Return whether the array holds no NaN or infinity."""
    # A sum of squares is the quickest look at a small array. Only an overflow needs a second one.
    return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())


def is_numeric(array: np.ndarray) -> bool:
    """Return whether the array holds floats, integers or booleans."""
    return array.dtype.kind in "fiub"


def whole_name(name: str) -> str:
    """Return `observations` for a part's name such as `observations.image`, and any other name as it is."""
    return name.partition(".")[0]


def whole_names(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(whole_name(name) for name in names))


def is_observation(name: str) -> bool:
    """Return whether the name is that of observations or of their part. `next_observations` and its like count."""
    whole = whole_name(name)
    return whole == OBSERVATIONS or whole.endswith(f"_{OBSERVATIONS}")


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
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self._names:
            raise KeyError(f"The observation has no part {key!r}. It has: {', '.join(self._names)}.")
        return super().__getitem__(self._names.index(key))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def keys(self) -> list[str]:
        return list(self._names)

    def values(self) -> list[Any]:
        return list(self)

    def items(self) -> Iterable[tuple[str, Any]]:
        return zip(self._names, self, strict=True)


def grouped(arrays: Mapping[str, Any], name: str) -> Any:
    """Return the array of that name, or the `Parts` that it is kept in."""
    if name in arrays:
        return arrays[name]
    prefix = f"{name}."
    parts = {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
    if not parts:
        raise KeyError(f"There is no {name!r}. There are: {', '.join(arrays)}.{suggest(name, arrays)}")
    return Parts(parts)


def ungrouped(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a flat dict, in which each part has a name of its own."""
    arrays = {}
    for name, value in values.items():
        if isinstance(value, Parts | dict):
            for key, part in value.items():
                arrays[f"{name}.{key}"] = part
        else:
            arrays[name] = value
    return arrays


class _ReadByAttribute:
    """Lets `x.name` stand for `x["name"]`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]  # type: ignore[index]
        except KeyError as error:
            raise AttributeError(*error.args) from None


class Fields(_ReadByAttribute):
    """Named arrays, of which a `partial` is computed on first use. It is no dict, whose `values` is taken."""

    def __init__(self, arrays: dict[str, Any]) -> None:
        self._arrays = arrays

    def __getitem__(self, name: str) -> Any:
        for key, array in self._arrays.items():
            if isinstance(array, partial) and whole_name(key) == name:
                self._arrays[key] = array()
        return grouped(self._arrays, name)

    def get(self, name: str) -> Any:
        """Return the field, or None if there is none, as with `states` in a network that has no memory."""
        if name not in self.keys():
            return None
        return self[name]

    def keys(self) -> list[str]:
        return whole_names(self._arrays)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __or__(self: FieldsT, changes: Mapping[str, Any]) -> FieldsT:
        changed = copy.copy(self)
        changed._arrays = self._arrays | dict(changes)
        return changed

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self)})"


class Prediction(Fields):
    """What `predict` gives, with the leading axes of its observations. The block's extra outputs are fields too."""

    outputs: np.ndarray
    """(..., P): the logits, and then each parameter of the continuous distribution."""
    values: np.ndarray
    """(...,), in the env's units from a policy's or a rollout hook's `predict`, and otherwise in the learner's."""
    states: np.ndarray
    """With memory, the states after this step."""
    log_probs: np.ndarray
    """(...,), if `predict` was given actions: their log-probabilities as a loss sees them, epsilon included."""


class LossData(Fields):
    """What a loss is given: tensors with one row for each of B samples.

    The block's extra outputs, your own entries of the samples, and each setting that takes a schedule are fields too.
    """

    observations: Tensor
    """As the block gets them: normalised, and in float32."""
    actions: Tensor
    """(B, K): the 0-based index of each discrete action, and then the continuous distribution's raw sample."""
    outputs: Tensor
    """(B, P): the logits, masked, and then each parameter of the continuous distribution."""
    old_outputs: Tensor
    """(B, P): the outputs when the action was chosen."""
    log_probs: Tensor
    """(B,): the log-probability of each action, epsilon included."""
    old_log_probs: Tensor
    """(B,): the same, when the action was chosen."""
    entropy: Tensor
    """(B,): the policy's entropy in nats, without epsilon."""
    kl: Tensor
    """(B,): KL(old, new) in nats, without epsilon."""
    values: Tensor
    """(B,), in the learner's units: those of the rewards after `scale_rewards`."""
    value_log_probs: Tensor
    """(B, bins), with `value_bins`: the distribution whose mean is the value."""
    old_values: Tensor
    """(B,): the values from which the targets were made."""
    value_targets: Tensor
    """(B,), in the learner's units."""
    rewards: Tensor
    """(B,), in the learner's units."""
    advantages: Tensor
    """(B,), standardised as `standardize_advantages` says."""
    action_masks: Tensor
    """(B, logits), with `action_masks`: 1 for a legal option."""
    states: Tensor
    """(B, S), with memory: the state before the step."""
    clip_range: Tensor
    value_clip_range: Tensor
    value_weight: Tensor
    entropy_weight: Tensor
    features: Tensor
    """(B, features), from `learner.forward` on an ActorCritic: what the policy's head reads. See `value_features`."""
    value_features: Tensor
    """The same for the value's head. With a shared trunk they are the `features`."""
    _network: Any  # From `learner.forward`: the second pass that a loss may ask for.


class Minibatch(Fields):
    """What `learner.minibatches` yields: the samples' fields, and each scheduled setting, as NDArrays with B rows.

    `minibatch | {...}` is a changed copy.
    """

    observations: Tensor
    """As the block gets them: normalised, and in float32."""
    next_observations: Tensor
    """What followed each step, before any reset, in the same form. Rows of this iteration's batch have them. To keep
    them in a buffer, let a hook set `rollout.next_observations = rollout.next_observations`."""
    advantages: Tensor
    """(B,), standardised as `standardize_advantages` says."""

    def __setitem__(self, name: str, value: Any) -> None:
        parts = ungrouped({name: value})
        if any(isinstance(part, np.ndarray) for part in parts.values()):
            raise InputError(f"A minibatch's {name} must be an NDArray. Make observations with learner.normalize.")
        self._arrays = self._arrays | parts

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self[name] = value

    def __or__(self, changes: Mapping[str, Any]) -> "Minibatch":
        changed = copy.copy(self)
        for name, value in changes.items():
            changed[name] = value
        return changed

    def _tensor(self, name: str) -> Tensor:
        """Return one flat field, such as a part of the observations."""
        if isinstance(self._arrays[name], partial):
            self._arrays[name] = self._arrays[name]()
        return self._arrays[name]


class Batch(_ReadByAttribute, dict[str, Any]):
    """An iteration's samples: a dict of NumPy arrays, each with B rows. `batch | {...}` is a changed copy.

    It also holds the fields of your hook and advantage function, and any masks and memory.
    """

    observations: Any
    """Raw and read-only, as the rollout holds them."""
    actions: np.ndarray
    """(B, K), as a loss gets them."""
    old_outputs: np.ndarray
    """(B, P), as a loss gets them."""
    old_log_probs: np.ndarray
    old_values: np.ndarray
    """(B,), in the learner's units, as `rewards` and `value_targets` are."""
    rewards: np.ndarray
    value_targets: np.ndarray
    advantages: np.ndarray
    """(B,). They are standardised already only if `standardize_advantages` is "rollout"."""
    env_indices: np.ndarray
    """(B,): the env of each step, counted over all workers. With several agents, each counts as an env."""
    times: np.ndarray
    """(B,): steps since the episode began."""
    clock: np.ndarray
    """(B,): a number that rises by 1 along an env's steps in a rollout, and is higher in a later rollout."""
    terminated: np.ndarray
    """(B,): true where the episode terminated, so that there is no value to bootstrap from."""
    ended: np.ndarray
    """(B,): true where the episode terminated or was truncated."""

    @classmethod
    def join(cls, batches: Sequence[Mapping[str, Any]]) -> "Batch":
        """Return the rows of all `batches`, one after another."""
        return as_batch(concatenate([ungrouped(batch) for batch in batches]))

    def take(self, rows: Any) -> "Batch":
        """Return the samples that `rows` picks: indices, booleans or a slice."""
        return as_batch(take(ungrouped(self), rows))

    def __or__(self, changes: Mapping[str, Any]) -> "Batch":  # type: ignore[override]
        return Batch({**self, **changes})

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def as_batch(arrays: Mapping[str, np.ndarray]) -> Batch:
    """Return flat arrays as a batch, with an observation's parts grouped."""
    return Batch({name: grouped(arrays, name) for name in whole_names(arrays)})
