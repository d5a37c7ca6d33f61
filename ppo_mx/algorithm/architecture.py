"""Choosing the block for a config and an observation space."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_mx import networks
from ppo_mx.algorithm.normalization import LEVELS_PER_DEVIATION
from ppo_mx.config import Config, references
from ppo_mx.envs.observations import ObservationCodec
from ppo_mx.errors import InputError
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.memory import Memory, memory_layers

SMALL_CONVOLUTIONS = [(16, 3, 1, 1), (32, 3, 2, 1)]
SMALL_HIDDEN_SIZES, MLP_HIDDEN_SIZES = (128,), (64, 64)


def _convolutions(config: Config, shape: tuple[int, ...]) -> list[networks.Convolution]:
    layers = [(*sizes, 0) for sizes in zip(config.conv_filters, config.conv_kernels, config.conv_strides, strict=True)]
    smallest = 1
    for _, kernel, stride, _ in reversed(layers):
        smallest = (smallest - 1) * stride + kernel
    if min(shape[1:]) >= smallest:
        return layers
    if all(getattr(config, name) == getattr(Config, name) for name in ("conv_filters", "conv_kernels", "conv_strides")):
        return SMALL_CONVOLUTIONS
    raise InputError(
        f"Pictures of {shape[1]}x{shape[2]} are too small for the convolutions, which need {smallest}x{smallest}. "
        "Lower --conv-kernels and --conv-strides, or use --network mlp."
    )


def convolutions_by_part(config: Config, observations: ObservationCodec) -> dict[str, list[networks.Convolution]]:
    convolved = [] if config.network == "mlp" or config.network_factory else observations.images
    return {
        name: _convolutions(config, shape) if name in convolved else [] for name, shape in observations.shapes.items()
    }


def normalized_pictures(config: Config, observations: ObservationCodec) -> list[str]:
    """Small pictures often hold category numbers, which a division by 255 would all but erase."""
    if config.normalize_pictures is not None:
        return observations.images if config.normalize_pictures else []
    return [name for name, layers in convolutions_by_part(config, observations).items() if layers is SMALL_CONVOLUTIONS]


def block_input_gains(config: Config, observations: ObservationCodec) -> dict[str, float]:
    """A block divides bytes by 255, so it gets 255 times a standardised picture."""
    in_levels = [name for name in normalized_pictures(config, observations) if observations.dtypes[name] == np.uint8]
    return dict.fromkeys(in_levels, 255 / LEVELS_PER_DEVIATION)


def input_scale(chosen: float | None, observations: ObservationCodec, name: str) -> float:
    """In an observation with pictures, the setting is theirs alone."""
    is_chosen = chosen and (name in observations.images or not observations.images)
    return chosen or 1 if is_chosen else 1 / 255 if observations.dtypes[name] == np.uint8 else 1.0


def build_network(config: Config, observations: ObservationCodec, num_outputs: int) -> Any:
    if config.network_factory is None:
        block = _our_network(config, observations, num_outputs)
    else:
        shapes = {name.partition(".")[2]: shape for name, shape in observations.shapes.items()}
        offered = {"num_outputs": num_outputs, "observation_shape": shapes.get("", shapes), "config": config}
        block = references.call_by_name(config.network_factory, offered)
        if not isinstance(block, mx.gluon.HybridBlock):
            raise InputError(f"network_factory must return a Gluon HybridBlock, not {type(block).__name__}.")
    block.hybridize(False)  # We trace it ourselves, with its state and its named parts.
    if isinstance(block, networks.ActorCritic):
        block._gives_features = bool(config.gsde_interval)
        if config.value_bins:
            block._widen_value_head(config.value_bins)
    if config.memory != "none" and not memory_layers(block):
        if not isinstance(block, networks.ActorCritic):
            raise InputError(
                f"memory {config.memory} needs an ActorCritic, or a block with a ppo_mx.networks.Memory layer."
            )
        block._memory = _memory(config.memory, config.memory_size)
        block._value_memory = None if block.value_trunk is None else _memory(config.memory, config.memory_size)
    return block


def build_critic(config: Config) -> Any:
    """With `central_critic`, the block that takes the place of the network's own value."""
    if not config.central_critic:
        return None
    sizes = config.value_hidden_sizes or config.hidden_sizes or MLP_HIDDEN_SIZES
    critic = networks._trunk((), sizes, config.activation or "tanh", config.layer_norm)
    critic.add(networks._value_head(config.value_bins))
    return critic


def _memory(name: str, size: int) -> Memory:
    kind = mx.gluon.rnn.LSTMCell if name == "lstm" else mx.gluon.rnn.GRUCell
    orthogonal = mx.init.Orthogonal(scale=1.0, rand_type="normal")
    return Memory(kind(size, i2h_weight_initializer=orthogonal, h2h_weight_initializer=orthogonal))


def _our_network(config: Config, observations: ObservationCodec, num_outputs: int) -> Any:
    if config.central_critic:  # The network's own value is unused.
        config = config.replace(shared_trunk=True, value_hidden_sizes=None)
    convolutions = list(convolutions_by_part(config, observations).values())
    scales = [input_scale(config.observation_scale, observations, name) for name in observations.shapes]
    is_conv = any(convolutions)
    is_small = is_conv and all(layers is SMALL_CONVOLUTIONS for layers in convolutions if layers)
    default_sizes = SMALL_HIDDEN_SIZES if is_small else (512,) if is_conv else MLP_HIDDEN_SIZES
    sizes = default_sizes if config.hidden_sizes is None else config.hidden_sizes
    shared = (is_conv if config.shared_trunk is None else config.shared_trunk) and config.value_hidden_sizes is None
    activation = config.activation or ("relu" if is_conv else "tanh")

    def parts_trunk(hidden_sizes: Sequence[int] | None) -> Any:
        each = [networks._trunk(layers, (), activation, False, config.residual_blocks) for layers in convolutions]
        dense = networks._trunk((), sizes if hidden_sizes is None else hidden_sizes, activation, config.layer_norm)
        return networks._PartsTrunk(each, scales, config.center_pictures, dense)

    if observations.in_parts:
        trunks: dict[str, Any] = {
            "make_trunk": lambda: parts_trunk(None),
            "make_value_trunk": lambda: parts_trunk(config.value_hidden_sizes),
        }
        return networks.ActorCritic(num_outputs, **trunks, shared_trunk=shared)
    options: dict[str, Any] = {
        "hidden_sizes": sizes,
        "value_hidden_sizes": config.value_hidden_sizes,
        "activation": activation,
        "shared_trunk": shared,
        "layer_norm": config.layer_norm,
        "input_scale": scales[0],
    }
    if not is_conv:
        return networks.MlpActorCritic(num_outputs, **options)
    filters, kernels, strides, padding = zip(*convolutions[0], strict=True)
    options |= {"filters": filters, "kernels": kernels, "strides": strides, "padding": padding[0]}
    return networks.ConvActorCritic(
        num_outputs, center=config.center_pictures, residual_blocks=config.residual_blocks, **options
    )
