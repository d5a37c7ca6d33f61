"""Gradient-norm clipping and the update of the weights, shared out among the ranks."""

import itertools
import math
from typing import Any, Protocol

import numpy as np

from ppo_mx.backend.buffers import FlatArrays
from ppo_mx.backend.flat_rule import MOMENTS, FlatRule
from ppo_mx.backend.gluon_rule import GluonRule
from ppo_mx.backend.model import Model
from ppo_mx.backend.soap import Soap
from ppo_mx.config import Config
from ppo_mx.parallel.ranks import ALONE, Ranks, split_evenly


class Rule(Protocol):
    def apply(self, count: int, learning_rate: float, gradient_scale: float) -> None:
        """Take step number `count` on this rank's weights, and leave them on the host."""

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
            self._rule = FlatRule(model, self.gradients, config, self._spans[ranks.index])
        else:
            self._spans = _between_parameters(self._spans, model.trained)
            names = [name for name, span in model.trained.spans.items() if span.start in self._spans[ranks.index]]
            self._rule = (Soap if config.optimizer == "soap" else GluonRule)(model, self.gradients, config, names)
        own = self._spans[ranks.index]
        self._own_gradient = self.gradients.whole.host[own.start : own.stop]

    def reduce_gradient(self) -> float:
        """Sum the ranks' `gradients`, which are on the host, and return the sum's norm."""
        self._ranks.sum_own_span(self.gradients.whole.host, self._spans)
        return math.sqrt(self._ranks.sum(self._own_gradient.dot(self._own_gradient)))

    def step(self, learning_rate: float, gradient_norm: float) -> None:
        """Apply the reduced gradient."""
        self._count += 1
        limit, weights = self._config.max_grad_norm, self._model.trained.whole
        self._rule.apply(self._count, learning_rate, limit / gradient_norm if limit and gradient_norm > limit else 1.0)
        self._ranks.exchange_spans(weights.host, self._spans)
        weights.upload()
        self._model.version += 1

    def state(self) -> dict[str, Any]:
        """This rank's part. `merged` joins the parts."""
        return {"count": self._count, **self._rule.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._rule.restore(state)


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
