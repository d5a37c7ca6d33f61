"""Checking and normalising the samples that `learner.fit` and `learner.minibatches` are given."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ppo_mx import trees
from ppo_mx.algorithm.minibatches import consecutive_steps, find_sequences, sequence_length
from ppo_mx.arrays import (
    CLOCK,
    ENV_INDICES,
    GLOBAL_STATE,
    MASKS,
    OBSERVATIONS,
    SEQUENCE_POSITIONS,
    SEQUENCE_STARTS,
    STATES,
    Arrays,
    all_finite,
    is_numeric,
    is_observation,
    row_count,
    take,
    to_numpy,
)
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel.ranks import Ranks

if TYPE_CHECKING:  # It imports MXNet.
    from ppo_mx.algorithm.agent import Agent

COMPUTED = ("outputs", "values", "log_probs", "entropy", "kl")
"""The fields of a loss's data that come from the network, so that samples cannot have them."""
SINGLE_NUMBERS = ("advantages", "value_targets", "old_values", "old_log_probs", "rewards", SEQUENCE_STARTS)


def prepare_samples(agent: "Agent", samples: Any, length: int | None = None) -> tuple[Arrays, np.ndarray]:
    """Return the samples as checked and normalised arrays, and the (S, length) rows of their sequences.

    Given a `length`, each sequence is that many consecutive steps. Otherwise only memory needs sequences.
    """
    arrays = _read_samples(agent, samples)
    count = row_count(arrays)
    check_rows(agent, arrays, count)
    _check_inputs_are_there(agent, arrays)
    if agent.config.central_critic:
        arrays |= agent.normalize({GLOBAL_STATE: arrays[GLOBAL_STATE]})
    if agent.has_memory:
        arrays.setdefault(STATES, np.zeros((count, *agent.model.input_shapes[STATES]), np.float32))
    positions = arrays.pop(SEQUENCE_POSITIONS, np.arange(count))

    if length:
        if ENV_INDICES not in arrays or CLOCK not in arrays:
            raise InputError(f"With a sequence_length, the samples need the batch's {ENV_INDICES} and {CLOCK} too.")
        sequences = consecutive_steps(arrays[ENV_INDICES], arrays[CLOCK], length)
        arrays = take(arrays, sequences.ravel())  # A row that lies in two sequences begins only one of them.
        starts = arrays.get(SEQUENCE_STARTS, np.ones(sequences.size)).astype(bool)
        starts[::length] = True
        arrays[SEQUENCE_STARTS] = starts
        return arrays, np.arange(sequences.size).reshape(-1, length)
    if not agent.has_memory:
        return arrays, np.arange(count)[:, None]
    starts = arrays.get(SEQUENCE_STARTS, np.ones(count))
    sequences, arrays[SEQUENCE_STARTS] = find_sequences(positions, starts, sequence_length(agent.config))
    return arrays, sequences


def own_sequences(arrays: Arrays, sequences: np.ndarray, ranks: Ranks) -> np.ndarray:
    """Return this rank's sequences. Samples that are the same on all ranks, as a hook's buffer is, are divided."""
    if ranks.count == 1:
        return sequences
    but_observations = {name: array for name, array in arrays.items() if not is_observation(name)}
    for compared in (but_observations, arrays):  # As a rule the first differ, which spares reading the frames.
        if len(set(ranks.gather(trees.checksum("", compared)))) > 1:
            return sequences
    return sequences[ranks.index :: ranks.count]


def _read_samples(agent: "Agent", samples: Any) -> Arrays:
    """Return the samples as flat arrays. The observations come first, and are normalised."""
    if not isinstance(samples, Mapping) or OBSERVATIONS not in samples:
        raise InputError('The samples must be the batch, or a dict of arrays that has "observations".')
    arrays = {}
    for name in dict.fromkeys([OBSERVATIONS, *samples]):
        if name in COMPUTED or not str(name).isidentifier():
            raise InputError(
                f"The samples cannot have an entry {name!r}. Use a Python identifier other than {', '.join(COMPUTED)}."
            )
        if is_observation(name):
            parts, leading = agent.spaces.observations.read(samples[name])
            if len(leading) != 1:
                raise InputError(f"The samples' {name} must have one leading axis, B, but they have {leading}.")
            for key, part in agent.normalize(parts).items():
                arrays[name + key.removeprefix(OBSERVATIONS)] = part
        else:
            arrays[name] = to_numpy(samples[name])
    if "actions" in arrays and arrays["actions"].ndim == 1:
        arrays["actions"] = arrays["actions"][:, None]
    return arrays


def check_rows(agent: "Agent", arrays: Arrays, count: int) -> None:
    """Refuse samples that a loss would misread."""
    row_shapes = dict.fromkeys(SINGLE_NUMBERS, ()) | agent.model.input_shapes
    row_shapes["actions"] = (agent.spaces.actions.width,)
    row_shapes["old_outputs"] = (agent.distribution.width,)
    row_shapes[MASKS] = (agent.distribution.logit_count,)
    for name, array in arrays.items():
        wanted = (count, *row_shapes.get(name, array.shape[1:]))
        holds_for_all_rows = array.ndim == 0 and name not in row_shapes
        if not is_numeric(array) or not (array.shape == wanted or holds_for_all_rows):
            raise InputError(
                f"The samples' {name} must be numbers of shape {wanted}, not {array.dtype} of shape {array.shape}."
            )
        if array.dtype.kind == "f" and not all_finite(array):
            raise RunError(f"The samples' {name} hold a NaN or infinite number.")

    sizes = agent.spaces.actions.sizes
    if sizes and "actions" in arrays:
        choices = arrays["actions"][:, : len(sizes)]
        if ((choices < 0) | (choices >= sizes) | (choices != np.floor(choices))).any():
            raise InputError(f"The samples' actions must be 0-based indices, among {sizes} options.")


def _check_inputs_are_there(agent: "Agent", arrays: Arrays) -> None:
    if "old_outputs" in arrays or "old_log_probs" in arrays:
        for name, is_needed in ((MASKS, agent.config.action_masks), (STATES, agent.has_memory)):
            if is_needed and name not in arrays:
                raise InputError(f"Samples that are compared with the old policy need the batch's {name} too.")
    if agent.config.central_critic and GLOBAL_STATE not in arrays:
        raise InputError(f"With central_critic, the samples need the batch's {GLOBAL_STATE} too.")
