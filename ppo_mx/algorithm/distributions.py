"""Action distributions: densities on MXNet, and sampling on NumPy, whose generators we control.

`outputs` is (B, P), `actions` is (B, K), and `epsilon` is (1,).
"""

import itertools
import math
from typing import Any

import numpy as np

from ppo_mx.backend.engine import Tensor, mx

LOG_STD_BOUNDS = (-5.0, 2.0)
LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Categorical(mx.gluon.HybridBlock):
    """K independent choices. The outputs are their logits, side by side."""

    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.sizes = sizes
        self.network_outputs = sum(sizes)
        self.action_size = len(sizes)
        self.spans = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))

    def hybrid_forward(self, F: Any, logits: Tensor) -> Tensor:
        return logits

    def _log_softmaxes(self, F: Any, outputs: Tensor) -> list[Tensor]:
        return [F.log_softmax(F.slice_axis(outputs, axis=1, begin=begin, end=end)) for begin, end in self.spans]

    def log_prob(self, F: Any, outputs: Tensor, actions: Tensor, epsilon: Tensor | None = None) -> Tensor:
        """(B,). With `epsilon`: log((1 - epsilon) softmax + epsilon / A), A being the number of joint actions."""
        picked = [
            F.pick(log_softmax, F.slice_axis(actions, axis=1, begin=choice, end=choice + 1).reshape((-1,)))
            for choice, log_softmax in enumerate(self._log_softmaxes(F, outputs))
        ]
        log_prob = sum(picked[1:], picked[0])
        if epsilon is None:
            return log_prob
        from_policy = F.broadcast_add(log_prob, F.log1p(-epsilon))
        from_uniform = F.log(epsilon) - sum(map(math.log, self.sizes))
        # Summed in log space, which is exact at epsilon 0 and 1 and safe for tiny probabilities.
        larger = F.stop_gradient(F.broadcast_maximum(from_policy, from_uniform))
        return larger + F.log(F.exp(from_policy - larger) + F.exp(F.broadcast_sub(from_uniform, larger)))

    def entropy(self, F: Any, outputs: Tensor) -> Tensor:
        """(B,). That of the softmax, whatever epsilon is."""
        terms = [F.sum(F.exp(log_softmax) * log_softmax, axis=1) for log_softmax in self._log_softmaxes(F, outputs)]
        return -sum(terms[1:], terms[0])

    def sample(self, outputs: np.ndarray, rng: np.random.Generator, epsilon: float, greedy: bool) -> np.ndarray:
        scores = outputs if greedy else outputs + rng.gumbel(size=outputs.shape)
        actions = np.stack([scores[:, begin:end].argmax(axis=1) for begin, end in self.spans], axis=1)
        if epsilon:
            explores = rng.random((len(actions), 1)) < epsilon
            actions = np.where(explores, (rng.random(actions.shape) * self.sizes).astype(int), actions)
        return actions


class Gaussian(mx.gluon.HybridBlock):
    """A diagonal Gaussian. The outputs are K means, then K log-stds that do not depend on the state.

    Densities are those of the raw sample. Squashing is the env's side of the bargain, and its
    Jacobian would cancel in the ratio.
    """

    def __init__(self, size: int, initial_log_std: float) -> None:
        super().__init__()
        self.network_outputs = self.action_size = size
        self.log_std = self.params.get("log_std", shape=(1, size), init=mx.init.Constant(initial_log_std))

    def hybrid_forward(self, F: Any, means: Tensor, log_std: Tensor) -> Tensor:
        # The gradient passes the clip, so a log-std that has left its bounds can come back.
        bounded = F.stop_gradient(F.clip(log_std, *LOG_STD_BOUNDS)) + (log_std - F.stop_gradient(log_std))
        return F.concat(means, F.broadcast_like(bounded, means), dim=1)

    def log_prob(self, F: Any, outputs: Tensor, actions: Tensor, epsilon: Tensor | None = None) -> Tensor:
        """(B,), summed over the dimensions."""
        means, log_stds = F.split(outputs, num_outputs=2, axis=1)
        deviations = (actions - means) * F.exp(-log_stds)
        return F.sum(-0.5 * F.square(deviations) - log_stds - LOG_SQRT_TWO_PI, axis=1)

    def entropy(self, F: Any, outputs: Tensor) -> Tensor:
        _, log_stds = F.split(outputs, num_outputs=2, axis=1)
        return F.sum(log_stds + (0.5 + LOG_SQRT_TWO_PI), axis=1)

    def sample(self, outputs: np.ndarray, rng: np.random.Generator, epsilon: float, greedy: bool) -> np.ndarray:
        means, log_stds = outputs[:, : self.action_size], outputs[:, self.action_size :]
        return means if greedy else means + np.exp(log_stds) * rng.standard_normal(means.shape, dtype=np.float32)
