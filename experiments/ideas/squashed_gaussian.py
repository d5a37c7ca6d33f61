"""The policy of Soft Actor-Critic (Haarnoja et al. 2018, arXiv:1801.01290, appendix C), in PPO.

The action is the tanh of a Gaussian whose mean and deviation both depend on the state. As in the paper, the entropy
is estimated from a fresh sample, which `Distribution` does by default. Only the distribution is SAC's.
"""

import math
from typing import Any

import ppo_mx
from experiments.hyperparams.pendulum import config as pendulum
from ppo_mx.distributions import Distribution


class SquashedGaussian(Distribution):
    parameter_names = ("means", "log_stds")

    def hybrid_forward(self, F: Any, *outputs: Any) -> list[Any]:
        means, log_stds = outputs
        return [means, F.clip(log_stds, -5, 2)]

    def sample(self, F: Any, noise: Any, *parameters: Any) -> Any:
        means, log_stds = parameters
        return means + F.exp(log_stds) * noise

    def deterministic(self, F: Any, *parameters: Any) -> Any:
        return parameters[0]

    def squash(self, F: Any, samples: Any) -> Any:
        return F.tanh(samples)

    def log_prob(self, F: Any, samples: Any, *parameters: Any) -> Any:
        means, log_stds = parameters
        gaussian = -0.5 * F.square((samples - means) * F.exp(-log_stds)) - log_stds - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - samples - F.Activation(-2 * samples, "softrelu"))  # log(1 - tanh^2), safely
        return gaussian - log_slope


def squashed_gaussian(config: ppo_mx.Config) -> ppo_mx.Config:
    """It takes the place of the config's Gaussian, and so of the settings that shape that."""
    return config.extend(
        distribution=SquashedGaussian, action_bounding="clip", state_dependent_std=False, gsde_interval=None
    )


config = squashed_gaussian(pendulum).replace(total_steps=100_000, label="squashed Gaussian")
