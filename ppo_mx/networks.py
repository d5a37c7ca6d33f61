"""The Gluon ActorCritic blocks. Importing this module imports MXNet.

A block maps a batch of observations to policy outputs, (B, num_outputs), and values, (B,) or (B, 1).
A dict of further outputs may follow. Pictures arrive as (B, channels, height, width) with values from 0 to 255.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ppo_mx.arrays import Parts, Tensor
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.memory import Memory

__all__ = ["ActorCritic", "ConvActorCritic", "Memory", "MlpActorCritic", "nn"]

nn = mx.gluon.nn
"""Gluon's layers. MXNet must be imported after ppo_mx, and from here it always is."""

CENTERED_GAIN = 8  # Without its background, a picture is mostly zeros.
BUILT_IN_ACTIVATIONS = ("relu", "tanh", "sigmoid", "softrelu", "softsign")
Convolution = tuple[int, int, int, int]  # filters, kernel, stride, padding


def _orthogonal(gain: float) -> Any:
    return mx.init.Orthogonal(scale=gain, rand_type="normal")


def _value_head(bins: int | None = None) -> Any:
    """The bins' logits begin near 0, as the policy's do."""
    return nn.Dense(bins or 1, weight_initializer=_orthogonal(0.01 if bins else 1.0))


class ActorCritic(mx.gluon.HybridBlock):
    """A policy head and a value head, on one trunk or on one each. It maps (B, ...) to (B, num_outputs) and (B,).

    Args:
        num_outputs: The width of the policy head, as a `network_factory` is told it.
        make_trunk: Returns a new HybridBlock from observations to (B, features).
        shared_trunk: Whether both heads read one trunk.
        input_scale: The observations are multiplied by this first.
        make_value_trunk: Returns the value's trunk, if that is to differ.
    """

    # The memory, gsde_interval and value_bins settings set these.
    _memory: Any = None
    _value_memory: Any = None
    _gives_features = False
    _gives_bins = False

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
        self.value_trunk = None if shared_trunk else (make_value_trunk or make_trunk)()
        self.policy_head = nn.Dense(num_outputs, weight_initializer=_orthogonal(0.01))
        self.value_head = _value_head()

    def _widen_value_head(self, bins: int) -> None:
        """A head that is so wide already is a factory's own, and stays."""
        narrow, self._gives_bins = self.value_head, True
        if narrow.weight.shape[0] != bins:
            self.value_head = _value_head(bins)
            for new, old in zip(self.value_head.params.values(), narrow.params.values(), strict=False):
                new.lr_mult, new.wd_mult, new.grad_req = old.lr_mult, old.wd_mult, old.grad_req

    def trunk_features(self, F: Any, observations: Tensor) -> tuple[Tensor, Tensor]:
        """What the two heads read of `observations`: each is (B, features). `F` is that of `hybrid_forward`."""
        if not isinstance(observations, Parts):
            observations = F.cast(observations, "float32")  # Arithmetic on uint8 would stay uint8.
            observations = observations if self.input_scale == 1 else observations * self.input_scale

        def through(trunk: Any, memory: Any) -> Tensor:
            return trunk(observations) if memory is None else memory(trunk(observations))

        features = through(self.trunk, self._memory)
        return features, features if self.value_trunk is None else through(self.value_trunk, self._value_memory)

    def hybrid_forward(self, F: Any, observations: Tensor) -> tuple[Any, ...]:
        features, value_features = self.trunk_features(F, observations)
        outputs, values = self.policy_head(features), self.value_head(value_features)
        heads = outputs, values if self._gives_bins else values.reshape((-1,))
        return (*heads, {"features": features}) if self._gives_features else heads


def _activation_layer(name: str) -> Any:
    layers = {"prelu": nn.PReLU, "elu": nn.ELU, "selu": nn.SELU, "gelu": nn.GELU, "swish": nn.Swish}
    return nn.LeakyReLU(0.01) if name == "leaky_relu" else layers[name]() if name in layers else nn.Activation(name)


class _Residual(mx.gluon.HybridBlock):
    """Two 3x3 convolutions, whose result is added to their input (He et al. 2016). At first it is small."""

    def __init__(self, filters: int, activation: str) -> None:
        super().__init__()
        self.branch = _trunk([(filters, 3, 1, 1)], (), activation, False)
        self.branch.add(nn.Conv2D(filters, 3, 1, 1, weight_initializer=_orthogonal(0.5)))
        self.activation = _activation_layer(activation)

    def hybrid_forward(self, F: Any, maps: Tensor) -> Tensor:
        return self.activation(maps + self.branch(maps))


def _trunk(
    convolutions: Sequence[Convolution],
    hidden_sizes: Sequence[int],
    activation: str,
    layer_norm: bool,
    residual_blocks: int = 0,
) -> Any:
    trunk = nn.HybridSequential()

    def add(kind: Any, *sizes: int, normalized: bool = False) -> None:
        # Weights are named by their layer's position, and saved runs have these activations inside the layer.
        is_inside = activation in BUILT_IN_ACTIVATIONS and not normalized
        trunk.add(
            kind(*sizes, activation=activation if is_inside else None, weight_initializer=_orthogonal(math.sqrt(2)))
        )
        trunk.add(*([nn.LayerNorm()] if normalized else []), *([] if is_inside else [_activation_layer(activation)]))

    for convolution in convolutions:
        add(nn.Conv2D, *convolution)
    for _ in range(residual_blocks if convolutions else 0):
        trunk.add(_Residual(convolutions[-1][0], activation))
    for size in hidden_sizes:
        add(nn.Dense, size, normalized=layer_norm)
    return trunk


def _centered(F: Any, pictures: Tensor) -> Tensor:
    pixels = F.cast(pictures, "float32")
    return F.broadcast_sub(pixels, F.mean(pixels, axis=(1, 2, 3), keepdims=True))


class _PartsTrunk(mx.gluon.HybridBlock):
    """Each part is scaled and goes through its own convolutions, if it has any. Dense layers read them all."""

    def __init__(self, convolutions: Sequence[Any], scales: Sequence[float], center: bool, dense: Any) -> None:
        super().__init__()
        self._scales, self._center = scales, center
        self.convolutions = nn.HybridSequential()
        self.convolutions.add(*convolutions)
        self.dense = dense

    def hybrid_forward(self, F: Any, parts: Parts) -> Tensor:
        features = []
        for part, scale, convolutions in zip(parts, self._scales, self.convolutions, strict=True):
            if self._center and len(convolutions):
                part, scale = _centered(F, part), scale * CENTERED_GAIN
            features.append(F.flatten(convolutions(part if scale == 1 else part * scale)))
        return self.dense(F.concat(*features, dim=1))


class ConvActorCritic(ActorCritic):
    """A network for (B, channels, height, width) pictures from 0 to 255. By default that of Mnih et al. 2015.

    Args:
        num_outputs: The width of the policy head, as a `network_factory` is told it.
        filters: Each convolution's number of filters.
        kernels: Each convolution's kernel width.
        strides: Each convolution's stride.
        padding: Pixels of padding in each convolution.
        center: Subtract each picture's mean. Otherwise a bright background can push a first-layer filter
            below zero at every position at once, and such a filter never learns again.
        hidden_sizes: The dense layers' widths.
        activation: A value of the `activation` setting.
        shared_trunk: Whether both heads read one trunk.
        input_scale: The observations are multiplied by this first.
        value_hidden_sizes: Other widths for the value, which then has its own trunk.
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
        padding: int = 0,
        value_hidden_sizes: Sequence[int] | None = None,
        layer_norm: bool = False,
        residual_blocks: int = 0,
    ) -> None:
        convolutions = [(*sizes, padding) for sizes in zip(filters, kernels, strides, strict=True)]
        value_sizes = hidden_sizes if value_hidden_sizes is None else value_hidden_sizes
        super().__init__(
            num_outputs,
            lambda: _trunk(convolutions, hidden_sizes, activation, layer_norm, residual_blocks),
            make_value_trunk=lambda: _trunk(convolutions, value_sizes, activation, layer_norm, residual_blocks),
            shared_trunk=shared_trunk and value_hidden_sizes is None,
            input_scale=input_scale * CENTERED_GAIN if center else input_scale,
        )
        self.center = center

    def trunk_features(self, F: Any, observations: Tensor) -> tuple[Tensor, Tensor]:
        return super().trunk_features(F, _centered(F, observations) if self.center else observations)


class MlpActorCritic(ActorCritic):
    """A network of dense layers, for (B, features) observations.

    Args:
        num_outputs: The width of the policy head, as a `network_factory` is told it.
        hidden_sizes: The dense layers' widths.
        activation: A value of the `activation` setting.
        shared_trunk: Whether both heads read one trunk.
        input_scale: The observations are multiplied by this first.
        value_hidden_sizes: Other widths for the value, which then has its own trunk.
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
        value_sizes = hidden_sizes if value_hidden_sizes is None else value_hidden_sizes
        super().__init__(
            num_outputs,
            lambda: _trunk([], hidden_sizes, activation, layer_norm),
            make_value_trunk=lambda: _trunk([], value_sizes, activation, layer_norm),
            shared_trunk=shared_trunk and value_hidden_sizes is None,
            input_scale=input_scale,
        )
