"""The Gluon ActorCritic blocks. Importing this module imports MXNet.

A block maps a batch of observations to policy outputs, (B, num_outputs), and values, (B,) or (B, 1).
Pictures arrive as (B, channels, height, width) with values from 0 to 255.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ppo_mx.backend.engine import Tensor, mx

__all__ = ["ActorCritic", "ConvActorCritic", "MlpActorCritic"]

nn = mx.gluon.nn

CENTERED_GAIN = 8  # Without its background, a picture is mostly zeros.


def _orthogonal(gain: float) -> Any:
    return mx.init.Orthogonal(scale=gain, rand_type="normal")


class ActorCritic(mx.gluon.HybridBlock):
    """A policy head and a value head, on one trunk or on one each. `make_trunk` returns a HybridBlock."""

    def __init__(
        self, num_outputs: int, make_trunk: Callable[[], Any], *, shared_trunk: bool, input_scale: float = 1.0
    ) -> None:
        super().__init__()
        self.input_scale = input_scale
        self.trunk = make_trunk()
        self.value_trunk = None if shared_trunk else make_trunk()
        self.policy_head = nn.Dense(num_outputs, weight_initializer=_orthogonal(0.01))
        self.value_head = nn.Dense(1, weight_initializer=_orthogonal(1.0))

    def hybrid_forward(self, F: Any, observations: Tensor) -> tuple[Tensor, Tensor]:
        inputs = F.cast(observations, "float32")  # Arithmetic on uint8 would stay uint8.
        if self.input_scale != 1:
            inputs = inputs * self.input_scale
        features = self.trunk(inputs)
        value_features = features if self.value_trunk is None else self.value_trunk(inputs)
        return self.policy_head(features), self.value_head(value_features).reshape((-1,))


def _trunk(convolutions: Sequence[tuple[int, int, int]], hidden_sizes: Sequence[int], activation: str) -> Any:
    options = {"activation": activation, "weight_initializer": _orthogonal(math.sqrt(2))}
    trunk = nn.HybridSequential()
    trunk.add(*(nn.Conv2D(filters, kernel, stride, **options) for filters, kernel, stride in convolutions))
    trunk.add(*(nn.Dense(size, **options) for size in hidden_sizes))
    return trunk


class ConvActorCritic(ActorCritic):
    """The network of Mnih et al. 2015, by default.

    With `center`, it subtracts each picture's mean. Otherwise a bright background can push a first-layer filter
    below zero at every position at once, and such a filter never learns again.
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
    ) -> None:
        convolutions = list(zip(filters, kernels, strides, strict=True))
        super().__init__(
            num_outputs,
            lambda: _trunk(convolutions, hidden_sizes, activation),
            shared_trunk=shared_trunk,
            input_scale=input_scale * CENTERED_GAIN if center else input_scale,
        )
        self.center = center

    def hybrid_forward(self, F: Any, observations: Tensor) -> tuple[Tensor, Tensor]:
        if self.center:
            pixels = F.cast(observations, "float32")
            observations = F.broadcast_sub(pixels, F.mean(pixels, axis=(1, 2, 3), keepdims=True))
        return super().hybrid_forward(F, observations)


class MlpActorCritic(ActorCritic):
    def __init__(
        self,
        num_outputs: int,
        *,
        hidden_sizes: Sequence[int] = (64, 64),
        activation: str = "tanh",
        shared_trunk: bool = False,
        input_scale: float = 1.0,
    ) -> None:
        super().__init__(
            num_outputs,
            lambda: _trunk([], hidden_sizes, activation),
            shared_trunk=shared_trunk,
            input_scale=input_scale,
        )
