"""What a loss function is given, and what it must give back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.loss import approximate_kl, log_ratio, ppo_loss
from ppo_mx.arrays import MASKS, SEQUENCE_STARTS, STATES, Arrays, Fields
from ppo_mx.backend.eager import to_tensors
from ppo_mx.backend.engine import Tensor, mx
from ppo_mx.backend.interface import Loss
from ppo_mx.backend.memory import SEQUENCE_PLACES, SEQUENCE_ROWS
from ppo_mx.config import references
from ppo_mx.config.rules import check_metric_name
from ppo_mx.config.schedules import highest
from ppo_mx.errors import InputError

HIDDEN = (SEQUENCE_STARTS, SEQUENCE_ROWS, SEQUENCE_PLACES)
OUR_FIELDS = (
    *("observations", "actions", "outputs", "old_outputs", "values", "old_values", "log_probs", "old_log_probs"),
    *("entropy", "kl", "rewards", "advantages", "value_targets", MASKS, STATES, *HIDDEN),
)


def _log_probs(F: Any, agent: Agent, outputs: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
    """Of the actions, as the ratio takes them, old and new alike."""
    mixes = agent.config.epsilon_rule == "mixture" and highest(agent.config.epsilon) > 0
    return agent.distribution.log_prob(
        F, outputs, batch["actions"], batch["epsilon"] if mixes else None, batch.get(MASKS)
    )


def old_log_probs(agent: Agent, batch: Arrays) -> np.ndarray:
    needed = {name: batch[name] for name in ("old_outputs", "actions", "epsilon", MASKS) if name in batch}
    tensors = to_tensors(needed, len(batch["actions"]))
    return _log_probs(mx.nd, agent, tensors["old_outputs"], tensors).asnumpy()


def loss_data(F: Any, agent: Agent, network: Mapping[str, Tensor], batch: Mapping[str, Tensor]) -> Fields:
    distribution = agent.distribution
    extras = {name: output for name, output in network.items() if name not in ("outputs", "values", STATES)}
    for name in extras.keys() & {*batch, *OUR_FIELDS}:
        raise InputError(f"The network's extra output {name!r} has the name of another of the loss's arrays.")
    outputs = distribution.masked(F, network["outputs"], batch.get(MASKS))
    observations = {name: agent.as_block_input(name, batch[name]) for name in agent.spaces.observations.shapes}
    computed = {
        "outputs": outputs,
        "values": network["values"],
        "log_probs": _log_probs(F, agent, outputs, batch),
        "entropy": distribution.entropy(F, outputs),
        "kl": distribution.kl(F, batch["old_outputs"], outputs),
    }
    return Fields(
        {name: array for name, array in batch.items() if name not in HIDDEN} | observations | computed | extras
    )


def bind_loss(agent: Agent) -> Loss:
    """The config's loss function, as the backend calls it."""
    config = agent.config

    def loss(F: Any, network: Mapping[str, Tensor], batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        data = loss_data(F, agent, network, batch)
        terms = references.resolve(config.loss_function or ppo_loss)(F, data, config)
        if not isinstance(terms, Mapping) or "loss" not in terms:
            raise InputError('loss_function must return a dict of terms, one of them named "loss".')
        for name, term in terms.items():
            check_metric_name(name, config, "A term of the loss")
            if not isinstance(term, mx.nd.NDArray | mx.sym.Symbol):
                raise InputError(f"The loss's term {name!r} must be an array of shape (B,), not {repr(term)[:80]}.")
        if config.target_kl is not None and "approx_kl" not in terms:
            terms = {**terms, "approx_kl": approximate_kl(F, log_ratio(F, data.log_probs, data.old_log_probs))}
        return {"loss": terms["loss"], **terms}

    return loss
