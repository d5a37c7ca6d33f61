"""Distributions of continuous actions. Importing this module imports MXNet.

Each is written once, with `F`, and serves acting, the loss, a saved policy and ONNX.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_mx.arrays import Tensor
from ppo_mx.errors import InputError
from ppo_mx.runtime.engine import mx

__all__ = ["Beta", "Distribution", "Gaussian"]

LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
LOG_STD_BOUNDS = (-5.0, 2.0)
QUADRATURE_NODES = 12
GAMMA_TRIES = 6  # Each is accepted at least 95% of the time.


class Distribution(mx.gluon.HybridBlock):
    """The base of a distribution over `size` real numbers. Write `sample`, `log_prob` and `deterministic`.

    Samples and parameters are (B, size). A density, an entropy or a KL is (B,), or (B, size) to be summed.
    """

    parameter_names: tuple[str, ...] = ()
    """The parameters, in the order in which the methods take them. They are also outputs of the ONNX model."""
    noise_per_action = 1
    """`sample` gets this many standard normal numbers for each real number of the action."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.outputs_per_action = len(self.parameter_names)
        """How many (B, size) arrays the network gives to `hybrid_forward`."""

    def hybrid_forward(self, F: Any, *outputs: Tensor) -> Sequence[Tensor]:
        """The parameters, from the network's outputs. This is the place to bound them, and to use weights."""
        return outputs

    def sample(self, F: Any, noise: Tensor, *parameters: Tensor) -> Tensor:
        """Samples made from `noise`, which is standard normal and (B, size x noise_per_action)."""
        raise InputError(f"{type(self).__name__} needs a method sample(self, F, noise, *parameters).")

    def log_prob(self, F: Any, samples: Tensor, *parameters: Tensor) -> Tensor:
        """The log-density of the actions that these samples give."""
        raise InputError(f"{type(self).__name__} needs a method log_prob(self, F, samples, *parameters).")

    def deterministic(self, F: Any, *parameters: Tensor) -> Tensor:
        """The sample to take when there is to be no exploration."""
        raise InputError(f"{type(self).__name__} needs a method deterministic(self, F, *parameters).")

    def squash(self, F: Any, samples: Tensor) -> Tensor:
        """The actions. They are then clipped to [-1, 1], and stretched over the env's bounds."""
        return samples

    def entropy(self, F: Any, *parameters: Tensor) -> Tensor:
        """By default an estimate from one fresh sample, with the gradient passing through `sample`."""
        return -self.log_prob(F, self._fresh_sample(F, parameters), *parameters)

    def kl(self, F: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Tensor:
        """KL(old, new), from two lists of parameters. By default an estimate from one fresh sample."""
        samples = self._fresh_sample(F, old)
        return self.log_prob(F, samples, *old) - self.log_prob(F, samples, *new)

    def _fresh_sample(self, F: Any, parameters: Sequence[Tensor]) -> Tensor:
        like = F.tile(F.stop_gradient(parameters[0]), reps=(1, self.noise_per_action))
        return self.sample(F, F.random.normal_like(like), *parameters)


def _bounded(F: Any, log_std: Tensor) -> Tensor:
    """The gradient passes the clip, so a log-std that has left its bounds can come back."""
    return F.stop_gradient(F.clip(log_std, *LOG_STD_BOUNDS)) + (log_std - F.stop_gradient(log_std))


class Gaussian(Distribution):
    """A diagonal Gaussian. `log_prob` is that of the raw sample, since tanh's Jacobian cancels in PPO's ratio.

    Args:
        size: How many real numbers an action has.
        initial_log_std: The first log standard deviation. It is held within -5 and 2.
        state_dependent: The network gives the log standard deviations too.
        tanh: Samples go through tanh. Otherwise they are clipped.
    """

    parameter_names = ("means", "log_stds")

    def __init__(
        self, size: int, initial_log_std: float = 0, state_dependent: bool = False, tanh: bool = False
    ) -> None:
        super().__init__(size)
        self._initial_log_std, self._tanh = initial_log_std, tanh
        if not state_dependent:
            self.outputs_per_action = 1
            self.log_std = self.params.get("log_std", shape=(1, size), init=mx.init.Constant(initial_log_std))

    def hybrid_forward(self, F: Any, *outputs: Tensor, log_std: Tensor = None) -> Sequence[Tensor]:
        if log_std is None:
            return outputs[0], _bounded(F, outputs[1] + self._initial_log_std)
        return outputs[0], F.broadcast_like(_bounded(F, log_std), outputs[0], lhs_axes=(0,), rhs_axes=(0,))

    def sample(self, F: Any, noise: Tensor, *parameters: Tensor) -> Tensor:
        means, log_stds = parameters
        return means + F.exp(log_stds) * noise

    def log_prob(self, F: Any, samples: Tensor, *parameters: Tensor) -> Tensor:
        means, log_stds = parameters
        return -0.5 * F.square((samples - means) * F.exp(-log_stds)) - log_stds - LOG_SQRT_TWO_PI

    def deterministic(self, F: Any, *parameters: Tensor) -> Tensor:
        return parameters[0]

    def squash(self, F: Any, samples: Tensor) -> Tensor:
        return F.tanh(samples) if self._tanh else samples

    def entropy(self, F: Any, *parameters: Tensor) -> Tensor:
        """With tanh it is the bounded action's, which adds the mean of log tanh' by Gauss-Hermite quadrature."""
        means, log_stds = parameters
        entropy = log_stds + (0.5 + LOG_SQRT_TWO_PI)
        if self._tanh:
            stds, (nodes, weights) = F.exp(log_stds), np.polynomial.hermite_e.hermegauss(QUADRATURE_NODES)
            for node, weight in zip(nodes.tolist(), (weights / weights.sum()).tolist(), strict=True):
                distance = F.abs(means + node * stds)
                entropy = entropy + 2 * weight * (math.log(2) - distance - F.log1p(F.exp(-2 * distance)))
        return entropy

    def kl(self, F: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Tensor:
        (old_means, old_log_stds), (means, log_stds) = old, new
        variance_ratio = (F.exp(2 * old_log_stds) + F.square(old_means - means)) * F.exp(-2 * log_stds)
        return log_stds - old_log_stds + 0.5 * variance_ratio - 0.5


class Gsde(Gaussian):
    """gSDE (Raffin et al. 2021, arXiv:2005.05719): the noise is linear in the policy's features.

    They are divided by the root of their number, so that the deviation does not grow with the layer.
    """

    def __init__(self, size: int, initial_log_std: float, tanh: bool) -> None:
        super().__init__(size, state_dependent=True, tanh=tanh)
        self.outputs_per_action, first = 1, mx.init.Constant(initial_log_std)
        self.log_std = self.params.get("log_std", shape=(size, 0), init=first, allow_deferred_init=True)

    def hybrid_forward(self, F: Any, *outputs: Tensor, log_std: Tensor = None) -> Sequence[Tensor]:
        """From the means and the features. A third result, (B, size, features), is the basis of the noise."""
        means, features = outputs[0], F.stop_gradient(F.flatten(outputs[1]))
        features = F.broadcast_mul(features, F.rsqrt(F.sum(F.ones_like(features), axis=1, keepdims=True)))
        stds = F.exp(_bounded(F, log_std))
        variances = F.FullyConnected(F.square(features), F.square(stds), no_bias=True, num_hidden=self.size)
        return means, 0.5 * F.log(variances + 1e-6), F.broadcast_mul(features.expand_dims(1), stds.expand_dims(0))


def _digamma(F: Any, x: Tensor) -> Tensor:
    """Within 2e-6 for x >= 1: three steps of the recurrence, and then the asymptotic series. MXNet has none."""
    far = x + 3
    series = F.log(far) - 0.5 / far - (1 - 0.1 / F.square(far)) / (12 * F.square(far))
    return series - 1 / x - 1 / (x + 1) - 1 / (x + 2)


def _log_beta(F: Any, alphas: Tensor, betas: Tensor) -> Tensor:
    return F.gammaln(alphas) + F.gammaln(betas) - F.gammaln(alphas + betas)


class Beta(Distribution):
    """A Beta distribution stretched over the bounds (Chou et al. 2017). Its parameters exceed 1, so it has one peak."""

    parameter_names = ("alphas", "betas")
    noise_per_action = 4 * GAMMA_TRIES

    def hybrid_forward(self, F: Any, *outputs: Tensor) -> Sequence[Tensor]:
        return [1 + F.Activation(output, "softrelu") for output in outputs]

    def sample(self, F: Any, noise: Tensor, *parameters: Tensor) -> Tensor:
        """X / (X + Y), for two Gamma samples by the rejection method of Marsaglia and Tsang (2000)."""
        normal, other = F.split(noise.reshape((0, 2 * self.size, -1)), num_outputs=2, axis=2)
        shift = F.broadcast_like(F.concat(*parameters, dim=1).expand_dims(2) - 1 / 3, normal)
        cube = F.maximum((1 + normal * F.rsqrt(9 * shift)) ** 3, 1e-30)
        log_uniform = F.log(0.5 + 0.5 * F.erf(other / math.sqrt(2)))
        accepted = log_uniform < 0.5 * F.square(normal) + shift * (1 - cube + F.log(cube))
        first, second = F.split(F.pick(shift * cube, F.argmax(accepted, axis=2), axis=2), num_outputs=2, axis=1)
        return F.clip(first / (first + second), 1e-6, 1 - 1e-6)

    def log_prob(self, F: Any, samples: Tensor, *parameters: Tensor) -> Tensor:
        alphas, betas = parameters
        kernel = (alphas - 1) * F.log(samples) + (betas - 1) * F.log1p(-samples)
        return kernel - _log_beta(F, alphas, betas) - math.log(2)

    def deterministic(self, F: Any, *parameters: Tensor) -> Tensor:
        """The mean. The mode would jump between the bounds while the distribution is nearly flat."""
        alphas, betas = parameters
        return alphas / (alphas + betas)

    def squash(self, F: Any, samples: Tensor) -> Tensor:
        return 2 * samples - 1

    def _cross_entropy(self, F: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Tensor:
        both = _digamma(F, old[0] + old[1])
        first, second = ((ours - 1) * (_digamma(F, theirs) - both) for theirs, ours in zip(old, new, strict=True))
        return _log_beta(F, *new) - first - second + math.log(2)

    def entropy(self, F: Any, *parameters: Tensor) -> Tensor:
        return self._cross_entropy(F, parameters, parameters)

    def kl(self, F: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Tensor:
        return self._cross_entropy(F, old, new) - self._cross_entropy(F, old, old)
