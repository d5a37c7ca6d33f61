"""Adam, RMSProp and SGD as `gluon.Trainer` computes them, but on NumPy and on the flat weights.

MXNet's own operators for these are not vectorised, and calling one takes longer than a small network's whole update.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np

from ppo_mx.arrays import Arrays
from ppo_mx.config import Config
from ppo_mx.runtime.engine import FlatArrays

MOMENTS = {"adam": ("means", "variances"), "rmsprop": ("variances",), "sgd": ("momenta",)}
CHUNK_SIZE = 32_768
NEGLIGIBLE = 1e-30
FLUSH_INTERVAL = 100


class Weights(Protocol):
    """What an optimiser trains: a `Model`, or the weights of another block."""

    trained: FlatArrays
    parameters: dict[str, Any]
    """Gluon's Parameter for each weight, which has its multipliers."""
    context: Any
    version: int


def add_multiple(target: np.ndarray, factor: float, addend: np.ndarray) -> None:
    """Add `factor * addend` to a contiguous array in place. OpenCV takes one pass, where NumPy takes two."""
    flat = target.reshape(1, -1)
    cv2.scaleAdd(addend.reshape(1, -1), factor, flat, flat)


def decay_towards(moment: np.ndarray, decay: float, sample: np.ndarray) -> None:
    """Update an exponential moving average in place."""
    moment *= decay
    add_multiple(moment, 1 - decay, sample)


def flush_to_zero(moment: np.ndarray) -> None:
    """Set negligible entries to 0. Those of a dead unit decay into denormal floats, on which CPUs are very slow."""
    moment[np.abs(moment) < NEGLIGIBLE] = 0


def adam_direction(gradient: np.ndarray, mean: np.ndarray, variance: np.ndarray, config: Config) -> np.ndarray:
    """Update both moments in place, and return Adam's step before its rate and its bias correction."""
    decay_towards(mean, config.adam_beta1, gradient)
    decay_towards(variance, config.adam_beta2, np.square(gradient))
    denominator: np.ndarray = cv2.sqrt(variance.reshape(1, -1)).reshape(variance.shape)  # twice as fast as NumPy's
    denominator += config.adam_epsilon
    return np.divide(mean, denominator, out=denominator)


def adam_correction(count: int, config: Config) -> float:
    """Return the factor on the rate that corrects for moments which began at 0, `count` steps ago."""
    return math.sqrt(1 - config.adam_beta2**count) / (1 - config.adam_beta1**count)


class _Chunk(NamedTuple):
    """Views of adjacent weights with equal multipliers, few enough to stay in the cache from one pass to the next."""

    weights: np.ndarray
    gradient: np.ndarray
    moments: list[np.ndarray]
    lr_mult: float
    wd_mult: float


class FlatOptimizer:
    """An optimiser for the named weights within one `shard` of the flat buffer. A shard may end inside a weight."""

    def __init__(self, model: Weights, gradients: FlatArrays, config: Config, names: list[str], shard: range) -> None:
        self._config = config
        self._names = names
        self._shard = shard
        self._gradients = gradients
        self._moments = {kind: np.zeros(len(shard), np.float32) for kind in MOMENTS[str(config.optimizer)]}
        self._chunks = list(self._split_into_chunks(model))

    def _split_into_chunks(self, model: Weights) -> Iterator[_Chunk]:
        shard = self._shard
        spans = self._gradients.spans
        multipliers = {name: (model.parameters[name].lr_mult, model.parameters[name].wd_mult) for name in self._names}
        for group_multipliers, group in itertools.groupby(spans, multipliers.get):
            if group_multipliers is None:  # This optimiser does not train those weights.
                continue
            lr_mult, wd_mult = group_multipliers
            names = list(group)
            group_start = max(spans[names[0]].start, shard.start)
            group_stop = min(spans[names[-1]].stop, shard.stop)
            for start in range(group_start, group_stop, CHUNK_SIZE):
                stop = min(start + CHUNK_SIZE, group_stop)
                weights = model.trained.whole.host[start:stop]
                gradient = self._gradients.whole.host[start:stop]
                moments = [moment[start - shard.start : stop - shard.start] for moment in self._moments.values()]
                yield _Chunk(weights, gradient, moments, lr_mult, wd_mult)

    def apply(self, count: int, learning_rate: float, gradient_scale: float) -> None:
        config = self._config
        if config.optimizer == "adam":
            learning_rate *= adam_correction(count, config)
        for weights, gradient, moments, lr_mult, wd_mult in self._chunks:
            if gradient_scale != 1:
                gradient = gradient * gradient_scale
            if config.weight_decay:
                gradient = gradient + config.weight_decay * wd_mult * weights
            self._descend(weights, gradient, learning_rate * lr_mult, moments)
        if count % FLUSH_INTERVAL == 0:
            for moment in self._moments.values():
                flush_to_zero(moment)

    def _descend(self, weights: np.ndarray, gradient: np.ndarray, rate: float, moments: list[np.ndarray]) -> None:
        """Update the moments and the weights."""
        config = self._config
        if config.optimizer == "sgd":
            (momentum,) = moments
            momentum *= config.sgd_momentum
            add_multiple(momentum, -rate, gradient)
            weights += momentum
        elif config.optimizer == "rmsprop":
            (variance,) = moments
            decay_towards(variance, config.rmsprop_decay, np.square(gradient))
            add_multiple(weights, -rate, gradient / np.sqrt(variance + config.adam_epsilon))
        else:
            mean, variance = moments
            add_multiple(weights, -rate, adam_direction(gradient, mean, variance, config))

    def _overlaps(self) -> Iterator[tuple[str, slice, slice]]:
        """Yield each weight that overlaps the shard, with the overlap's place in the shard and in the flat weight."""
        shard = self._shard
        for name in self._names:
            offset = self._gradients.spans[name].start
            start = max(offset, shard.start)
            stop = min(offset + self._gradients.parts[name].host.size, shard.stop)
            if start < stop:
                yield name, slice(start - shard.start, stop - shard.start), slice(start - offset, stop - offset)

    def clear(self, masks: Arrays) -> None:
        for name, in_shard, in_weight in self._overlaps():
            if name in masks:
                cleared = masks[name].ravel()[in_weight]
                for moment in self._moments.values():
                    moment[in_shard][cleared] = 0

    def state(self) -> dict[str, Any]:
        """Return each weight's moments as flat arrays, so that the ranks' parts of one can be concatenated."""
        state = {}
        for kind, moment in self._moments.items():
            state[kind] = {name: moment[in_shard].copy() for name, in_shard, _ in self._overlaps()}
        return state

    def restore(self, state: dict[str, Any]) -> None:
        for kind, moment in self._moments.items():
            for name, in_shard, in_weight in self._overlaps():
                moment[in_shard] = state[kind][name].ravel()[in_weight]
