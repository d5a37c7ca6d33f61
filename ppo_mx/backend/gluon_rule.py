"""A Gluon optimiser that the user's factory builds, and its state as plain data."""

import inspect
from typing import Any

import numpy as np

from ppo_mx.backend.buffers import FlatArrays
from ppo_mx.backend.engine import mx
from ppo_mx.backend.model import Model
from ppo_mx.config import Config, references
from ppo_mx.errors import InputError
from ppo_mx.messages import say

BASE_RATE = 0.01  # of mxnet.optimizer.Optimizer
SET_BY_US = ("lr", "rescale_grad")


class GluonRule:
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
        self._first_scalars = self._scalars()
        self._states: dict[str, Any] = {}

    def _scalars(self) -> dict[str, Any]:
        held = vars(self._optimizer).items()
        return {key: value for key, value in held if isinstance(value, int | float) and key not in SET_BY_US}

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

    def state(self) -> dict[str, Any]:
        changed = {key: value for key, value in self._scalars().items() if self._first_scalars.get(key) != value}
        arrays = {name: _converted(state, mx.nd.NDArray, mx.nd.NDArray.asnumpy) for name, state in self._states.items()}
        return {"states": arrays, "scalars": changed}

    def restore(self, state: dict[str, Any]) -> None:
        def to_tensor(array: np.ndarray) -> Any:
            return mx.nd.array(array, self._model.context, array.dtype)

        saved = {name: item for name, item in state["states"].items() if name in self._indices}
        self._states = {name: _converted(item, np.ndarray, to_tensor) for name, item in saved.items()}
        vars(self._optimizer).update(state["scalars"])
        self._optimizer._index_update_count.update(dict.fromkeys(self._indices.values(), state["count"]))


def _converted(tree: Any, kind: type, convert: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _converted(item, kind, convert) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [_converted(item, kind, convert) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return convert(tree) if isinstance(tree, kind) else tree
