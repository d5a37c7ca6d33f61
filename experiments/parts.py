"""What several ideas share: a small encoder, a running mean of weights, and shifted images."""

from typing import Any

import numpy as np

import ppo_mx
from ppo_mx.networks import nd, nn


class Encoder(nn.Block):
    """Maps any observations to (B, size). An image goes through the four convolutions of Pathak et al. 2017."""

    def __init__(self, observation_shape: Any, size: int) -> None:
        super().__init__()
        shapes = [observation_shape]
        if isinstance(observation_shape, dict):
            shapes = list(observation_shape.values())
        self.branches = nn.HybridSequential()
        for shape in shapes:
            branch = nn.HybridSequential()
            if len(shape) == 3:
                branch.add(nn.HybridLambda(lambda F, images: images / 255))
                for _ in range(4):
                    branch.add(nn.Conv2D(32, 3, strides=2, padding=1), nn.ELU())
            branch.add(nn.Flatten())
            self.branches.add(branch)
        self.dense = dense_layers(size)

    def forward(self, observations: Any) -> Any:
        encoded = [branch(part) for branch, part in zip(self.branches, _parts(observations), strict=True)]
        return self.dense(nd.concat(*encoded, dim=1))


def dense_layers(size: int) -> Any:
    """Return a hidden layer, and `size` outputs."""
    layers = nn.HybridSequential()
    layers.add(nn.Dense(64, activation="relu"), nn.Dense(size))
    return layers


def move_towards(follower: Any, leader: Any, share: float) -> None:
    """Move each weight of the block `follower` this share of the way to the same weight of `leader`."""
    for mean, weight in zip(follower.collect_params().values(), leader.collect_params().values(), strict=True):
        mean.set_data(mean.data() + share * (weight.data() - mean.data()))


def shifted(observations: Any, largest: int, rng: np.random.Generator) -> Any:
    """Return raw observations in which each image has moved by up to `largest` pixels each way."""
    if not any(part.ndim == 4 for part in _parts(observations)):
        raise ppo_mx.InputError("This idea shifts images, so it needs an env whose observations hold one.")
    if isinstance(observations, np.ndarray):
        return _random_crops(observations, largest, rng)
    parts = dict(observations.items())
    return parts | {name: _random_crops(part, largest, rng) for name, part in parts.items() if part.ndim == 4}


def _random_crops(images: np.ndarray, largest: int, rng: np.random.Generator) -> np.ndarray:
    """Pad each of (B, channels, height, width) images with its edge, and crop it at a random place."""
    padded = np.pad(images, [(0, 0), (0, 0), (largest, largest), (largest, largest)], mode="edge")
    crops = np.lib.stride_tricks.sliding_window_view(padded, images.shape[2:], axis=(2, 3))  # type: ignore[call-overload]
    tops, lefts = rng.integers(2 * largest + 1, size=(2, len(images)))
    return crops[np.arange(len(images)), :, tops, lefts]


def _parts(observations: Any) -> list[Any]:
    if isinstance(observations, tuple):
        return list(observations)
    return [observations]
