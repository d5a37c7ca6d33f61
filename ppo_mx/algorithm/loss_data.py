"""What a loss function is given, and what it must give back."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.loss import approximate_kl, log_ratio
from ppo_mx.algorithm.metrics import check_metric_name
from ppo_mx.arrays import (
    GLOBAL_STATE,
    MASKS,
    OBSERVATIONS,
    SEQUENCE_POSITIONS,
    SEQUENCE_STARTS,
    STATES,
    Arrays,
    Tensor,
    is_observation,
    ungrouped,
)
from ppo_mx.config import references
from ppo_mx.errors import InputError
from ppo_mx.fields import Fields, LossData
from ppo_mx.runtime import open_runtime
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.interface import Forward, Runtime
from ppo_mx.runtime.memory import SEQUENCE_PLACES, SEQUENCE_ROWS
from ppo_mx.runtime.model import Function, Model

HIDDEN = (SEQUENCE_STARTS, SEQUENCE_POSITIONS, SEQUENCE_ROWS, SEQUENCE_PLACES)
COMPUTED = ("outputs", "values", "log_probs", "entropy", "kl")
OUR_FIELDS = (
    *(OBSERVATIONS, "actions", "old_outputs", "old_values", "old_log_probs", "rewards", "advantages", "value_targets"),
    *(MASKS, STATES, GLOBAL_STATE, *COMPUTED, *HIDDEN),
)


def _log_probs(F: Any, agent: Agent, outputs: Tensor, batch: Any, mixes: bool) -> Tensor:
    """Of the actions, as the ratio takes them, old and new alike."""
    epsilon = batch["epsilon"] if mixes else None
    return agent.distribution.log_prob(F, outputs, batch["actions"], epsilon, batch.get(MASKS))


class OldLogProbs:
    """By the loss's own operators, so that the ratio begins at exactly 1."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._runtimes: dict[bool, Runtime] = {}

    def __call__(self, batch: Arrays, epsilon: float) -> np.ndarray:
        agent, mixes = self._agent, self._agent.config.epsilon_rule == "mixture" and epsilon > 0
        inputs = {name: batch[name] for name in ("old_outputs", "actions", MASKS) if name in batch}
        inputs["epsilon"] = np.full(len(batch["actions"]), epsilon, np.float32)
        if mixes not in self._runtimes:
            block = Function(lambda F, given: {"log_probs": _log_probs(F, agent, given["old_outputs"], given, mixes)})
            shapes, eager = {name: array.shape[1:] for name, array in inputs.items()}, agent.config.eager
            self._runtimes[mixes] = open_runtime(Model.of_block(block, shapes, mx.cpu(), eager), eager)
        return self._runtimes[mixes].outputs(inputs, ["log_probs"])["log_probs"]


class BoundLoss:
    """A loss function as the runtime calls it."""

    def __init__(self, agent: Agent, function: Callable[..., Any], has_epsilon: bool) -> None:
        self._agent, self.function = agent, function
        self.mixes = has_epsilon and agent.config.epsilon_rule == "mixture"

    def __call__(self, F: Any, forward: Forward, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        gains = self._agent.input_gains
        given = {name: array for name, array in batch.items() if name not in HIDDEN}
        for name in filter(is_observation, batch):
            if gain := gains.get(OBSERVATIONS + name.removeprefix(name.partition(".")[0])):
                given[name] = partial(batch[name].__mul__, gain)

        def network(observations: Tensor) -> LossData:
            parts = self._parts(observations)
            inputs = parts | {name: parts[name] / gain for name, gain in gains.items()}
            return self._data(F, forward({**batch, **inputs}), given | parts)

        return self._terms(F, self._data(F, forward(batch), given), network)

    def _parts(self, observations: Any) -> dict[str, Tensor]:
        parts = ungrouped({OBSERVATIONS: observations})
        are_tensors = all(isinstance(part, mx.nd.NDArray | mx.sym.Symbol) for part in parts.values())
        if parts.keys() != self._agent.spaces.observations.shapes.keys() or not are_tensors:
            raise InputError("network takes tensors like data.observations, or a dict with each of its parts.")
        return parts

    def _data(self, F: Any, network: Mapping[str, Tensor], given: dict[str, Tensor]) -> LossData:
        """What needs more of the samples than their observations is computed only if the loss reads it."""
        distribution, batch = self._agent.distribution, Fields(given)
        extras = {name: output for name, output in network.items() if name not in ("outputs", "values", STATES)}
        for name in extras.keys() & {*given, *OUR_FIELDS}:
            raise InputError(f"The network's extra output {name!r} has the name of another of the loss's arrays.")
        masked = partial(distribution.masked, F, masks=batch.get(MASKS))
        outputs = masked(network["outputs"])
        computed = {
            "outputs": outputs,
            "values": network["values"],
            "log_probs": partial(_log_probs, F, self._agent, outputs, batch, self.mixes),
            "entropy": partial(distribution.entropy, F, outputs),
            "kl": partial(lambda: distribution.kl(F, masked(batch["old_outputs"]), outputs)),
        }
        return LossData(given | computed | extras)

    def _terms(self, F: Any, data: LossData, network: Callable[[Tensor], LossData]) -> dict[str, Tensor]:
        config = self._agent.config
        offered = {"config": config, "network": network}
        given = (F, data) if "network" in references.parameter_names(self.function)[2:3] else (F, data, config)
        terms = references.call_by_name(self.function, offered, *given)
        if not isinstance(terms, Mapping) or "loss" not in terms:
            raise InputError('A loss function must return a dict of terms, one of them named "loss".')
        for name, term in terms.items():
            check_metric_name(name, config, "A term of the loss")
            if not isinstance(term, mx.nd.NDArray | mx.sym.Symbol):
                raise InputError(f"The loss's term {name!r} must be an array of shape (B,), not {repr(term)[:80]}.")
        if config.target_kl is not None and "approx_kl" not in terms and {"actions", "old_log_probs"} <= {*data}:
            terms = {**terms, "approx_kl": approximate_kl(F, log_ratio(F, data.log_probs, data.old_log_probs))}
        return {"loss": terms["loss"], **terms}

    def outline(self, names: Iterable[str]) -> str:
        """The function's own operators and numbers, as text. It changes if a Python value that it reads has."""
        data = LossData({name: mx.sym.var(name) for name in (*names, *COMPUTED, *self._agent.model.output_names)})
        passes: list[Tensor] = []

        def network(observations: Tensor) -> LossData:
            passes.extend(self._parts(observations).values())
            return LossData({name: partial(mx.sym.var, f"{len(passes)}:{name}") for name in data._arrays})

        with mx.name.NameManager():  # It numbers the operators from 0.
            terms = self._terms(mx.sym, data, network)
        return f"{list(terms)} {mx.sym.Group([*terms.values(), *passes]).tojson()}"
