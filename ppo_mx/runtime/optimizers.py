"""The optimiser step: clipping the gradient's norm, and updating the weights, with a shard for each rank.

The update rule is one of `flat_optimizer.py`, SOAP from `soap.py`, or a Gluon optimiser that the user builds.
"""

import copy
import inspect
import itertools
from collections.abc import Callable, Collection
from typing import Any, Protocol

import numpy as np

from ppo_mx import trees
from ppo_mx.arrays import Arrays
from ppo_mx.config import Config, references
from ppo_mx.errors import InputError
from ppo_mx.parallel.ranks import ALONE, Ranks, split_evenly
from ppo_mx.runtime.engine import FlatArrays, mx
from ppo_mx.runtime.flat_optimizer import MOMENTS, FlatOptimizer, Weights
from ppo_mx.runtime.soap import Soap

UNSAVED_ATTRIBUTES = ("lr", "rescale_grad", "param_dict", "_index_update_count", "_all_index_update_counts")
"""The attributes of a Gluon optimiser that we set ourselves."""
NUMPY_MARK = "numpy:"


class Optimizer(Protocol):
    """An update rule for one rank's shard of the weights."""

    def apply(self, count: int, learning_rate: float, gradient_scale: float) -> None:
        """Take step number `count`, with the gradient times `gradient_scale`. Leave the new weights on the host."""

    def clear(self, masks: Arrays) -> None:
        """Reset the state of the marked entries of these weights."""

    def state(self) -> dict[str, Any]:
        """Return a copy of the state, in values that a checkpoint can hold."""

    def restore(self, state: dict[str, Any]) -> None:
        """Take this shard's part from the merged state of all ranks, whose number may have been another."""


class ShardedOptimizer:
    """An optimiser in which each rank updates a shard of the weights and sends it to the others.

    So all ranks hold the same bits, and they divide the work. It trains the named weights, or else all.
    """

    def __init__(
        self, model: Weights, config: Config, ranks: Ranks = ALONE, names: Collection[str] | None = None
    ) -> None:
        self.weights = model
        self._ranks = ranks
        self._max_grad_norm = config.max_grad_norm
        self._count = 0
        self.names = [name for name in model.trained.shapes if names is None or name in names]
        self.gradients = FlatArrays(model.trained.shapes, model.context)

        is_flat = isinstance(config.optimizer, str) and config.optimizer in MOMENTS
        self.is_users = not is_flat and config.optimizer != "soap"
        self._shards = split_evenly(model.trained.whole.host.size, ranks.count)
        if not is_flat:  # The other rules work on whole weights.
            self._shards = _align_to_weights(self._shards, model.trained)
        shard = self._shards[ranks.index]
        self._shard_gradient = self.gradients.whole.host[shard.start : shard.stop]

        own_names = [name for name in self.names if model.trained.spans[name].start in shard]
        self._optimizer: Optimizer
        if is_flat:
            self._optimizer = FlatOptimizer(model, self.gradients, config, self.names, shard)
        elif self.is_users:
            self._optimizer = GluonOptimizer(model, self.gradients, config, own_names)
        else:
            self._optimizer = Soap(model, self.gradients, config, own_names)

    def reduce_gradient(self) -> float:
        """Sum the ranks' `gradients` on the host, and return the squared norm of this rank's shard of the sum."""
        self._ranks.sum_own_span(self.gradients.whole.host, self._shards)
        return float(self._shard_gradient.dot(self._shard_gradient))

    def step(self, learning_rate: float, gradient_norm: float) -> None:
        """Clip the reduced gradient, whose norm over all shards is given, and update the weights on every rank."""
        self._count += 1
        gradient_scale = 1.0
        if self._max_grad_norm and gradient_norm > self._max_grad_norm:
            gradient_scale = self._max_grad_norm / gradient_norm
        self._optimizer.apply(self._count, learning_rate, gradient_scale)
        weights = self.weights.trained.whole
        self._ranks.exchange_spans(weights.host, self._shards)
        weights.upload()
        self.weights.version += 1

    def clear(self, masks: Arrays) -> None:
        """Reset the state of the marked entries of these weights."""
        self._optimizer.clear(masks)

    def state(self) -> dict[str, Any]:
        """Return this rank's part of the state. `merged` joins the parts."""
        return {"count": self._count, **self._optimizer.state()}

    def restore(self, state: dict[str, Any]) -> None:
        """Restore a merged state. Its `cleared` lists the calls of `clear` that came while it was only data."""
        self._count = state["count"]
        self._optimizer.restore(state)
        for masks in state.get("cleared", ()):
            self.clear(masks)


class Optimizers(dict[str, ShardedOptimizer]):
    """A run's optimisers by key. Each is built at its first use, and until then its saved state waits."""

    def __init__(self, config: Config, ranks: Ranks) -> None:
        self._config = config
        self._ranks = ranks
        self._waiting: dict[str, Any] = {}

    def add(self, key: str, weights: Weights, rule: Any = None, names: Collection[str] | None = None) -> None:
        """Build an optimiser. `rule` is a value of the `optimizer` setting, by default the run's."""
        config = self._config
        if rule:
            config = config.replace(optimizer=rule)
        if (config.optimizer == "soap") != (self._config.optimizer == "soap"):
            config = config.replace(weight_decay=0)  # SOAP's is decoupled, and the others' is a term of the gradient.
        self[key] = ShardedOptimizer(weights, config, self._ranks, names)
        if key in self._waiting:
            self[key].restore(self._waiting.pop(key))

    def clear_entries(self, masks: Arrays) -> None:
        """Reset every optimiser's state of the marked entries of these weights."""
        for optimizer in self.values():
            optimizer.clear(masks)
        for key, state in self._waiting.items():  # They are cleared when they are restored.
            self._waiting[key] = state | {"cleared": [*state.get("cleared", []), masks]}

    def state(self) -> dict[str, Any]:
        """Return this rank's part of each optimiser's state."""
        states = {key: optimizer.state() for key, optimizer in self.items()}
        if self._ranks.is_leader:
            states.update(self._waiting)
        return states

    def restore(self, states: dict[str, Any]) -> None:
        self._waiting = dict(states)
        for key, optimizer in self.items():
            optimizer.restore(self._waiting.pop(key))


def merged(parts: list[Any]) -> Any:
    """Join the ranks' parts of an optimiser's state. Where several ranks hold an array, each has a shard of it."""
    first = parts[0]
    if isinstance(first, dict):
        by_key: dict[Any, list[Any]] = {}
        for part in parts:
            for key, value in part.items():
                by_key.setdefault(key, []).append(value)
        return {key: merged(values) for key, values in by_key.items()}
    if isinstance(first, np.ndarray) and len(parts) > 1:
        return np.concatenate(parts)
    return first


def _align_to_weights(shards: list[range], weights: FlatArrays) -> list[range]:
    """Move each shard's start to the nearest boundary between two weights."""
    end = shards[-1].stop
    boundaries = [span.start for span in weights.spans.values()] + [end]
    starts = []
    for shard in shards:
        distances = [abs(boundary - shard.start) for boundary in boundaries]
        starts.append(boundaries[np.argmin(distances)])
    return [range(start, stop) for start, stop in itertools.pairwise([*starts, end])]


class GluonOptimizer:
    """An `mxnet.optimizer.Optimizer` from the user's factory, whose state is saved as plain data.

    It gets the run's learning_rate and clipping, and its weight_decay unless the optimiser has its own.
    """

    def __init__(self, model: Weights, gradients: FlatArrays, config: Config, names: list[str]) -> None:
        self._model = model
        self._gradients = gradients
        self._indices = {name: index for index, name in enumerate(gradients.shapes) if name in names}
        self._optimizer = _build_gluon_optimizer(config)
        self._optimizer.param_dict = {index: model.parameters[name] for name, index in self._indices.items()}
        self._initial_attributes = copy.deepcopy(self._attributes())
        self._states: dict[str, Any] = {}

    def apply(self, count: int, learning_rate: float, gradient_scale: float) -> None:
        optimizer = self._optimizer
        optimizer.lr = learning_rate
        optimizer.rescale_grad = gradient_scale
        self._gradients.whole.upload()
        for name, index in self._indices.items():
            # It gets copies, since an optimiser may keep them or change the gradient.
            weight = self._model.trained.parts[name].device.copy()
            gradient = self._gradients.parts[name].device.copy()
            if name not in self._states:
                self._states[name] = optimizer.create_state(index, weight)
            optimizer.update(index, weight, gradient, self._states[name])
            weight.copyto(self._model.trained.parts[name].device)
        self._model.trained.whole.download()

    def clear(self, masks: Arrays) -> None:
        for name in masks.keys() & self._states.keys():
            weight = self._model.trained.parts[name].device.copy()
            fresh = _to_data(self._optimizer.create_state(self._indices[name], weight))
            current = _to_data(self._states[name])
            self._states[name] = self._from_data(_reset_where(masks[name], current, fresh))

    def state(self) -> dict[str, Any]:
        """Return each weight's state, and the attributes that the optimiser has changed since it was built.

        Each rank's optimiser has attributes of its own, which go under the name of its first weight.
        """
        attributes = {}
        if self._indices:
            changed = {key: value for key, value in self._attributes().items() if self._has_changed(key, value)}
            first_weight = next(iter(self._indices))
            attributes[first_weight] = trees.copied(changed, "the optimiser")
        return {"states": trees.copied(_to_data(self._states), "the optimiser"), "attributes": attributes}

    def restore(self, state: dict[str, Any]) -> None:
        own_states = {name: value for name, value in state["states"].items() if name in self._indices}
        self._states = self._from_data(own_states)

        first_weight = next(iter(self._indices), "")
        attributes = state["attributes"].get(first_weight, {})
        # If the number of ranks has changed, the other ranks' optimisers knew some of our weights.
        for others in state["attributes"].values():
            for key, value in others.items():
                if type(value) is dict:
                    attributes[key] = value | attributes.get(key, {})
                else:
                    attributes.setdefault(key, value)
        vars(self._optimizer).update(self._from_data(attributes))
        for index in self._indices.values():
            self._optimizer._index_update_count[index] = state["count"]

    def _attributes(self) -> dict[str, Any]:
        return {key: _to_data(value) for key, value in vars(self._optimizer).items() if key not in UNSAVED_ATTRIBUTES}

    def _has_changed(self, key: str, value: Any) -> bool:
        if key not in self._initial_attributes:
            return True
        try:
            return not trees.same(self._initial_attributes[key], value)
        except InputError:  # It cannot be saved. A function or a dtype needs no saving, but anything else may change.
            return not callable(value) and not isinstance(value, np.dtype)

    def _from_data(self, tree: Any) -> Any:
        """Undo `_to_data`."""
        if isinstance(tree, np.ndarray):
            return mx.nd.array(tree, self._model.context, tree.dtype)
        if type(tree) is dict and NUMPY_MARK in tree:
            return tree[NUMPY_MARK]
        return _map_items(self._from_data, tree)


def _build_gluon_optimizer(config: Config) -> Any:
    optimizer = references.call_by_name(config.optimizer, {"config": config})
    if not isinstance(optimizer, mx.optimizer.Optimizer):
        raise InputError(f"optimizer must build an mxnet.optimizer.Optimizer, not {type(optimizer).__name__}.")
    if optimizer.lr_scheduler is not None:
        raise InputError("The optimiser has an lr_scheduler. Give learning_rate a ppo_mx.Schedule in its place.")
    if _was_given_a_rate(optimizer) and optimizer.lr != config.learning_rate:
        raise InputError(
            f"The optimiser has its own learning_rate of {optimizer.lr:g}, but the run's is used. "
            "Leave it out, and give it to the learning_rate setting or to learner.fit."
        )
    if optimizer.rescale_grad != 1:
        raise InputError("The optimiser has a rescale_grad. Leave it out: it gets a minibatch's mean gradient already.")
    if optimizer.lr_mult or optimizer.wd_mult:
        raise InputError(
            "The optimiser has its own lr_mult or wd_mult, as from set_lr_mult or param_idx2name. "
            "Set lr_mult and wd_mult on the block's parameters instead."
        )
    if not optimizer.wd:
        optimizer.wd = config.weight_decay
    return optimizer


def _was_given_a_rate(optimizer: Any) -> bool:
    """Return whether the rate is not a default. It may equal one, as in Adam(learning_rate=1e-3), but is not it."""
    defaults = [None, mx.optimizer.Optimizer().lr]
    for optimizer_class in type(optimizer).__mro__:
        argument = inspect.signature(optimizer_class.__init__).parameters.get("learning_rate")  # type: ignore[misc]
        if argument:
            defaults.append(argument.default)
    return all(optimizer.lr is not default for default in defaults)


def _to_data(tree: Any) -> Any:
    """Turn the NDArrays in nested containers into NumPy arrays, and mark those that were NumPy's already."""
    if isinstance(tree, mx.nd.NDArray):
        return tree.asnumpy()
    if isinstance(tree, np.ndarray):
        return {NUMPY_MARK: tree}
    return _map_items(_to_data, tree)


def _map_items(convert: Callable[[Any], Any], tree: Any) -> Any:
    """Convert each item of a dict, list or tuple. Return anything else as it is."""
    if type(tree) is dict:
        return {key: convert(item) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(convert(item) for item in tree)
    return tree


def _reset_where(mask: np.ndarray, current: Any, fresh: Any) -> Any:
    """Return one weight's state, fresh where the mask is true. Parts of another shape need the whole mask true."""
    if isinstance(current, np.ndarray) and current.shape == mask.shape:
        return np.where(mask, fresh, current)
    if mask.all():
        return fresh
    if isinstance(current, dict):
        return {key: _reset_where(mask, item, fresh.get(key, item)) for key, item in current.items()}
    if isinstance(current, list | tuple):
        items = [_reset_where(mask, item, fresh_item) for item, fresh_item in zip(current, fresh, strict=True)]
        return type(current)(items)
    return current
