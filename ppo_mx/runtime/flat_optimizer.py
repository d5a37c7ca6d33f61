"""Adam, RMSProp and SGD as `gluon.Trainer` computes them, on a rank's span of the flat weights.

MXNet's own operators for these are not vectorised, and calling one takes longer than a small network's whole update.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from ppo_mx.arrays import Arrays
from ppo_mx.config import Config
from ppo_mx.runtime.buffers import FlatArrays
from ppo_mx.runtime.model import Model
from ppo_mx.runtime.moments import adam_correction, adam_direction, decay_towards, flush

FLUSH_INTERVAL = 100
MOMENTS = {"adam": ("means", "variances"), "rmsprop": ("variances",), "sgd": ("momenta",)}
CACHED_WEIGHTS = 32_768


class _Stretch(NamedTuple):
    """Weights with equal multipliers, few enough to stay in the cache from one pass to the next."""

    weights: np.ndarray
    gradient: np.ndarray
    moments: list[np.ndarray]
    lr_mult: float
    wd_mult: float


class FlatOptimizer:
    def __init__(self, model: Model, gradients: FlatArrays, config: Config, names: list[str], own: range) -> None:
        self._config, self._names, self._own, self._gradients = config, names, own, gradients
        self._moments = {name: np.zeros(len(own), np.float32) for name in MOMENTS[str(config.optimizer)]}
        weights, gradient = (arrays.whole.host[own.start : own.stop] for arrays in (model.trained, gradients))
        self._stretches = []
        multipliers = {
            name: (parameter.lr_mult, parameter.wd_mult)
            for name, parameter in model.parameters.items()
            if name in names
        }
        for shared, neighbours in itertools.groupby(gradients.spans, multipliers.get):
            if shared is None:
                continue
            spans = [gradients.spans[name] for name in neighbours]
            stop = min(spans[-1].stop, own.stop) - own.start
            for start in range(max(spans[0].start - own.start, 0), stop, CACHED_WEIGHTS):
                part = slice(start, min(start + CACHED_WEIGHTS, stop))
                moments = [moment[part] for moment in self._moments.values()]
                self._stretches.append(_Stretch(weights[part], gradient[part], moments, *shared))

    def apply(self, count: int, learning_rate: float, gradient_scale: float) -> None:
        config = self._config
        if config.optimizer == "adam":
            learning_rate *= adam_correction(count, config.adam_beta1, config.adam_beta2)
        for weights, gradient, moments, lr_mult, wd_mult in self._stretches:
            gradient = gradient if gradient_scale == 1 else gradient * gradient_scale
            if config.weight_decay:
                gradient = gradient + config.weight_decay * wd_mult * weights
            weights -= self._descent(gradient, learning_rate * lr_mult, moments)
        if count % FLUSH_INTERVAL == 0:
            flush(*self._moments.values())

    def _descent(self, gradient: np.ndarray, rate: float, moments: list[np.ndarray]) -> np.ndarray:
        """Update the moments, and return what to take from the weights."""
        config = self._config
        if config.optimizer == "sgd":
            moments[0] *= config.sgd_momentum
            moments[0] -= rate * gradient
            return -moments[0]
        if config.optimizer == "rmsprop":
            decay_towards(moments[0], config.rmsprop_decay, np.square(gradient))
            return rate * gradient / np.sqrt(moments[0] + config.adam_epsilon)
        direction = adam_direction(gradient, moments[0], moments[1], config)
        direction *= rate
        return direction

    def _shares(self) -> dict[str, tuple[slice, slice]]:
        """For each parameter of which this rank has a share: where that lies in our moments, and in the parameter."""
        own, shares = self._own, {}
        for name, span in self._gradients.spans.items():
            start, stop = max(span.start, own.start), min(span.start + self._gradients.parts[name].host.size, own.stop)
            if start < stop and name in self._names:
                shares[name] = slice(start - own.start, stop - own.start), slice(start - span.start, stop - span.start)
        return shares

    def clear(self, masks: Arrays) -> None:
        for name, (ours, within) in self._shares().items():
            for moment in self._moments.values() if name in masks else ():
                moment[ours][masks[name].ravel()[within]] = 0

    def state(self) -> dict[str, Any]:
        """Each parameter's moments are flat, so that the ranks' shares of one can be joined."""
        shares = self._shares().items()
        return {
            kind: {name: moment[ours].copy() for name, (ours, _) in shares} for kind, moment in self._moments.items()
        }

    def restore(self, state: dict[str, Any]) -> None:
        for kind, moment in self._moments.items():
            for name, (ours, within) in self._shares().items():
                moment[ours] = state[kind][name].ravel()[within]
