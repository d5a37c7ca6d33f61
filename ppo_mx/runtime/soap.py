"""SOAP (Vyas et al. 2024, arXiv:2409.11321): Adam in the eigenbasis of each weight's gradient covariances."""

import copy
import math
from typing import Any

import numpy as np

from ppo_mx.arrays import Arrays
from ppo_mx.config import Config
from ppo_mx.runtime.buffers import FlatArrays
from ppo_mx.runtime.model import Model
from ppo_mx.runtime.moments import NEGLIGIBLE, adam_correction, adam_direction, decay_towards, flush

LONGEST_AXIS = 512  # Rotating along an axis costs its length for each weight, so a longer one is split in two.
COVARIANCE_INTERVAL, COVARIANCE_DECAY = 2, 0.98
BASIS_INTERVAL = 20
WARM_UP_STEPS = 50  # The first bases come from a few gradients, and are poor.


def factored(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes along which a weight is rotated: its outputs, and its inputs in one axis or two."""
    outputs, inputs = shape[0], math.prod(shape[1:])
    if inputs <= LONGEST_AXIS:
        return outputs, inputs
    first = next((size for size in (64, 32, 16) if inputs % size == 0), 1)  # a convolution's channels, as a rule
    return outputs, first, inputs // first


def _along(tensor: np.ndarray, matrix: np.ndarray, axis: int) -> np.ndarray:
    """Each fibre along the axis, as a row, times the matrix."""
    if axis == tensor.ndim - 1:
        return (tensor.reshape(-1, len(matrix)) @ matrix).reshape(tensor.shape)
    return (matrix.T @ tensor.reshape(math.prod(tensor.shape[:axis]), len(matrix), -1)).reshape(tensor.shape)


def _rotated(tensor: np.ndarray, bases: list[np.ndarray | None], back: bool = False) -> np.ndarray:
    for axis, basis in enumerate(bases):
        if basis is not None:
            tensor = _along(tensor, basis.T if back else basis, axis)
    return tensor


class Soap:
    def __init__(self, model: Model, gradients: FlatArrays, config: Config, names: list[str]) -> None:
        self._model, self._gradients, self._config = model, gradients, config
        self._states = {name: _first_state(factored(gradients.shapes[name])) for name in names}

    def apply(self, count: int, learning_rate: float, gradient_scale: float) -> None:
        config = self._config
        learning_rate *= min(count / WARM_UP_STEPS, 1)
        for name, state in self._states.items():
            weight, parameter = self._model.trained.parts[name].host, self._model.parameters[name]
            gradient = (self._gradients.parts[name].host * np.float32(gradient_scale)).reshape(state["mean"].shape)
            rate = learning_rate * parameter.lr_mult
            # As in the authors' code, a gradient joins the bases only after its own step, and the first makes none.
            if count > 1:
                direction = adam_direction(_rotated(gradient, state["bases"]), state["mean"], state["variance"], config)
                step = _rotated(direction, state["bases"], back=True)
                correction = adam_correction(count - 1, config.adam_beta1, config.adam_beta2)
                weight -= rate * correction * step.reshape(weight.shape)
                if config.weight_decay:
                    weight *= 1 - rate * config.weight_decay * parameter.wd_mult
            if count == 1 or count % COVARIANCE_INTERVAL == 0:
                _add_covariances(state, gradient)
            if count == 1 or count % BASIS_INTERVAL == 0:
                _renew_bases(state, exactly=count == 1)

    def clear(self, masks: Arrays) -> None:
        """A rotated weight's variances belong to directions and not to entries, so they go only with the whole."""
        for name in masks.keys() & self._states.keys():
            state = self._states[name]
            kept = ~masks[name].reshape(state["mean"].shape)
            state["mean"] = _rotated(_rotated(state["mean"], state["bases"], back=True) * kept, state["bases"])
            if not kept.any() or all(basis is None for basis in state["bases"]):
                state["variance"] *= kept

    def state(self) -> dict[str, Any]:
        return {"states": copy.deepcopy(self._states)}

    def restore(self, state: dict[str, Any]) -> None:
        self._states = {name: copy.deepcopy(state["states"][name]) for name in self._states}


def _first_state(shape: tuple[int, ...]) -> dict[str, Any]:
    """A vector is not rotated, so it gets plain Adam."""
    sizes = [size if 1 < size <= 2 * LONGEST_AXIS and math.prod(shape) > size else None for size in shape]
    return {
        "mean": np.zeros(shape, np.float32),
        "variance": np.zeros(shape, np.float32),
        "covariances": [size and np.zeros((size, size), np.float32) for size in sizes],
        "bases": [size and np.eye(size, dtype=np.float32) for size in sizes],
    }


def _add_covariances(state: dict[str, Any], gradient: np.ndarray) -> None:
    for axis, covariance in enumerate(state["covariances"]):
        if covariance is not None:
            fibres = np.moveaxis(gradient, axis, 0).reshape(len(covariance), -1)
            decay_towards(covariance, COVARIANCE_DECAY, fibres @ fibres.T)


def _renew_bases(state: dict[str, Any], exactly: bool) -> None:
    """After the first time, by one step of orthogonal iteration. The moments follow their directions."""
    mean = _rotated(state["mean"], state["bases"], back=True)
    for axis, covariance in enumerate(state["covariances"]):
        if covariance is None:
            continue
        flush(covariance)
        scaled = covariance / (np.trace(covariance) + NEGLIGIBLE) + 1e-9 * np.eye(len(covariance), dtype=np.float32)
        if exactly:
            basis = np.linalg.eigh(scaled)[1][:, ::-1]
        else:
            product = scaled @ state["bases"][axis]
            order = np.argsort(-np.einsum("ij,ij->j", state["bases"][axis], product), kind="stable")
            state["variance"] = state["variance"].take(order, axis)
            basis = np.linalg.qr(product[:, order])[0]
        state["bases"][axis] = np.ascontiguousarray(np.where(np.abs(basis) < 1e-12, 0, basis))
    state["mean"] = _rotated(mean, state["bases"])
    flush(state["mean"], state["variance"])
