"""The Gluon block for a config and an observation space: the network, its value head and its distribution."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mx import networks
from ppo_mx.algorithm.action_distribution import ActionDistribution
from ppo_mx.algorithm.loss import ValueHead, value_head
from ppo_mx.algorithm.normalization import LEVELS_PER_DEVIATION
from ppo_mx.arrays import GLOBAL_STATE, OBSERVATIONS, STATES, Tensor, grouped
from ppo_mx.config import Config, references
from ppo_mx.envs.observations import ObservationCodec
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.runtime.blocks import copy_block
from ppo_mx.runtime.engine import mx, reason
from ppo_mx.runtime.memory import Memory, memory_layers

SMALL_CONVOLUTIONS: list[networks.Convolution] = [(16, 3, 1, 1), (32, 3, 2, 1)]
SMALL_CONV_HIDDEN_SIZES = (128,)
CONV_HIDDEN_SIZES = (512,)
MLP_HIDDEN_SIZES = (64, 64)
MEMORY_CELLS = {"lstm": mx.gluon.rnn.LSTMCell, "gru": mx.gluon.rnn.GRUCell}


class PolicyBlock(mx.gluon.Block):
    """Maps named inputs to the distribution's `outputs`, the `values`, and any extra outputs.

    The names of its attributes are those of the saved weights.
    """

    def __init__(self, config: Config, spaces: Spaces, actions: ActionDistribution, pads_images: bool) -> None:
        super().__init__()
        observations = spaces.observations
        head = value_head(config)
        self._actions = actions
        self._head_name = head.name
        self._input_gains = block_input_gains(normalized_images(config, observations), observations)
        self.distribution = actions.continuous
        self.network = _build_network(config, spaces, actions.network_outputs, pads_images)
        fit_to_settings(self.network, config, actions)
        self.central_critic = None
        if config.central_critic:
            self.central_critic = _build_central_critic(config, head)
        setattr(self, head.name, _ValueReader(head))

    def forward(self, F: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        scaled = {name: inputs[name] * gain for name, gain in self._input_gains.items()}
        observations = grouped({**inputs, **scaled}, OBSERVATIONS)
        outputs, value_outputs, extras = _unpack_results(self.network(observations))

        if self.central_critic is not None:
            value_outputs = self.central_critic(inputs[GLOBAL_STATE])
        extras.update(getattr(self, self._head_name)(value_outputs))
        values = extras.pop("values")

        if self.distribution is not None:
            outputs = self._apply_distribution(F, outputs, extras)
        return {"outputs": outputs, "values": values.reshape((-1,)), **extras}

    def _apply_distribution(self, F: Any, outputs: Tensor, extras: dict[str, Tensor]) -> Tensor:
        """Return any logits beside the distribution's parameters. Its further results are added to `extras`."""
        logits, arguments = self._actions.split_network_outputs(F, outputs)
        if self.distribution.reads_features:
            if "features" not in extras:
                raise InputError(
                    f"The distribution {type(self.distribution).__name__} needs the network to return a third result, "
                    '{"features": ...}.'
                )
            arguments.append(extras["features"])
        results = self.distribution(*arguments)
        count = len(self.distribution.parameter_names)
        if not isinstance(results, tuple | list) or len(results) != count + len(self.distribution.extra_names):
            raise InputError("The distribution's hybrid_forward must return a list: one array for each parameter.")
        extras.update(zip(self.distribution.extra_names, results[count:], strict=True))
        return F.concat(*logits, *results[:count], dim=1)


class _ValueReader(mx.gluon.HybridBlock):
    """Runs a value head's `read`, and holds its constants as weights."""

    def __init__(self, head: ValueHead) -> None:
        super().__init__()
        self._head = head
        for name, array in head.constants.items():
            setattr(self, name, self.params.get_constant(name, array))

    def hybrid_forward(self, F: Any, outputs: Tensor, **constants: Tensor) -> dict[str, Tensor]:
        return self._head.read(F, outputs, constants)


@contextmanager
def recorded_features(network: Any) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that a call of an ActorCritic fills with what its heads read: `features` and `value_features`.

    For any other block it stays empty.
    """
    found: dict[str, Tensor] = {}

    def record(name: str, head: Any, inputs: Sequence[Tensor]) -> None:
        found[name] = inputs[0]

    with ExitStack() as hooks:
        if isinstance(network, networks.ActorCritic):
            hooks.enter_context(network.policy_head.register_forward_pre_hook(partial(record, "features")))
            hooks.enter_context(network.value_head.register_forward_pre_hook(partial(record, "value_features")))
        yield found


def is_tensor(value: Any) -> bool:
    return isinstance(value, mx.nd.NDArray | mx.sym.Symbol)


def _unpack_results(results: Any) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Check what a network has returned, and return its outputs, its values and its extra outputs."""
    rule = "The network must return outputs and values, optionally followed by a dict of extra arrays."
    if not isinstance(results, tuple | list):
        raise InputError(rule)
    if len(results) == 2:
        results = (*results, {})
    if len(results) != 3 or not isinstance(results[2], Mapping):
        raise InputError(rule)
    outputs, values, extras = results
    if not all(is_tensor(result) for result in (outputs, values, *extras.values())):
        raise InputError(rule)
    for name in extras:
        if not str(name).isidentifier() or name in ("outputs", "values", STATES):
            raise InputError(f"The network's extra output cannot be named {name!r}.")
    return outputs, values, dict(extras)


def _build_network(config: Config, spaces: Spaces, num_outputs: int, pads_images: bool) -> Any:
    """Build our network, or a copy of the factory's. The user may hold that block or a layer of it."""
    observations = spaces.observations
    if config.network_factory is None:
        return default_network(config, observations, num_outputs, pads_images)
    shape: Any
    if observations.in_parts:
        shape = {name.removeprefix(f"{OBSERVATIONS}."): shape for name, shape in observations.shapes.items()}
    else:
        shape = observations.shapes[OBSERVATIONS]
    offered = {"num_outputs": num_outputs, "observation_shape": shape, "config": config}
    offered["action_space"] = spaces.actions.space
    offered["default_network"] = None
    if uses_default_network(config):
        offered["default_network"] = default_network(config, observations, num_outputs, pads_images)
    return copy_block(_call_factory(references.resolve(config.network_factory), offered))


def _call_factory(factory: Any, offered: Mapping[str, Any]) -> Any:
    if isinstance(factory, mx.gluon.Block):
        raise InputError(
            "network_factory must be a function that returns a block, not the block itself. "
            "Write network_factory=lambda: block."
        )
    try:
        block = references.call_by_name(factory, offered)
    except (mx.MXNetError, FileNotFoundError) as error:
        raise InputError(
            f"network_factory failed in the folder {Path.cwd()}: {reason(error)}\n"
            "It is called again at each resume, so give any file that it reads by its full path."
        ) from error
    if isinstance(block, mx.gluon.HybridBlock):
        return block
    message = f"network_factory must return a Gluon HybridBlock, not {type(block).__name__}."
    if isinstance(block, mx.gluon.Block):
        message += (
            " Derive it from nn.HybridBlock, rename forward(self, x) to hybrid_forward(self, F, x), "
            "and write F for nd and nn.HybridSequential for nn.Sequential."
        )
    raise InputError(message)


def fit_to_settings(block: Any, config: Config, actions: ActionDistribution) -> None:
    """Fit an ActorCritic to the value head, the distribution and the `memory` setting. Other blocks fit themselves."""
    needs_memory = config.memory != "none" and not memory_layers(block)
    if not isinstance(block, networks.ActorCritic):
        if needs_memory:
            raise InputError(
                f"memory {config.memory} needs an ActorCritic, or a block with a ppo_mx.networks.Memory layer."
            )
        return

    block._gives_features = actions.continuous is not None and actions.continuous.reads_features
    head = value_head(config)
    if head.width > 1:
        block._widen_value_head(head.width, head.initial_gain)
    if needs_memory:
        block._memory = _memory_layer(config)
        if block.value_trunk is not None:
            block._value_memory = _memory_layer(config)


def uses_default_network(config: Config) -> bool:
    """Return whether the settings describe the network: either there is no factory, or it asks for theirs."""
    return config.network_factory is None or "default_network" in references.parameter_names(config.network_factory)


def _build_central_critic(config: Config, head: ValueHead) -> Any:
    """Build the block that reads the global state, and takes the place of the network's own value."""
    sizes = config.value_hidden_sizes or config.hidden_sizes or MLP_HIDDEN_SIZES
    critic = networks.build_trunk((), sizes, config.activation or "tanh", config.layer_norm)
    critic.add(networks.output_layer(head.width, head.initial_gain))
    return critic


def _memory_layer(config: Config) -> Memory:
    orthogonal = mx.init.Orthogonal(scale=1.0, rand_type="normal")
    cell_class = MEMORY_CELLS[config.memory]
    return Memory(cell_class(config.memory_size, i2h_weight_initializer=orthogonal, h2h_weight_initializer=orthogonal))


def default_network(config: Config, observations: ObservationCodec, num_outputs: int, pads_images: bool) -> Any:
    """Build the ActorCritic that the settings describe."""
    if config.central_critic:  # The network's own value is unused.
        config = config.replace(shared_trunk=True, value_hidden_sizes=None)
    convolutions = list(convolutions_by_part(config, observations).values())
    scales = [input_scale(config.observation_scale, observations, name) for name in observations.shapes]
    is_conv = any(convolutions)

    activation = config.activation or ("relu" if is_conv else "tanh")
    hidden_sizes = config.hidden_sizes
    if hidden_sizes is None:
        hidden_sizes = _default_hidden_sizes(convolutions)
    shared_trunk = config.shared_trunk
    if shared_trunk is None:
        shared_trunk = is_conv
    value_sizes = hidden_sizes
    if config.value_hidden_sizes is not None:
        value_sizes = config.value_hidden_sizes
        shared_trunk = False

    if pads_images:
        shapes = observations.shapes.values()
        convolutions = [_padded(layers, shape) for layers, shape in zip(convolutions, shapes, strict=True)]

    if observations.in_parts:
        make_trunk = partial(_parts_trunk, config, convolutions, scales, activation)
        return networks.ActorCritic(
            num_outputs,
            partial(make_trunk, hidden_sizes),
            make_value_trunk=partial(make_trunk, value_sizes),
            shared_trunk=shared_trunk,
        )
    options: dict[str, Any] = {
        "hidden_sizes": hidden_sizes,
        "value_hidden_sizes": config.value_hidden_sizes,
        "activation": activation,
        "shared_trunk": shared_trunk,
        "layer_norm": config.layer_norm,
        "input_scale": scales[0],
    }
    if not is_conv:
        return networks.MlpActorCritic(num_outputs, **options)
    filters, kernels, strides, paddings = zip(*convolutions[0], strict=True)
    return networks.ConvActorCritic(
        num_outputs,
        filters=filters,
        kernels=kernels,
        strides=strides,
        padding=paddings,
        center=config.center_pictures,
        residual_blocks=config.residual_blocks,
        **options,
    )


def _default_hidden_sizes(convolutions: list[list[networks.Convolution]]) -> tuple[int, ...]:
    if not any(convolutions):
        return MLP_HIDDEN_SIZES
    if all(layers is SMALL_CONVOLUTIONS for layers in convolutions if layers):
        return SMALL_CONV_HIDDEN_SIZES
    return CONV_HIDDEN_SIZES


def _parts_trunk(
    config: Config,
    convolutions: list[list[networks.Convolution]],
    scales: list[float],
    activation: str,
    hidden_sizes: Sequence[int],
) -> Any:
    branches = [networks.build_trunk(layers, (), activation, False, config.residual_blocks) for layers in convolutions]
    dense = networks.build_trunk((), hidden_sizes, activation, config.layer_norm)
    return networks.PartsTrunk(branches, scales, config.center_pictures, dense)


def convolutions_by_part(config: Config, observations: ObservationCodec) -> dict[str, list[networks.Convolution]]:
    """Return our network's convolutions for each part of the observation. A vector has none."""
    convolutions: dict[str, list[networks.Convolution]] = {name: [] for name in observations.shapes}
    if config.network != "mlp" and uses_default_network(config):
        for name in observations.images:
            convolutions[name] = _convolutions(config, observations.shapes[name])
    return convolutions


def _convolutions(config: Config, shape: tuple[int, ...]) -> list[networks.Convolution]:
    """Return the settings' convolutions, or small ones for an image that is too small for the default."""
    settings = zip(config.conv_filters, config.conv_kernels, config.conv_strides, strict=True)
    layers: list[networks.Convolution] = [(*sizes, 0) for sizes in settings]
    smallest = 1
    for _, kernel, stride, _ in reversed(layers):
        smallest = (smallest - 1) * stride + kernel
    if min(shape[1:]) >= smallest:
        return layers
    if all(getattr(config, name) == getattr(Config, name) for name in ("conv_filters", "conv_kernels", "conv_strides")):
        return SMALL_CONVOLUTIONS
    raise InputError(
        f"Images of {shape[1]}x{shape[2]} are too small for the convolutions, which need {smallest}x{smallest}. "
        "Lower --conv-kernels and --conv-strides, or use --network mlp."
    )


def _padded(layers: list[networks.Convolution], shape: tuple[int, ...]) -> list[networks.Convolution]:
    """Return the layers, with padding in each whose stride would leave its last rows or columns unread."""
    if layers is SMALL_CONVOLUTIONS:
        return layers
    padded: list[networks.Convolution] = []
    sizes = np.array(shape[1:])
    for filters, kernel, stride, _ in layers:
        missing = (kernel - sizes) % stride  # for one more whole stride
        padding = (missing + 1) // 2
        padded.append((filters, kernel, stride, tuple(padding.tolist())))
        sizes = (sizes + 2 * padding - kernel) // stride + 1
    return padded


def normalized_images(config: Config, observations: ObservationCodec) -> list[str]:
    """Return the names of the images that are standardised.

    By default those are the small ones. They often hold category numbers, which a division by 255 would all but erase.
    """
    if config.normalize_pictures is None:
        convolutions = convolutions_by_part(config, observations)
        return [name for name, layers in convolutions.items() if layers is SMALL_CONVOLUTIONS]
    if config.normalize_pictures:
        return observations.images
    return []


def block_input_gains(normalized: list[str], observations: ObservationCodec) -> dict[str, float]:
    """Return the factor for each standardised image of bytes. A block divides by 255, so it gets 255 times as much."""
    names = [name for name in normalized if observations.dtypes[name] == np.uint8]
    return dict.fromkeys(names, 255 / LEVELS_PER_DEVIATION)


def input_scale(chosen: float | None, observations: ObservationCodec, name: str) -> float:
    """Return what our network multiplies a part by. Where there are images, the `chosen` scale is theirs alone."""
    if chosen and (name in observations.images or not observations.images):
        return chosen
    if observations.dtypes[name] == np.uint8:
        return 1 / 255
    return 1.0
