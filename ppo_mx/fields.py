"""Named arrays as users read them: `data.values` or `data["values"]`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ppo_mx.arrays import Tensor, concatenate, grouped, take, ungrouped, whole_names

FieldsT = TypeVar("FieldsT", bound="Fields")


class _ReadByAttribute:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]  # type: ignore[index]
        except KeyError as error:
            raise AttributeError(*error.args) from None


class Fields(_ReadByAttribute):
    """It is no dict, whose own `values` would be in the way. A `partial` among the arrays is called on first use."""

    def __init__(self, arrays: dict[str, Any]) -> None:
        self._arrays = arrays

    def __getitem__(self, name: str) -> Any:
        for key, array in self._arrays.items():
            if isinstance(array, partial) and key.partition(".")[0] == name:
                self._arrays[key] = array()
        return grouped(self._arrays, name)

    def get(self, name: str) -> Any:
        """The field, or None if there is none, as with `states` in a network that has no memory."""
        return self[name] if name in self.keys() else None

    def keys(self) -> list[str]:
        return whole_names(self._arrays)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __or__(self: FieldsT, changes: Mapping[str, Any]) -> FieldsT:
        return type(self)(self._arrays | dict(changes))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self)})"


class Prediction(Fields):
    """What `predict` gives, with the leading axes of its observations. The block's extra outputs are fields too."""

    outputs: np.ndarray
    """(..., P): the logits, and then each parameter of the continuous distribution."""
    values: np.ndarray
    """(...,), in the units of the rewards that come with this `predict`."""
    states: np.ndarray
    """With memory, the states after this step."""


class LossData(Fields):
    """What a loss is given: tensors with one row for each of B samples.

    The block's extra outputs, your own entries of the samples, and each setting that takes a schedule are fields too.
    """

    observations: Tensor
    """As the block gets them: normalised, and in float32."""
    actions: Tensor
    """(B, K): each discrete choice counted from 0, and then the continuous distribution's raw sample."""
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
    """(B,), not yet standardised."""

    @classmethod
    def _of(cls, arrays: Mapping[str, np.ndarray]) -> "Batch":
        return cls({name: grouped(arrays, name) for name in whole_names(arrays)})

    @classmethod
    def join(cls, batches: Sequence[Mapping[str, Any]]) -> "Batch":
        """The rows of all `batches`, one after another."""
        return cls._of(concatenate([ungrouped(batch) for batch in batches]))

    def take(self, rows: Any) -> "Batch":
        """The samples that `rows` picks: indices, booleans or a slice."""
        return self._of(take(ungrouped(self), rows))

    def __or__(self, changes: Mapping[str, Any]) -> "Batch":  # type: ignore[override]
        return Batch({**self, **changes})

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value
