"""Recycling dormant neurons, ReDo (Sokar et al. 2023, arXiv:2302.12902).

A unit is dormant if its mean activation is a small fraction of its layer's. Its incoming weights are drawn anew and its
outgoing ones set to 0, so the network's outputs hardly change. The optimiser forgets both.

The paper recycles in DQN, every 1,000 gradient steps. This does so in PPO, on the last rollout, every few iterations.
It leaves alone the layers that a residual block reads, any LayerNorm's gains, and heads that were added.
"""

import fnmatch
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import ppo_mx
from experiments.hyperparams.discrete import config as discrete
from ppo_mx.networks import nn


@dataclass(frozen=True, kw_only=True)
class RedoConfig(ppo_mx.Config):
    dormancy: float = 0.025
    """A unit is dormant at or below this fraction of its layer's mean activation."""
    recycle_interval: int = 10
    """Iterations between resets of the dormant units. With 0 this is plain PPO."""


class Layer(NamedTuple):
    output: Any  # the block that gives its activations
    readers: list[str]  # the weights that multiply them


def hidden_layers(learner: ppo_mx.Learner) -> dict[str, Layer]:
    """Return the layers to recycle, by their names."""
    trunks = {"trunk": ("_memory", ["policy_head", "value_head"])}
    if learner.network.value_trunk is not None:
        trunks = {"trunk": ("_memory", ["policy_head"]), "value_trunk": ("_value_memory", ["value_head"])}
    weights = learner.weights()
    found = {}
    for name, (memory, heads) in trunks.items():
        readers = fnmatch.filter(weights, f"network.{memory}.*i2h_weight")
        if not readers:  # A central critic leaves the value's head without weights.
            readers = [f"network.{head}.weight" for head in heads if f"network.{head}.weight" in weights]
        trunk = getattr(learner.network, name)
        if hasattr(trunk, "dense"):  # That of an observation in parts has its dense layers here.
            name, trunk = f"{name}.dense", trunk.dense
        end = len(trunk)
        for index in reversed(range(len(trunk))):
            if isinstance(trunk[index], nn.Dense | nn.Conv2D):
                found[f"network.{name}.{index}"] = Layer(trunk[end - 1], readers)
                readers = [f"network.{name}.{index}.weight"]
                end = index
            elif trunk[index].collect_params(".*weight").keys():  # a residual block
                readers = []
    return {name: layer for name, layer in found.items() if layer.readers}


def dormant_units(learner: ppo_mx.Learner, batch: ppo_mx.Batch, layers: dict[str, Layer]) -> dict[str, np.ndarray]:
    """Return a mask of each layer's dormant units."""
    sizes: dict[str, list[np.ndarray]] = {name: [] for name in layers}

    def note(name: str, block: Any, inputs: Any, activations: Any) -> None:
        sizes[name].append(activations.abs().reshape((0, 0, -1)).mean(axis=2).asnumpy())

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.output.register_forward_hook(partial(note, name)))
        for minibatch in learner.minibatches(batch, epochs=1):
            learner.forward(minibatch)
    means = {name: learner.average(np.concatenate(sizes[name])) for name in layers}
    return {name: mean <= learner.config.dormancy * mean.mean() for name, mean in means.items()}


def recycle(learner: ppo_mx.Learner, dormant: dict[str, np.ndarray], layers: dict[str, Layer]) -> None:
    """Draw the dormant units anew."""
    weights = learner.weights()
    masks = {name: np.zeros(array.shape, bool) for name, array in weights.items()}
    for layer, units in dormant.items():
        incoming = weights[f"{layer}.weight"]
        incoming[units] = learner.rng.normal(0, np.sqrt(2 / max(len(units), incoming[0].size)), incoming[units].shape)
        weights[f"{layer}.bias"][units] = 0
        masks[f"{layer}.weight"][units] = True
        masks[f"{layer}.bias"][units] = True
    for layer, units in dormant.items():
        for reader in layers[layer].readers:
            outgoing = weights[reader]
            columns = np.repeat(units, outgoing.shape[1] // len(units))  # A dense layer reads a filter at each place.
            outgoing[:, columns] = 0
            masks[reader][:, columns] = True
    learner.set_weights(weights, reset_optimizer=masks)


def update(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> dict[str, float]:
    ppo_mx.ppo_update(learner, batch)
    config = learner.config
    layers = hidden_layers(learner)
    if not layers:
        raise ppo_mx.InputError("ReDo needs a network with a hidden layer.")
    dormant = dormant_units(learner, batch, layers)
    learner.state["iterations"] = learner.state.get("iterations", 0) + 1
    if config.recycle_interval and learner.state["iterations"] % config.recycle_interval == 0:
        recycle(learner, dormant, layers)
    return {"dormant_share": np.concatenate(list(dormant.values())).mean()}


def redo(config: ppo_mx.Config) -> RedoConfig:
    return config.extend(RedoConfig, update_function=update)


config = redo(discrete).replace(
    env="Acrobot-v1",
    total_steps=100_000,
    epsilon=0,
    activation="relu",
    learning_rate=ppo_mx.Schedule(0.01, 0),  # high enough to put units to sleep
    label="ReDo",
)
