"""A Gluon optimiser that the user's factory builds, and its state as plain data."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ppo_mx import trees
from ppo_mx.arrays import Arrays
from ppo_mx.config import Config, references
from ppo_mx.errors import InputError
from ppo_mx.messages import say
from ppo_mx.runtime.buffers import FlatArrays
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.model import Model

BASE_RATE = 0.01  # of mxnet.optimizer.Optimizer
SET_BY_US = ("lr", "rescale_grad", "param_dict", "_index_update_count", "_all_index_update_counts")
NUMPY = "numpy:"


class GluonOptimizer:
    """The run's learning_rate and clipping hold. So does its weight_decay, unless the optimiser has its own."""

    def __init__(self, model: Model, gradients: FlatArrays, config: Config, names: list[str]) -> None:
        optimizer = references.call_by_name(config.optimizer, {"config": config})
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            raise InputError(f"optimizer must build an mxnet.optimizer.Optimizer, not {type(optimizer).__name__}.")
        if optimizer.lr_scheduler is not None:
            raise InputError("The optimiser has an lr_scheduler. Give learning_rate a ppo_mx.Schedule in its place.")
        default = inspect.signature(type(optimizer)).parameters.get("learning_rate")
        if optimizer.lr not in (default and default.default, BASE_RATE, config.learning_rate):
            say(f"The run's learning_rate replaces the optimiser's own {optimizer.lr:g}.")
        self._indices = {name: index for index, name in enumerate(gradients.shapes) if name in names}
        optimizer.param_dict = {index: model.parameters[name] for name, index in self._indices.items()}
        optimizer.wd = optimizer.wd or config.weight_decay
        self._optimizer, self._model, self._gradients = optimizer, model, gradients
        self._first = {
            key: copy.deepcopy(_stored(value)) for key, value in vars(optimizer).items() if key not in SET_BY_US
        }
        self._states: dict[str, Any] = {}

    def apply(self, count: int, learning_rate: float, gradient_scale: float) -> None:
        optimizer = self._optimizer
        optimizer.lr, optimizer.rescale_grad = learning_rate, gradient_scale
        self._gradients.whole.upload()
        for name, index in self._indices.items():
            # Copies, since an optimiser may keep them or change the gradient.
            weight, gradient = (arrays.parts[name].device.copy() for arrays in (self._model.trained, self._gradients))
            if name not in self._states:
                self._states[name] = optimizer.create_state(index, weight)
            optimizer.update(index, weight, gradient, self._states[name])
            weight.copyto(self._model.trained.parts[name].device)
        self._model.trained.whole.download()

    def clear(self, masks: Arrays) -> None:
        for name in masks.keys() & self._states.keys():
            fresh = self._optimizer.create_state(self._indices[name], self._model.trained.parts[name].device.copy())
            self._states[name] = self._loaded(_mixed(_stored(self._states[name]), _stored(fresh), masks[name]))

    def state(self) -> dict[str, Any]:
        """Each rank's optimiser has attributes of its own, which go under the name of its first weight."""
        held = {key: _stored(value) for key, value in vars(self._optimizer).items() if key not in SET_BY_US}
        changed = {key: value for key, value in held.items() if not self._is_as_built(key, value)}
        attributes = {next(iter(self._indices)): trees.copied(changed, "the optimiser")} if self._indices else {}
        return {"states": trees.copied(_stored(self._states), "the optimiser"), "attributes": attributes}

    def _is_as_built(self, key: str, value: Any) -> bool:
        try:
            return key in self._first and trees.same(self._first[key], value)
        except InputError:  # A function needs no saving. Anything else might change unseen.
            return callable(value) or isinstance(value, np.dtype)

    def restore(self, state: dict[str, Any]) -> None:
        self._states = self._loaded({name: item for name, item in state["states"].items() if name in self._indices})
        attributes = state["attributes"].get(next(iter(self._indices), ""), {})
        for others in state["attributes"].values():  # With another number of ranks, they knew some of our weights.
            for key, value in others.items():
                attributes[key] = value | attributes.get(key, {}) if type(value) is dict else attributes.get(key, value)
        vars(self._optimizer).update(self._loaded(attributes))
        self._optimizer._index_update_count.update(dict.fromkeys(self._indices.values(), state["count"]))

    def _loaded(self, tree: Any) -> Any:
        if isinstance(tree, np.ndarray):
            return mx.nd.array(tree, self._model.context, tree.dtype)
        return tree[NUMPY] if type(tree) is dict and NUMPY in tree else _each(tree, self._loaded)


def _each(tree: Any, convert: Callable[[Any], Any]) -> Any:
    if type(tree) is dict:
        return {key: convert(item) for key, item in tree.items()}
    return type(tree)(map(convert, tree)) if type(tree) in (list, tuple) else tree


def _stored(tree: Any) -> Any:
    """NDArrays become bare arrays, and NumPy's own are marked."""
    if isinstance(tree, mx.nd.NDArray):
        return tree.asnumpy()
    return {NUMPY: tree} if isinstance(tree, np.ndarray) else _each(tree, _stored)


def _mixed(old: Any, fresh: Any, mask: np.ndarray) -> Any:
    """The fresh state where the mask is true. What has another shape is renewed only with the whole weight."""
    if isinstance(old, np.ndarray) and old.shape == mask.shape:
        return np.where(mask, fresh, old)
    if mask.all() or not isinstance(old, dict | list | tuple):
        return fresh if mask.all() else old
    if isinstance(old, dict):
        return {key: _mixed(item, fresh.get(key, item), mask) for key, item in old.items()}
    return type(old)(_mixed(*pair, mask) for pair in zip(old, fresh, strict=True))
