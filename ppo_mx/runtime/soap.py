"""SOAP (Vyas et al. 2024, arXiv:2409.11321): Adam in the eigenbasis of each weight's gradient covariances.

Each axis of a weight has a running covariance of the gradient, and a basis that follows that matrix's eigenvectors.
A step rotates the gradient into those bases, takes Adam's direction there, and rotates the result back.
"""

import copy
import math
from typing import Any, TypedDict

import numpy as np

from ppo_mx.arrays import Arrays
from ppo_mx.config import Config
from ppo_mx.runtime.engine import FlatArrays, row_products
from ppo_mx.runtime.flat_optimizer import (
    NEGLIGIBLE,
    Weights,
    adam_correction,
    adam_direction,
    add_multiple,
    decay_towards,
    flush_to_zero,
)

LONGEST_AXIS = 512  # Rotating along an axis costs its length for each weight, so a longer one is split in two.
COVARIANCE_INTERVAL = 2
COVARIANCE_DECAY = 0.98
BASIS_INTERVAL = 20
WARM_UP_STEPS = 50  # The first bases come from a few gradients, and are poor.


class _State(TypedDict):
    """One weight's state: Adam's moments in the rotated space, and two matrices for each axis that is rotated."""

    mean: np.ndarray
    variance: np.ndarray
    covariances: list[Any]  # with None for an axis that is not rotated
    bases: list[Any]


class Soap:
    """An `Optimizer` for the named weights. Its weight decay is decoupled, as in AdamW."""

    def __init__(self, model: Weights, gradients: FlatArrays, config: Config, names: list[str]) -> None:
        self._model = model
        self._gradients = gradients
        self._config = config
        self._states = {name: _initial_state(factored(gradients.shapes[name])) for name in names}

    def apply(self, count: int, learning_rate: float, gradient_scale: float) -> None:
        learning_rate *= min(count / WARM_UP_STEPS, 1)
        is_first = count == 1
        for name, state in self._states.items():
            gradient = self._gradients.parts[name].host * np.float32(gradient_scale)
            gradient = gradient.reshape(state["mean"].shape)
            # As in the authors' code, a gradient joins the bases only after its own step, and the first makes none.
            if not is_first:
                self._step(name, gradient, learning_rate, count - 1)
            if is_first or count % COVARIANCE_INTERVAL == 0:
                _update_covariances(state, gradient)
            if is_first or count % BASIS_INTERVAL == 0:
                _update_bases(state, is_first)

    def _step(self, name: str, gradient: np.ndarray, learning_rate: float, count: int) -> None:
        config = self._config
        state = self._states[name]
        weight = self._model.trained.parts[name].host
        parameter = self._model.parameters[name]
        rate = learning_rate * parameter.lr_mult
        direction = adam_direction(_rotate(gradient, state["bases"]), state["mean"], state["variance"], config)
        direction = _rotate(direction, state["bases"], back=True)
        add_multiple(weight, -rate * adam_correction(count, config), direction)
        if config.weight_decay:
            weight *= 1 - rate * config.weight_decay * parameter.wd_mult

    def clear(self, masks: Arrays) -> None:
        """Reset the marked entries' momentum. Rotated variances belong to no entry, so they go only with the whole."""
        for name in masks.keys() & self._states.keys():
            state = self._states[name]
            kept = ~masks[name].reshape(state["mean"].shape)
            mean = _rotate(state["mean"], state["bases"], back=True)
            state["mean"] = _rotate(mean * kept, state["bases"])
            is_rotated = any(basis is not None for basis in state["bases"])
            if not is_rotated or not kept.any():
                state["variance"] *= kept

    def state(self) -> dict[str, Any]:
        return {"states": copy.deepcopy(self._states)}

    def restore(self, state: dict[str, Any]) -> None:
        self._states = {name: copy.deepcopy(state["states"][name]) for name in self._states}


def factored(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape in which a weight is rotated: its outputs, and its inputs in one axis or two."""
    outputs = shape[0]
    inputs = math.prod(shape[1:])
    if inputs <= LONGEST_AXIS:
        return outputs, inputs
    for channels in (64, 32, 16):  # As a rule, so many inputs are the flattened output of a convolution.
        if inputs % channels == 0:
            return outputs, channels, inputs // channels
    return outputs, 1, inputs


def _initial_state(shape: tuple[int, ...]) -> _State:
    """Return a state with identity bases. A very long axis is not rotated. Nor is a vector, which gets plain Adam."""
    state = _State(mean=np.zeros(shape, np.float32), variance=np.zeros(shape, np.float32), covariances=[], bases=[])
    for size in shape:
        if 1 < size <= 2 * LONGEST_AXIS and size < math.prod(shape):
            state["covariances"].append(np.zeros((size, size), np.float32))
            state["bases"].append(np.eye(size, dtype=np.float32))
        else:
            state["covariances"].append(None)
            state["bases"].append(None)
    return state


def _rotate(tensor: np.ndarray, bases: list[np.ndarray | None], back: bool = False) -> np.ndarray:
    """Return the tensor in the bases of its axes, or with `back`, out of them."""
    if all(basis is None for basis in bases):
        return tensor
    shape = tensor.shape
    # Each turn is one product, which rotates the last axis and makes it the first. So the axes end in their order.
    for size, basis in zip(shape[::-1], bases[::-1], strict=True):
        rows = tensor.reshape(-1, size)
        if basis is None:
            tensor = rows.T
        elif back:
            tensor = row_products(basis, rows)
        else:
            tensor = row_products(basis.T, rows)
    return np.ascontiguousarray(tensor.reshape(shape))


def _update_covariances(state: _State, gradient: np.ndarray) -> None:
    for axis, covariance in enumerate(state["covariances"]):
        if covariance is not None:
            unfolded = np.moveaxis(gradient, axis, 0).reshape(len(covariance), -1)
            decay_towards(covariance, COVARIANCE_DECAY, row_products(unfolded, unfolded))


def _update_bases(state: _State, is_first: bool) -> None:
    """Move each basis to its covariance's eigenvectors, largest first, and carry the moments along.

    The first time they are computed exactly. After that, one step of orthogonal iteration is cheaper and enough.
    """
    mean = _rotate(state["mean"], state["bases"], back=True)
    for axis, covariance in enumerate(state["covariances"]):
        if covariance is None:
            continue
        flush_to_zero(covariance)
        ridge = 1e-9 * np.eye(len(covariance), dtype=np.float32)
        scaled = covariance / (np.trace(covariance) + NEGLIGIBLE) + ridge
        if is_first:
            _, eigenvectors = np.linalg.eigh(scaled)
            basis = eigenvectors[:, ::-1]
        else:
            iterated = row_products(scaled, state["bases"][axis].T)
            eigenvalues = np.einsum("ij,ij->j", state["bases"][axis], iterated)
            order = np.argsort(-eigenvalues, kind="stable")
            state["variance"] = state["variance"].take(order, axis)
            basis, _ = np.linalg.qr(iterated[:, order])
        basis = np.where(np.abs(basis) < 1e-12, 0, basis)  # Products of tinier entries would be denormal.
        state["bases"][axis] = np.ascontiguousarray(basis)
    state["mean"] = _rotate(mean, state["bases"])
    flush_to_zero(state["mean"])
    flush_to_zero(state["variance"])
