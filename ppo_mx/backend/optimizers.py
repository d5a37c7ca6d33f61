"""Gradient-norm clipping and Adam, as one MXNet operator over all weights.

The arithmetic is that of `gluon.Trainer` with "adam", which spends several calls on each array.
"""

import math
from typing import Any

import numpy as np

from ppo_mx.backend.buffers import FlatArrays
from ppo_mx.backend.engine import mx
from ppo_mx.config.settings import Config
from ppo_mx.parallel.ranks import ALONE, Ranks

BETA1, BETA2 = 0.9, 0.999
# The moments of a dead unit decay into denormal floats, on which CPUs are many times slower.
FLUSH_INTERVAL, NEGLIGIBLE = 100, 1e-30


class Adam:
    """Each rank updates a share of the weights and sends it to the others, so all hold the same bits."""

    def __init__(self, weights: FlatArrays, config: Config, context: Any, ranks: Ranks = ALONE) -> None:
        self._weights = weights
        self._config = config
        self._ranks = ranks
        self.gradients, self._means, self._variances = (FlatArrays(weights.shapes, context) for _ in range(3))
        own = ranks.share(weights.whole.host.size)
        self._own_weights, self._own_gradient, *self._own_moments = (
            arrays.whole.section(own.start, (len(own),))
            for arrays in (weights, self.gradients, self._means, self._variances)
        )
        self._count = 0

    def reduce_gradient(self) -> float:
        """Sum the ranks' `gradients`, which are on the host, and return the sum's norm."""
        self._ranks.sum_own_share(self.gradients.whole.host)
        gradient = self._own_gradient.host
        return math.sqrt(self._ranks.sum(np.dot(gradient, gradient)))

    def step(self, learning_rate: float, gradient_norm: float) -> None:
        """Apply the reduced gradient."""
        self._count += 1
        limit = self._config.max_grad_norm
        self._own_gradient.upload()
        mx.nd.adam_update(
            *(buffer.device for buffer in (self._own_weights, self._own_gradient, *self._own_moments)),
            out=self._own_weights.device,
            lr=learning_rate * math.sqrt(1 - BETA2**self._count) / (1 - BETA1**self._count),
            beta1=BETA1,
            beta2=BETA2,
            epsilon=self._config.adam_epsilon,
            wd=self._config.weight_decay,
            rescale_grad=limit / gradient_norm if limit is not None and gradient_norm > limit else 1.0,
        )
        self._exchange(self._weights)
        if self._count % FLUSH_INTERVAL == 0:
            for moments in self._own_moments:
                host = moments.download()
                host[np.abs(host) < NEGLIGIBLE] = 0
                moments.upload()

    def exchange_moments(self) -> None:
        """Make `state` whole on every rank."""
        self._exchange(self._means)
        self._exchange(self._variances)

    def _exchange(self, arrays: FlatArrays) -> None:
        # Even alone we must wait: the engine does not know that the graphs read the same memory.
        self._ranks.exchange_shares(arrays.whole.download())
        arrays.whole.upload()

    def state(self) -> dict[str, Any]:
        return {"count": self._count, "means": self._means.state(), "variances": self._variances.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._means.restore(state["means"])
        self._variances.restore(state["variances"])
