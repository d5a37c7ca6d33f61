"""From the samples that `learner.fit` is given to the arrays that a loss reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.loss_data import COMPUTED
from ppo_mx.algorithm.minibatches import find_sequences
from ppo_mx.arrays import (
    GLOBAL_STATE,
    MASKS,
    OBSERVATIONS,
    SEQUENCE_POSITIONS,
    SEQUENCE_STARTS,
    STATES,
    Arrays,
    all_finite,
    is_observation,
    row_count,
)
from ppo_mx.errors import InputError, RunError

SINGLE_NUMBERS = ("advantages", "value_targets", "old_values", "old_log_probs", "rewards", SEQUENCE_STARTS)


def prepare_samples(agent: Agent, samples: Any, length: int | None) -> tuple[Arrays, np.ndarray]:
    """Checked and normalised arrays, and (S, length) rows: the sequences that minibatches are made of."""
    if not isinstance(samples, Mapping) or OBSERVATIONS not in samples:
        raise InputError('learner.fit takes the batch, or a dict of arrays that has "observations".')
    arrays: Arrays = {}
    for name in dict.fromkeys([OBSERVATIONS, *samples]):
        if name in COMPUTED or not str(name).isidentifier():
            raise InputError(
                f"The samples cannot have an entry {name!r}. Use a Python name other than {', '.join(COMPUTED)}."
            )
        if is_observation(name):
            rows, leading = agent.spaces.observations.read(samples[name])
            if len(leading) != 1:
                raise InputError(f"The samples' {name} must have one leading axis, B, but they have {leading}.")
            arrays |= {key.replace(OBSERVATIONS, name, 1): array for key, array in agent.normalize(rows).items()}
        else:
            arrays[name] = np.asarray(samples[name])
    count = row_count(arrays)
    if "actions" in arrays and arrays["actions"].ndim == 1:
        arrays["actions"] = arrays["actions"][:, None]
    _check(agent, arrays, count)
    if agent.config.central_critic:
        if GLOBAL_STATE not in arrays:
            raise InputError(f"With central_critic, the samples need the batch's {GLOBAL_STATE} too.")
        arrays |= agent.normalize({GLOBAL_STATE: arrays[GLOBAL_STATE]})
    if length is None:
        return arrays, np.arange(count)[:, None]
    arrays.setdefault(STATES, np.zeros((count, *agent.model.input_shapes[STATES]), np.float32))
    positions, starts = arrays.pop(SEQUENCE_POSITIONS, np.arange(count)), arrays.get(SEQUENCE_STARTS, np.ones(count))
    sequences, arrays[SEQUENCE_STARTS] = find_sequences(positions, starts, length)
    return arrays, sequences


def _check(agent: Agent, arrays: Arrays, count: int) -> None:
    distribution, actions = agent.distribution, agent.spaces.actions
    rows = dict.fromkeys(SINGLE_NUMBERS, ()) | agent.model.input_shapes
    rows |= {"actions": (actions.width,), "old_outputs": (distribution.width,), MASKS: (distribution.logit_count,)}
    for name, array in arrays.items():
        wanted = (count, *rows.get(name, array.shape[1:]))
        if array.dtype.kind not in "fiub" or (array.shape != wanted and (array.ndim or name in rows)):
            raise InputError(
                f"The samples' {name} must be numbers of shape {wanted}, not {array.dtype} of shape {array.shape}."
            )
        if array.dtype.kind == "f" and not all_finite(array):
            raise RunError(f"The samples' {name} hold a NaN or infinite number.")
    if actions.sizes and "actions" in arrays:
        choices = arrays["actions"][:, : len(actions.sizes)]
        if ((choices < 0) | (choices >= actions.sizes) | (choices % 1 != 0)).any():
            raise InputError(f"The samples' actions must count each choice from 0, among {actions.sizes} options.")
    if arrays.keys() & {"old_outputs", "old_log_probs"}:
        for name in {*[MASKS] * agent.config.action_masks, *[STATES] * agent.has_memory} - arrays.keys():
            raise InputError(f"Samples that are compared with the old policy need the batch's {name} too.")
