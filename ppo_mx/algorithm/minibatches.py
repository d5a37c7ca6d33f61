"""From the samples that `learner.fit` is given to minibatches.

With memory, whole sequences are shuffled and not single steps. Without it, each row is a sequence of its own.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ppo_mx.arrays import (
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
)
from ppo_mx.config import Config
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel.ranks import ALONE, Ranks

if TYPE_CHECKING:  # It imports MXNet.
    from ppo_mx.algorithm.agent import Agent

COMPUTED = ("outputs", "values", "log_probs", "entropy", "kl")
"""The fields of a loss's data that come from the network, so that samples cannot have them."""
SINGLE_NUMBERS = ("advantages", "value_targets", "old_values", "old_log_probs", "rewards", SEQUENCE_STARTS)
PADDING = -1
"""Fills a sequence after its last row."""


def minibatches(
    sequences: np.ndarray, epochs: int, size: int, count: int | None, rng: np.random.Generator, ranks: Ranks = ALONE
) -> Iterator[tuple[np.ndarray, int]]:
    """Yield this rank's rows of each minibatch, which may be none, and the minibatch's size over all ranks.

    An epoch has `count` minibatches, or else the fewest that hold at most `size` rows each.
    """
    length = sequences.shape[1]
    counts_by_rank = ranks.gather(len(sequences))
    total = sum(counts_by_rank)
    if count is None:
        count = math.ceil(total / max(size // length, 1))
    count = min(count, total)

    if count == 1:  # Its order does not matter, and the runtime need not gather the same rows again.
        rows = rows_in(sequences)
        yield from itertools.repeat((rows, int(ranks.sum(len(rows)))), epochs)
        return

    # Dealt like cards, on from where the rank before stopped, so that no minibatch gets every rank's spare one.
    dealt_to = (sum(counts_by_rank[: ranks.index]) + np.arange(len(sequences))) % count
    ends = np.cumsum(np.bincount(dealt_to, minlength=count)).tolist()
    for _ in range(epochs):
        shuffled = sequences[rng.permutation(len(sequences))]
        epoch = [rows_in(shuffled[start:end]) for start, end in itertools.pairwise([0, *ends])]
        sizes = ranks.sum([len(rows) for rows in epoch]).astype(int).tolist()
        yield from zip(epoch, sizes, strict=True)


def rows_in(sequences: np.ndarray) -> np.ndarray:
    """Return the rows of (S, length) sequences, one sequence after another."""
    if sequences.shape[1] == 1:
        return sequences.ravel()
    return sequences[sequences != PADDING]


def standardize(advantages: np.ndarray, ranks: Ranks = ALONE) -> np.ndarray:
    """Return the advantages with mean 0 and deviation 1. A lone sample is kept, as it would otherwise teach nothing."""
    exact = np.asarray(advantages, np.float64)
    count, total, squares = ranks.sum([len(exact), np.add.reduce(exact), exact.dot(exact)]).tolist()  # one exchange
    if count == 1:
        return advantages
    mean = total / count
    deviation = math.sqrt(max(squares / count - mean**2, 0))
    return (exact - mean) / (deviation + 1e-8)


def sequence_length(config: Config) -> int:
    """Return the `sequence_length` setting, shortened to fit in a rollout and in a minibatch."""
    if config.paths:
        length = min(config.sequence_length, config.max_path_length)
    else:
        length = min(config.sequence_length, config.horizon)
    if config.num_minibatches:
        return length
    return min(length, config.minibatch_size)


def sequence_fields(times: np.ndarray, length: int, step: int) -> Arrays:
    """Cut each row of a rollout into sequences of `length` steps. `step` keeps those of different rollouts apart."""
    time, row = np.indices(times.shape)
    sequence = step + time // length * times.shape[1] + row
    return {SEQUENCE_STARTS: times == 0, SEQUENCE_POSITIONS: sequence * length + time % length}


def find_sequences(positions: np.ndarray, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (S, length) rows of each sequence, and a mask of the rows that take their state from `states`."""
    order = np.argsort(positions, kind="stable")
    gaps = np.diff(positions[order], prepend=-1)
    begins = np.diff(positions[order] // length, prepend=-1) != 0
    begins |= gaps == 0  # A row that was picked twice.
    starts = starts.astype(bool)
    starts[order] |= begins | (gaps != 1)

    numbers = np.cumsum(begins) - 1
    offsets = np.arange(len(order)) - np.flatnonzero(begins)[numbers]
    sequences = np.full((begins.sum(), length), PADDING)
    sequences[numbers, offsets] = order
    return sequences, starts


def prepare_samples(agent: "Agent", samples: Any) -> tuple[Arrays, np.ndarray]:
    """Return the samples as checked and normalised arrays, and the (S, length) rows of their sequences."""
    arrays = _read_samples(agent, samples)
    count = row_count(arrays)
    _check_samples(agent, arrays, count)
    if agent.config.central_critic:
        arrays |= agent.normalize({GLOBAL_STATE: arrays[GLOBAL_STATE]})
    if not agent.has_memory:
        return arrays, np.arange(count)[:, None]

    arrays.setdefault(STATES, np.zeros((count, *agent.model.input_shapes[STATES]), np.float32))
    positions = arrays.pop(SEQUENCE_POSITIONS, np.arange(count))
    starts = arrays.get(SEQUENCE_STARTS, np.ones(count))
    sequences, starts = find_sequences(positions, starts, sequence_length(agent.config))
    arrays[SEQUENCE_STARTS] = starts
    return arrays, sequences


def _read_samples(agent: "Agent", samples: Any) -> Arrays:
    """Return the samples as flat arrays. The observations come first, and are normalised."""
    if not isinstance(samples, Mapping) or OBSERVATIONS not in samples:
        raise InputError('learner.fit takes the batch, or a dict of arrays that has "observations".')
    arrays = {}
    for name in dict.fromkeys([OBSERVATIONS, *samples]):
        if name in COMPUTED or not str(name).isidentifier():
            raise InputError(
                f"The samples cannot have an entry {name!r}. Use a Python name other than {', '.join(COMPUTED)}."
            )
        if is_observation(name):
            parts, leading = agent.spaces.observations.read(samples[name])
            if len(leading) != 1:
                raise InputError(f"The samples' {name} must have one leading axis, B, but they have {leading}.")
            for key, part in agent.normalize(parts).items():
                arrays[name + key.removeprefix(OBSERVATIONS)] = part
        else:
            arrays[name] = np.asarray(samples[name])
    if "actions" in arrays and arrays["actions"].ndim == 1:
        arrays["actions"] = arrays["actions"][:, None]
    return arrays


def _check_samples(agent: "Agent", arrays: Arrays, count: int) -> None:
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
        if ((choices < 0) | (choices >= sizes) | (choices % 1 != 0)).any():
            raise InputError(f"The samples' actions must count each choice from 0, among {sizes} options.")

    if "old_outputs" in arrays or "old_log_probs" in arrays:
        for name, is_needed in ((MASKS, agent.config.action_masks), (STATES, agent.has_memory)):
            if is_needed and name not in arrays:
                raise InputError(f"Samples that are compared with the old policy need the batch's {name} too.")
    if agent.config.central_critic and GLOBAL_STATE not in arrays:
        raise InputError(f"With central_critic, the samples need the batch's {GLOBAL_STATE} too.")
