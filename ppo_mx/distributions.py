"""Distributions of continuous actions. Importing this module imports MXNet.

Each is written once, with `F`, and serves acting, the loss, a saved policy and ONNX.
"""

import functools
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from ppo_mx.arrays import Tensor
from ppo_mx.config import Config, references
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
    reads_features = False
    """Whether `hybrid_forward` also gets the policy's features, after the network's outputs."""
    extra_names: tuple[str, ...] = ()
    """Extra results of `hybrid_forward`, after the parameters. A loss and `held_noise` get them."""
    noise_interval: int | None = None
    """If set, training takes its noise from `held_noise`, whose generator repeats for this many steps."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.outputs_per_action = len(self.parameter_names)
        """How many (B, size) arrays the network gives to `hybrid_forward`."""

    def hybrid_forward(self, F: Any, *outputs: Tensor) -> Sequence[Tensor]:
        """Make the parameters from the network's outputs. This is the place to bound them, and to use weights."""
        return outputs

    def sample(self, F: Any, noise: Tensor, *parameters: Tensor) -> Tensor:
        """Make samples from `noise`, which is standard normal and (B, size x noise_per_action)."""
        raise InputError(f"{type(self).__name__} needs a method sample(self, F, noise, *parameters).")

    def log_prob(self, F: Any, samples: Tensor, *parameters: Tensor) -> Tensor:
        """Return the log-density of the actions that these samples give."""
        raise InputError(f"{type(self).__name__} needs a method log_prob(self, F, samples, *parameters).")

    def deterministic(self, F: Any, *parameters: Tensor) -> Tensor:
        """Return the sample to use for a deterministic action."""
        raise InputError(f"{type(self).__name__} needs a method deterministic(self, F, *parameters).")

    def squash(self, F: Any, samples: Tensor) -> Tensor:
        """Return the actions. They are then clipped to [-1, 1], and rescaled to the env's bounds."""
        return samples

    def entropy(self, F: Any, *parameters: Tensor) -> Tensor:
        """Return the entropy. By default it is estimated from one fresh sample, with the gradient through `sample`."""
        return -self.log_prob(F, self._fresh_sample(F, parameters), *parameters)

    def kl(self, F: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Tensor:
        """Return KL(old, new), from two lists of parameters. By default it is estimated from one fresh sample."""
        samples = self._fresh_sample(F, old)
        return self.log_prob(F, samples, *old) - self.log_prob(F, samples, *new)

    def held_noise(self, rng: np.random.Generator, *results: np.ndarray) -> np.ndarray:
        """With `noise_interval`, return the `noise` for `sample`. It gets `hybrid_forward`'s results in NumPy."""
        return rng.standard_normal((len(results[0]), self.size * self.noise_per_action), np.float32)

    def _fresh_sample(self, F: Any, parameters: Sequence[Tensor]) -> Tensor:
        like = F.tile(F.stop_gradient(parameters[0]), reps=(1, self.noise_per_action))
        return self.sample(F, F.random.normal_like(like), *parameters)


def _bounded(F: Any, log_std: Tensor) -> Tensor:
    """Clip a log-std. The gradient passes the clip, so one that has left its bounds can come back."""
    return F.stop_gradient(F.clip(log_std, *LOG_STD_BOUNDS)) + (log_std - F.stop_gradient(log_std))


class Gaussian(Distribution):
    """A diagonal Gaussian. `log_prob` is that of the raw sample, since tanh's Jacobian cancels in PPO's ratio.

    Args:
        size: How many real numbers an action has.
        initial_log_std: The initial log standard deviation. The log standard deviation is kept between -5 and 2.
        state_dependent: The network also outputs the log standard deviations.
        tanh: Samples go through tanh. Otherwise they are clipped.
    """

    parameter_names = ("means", "log_stds")
    _runs_on_numpy = True  # Sampling with NumPy as `F` spares a call of MXNet in every step.

    def __init__(
        self, size: int, initial_log_std: float = 0, state_dependent: bool = False, tanh: bool = False
    ) -> None:
        super().__init__(size)
        self._initial_log_std = initial_log_std
        self._tanh = tanh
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
        if self._tanh:
            return F.tanh(samples)
        return samples

    def entropy(self, F: Any, *parameters: Tensor) -> Tensor:
        """Return the entropy. With tanh it adds the mean of log tanh', by Gauss-Hermite quadrature."""
        means, log_stds = parameters
        entropy = log_stds + (0.5 + LOG_SQRT_TWO_PI)
        if self._tanh:
            stds = F.exp(log_stds)
            nodes, weights = np.polynomial.hermite_e.hermegauss(QUADRATURE_NODES)
            for node, weight in zip(nodes.tolist(), (weights / weights.sum()).tolist(), strict=True):
                distance = F.abs(means + node * stds)
                entropy = entropy + 2 * weight * (math.log(2) - distance - F.log1p(F.exp(-2 * distance)))
        return entropy

    def kl(self, F: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Tensor:
        old_means, old_log_stds = old
        means, log_stds = new
        variance_ratio = (F.exp(2 * old_log_stds) + F.square(old_means - means)) * F.exp(-2 * log_stds)
        return log_stds - old_log_stds + 0.5 * variance_ratio - 0.5


class Gsde(Gaussian):
    """gSDE (Raffin et al. 2021, arXiv:2005.05719): the noise is linear in the policy's features.

    They are divided by the root of their number, so that the deviation does not grow with the layer.
    """

    reads_features = True
    extra_names = ("noise_basis",)
    _runs_on_numpy = True

    def __init__(self, size: int, initial_log_std: float, tanh: bool, noise_interval: int) -> None:
        super().__init__(size, state_dependent=True, tanh=tanh)
        self.outputs_per_action = 1
        self.noise_interval = noise_interval
        initializer = mx.init.Constant(initial_log_std)
        self.log_std = self.params.get("log_std", shape=(size, 0), init=initializer, allow_deferred_init=True)

    def hybrid_forward(self, F: Any, *outputs: Tensor, log_std: Tensor = None) -> Sequence[Tensor]:
        """Return the means, the log-stds, and the (B, size, features) basis of the noise."""
        means, features = outputs
        features = F.stop_gradient(F.flatten(features))
        stds = F.exp(_bounded(F, log_std))
        counts = F.sum(F.ones_like(features), axis=1, keepdims=True)
        variances = F.FullyConnected(F.square(features), F.square(stds), no_bias=True, num_hidden=self.size)
        variances = F.broadcast_div(variances, counts)

        # broadcast_mul would take five times as long on the basis.
        scaled = F.broadcast_mul(features, F.rsqrt(counts))
        scaled = F.broadcast_axis(scaled.expand_dims(1), axis=1, size=self.size)
        rows_of_stds = F.dot(F.ones_like(counts), stds.expand_dims(0))
        return means, 0.5 * F.log(variances + 1e-6), scaled * rows_of_stds

    def held_noise(self, rng: np.random.Generator, *results: np.ndarray) -> np.ndarray:
        """Return the basis times standard normal weights, in standard deviations."""
        _, log_stds, basis = results
        weights = _standard_normals(int(rng.bit_generator.random_raw()), basis.shape)
        return np.einsum("bsf,bsf->bs", basis, weights) / np.exp(log_stds)


@functools.lru_cache(maxsize=1)
def _standard_normals(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    """Draw by inverse transform sampling, from a table. On many numbers that is far faster than NumPy's method."""
    size = math.prod(shape)
    indices = np.random.PCG64(seed).random_raw(math.ceil(size / 4)).view(np.uint16)
    return _normal_quantiles().take(indices[:size], mode="wrap").reshape(shape)  # That mode skips the bounds check.


@functools.cache
def _normal_quantiles() -> np.ndarray:
    """Return a quantile of the standard normal distribution for each 16-bit number."""
    probabilities = (np.arange(2**16) + 0.5) / 2**16
    return np.array(list(map(NormalDist().inv_cdf, probabilities.tolist())), np.float32)


def _digamma(F: Any, x: Tensor) -> Tensor:
    """Return digamma, which MXNet lacks, within 2e-6 for x >= 1: three steps of the recurrence, then the series."""
    far = x + 3
    series = F.log(far) - 0.5 / far - (1 - 0.1 / F.square(far)) / (12 * F.square(far))
    return series - 1 / x - 1 / (x + 1) - 1 / (x + 2)


def _log_beta(F: Any, alphas: Tensor, betas: Tensor) -> Tensor:
    return F.gammaln(alphas) + F.gammaln(betas) - F.gammaln(alphas + betas)


class Beta(Distribution):
    """A Beta distribution rescaled to the bounds (Chou et al. 2017). Its parameters exceed 1, so it has one peak."""

    parameter_names = ("alphas", "betas")
    noise_per_action = 4 * GAMMA_TRIES

    def hybrid_forward(self, F: Any, *outputs: Tensor) -> Sequence[Tensor]:
        return [1 + F.Activation(output, "softrelu") for output in outputs]

    def sample(self, F: Any, noise: Tensor, *parameters: Tensor) -> Tensor:
        """Return X / (X + Y), for two Gamma samples by the rejection method of Marsaglia and Tsang (2000)."""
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
        """Return the mean. The mode would jump between the bounds while the distribution is nearly flat."""
        alphas, betas = parameters
        return alphas / (alphas + betas)

    def squash(self, F: Any, samples: Tensor) -> Tensor:
        return 2 * samples - 1

    def _cross_entropy(self, F: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Tensor:
        both = _digamma(F, old[0] + old[1])
        first = (new[0] - 1) * (_digamma(F, old[0]) - both)
        second = (new[1] - 1) * (_digamma(F, old[1]) - both)
        return _log_beta(F, *new) - first - second + math.log(2)

    def entropy(self, F: Any, *parameters: Tensor) -> Tensor:
        return self._cross_entropy(F, parameters, parameters)

    def kl(self, F: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Tensor:
        return self._cross_entropy(F, old, new) - self._cross_entropy(F, old, old)


def make_distribution(config: Config, size: int) -> Distribution:
    """Return the distribution that the settings choose, over `size` real numbers."""
    tanh = config.action_bounding == "tanh"
    if config.gsde_interval:
        return Gsde(size, config.initial_log_std, tanh, config.gsde_interval)
    if config.distribution == "gaussian":
        return Gaussian(size, config.initial_log_std, config.state_dependent_std, tanh)
    if config.distribution == "beta":
        return Beta(size)
    made = references.call_by_name(config.distribution, {"config": config}, size)
    if not isinstance(made, Distribution) or not made.parameter_names:
        raise InputError("distribution must be a subclass of ppo_mx.distributions.Distribution with parameter_names.")
    return made
