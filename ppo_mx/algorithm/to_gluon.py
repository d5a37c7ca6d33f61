"""An agent's network as a plain Gluon block, for use outside ppo_mx."""

from typing import Any

import numpy as np

from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.architecture import fit_to_settings
from ppo_mx.arrays import OBSERVATIONS, Arrays, grouped
from ppo_mx.errors import InputError
from ppo_mx.runtime import Eager
from ppo_mx.runtime.blocks import copy_block
from ppo_mx.runtime.engine import mx

NETWORK = "network."


def trained_block(agent: Agent) -> Any:
    """Return a copy of the network of an agent that was built from code."""
    # A call gives Gluon the weights, and gives a shape to each layer whose result is dropped.
    Eager(agent.model).outputs(agent.normalize(agent.blank_inputs(1)), [])
    return copy_block(agent.model.block.network)


def load_weights(block: Any, agent: Agent, allow_missing: bool) -> None:
    """Write the agent's weights into the user's block, which gains any layers that the settings added to it."""
    if not isinstance(block, mx.gluon.Block):
        raise InputError(f"to_gluon loads weights into a Gluon block, not into {type(block).__name__}.")
    weights = {}
    for name, array in agent.model.state().items():
        if name.startswith(NETWORK):
            weights[name.removeprefix(NETWORK)] = array

    for target in (copy_block(block), block):  # A block that does not fit is left as it was.
        fit_to_settings(target, agent.config, agent.distribution)
        _write_weights(target, weights, allow_missing)


def _write_weights(block: Any, weights: Arrays, allow_missing: bool) -> None:
    parameters = block._collect_params_with_prefix()
    for name, array in weights.items():
        if name not in parameters:
            raise InputError(f"The run has weights for {name}, which the block lacks.")
        try:
            parameters[name]._load_init(mx.nd.array(array), None, cast_dtype=True)
        except AssertionError:
            raise InputError(
                f"{name} has the shape {array.shape} in the run, but {parameters[name].shape} in the block."
            ) from None
    written = {parameters[name] for name in weights}
    missing = [name for name, parameter in parameters.items() if parameter not in written]
    if missing and not allow_missing:
        raise InputError(f"The run has no weights for {missing[0]}. If it is unused, pass allow_missing=True.")


def block_inputs(agent: Agent, inputs: Arrays) -> Any:
    """Return the observations among an agent's inputs as its block gets them."""
    normalized = agent.normalize(inputs)
    tensors = {}
    for name in agent.spaces.observations.shapes:
        tensors[name] = mx.nd.array(normalized[name], dtype=np.float32) * agent.input_gains.get(name, 1)
    return grouped(tensors, OBSERVATIONS)
