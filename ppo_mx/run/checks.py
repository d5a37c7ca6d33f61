"""Trying out the network on made-up observations, before a run begins."""

import numpy as np

from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.loss_checks import SAMPLES, SOME, agree
from ppo_mx.algorithm.value_bins import VALUE_LOG_PROBS
from ppo_mx.arrays import take
from ppo_mx.errors import InputError
from ppo_mx.runtime.engine import mx, reason
from ppo_mx.runtime.graph import Graph


def _output_shapes(agent: Agent) -> dict[str, tuple[int, ...]]:
    model = agent.model
    if model.symbol is None:
        outputs = agent.runtime.outputs(agent.normalize(agent.example_inputs(SAMPLES)), model.output_names)
        return {name: output.shape for name, output in outputs.items()}
    graph = Graph(model.symbol)
    try:
        shapes = graph.shapes(model.shapes(SAMPLES))
    except mx.MXNetError as error:
        raise InputError(f"The network cannot take a batch of {SAMPLES}: {reason(error)}") from None
    return {name: shapes[edge] for name, edge in zip(model.output_names, graph.outputs, strict=True)}


def check_network(agent: Agent) -> None:
    """PPO's ratio begins at 1 only if a sample gets the same outputs each time, and in any batch."""
    model, distribution = agent.model, agent.distribution
    shapes = _output_shapes(agent)
    if (bins := agent.config.value_bins) and shapes[VALUE_LOG_PROBS] != (SAMPLES, bins):
        raise InputError(
            f"With value_bins the network must return logits of shape (B, {bins}) in place of values. "
            "For a network with one value, set --value-bins none."
        )
    if (shapes["outputs"], shapes["values"]) != ((SAMPLES, distribution.width), (SAMPLES,)):
        given = (*shapes["outputs"][:-1], shapes["outputs"][-1] - distribution.width + distribution.network_outputs)
        raise InputError(
            f"The network must return outputs of shape (B, {distribution.network_outputs}) and values of shape (B,) "
            f"or (B, 1). For B = {SAMPLES} it returned {given} and {shapes['values'][0]} values."
        )
    for name in (name for name, shape in shapes.items() if shape[0] != SAMPLES):
        raise InputError(f"The network's extra output {name} must have a row for each sample, but is {shapes[name]}.")
    if agent.config.network_factory is None:
        return

    inputs, names = agent.normalize(agent.example_inputs(SAMPLES)), ["outputs", "values"]
    with model.perturbed(0):
        first, again, some = (agent.runtime.outputs(batch, names) for batch in (inputs, inputs, take(inputs, SOME)))
    if not all(np.array_equal(first[name], again[name], equal_nan=True) for name in names):
        raise InputError(
            "The network gives other outputs each time, as with Dropout or noise. That breaks PPO's ratio."
        )
    if not all(agree(first[name][SOME], some[name]) for name in names):
        raise InputError("The network's outputs for a sample depend on the rest of its batch. That breaks PPO's ratio.")
    logits = first["outputs"][:, : distribution.logit_count]
    if (
        logits.shape[1] > 1
        and logits.min() >= 0
        and np.isclose(logits.sum(axis=1)[:, None], [1, len(distribution.sizes)]).all(axis=0).any()
    ):
        raise InputError(
            "The network's outputs sum to 1, like probabilities. Logits are wanted, so leave out the softmax."
        )


def check_network_is_unchanged(agent: Agent) -> None:
    """The fast path and the saved policy hold the block as it was first traced."""
    if agent.config.network_factory and agent.model.symbol is not None and not agent.model.still_traces_alike():
        raise InputError(
            "The network reads a Python value that has changed, and its traced graph cannot follow that. "
            'Keep the value in a parameter with grad_req="null", and change it with learner.set_weights.'
        )
