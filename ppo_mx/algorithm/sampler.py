"""Drawing continuous actions. The noise comes from NumPy, whose generators we control."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ppo_mx.arrays import Shapes, Tensor
from ppo_mx.config import Config, references
from ppo_mx.distributions import Beta, Distribution, Gaussian, Gsde
from ppo_mx.errors import InputError, RunError
from ppo_mx.runtime import open_runtime
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.interface import Runtime
from ppo_mx.runtime.model import Function, Model

NOISE = "noise:"
SAMPLED, DETERMINISTIC = ["samples", "actions"], ["deterministic_samples", "deterministic_actions"]


def make_distribution(config: Config, size: int) -> Distribution:
    tanh = config.action_bounding == "tanh"
    if config.gsde_interval:
        return Gsde(size, config.initial_log_std, tanh)
    if config.distribution == "gaussian":
        return Gaussian(size, config.initial_log_std, config.state_dependent_std, tanh)
    kind = Beta if config.distribution == "beta" else config.distribution
    made = references.call_by_name(kind, {"config": config}, size)
    if not isinstance(made, Distribution) or not made.parameter_names:
        raise InputError("distribution must be a subclass of ppo_mx.distributions.Distribution with parameter_names.")
    return made


class Sampler:
    """A distribution's `sample`, `deterministic` and `squash` as a graph, which a policy file holds."""

    def __init__(self, distribution: Distribution, eager: bool = False) -> None:
        self.distribution, self._eager = distribution, eager

    @classmethod
    def from_state(cls, state: Mapping[str, Any], size: int) -> "Sampler":
        self = cls(Distribution(size))
        self.distribution.parameter_names = tuple(state["parameter_names"])
        self.model = Model.of_graph(state["graph"], {}, mx.cpu())
        return self

    def state(self) -> dict[str, Any] | None:
        """None where the config is enough to build it again, or its code is needed."""
        graph = None if self._runs_on_numpy else self.model.graph()
        return graph and {"parameter_names": list(self.distribution.parameter_names), "graph": graph}

    @cached_property
    def _runs_on_numpy(self) -> bool:
        """The same methods with NumPy as `F` spare a call of MXNet in every step."""
        return type(self.distribution) in (Gaussian, Gsde)

    def _compute(self, F: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        distribution, parameters = self.distribution, [inputs[name] for name in self.distribution.parameter_names]
        drawn, best = distribution.sample(F, inputs[NOISE], *parameters), distribution.deterministic(F, *parameters)
        results = drawn, distribution.squash(F, drawn), best, distribution.squash(F, best)
        return dict(zip(SAMPLED + DETERMINISTIC, results, strict=True))

    @cached_property
    def model(self) -> Model:
        size, names = self.distribution.size, self.distribution.parameter_names
        shapes: Shapes = dict.fromkeys(names, (size,))
        shapes[NOISE] = (size * self.distribution.noise_per_action,)
        return Model.of_block(Function(self._compute), shapes, mx.cpu(), self._eager)

    @cached_property
    def _runtime(self) -> Runtime:
        return open_runtime(self.model, self._eager)

    def draw(
        self, parameters: list[np.ndarray], rng: np.random.Generator, greedy: bool, noise: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The samples and their actions. `noise` takes the place of fresh standard normal numbers."""
        distribution, shape = self.distribution, parameters[0].shape
        is_sampled = noise is not None or not greedy
        if noise is None:
            noise_shape = shape if self._runs_on_numpy else (shape[0], *self.model.input_shapes[NOISE])
            noise = rng.standard_normal(noise_shape, np.float32) if is_sampled else np.zeros(noise_shape, np.float32)
        if self._runs_on_numpy:
            samples = distribution.sample(np, noise, *parameters) if is_sampled else parameters[0]
            return samples, distribution.squash(np, samples)
        inputs = dict(zip(distribution.parameter_names, parameters, strict=True)) | {NOISE: noise}
        samples, actions = self._runtime.outputs(inputs, SAMPLED if is_sampled else DETERMINISTIC).values()
        if not samples.shape == actions.shape == shape:
            raise InputError(
                f"The distribution must give {shape} samples and actions, not {samples.shape} and {actions.shape}."
            )
        if not np.isfinite(samples + actions).all():
            raise RunError("The distribution gave a NaN or infinite action.")
        return samples, actions
