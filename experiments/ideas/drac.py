"""Data-regularised actor-critic, DrAC (Raileanu et al. 2021, arXiv:2006.12862), with random crops.

PPO's own loss sees the true images, so its ratio stays right. A second pass on shifted images is asked to give
the same policy and value. Unlike the paper, the KL is exact, and is taken from the policy that collected the samples.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

import ppo_mx
from experiments.hyperparams.discrete import config as discrete
from experiments.small_envs import Catch


@dataclass(frozen=True, kw_only=True)
class DracConfig(ppo_mx.Config):
    augmentation_weight: float | ppo_mx.Schedule = 0.1
    """The weight of both regularisers. With 0 this is plain PPO."""
    largest_shift: int = 3
    """An image moves by up to this many pixels each way."""


def shifted(images: np.ndarray, largest: int, rng: np.random.Generator) -> np.ndarray:
    """Pad each of (B, channels, height, width) images with its edge, and crop it at a random place."""
    padded = np.pad(images, [(0, 0), (0, 0), (largest, largest), (largest, largest)], mode="edge")
    crops = np.lib.stride_tricks.sliding_window_view(padded, images.shape[2:], axis=(2, 3))  # type: ignore[call-overload]
    tops, lefts = rng.integers(2 * largest + 1, size=(2, len(images)))
    return crops[np.arange(len(images)), :, tops, lefts]


def drac_loss(F: Any, data: ppo_mx.LossData, config: DracConfig, network: Any) -> dict[str, Any]:
    terms = ppo_mx.ppo_loss(F, data, config)
    augmented = network(data.augmented_observations)
    value_gap = F.square(augmented.values - F.stop_gradient(data.values))
    loss = terms["loss"] + data.augmentation_weight * (augmented.kl + value_gap)
    return terms | {"loss": loss, "augmented_kl": augmented.kl, "augmented_value_gap": value_gap}


def update(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> None:
    if getattr(batch.observations, "ndim", 0) != 4:
        raise ppo_mx.InputError("DrAC shifts images, so it needs an env whose observation is one image.")
    for _ in range(learner.config.epochs):
        augmented = shifted(batch.observations, learner.config.largest_shift, learner.rng)
        learner.fit(drac_loss, batch | {"augmented_observations": augmented}, epochs=1)


config = DracConfig(**vars(discrete)).replace(
    env_factory=Catch,
    total_steps=40_000,
    epsilon=0,
    epochs=4,
    normalize_pictures=False,  # Statistics for each pixel would not move with the image.
    update_function=update,
    label="DrAC",
)
