"""Gradient-norm clipping and the update of the weights, shared out among the ranks."""

import itertools
import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppo_mx.backend.buffers import FlatArrays
from ppo_mx.backend.engine import mx
from ppo_mx.backend.gluon_rule import GluonRule
from ppo_mx.backend.model import Model
from ppo_mx.backend.soap import Soap
from ppo_mx.config import Config
from ppo_mx.parallel.ranks import ALONE, Ranks, split_evenly

# The moments of a dead unit decay into denormal floats, on which CPUs are many times slower.
FLUSH_INTERVAL, NEGLIGIBLE = 100, 1e-30
MOMENTS = {"adam": ("means", "variances"), "rmsprop": ("variances",), "sgd": ("momenta",)}


class Rule(Protocol):
    def apply(self, count: int, learning_rate: float, gradient_scale: float) -> None:
        """Take step number `count` on this rank's weights."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class Optimizer:
    """Each rank updates a span of the weights and sends it to the others, so all hold the same bits."""

    def __init__(self, model: Model, config: Config, ranks: Ranks = ALONE) -> None:
        self._model, self._config, self._ranks = model, config, ranks
        self.gradients = FlatArrays(model.trained.shapes, model.context)
        self._count = 0
        self._spans = split_evenly(model.trained.whole.host.size, ranks.count)
        self._rule: Rule
        if isinstance(config.optimizer, str) and config.optimizer in MOMENTS:
            self._rule = _FusedRule(model, self.gradients, config, self._spans[ranks.index])
        else:
            self._spans = _between_parameters(self._spans, model.trained)
            names = [name for name, span in model.trained.spans.items() if span.start in self._spans[ranks.index]]
            self._rule = (Soap if config.optimizer == "soap" else GluonRule)(model, self.gradients, config, names)
        own = self._spans[ranks.index]
        self._own_gradient = self.gradients.whole.host[own.start : own.stop]

    def reduce_gradient(self) -> float:
        """Sum the ranks' `gradients`, which are on the host, and return the sum's norm."""
        self._ranks.sum_own_span(self.gradients.whole.host, self._spans)
        return math.sqrt(self._ranks.sum(np.dot(self._own_gradient, self._own_gradient)))

    def step(self, learning_rate: float, gradient_norm: float) -> None:
        """Apply the reduced gradient."""
        self._count += 1
        limit, weights = self._config.max_grad_norm, self._model.trained.whole
        self.gradients.whole.upload()
        self._rule.apply(self._count, learning_rate, limit / gradient_norm if limit and gradient_norm > limit else 1.0)
        # Even alone we must wait: the engine does not know that the graphs read the same memory.
        self._ranks.exchange_spans(weights.download(), self._spans)
        weights.upload()
        self._model.version += 1

    def state(self) -> dict[str, Any]:
        """This rank's part. `merged` joins the parts."""
        return {"count": self._count, **self._rule.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._rule.restore(state)


def merged(parts: list[Any]) -> Any:
    """An array that several ranks hold is 0 outside each one's span."""
    if isinstance(parts[0], dict):
        keys = dict.fromkeys(key for part in parts for key in part)
        return {key: merged([part[key] for part in parts if key in part]) for key in keys}
    return sum(parts[1:], parts[0]) if isinstance(parts[0], np.ndarray) else parts[0]


def _between_parameters(spans: list[range], weights: FlatArrays) -> list[range]:
    edges = [*(span.start for span in weights.spans.values()), spans[-1].stop]
    cuts = [min(edges, key=lambda edge: abs(edge - span.start)) for span in spans]
    return [range(start, stop) for start, stop in itertools.pairwise([*cuts, edges[-1]])]


class _Stretch(NamedTuple):
    arrays: list[Any]  # the weights, the gradient and the moments
    lr_mult: float
    wd_mult: float


class _FusedRule:
    """The arithmetic of `gluon.Trainer`, with one operator for each stretch of weights whose multipliers are equal."""

    def __init__(self, model: Model, gradients: FlatArrays, config: Config, own: range) -> None:
        self._config, self._own = config, own
        self._moments = {name: FlatArrays(gradients.shapes, model.context) for name in MOMENTS[str(config.optimizer)]}
        buffers = [arrays.whole for arrays in (model.trained, gradients, *self._moments.values())]
        self._stretches = []
        multipliers = {name: (parameter.lr_mult, parameter.wd_mult) for name, parameter in model.parameters.items()}
        for shared, names in itertools.groupby(gradients.spans, multipliers.__getitem__):
            spans = [gradients.spans[name] for name in names]
            start, stop = max(spans[0].start, own.start), min(spans[-1].stop, own.stop)
            if start < stop:
                self._stretches.append(
                    _Stretch([each.section(start, (stop - start,)).device for each in buffers], *shared)
                )

    def apply(self, count: int, learning_rate: float, gradient_scale: float) -> None:
        config = self._config
        if config.optimizer == "adam":
            learning_rate *= math.sqrt(1 - config.adam_beta2**count) / (1 - config.adam_beta1**count)
            operator = mx.nd.adam_update
            options = {"beta1": config.adam_beta1, "beta2": config.adam_beta2, "epsilon": config.adam_epsilon}
        elif config.optimizer == "rmsprop":
            operator, options = mx.nd.rmsprop_update, {"gamma1": config.rmsprop_decay, "epsilon": config.adam_epsilon}
        else:
            operator, options = mx.nd.sgd_mom_update, {"momentum": config.sgd_momentum}
        for arrays, lr_mult, wd_mult in self._stretches:
            rates = {"lr": learning_rate * lr_mult, "wd": config.weight_decay * wd_mult, "rescale_grad": gradient_scale}
            # MXNet cannot parse a number that float32 holds only as a denormal.
            operator(
                *arrays, out=arrays[0], **options, **{key: rate * (abs(rate) > 1e-37) for key, rate in rates.items()}
            )
        if count % FLUSH_INTERVAL == 0:
            for moments in self._moments.values():
                host = moments.whole.download()[self._own.start : self._own.stop]
                host[np.abs(host) < NEGLIGIBLE] = 0
                moments.whole.upload()

    def state(self) -> dict[str, Any]:
        return {name: moments.state() for name, moments in self._moments.items()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, moments in self._moments.items():
            moments.restore(state[name])
            moments.whole.host[: self._own.start] = moments.whole.host[self._own.stop :] = 0
            moments.whole.upload()
