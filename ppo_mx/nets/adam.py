"""Gradient-norm clipping and Adam, as one MXNet operator over all weights.

The arithmetic is that of `gluon.Trainer` with "adam", which spends several calls on each array.
"""

import math
from typing import Any

import numpy as np

from ppo_mx.config import Config
from ppo_mx.nets.engine import mx
from ppo_mx.nets.fast.buffers import FlatArrays

BETA1, BETA2 = 0.9, 0.999
# The moments of a dead unit decay into denormal floats, on which CPUs are many times slower.
FLUSH_INTERVAL, NEGLIGIBLE = 100, 1e-30


class Adam:
    def __init__(self, weights: FlatArrays, config: Config, context: Any) -> None:
        self._weights = weights
        self._config = config
        self.gradients, self._means, self._variances = (FlatArrays(weights.shapes, context) for _ in range(3))
        self._count = 0

    def gradient_norm(self) -> float:
        gradient = self.gradients.whole.host
        return math.sqrt(np.dot(gradient, gradient))

    def step(self, learning_rate: float, gradient_norm: float) -> None:
        """Apply the gradient that is in `gradients` on the host."""
        self._count += 1
        limit = self._config.max_grad_norm
        self.gradients.whole.upload()
        weights = self._weights.whole.device
        mx.nd.adam_update(
            weights,
            self.gradients.whole.device,
            self._means.whole.device,
            self._variances.whole.device,
            out=weights,
            lr=learning_rate * math.sqrt(1 - BETA2**self._count) / (1 - BETA1**self._count),
            beta1=BETA1,
            beta2=BETA2,
            epsilon=self._config.adam_epsilon,
            wd=self._config.weight_decay,
            rescale_grad=limit / gradient_norm if limit is not None and gradient_norm > limit else 1.0,
        )
        mx.nd.waitall()  # The engine does not know that the graphs read the same memory.
        if self._count % FLUSH_INTERVAL == 0:
            for moments in (self._means.whole, self._variances.whole):
                host = moments.download()
                host[np.abs(host) < NEGLIGIBLE] = 0
                moments.upload()

    def state(self) -> dict[str, Any]:
        return {"count": self._count, "means": self._means.state(), "variances": self._variances.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._means.restore(state["means"])
        self._variances.restore(state["variances"])
