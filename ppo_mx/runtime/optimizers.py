"""Gradient-norm clipping and the update of the weights, shared out among the ranks."""

import itertools
from collections.abc import Collection
from typing import Any, Protocol

import numpy as np

from ppo_mx.arrays import Arrays
from ppo_mx.config import Config
from ppo_mx.config.setting_types import OPTIMIZERS
from ppo_mx.parallel.ranks import ALONE, Ranks, split_evenly
from ppo_mx.runtime.buffers import FlatArrays
from ppo_mx.runtime.flat_optimizer import MOMENTS, FlatOptimizer
from ppo_mx.runtime.gluon_optimizer import GluonOptimizer
from ppo_mx.runtime.model import Model
from ppo_mx.runtime.soap import Soap


class Optimizer(Protocol):
    def apply(self, count: int, learning_rate: float, gradient_scale: float) -> None:
        """Take step number `count` on this rank's weights, and leave them on the host."""

    def clear(self, masks: Arrays) -> None:
        """Forget what is known of the marked entries of these weights."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class ShardedOptimizer:
    """Each rank updates a span of the weights and sends it to the others, so all hold the same bits."""

    def __init__(
        self, model: Model, config: Config, ranks: Ranks = ALONE, names: Collection[str] | None = None
    ) -> None:
        """It trains the named weights, or else all."""
        self._model, self._max_grad_norm, self._ranks = model, config.max_grad_norm, ranks
        self.names = [name for name in model.trained.shapes if names is None or name in names]
        self.gradients = FlatArrays(model.trained.shapes, model.context)
        self.is_users = config.optimizer not in OPTIMIZERS
        self._count = 0
        self._spans = split_evenly(model.trained.whole.host.size, ranks.count)
        self._optimizer: Optimizer
        if isinstance(config.optimizer, str) and config.optimizer in MOMENTS:
            self._optimizer = FlatOptimizer(model, self.gradients, config, self.names, self._spans[ranks.index])
        else:
            self._spans = _between_parameters(self._spans, model.trained)
            own_names = [name for name in self.names if model.trained.spans[name].start in self._spans[ranks.index]]
            self._optimizer = (GluonOptimizer if self.is_users else Soap)(model, self.gradients, config, own_names)
        own = self._spans[ranks.index]
        self._own_gradient = self.gradients.whole.host[own.start : own.stop]

    def reduce_gradient(self) -> float:
        """Sum the ranks' `gradients` on the host, and return the squared norm of this rank's span of the sum."""
        self._ranks.sum_own_span(self.gradients.whole.host, self._spans)
        return float(self._own_gradient.dot(self._own_gradient))

    def step(self, learning_rate: float, gradient_norm: float) -> None:
        """Apply the reduced gradient."""
        self._count += 1
        limit, weights = self._max_grad_norm, self._model.trained.whole
        self._optimizer.apply(
            self._count, learning_rate, limit / gradient_norm if limit and gradient_norm > limit else 1.0
        )
        self._ranks.exchange_spans(weights.host, self._spans)
        weights.upload()
        self._model.version += 1

    def clear(self, masks: Arrays) -> None:
        self._optimizer.clear(masks)

    def state(self) -> dict[str, Any]:
        """This rank's part. `merged` joins the parts."""
        return {"count": self._count, **self._optimizer.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._optimizer.restore(state)
        for masks in state.get("cleared", ()):
            self.clear(masks)


def merged(parts: list[Any]) -> Any:
    """Of an array that several ranks hold, each has a stretch."""
    if isinstance(parts[0], dict):
        keys = dict.fromkeys(key for part in parts for key in part)
        return {key: merged([part[key] for part in parts if key in part]) for key in keys}
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) and len(parts) > 1 else parts[0]


def _between_parameters(spans: list[range], weights: FlatArrays) -> list[range]:
    edges = [*(span.start for span in weights.spans.values()), spans[-1].stop]
    cuts = [min(edges, key=lambda edge: abs(edge - span.start)) for span in spans]
    return [range(start, stop) for start, stop in itertools.pairwise([*cuts, edges[-1]])]
