"""The residual trunk of IMPALA (Espeholt et al. 2018, arXiv:1802.01561), on Atari."""

from typing import Any

import ppo_mx
from experiments.hyperparams.breakout import config as breakout
from ppo_mx.networks import ActorCritic, nn


class Residual(nn.HybridBlock):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2D(channels, 3, padding=1, activation="relu")
        # It begins as the identity, so that depth does not inflate the first features.
        self.second = nn.Conv2D(channels, 3, padding=1, weight_initializer="zeros")

    def hybrid_forward(self, F: Any, inputs: Any) -> Any:
        return inputs + self.second(self.first(F.Activation(inputs, "relu")))


def trunk() -> Any:
    layers = nn.HybridSequential()
    for channels in (16, 32, 32):
        layers.add(nn.Conv2D(channels, 3, padding=1), nn.MaxPool2D(3, 2, 1), Residual(channels), Residual(channels))
    layers.add(nn.Activation("relu"), nn.Dense(256, activation="relu"))
    return layers


def network(num_outputs: int, observation_shape: Any) -> ActorCritic:
    if not isinstance(observation_shape, tuple) or len(observation_shape) != 3:
        raise ppo_mx.InputError("The IMPALA trunk needs an env whose observation is one image.")
    return ActorCritic(num_outputs, trunk, shared_trunk=True, input_scale=1 / 255)


def impala(config: ppo_mx.Config) -> ppo_mx.Config:
    """This trunk takes the place of the config's. Its value head and any memory stay."""
    return config.extend(network_factory=network)


config = impala(breakout).replace(label="IMPALA")
