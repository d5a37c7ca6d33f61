"""Picking the block for a config and an observation space."""

from typing import Any

import numpy as np

from ppo_mx.backend.engine import mx
from ppo_mx.config import references
from ppo_mx.config.settings import Config
from ppo_mx.envs.observations import ObservationCodec
from ppo_mx.errors import InputError
from ppo_mx.networks import ConvActorCritic, MlpActorCritic


def build_network(config: Config, observations: ObservationCodec, num_outputs: int) -> Any:
    if config.network_factory is not None:
        block = references.call_factory(
            config.network_factory,
            num_outputs=num_outputs,
            observation_shape=observations.shape,
            config=config,
        )
        if not isinstance(block, mx.gluon.HybridBlock):
            raise InputError(f"network_factory must return a Gluon HybridBlock, not {type(block).__name__}.")
        return block
    chosen = {name: getattr(config, name) for name in ("hidden_sizes", "activation", "shared_trunk")}
    options = {name: value for name, value in chosen.items() if value is not None}
    options["input_scale"] = 1 / 255 if observations.dtype == np.uint8 else 1.0
    if config.network == "mlp" or not observations.is_picture:
        return MlpActorCritic(num_outputs, **options)
    _check_picture_size(config, *observations.shape[1:])
    return ConvActorCritic(
        num_outputs,
        filters=config.conv_filters,
        kernels=config.conv_kernels,
        strides=config.conv_strides,
        center=config.center_pictures,
        **options,
    )


def _check_picture_size(config: Config, height: int, width: int) -> None:
    smallest = 1
    for kernel, stride in zip(reversed(config.conv_kernels), reversed(config.conv_strides), strict=True):
        smallest = (smallest - 1) * stride + kernel
    if min(height, width) < smallest:
        raise InputError(
            f"Pictures of {height}x{width} are too small for the convolutions, which need {smallest}x{smallest}. "
            "Lower --conv-kernels and --conv-strides, or use --network mlp."
        )
