"""The Gluon ActorCritic blocks. Importing this module imports MXNet.

A block maps a batch of observations to policy outputs, (B, num_outputs), and values, (B,) or (B, 1).
A dict of further outputs may follow. Images arrive as (B, channels, height, width) with values from 0 to 255.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ppo_mx.arrays import Parts, Tensor
from ppo_mx.errors import InputError
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.memory import Memory

__all__ = ["ActorCritic", "ConvActorCritic", "Memory", "MlpActorCritic", "autograd", "nd", "nn"]

nn = mx.gluon.nn
"""Gluon's layers. MXNet must be imported after ppo_mx, and from here it always is."""
nd = mx.nd
"""MXNet's arrays and their operators."""
autograd = mx.autograd
"""MXNet's automatic differentiation."""

CENTERED_GAIN = 8  # Without its background, an image is mostly zeros.
BUILT_IN_ACTIVATIONS = ("relu", "tanh", "sigmoid", "softrelu", "softsign")
ACTIVATION_LAYERS = {"prelu": nn.PReLU, "elu": nn.ELU, "selu": nn.SELU, "gelu": nn.GELU, "swish": nn.Swish}
Padding = int | tuple[int, int]
Convolution = tuple[int, int, int, Padding]  # filters, kernel, stride, padding


def _orthogonal(gain: float) -> Any:
    return mx.init.Orthogonal(scale=gain, rand_type="normal")


def output_layer(width: int, gain: float) -> Any:
    """Return a dense layer with no activation, whose weights begin orthogonal."""
    return nn.Dense(width, weight_initializer=_orthogonal(gain))


class ActorCritic(mx.gluon.HybridBlock):
    """A policy head and a value head, on one trunk or on one each. It maps (B, ...) to (B, num_outputs) and (B,).

    Args:
        num_outputs: The width of the policy head, as passed to a `network_factory`.
        make_trunk: Returns a new HybridBlock from observations to (B, features).
        shared_trunk: Whether both heads read one trunk.
        input_scale: The observations are multiplied by this first.
        make_value_trunk: Returns the value's trunk, if that is to differ.
    """

    # The agent sets these, for the memory setting, the distribution and the value head.
    _memory: Any = None
    _value_memory: Any = None
    _gives_features = False
    _value_width = 1
    _added_heads: tuple[tuple[str, bool], ...] = ()

    def __init__(
        self,
        num_outputs: int,
        make_trunk: Callable[[], Any],
        *,
        shared_trunk: bool,
        input_scale: float = 1.0,
        make_value_trunk: Callable[[], Any] | None = None,
    ) -> None:
        super().__init__()
        self.input_scale = input_scale
        self.trunk = make_trunk()
        self.value_trunk: Any = None
        if not shared_trunk:
            self.value_trunk = (make_value_trunk or make_trunk)()
        if self.value_trunk is self.trunk:
            raise InputError(
                "With shared_trunk=False, make_trunk must return a new block at each call, but it gave one block "
                "twice. Build the trunk inside it, or pass shared_trunk=True."
            )
        self.policy_head = output_layer(num_outputs, gain=0.01)
        self.value_head = output_layer(1, gain=1.0)

    def add_head(self, name: str, layer: Any, *, from_value: bool = False) -> "ActorCritic":
        """Add one more output, which a loss reads as `data.NAME`. Return this block.

        Args:
            name: The name of the output, and of the attribute that holds the layer.
            layer: A HybridBlock that takes (B, features).
            from_value: It reads the value's features, and not the policy's.
        """
        if not isinstance(layer, mx.gluon.HybridBlock):
            raise InputError(f"add_head needs a HybridBlock, such as nn.Dense(1), not {type(layer).__name__}.")
        if hasattr(self, name):
            raise InputError(f"A head cannot be named {name!r}, since the block already has an attribute of that name.")
        setattr(self, name, layer)
        self._added_heads = (*self._added_heads, (name, from_value))
        return self

    def _widen_value_head(self, width: int, gain: float) -> None:
        """Give the value head `width` outputs. A head that is so wide already is a factory's own, and stays."""
        self._value_width = width
        narrow = self.value_head
        if narrow.weight.shape[0] == width:
            return
        self.value_head = output_layer(width, gain)
        for new, old in zip(self.value_head.params.values(), narrow.params.values(), strict=False):
            new.lr_mult = old.lr_mult
            new.wd_mult = old.wd_mult
            new.grad_req = old.grad_req

    def trunk_features(self, F: Any, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Return the policy's and the value's features, each (B, features). `F` is that of `hybrid_forward`."""
        if not isinstance(observations, Parts):
            observations = F.cast(observations, "float32")  # Arithmetic on uint8 would stay uint8.
            if self.input_scale != 1:
                observations = observations * self.input_scale

        features = self.trunk(observations)
        if self._memory is not None:
            features = self._memory(features)
        if self.value_trunk is None:
            return features, features

        value_features = self.value_trunk(observations)
        if self._value_memory is not None:
            value_features = self._value_memory(value_features)
        return features, value_features

    def hybrid_forward(self, F: Any, observations: Tensor) -> tuple[Any, ...]:
        features, value_features = self.trunk_features(F, observations)
        outputs = self.policy_head(features)
        values = self.value_head(value_features)
        if self._value_width == 1:
            values = values.reshape((-1,))

        extras = {}
        for name, from_value in self._added_heads:
            extras[name] = getattr(self, name)(value_features if from_value else features)
        if self._gives_features:
            extras["features"] = features
        if extras:
            return outputs, values, extras
        return outputs, values


def _activation_layer(name: str) -> Any:
    if name == "leaky_relu":
        return nn.LeakyReLU(0.01)
    if name in ACTIVATION_LAYERS:
        return ACTIVATION_LAYERS[name]()
    return nn.Activation(name)


class _Residual(mx.gluon.HybridBlock):
    """Two 3x3 convolutions, whose result is added to their input (He et al. 2016). At first it is small."""

    def __init__(self, filters: int, activation: str) -> None:
        super().__init__()
        self.branch = build_trunk([(filters, 3, 1, 1)], (), activation, False)
        self.branch.add(nn.Conv2D(filters, 3, 1, 1, weight_initializer=_orthogonal(0.5)))
        self.activation = _activation_layer(activation)

    def hybrid_forward(self, F: Any, maps: Tensor) -> Tensor:
        return self.activation(maps + self.branch(maps))


def build_trunk(
    convolutions: Sequence[Convolution],
    hidden_sizes: Sequence[int],
    activation: str,
    layer_norm: bool,
    residual_blocks: int = 0,
) -> Any:
    """Return convolutions, residual blocks and dense layers, in that order."""
    trunk = nn.HybridSequential()

    def add(layer_class: Any, *sizes: Padding, normalized: bool = False) -> None:
        initializer = _orthogonal(math.sqrt(2))
        # Weights are named by their layer's position, and saved runs have these activations inside the layer.
        if activation in BUILT_IN_ACTIVATIONS and not normalized:
            trunk.add(layer_class(*sizes, activation=activation, weight_initializer=initializer))
            return
        trunk.add(layer_class(*sizes, weight_initializer=initializer))
        if normalized:
            trunk.add(nn.LayerNorm())
        trunk.add(_activation_layer(activation))

    for convolution in convolutions:
        add(nn.Conv2D, *convolution)
    if convolutions:
        last_filters = convolutions[-1][0]
        for _ in range(residual_blocks):
            trunk.add(_Residual(last_filters, activation))
    for size in hidden_sizes:
        add(nn.Dense, size, normalized=layer_norm)
    return trunk


def _centered(F: Any, images: Tensor) -> Tensor:
    """Subtract each image's own mean."""
    pixels = F.cast(images, "float32")
    return F.broadcast_sub(pixels, F.mean(pixels, axis=(1, 2, 3), keepdims=True))


class PartsTrunk(mx.gluon.HybridBlock):
    """Each part is scaled and goes through its own convolutions, if it has any. Dense layers read them all."""

    def __init__(self, convolutions: Sequence[Any], scales: Sequence[float], center: bool, dense: Any) -> None:
        super().__init__()
        self._scales = scales
        self._center = center
        self.convolutions = nn.HybridSequential()
        self.convolutions.add(*convolutions)
        self.dense = dense

    def hybrid_forward(self, F: Any, parts: Parts) -> Tensor:
        features = []
        for part, scale, convolutions in zip(parts, self._scales, self.convolutions, strict=True):
            if self._center and len(convolutions):
                part = _centered(F, part)
                scale = scale * CENTERED_GAIN
            if scale != 1:
                part = part * scale
            features.append(F.flatten(convolutions(part)))
        return self.dense(F.concat(*features, dim=1))


class ConvActorCritic(ActorCritic):
    """A network for (B, channels, height, width) images from 0 to 255. By default that of Mnih et al. 2015.

    Args:
        num_outputs: The width of the policy head, as passed to a `network_factory`.
        filters: Each convolution's number of filters.
        kernels: Each convolution's kernel width.
        strides: Each convolution's stride.
        padding: Pixels of padding in all convolutions, or a list with a number or a (rows, columns) for each.
            Without it, a stride that does not fit the image leaves its last rows and columns unread.
        center: Subtract each image's mean. Otherwise a bright background can push a first-layer filter
            below zero at every position at once, and such a filter never learns again.
        hidden_sizes: The dense layers' widths.
        activation: A value of the `activation` setting.
        shared_trunk: Whether both heads read one trunk.
        input_scale: The observations are multiplied by this first.
        value_hidden_sizes: The dense layers' widths for the value network, which then has its own trunk.
        layer_norm: Put LayerNorm between each dense layer and its activation.
        residual_blocks: Residual blocks after the convolutions, each of two 3x3 convolutions as wide as the last.
    """

    def __init__(
        self,
        num_outputs: int,
        *,
        filters: Sequence[int] = (32, 64, 64),
        kernels: Sequence[int] = (8, 4, 3),
        strides: Sequence[int] = (4, 2, 1),
        hidden_sizes: Sequence[int] = (512,),
        activation: str = "relu",
        shared_trunk: bool = True,
        input_scale: float = 1 / 255,
        center: bool = False,
        padding: int | Sequence[Padding] = 0,
        value_hidden_sizes: Sequence[int] | None = None,
        layer_norm: bool = False,
        residual_blocks: int = 0,
    ) -> None:
        if center:
            input_scale = input_scale * CENTERED_GAIN
        if isinstance(padding, int):
            padding = [padding] * len(filters)
        convolutions = list(zip(filters, kernels, strides, padding, strict=True))
        value_sizes = hidden_sizes
        if value_hidden_sizes is not None:
            value_sizes = value_hidden_sizes
            shared_trunk = False
        super().__init__(
            num_outputs,
            lambda: build_trunk(convolutions, hidden_sizes, activation, layer_norm, residual_blocks),
            make_value_trunk=lambda: build_trunk(convolutions, value_sizes, activation, layer_norm, residual_blocks),
            shared_trunk=shared_trunk,
            input_scale=input_scale,
        )
        self.center = center

    def trunk_features(self, F: Any, observations: Tensor) -> tuple[Tensor, Tensor]:
        if self.center:
            observations = _centered(F, observations)
        return super().trunk_features(F, observations)


class MlpActorCritic(ActorCritic):
    """A network of dense layers, for (B, features) observations.

    Args:
        num_outputs: The width of the policy head, as passed to a `network_factory`.
        hidden_sizes: The dense layers' widths.
        activation: A value of the `activation` setting.
        shared_trunk: Whether both heads read one trunk.
        input_scale: The observations are multiplied by this first.
        value_hidden_sizes: The dense layers' widths for the value network, which then has its own trunk.
        layer_norm: Put LayerNorm between each dense layer and its activation.
    """

    def __init__(
        self,
        num_outputs: int,
        *,
        hidden_sizes: Sequence[int] = (64, 64),
        activation: str = "tanh",
        shared_trunk: bool = False,
        input_scale: float = 1.0,
        value_hidden_sizes: Sequence[int] | None = None,
        layer_norm: bool = False,
    ) -> None:
        value_sizes = hidden_sizes
        if value_hidden_sizes is not None:
            value_sizes = value_hidden_sizes
            shared_trunk = False
        super().__init__(
            num_outputs,
            lambda: build_trunk([], hidden_sizes, activation, layer_norm),
            make_value_trunk=lambda: build_trunk([], value_sizes, activation, layer_norm),
            shared_trunk=shared_trunk,
            input_scale=input_scale,
        )
