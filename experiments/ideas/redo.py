"""Recycling dormant neurons, ReDo (Sokar et al. 2023, arXiv:2302.12902).

A unit is dormant if its mean activation is a small fraction of its layer's. Its incoming weights are drawn anew and its
outgoing ones set to 0, so the network's outputs hardly change. The optimiser forgets both.

The paper recycles in DQN, every 1,000 gradient steps. This does so in PPO, on the last rollout, every few iterations.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

import ppo_mx
from experiments.hyperparams.discrete import config as discrete
from ppo_mx.networks import MlpActorCritic

# Each hidden layer, and the layer that reads it.
LAYERS = {
    "trunk.0": "trunk.1",
    "trunk.1": "policy_head",
    "value_trunk.0": "value_trunk.1",
    "value_trunk.1": "value_head",
}


@dataclass(frozen=True, kw_only=True)
class RedoConfig(ppo_mx.Config):
    dormancy: float = 0.025
    """A unit is dormant at or below this fraction of its layer's mean activation."""
    recycle_interval: int = 10
    """Iterations between recyclings. With 0 this is plain PPO."""


class WithActivations(MlpActorCritic):
    def __init__(self, num_outputs: int) -> None:
        super().__init__(num_outputs, activation="relu")

    def hybrid_forward(self, F: Any, observations: Any) -> tuple[Any, ...]:
        hidden = []
        for trunk in (self.trunk, self.value_trunk):
            first = trunk[0](observations)
            hidden += [first, trunk[1](first)]
        return self.policy_head(hidden[1]), self.value_head(hidden[3]), {"activations": F.stack(*hidden, axis=1)}


def recycle(learner: ppo_mx.Learner, dormant: np.ndarray) -> None:
    """Draw the dormant units anew. `dormant` is a mask of (layers, units)."""
    weights = learner.weights()
    masks = {name: np.zeros(array.shape, bool) for name, array in weights.items()}
    for layer, units in zip(LAYERS, dormant, strict=True):
        weight = f"network.{layer}.weight"
        bias = f"network.{layer}.bias"
        inputs = weights[weight].shape[1]
        weights[weight][units] = learner.rng.normal(0, np.sqrt(2 / max(weights[weight].shape)), (units.sum(), inputs))
        weights[bias][units] = 0
        masks[weight][units] = True
        masks[bias][units] = True
    for reader, units in zip(LAYERS.values(), dormant, strict=True):
        weights[f"network.{reader}.weight"][:, units] = 0
        masks[f"network.{reader}.weight"][:, units] = True
    learner.set_weights(weights, reset_optimizer=masks)


def update(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> dict[str, float]:
    ppo_mx.ppo_update(learner, batch)
    config = learner.config
    activations = learner.average(learner.predict(batch.observations).activations)
    dormant = activations <= config.dormancy * activations.mean(axis=1, keepdims=True)
    learner.state["iterations"] = learner.state.get("iterations", 0) + 1
    if config.recycle_interval and learner.state["iterations"] % config.recycle_interval == 0:
        recycle(learner, dormant)
    return {"dormant_share": dormant.mean()}


config = RedoConfig(**vars(discrete)).replace(
    env="Acrobot-v1",
    total_steps=100_000,
    epsilon=0,
    learning_rate=ppo_mx.Schedule(0.01, 0),  # high enough to put units to sleep
    network_factory=WithActivations,
    update_function=update,
    label="ReDo",
)
