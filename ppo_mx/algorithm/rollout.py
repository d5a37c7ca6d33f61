"""The rollout: storing its steps, estimating its values and advantages, and flattening it into a batch.

These are functions and not methods, since any name on a `Rollout` may be a field of the user's.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ppo_mx.arrays import (
    CLOCK,
    ENV_INDICES,
    MASKS,
    OBSERVATIONS,
    Arrays,
    Batch,
    Fields,
    as_batch,
    frozen,
    is_numeric,
    row_count,
    split_rows,
    take,
    ungrouped,
)
from ppo_mx.config import Config
from ppo_mx.config.schedules import Schedule, value_at
from ppo_mx.envs.interface import Steps
from ppo_mx.errors import InputError

TARGETS = ("advantages", "value_targets")
Place = tuple[int, int]
"""A time and a row."""


class Rollout(Fields):
    """T steps of N rows, each an env or one of its agents, as NumPy arrays of the shape (T, N, ...).

    Only `rewards` may be changed. `rollout.NAME = array` adds a field, which reaches the batch and the loss.
    Rewards and values are always in the same units: the env's in a hook, and the learner's in an advantage function.
    """

    observations: Any
    """Not yet normalised. Images are (channels, height, width), and anything else is a vector."""
    next_observations: Any
    """What followed each step, before any reset."""
    actions: np.ndarray
    """(T, N, K): the 0-based index of each discrete action, and then the continuous distribution's raw sample."""
    outputs: np.ndarray
    """(T, N, P): the logits, masked, and then each parameter of the continuous distribution."""
    rewards: np.ndarray
    values: np.ndarray
    next_values: np.ndarray
    """The values of `next_observations`, and 0 where the episode terminated."""
    terminated: np.ndarray
    """True where nothing follows, so that there is no value to bootstrap from."""
    ended: np.ndarray
    """True where the episode terminated or was truncated, so that the next row belongs to another."""
    times: np.ndarray
    """Steps since the episode began."""
    valid: np.ndarray
    """False where a row took no step: it was resetting, absent, or past its last path. Nothing is learned there."""
    info: Mapping[str, np.ndarray]
    """An array for each of `step_info_keys`. It holds NaN where a step's info lacked the key."""
    action_masks: np.ndarray
    """With `action_masks`: true for each legal option."""
    global_state: np.ndarray
    """With `central_critic`, the critic's input. `next_global_state` has what followed."""
    states: np.ndarray
    """With memory, the state before each step. `next_states` has the one after it."""

    def __init__(self, horizon: int, inputs: Arrays, info_keys: Sequence[str] = (), step: int = 0) -> None:
        shape = (horizon, row_count(inputs))
        super().__init__({name: np.zeros(shape, bool) for name in ("terminated", "ended", "valid")})
        self._arrays["rewards"] = np.zeros(shape)
        self._step = step  # The run's step as the rollout began, at which schedules are read.
        self._input_names = list(inputs)
        # What followed each step whose successor is not the next time's input: at an episode's end, and at the last.
        self._successors: dict[Place, Arrays] = {}
        # Tables of objects, with None where a step's info lacked the key.
        self._infos = {key: np.full(shape, None) for key in info_keys}
        # The fields that go into the batch under their own names.
        self._added = ["rewards"]
        # The names that a user's function may not set, and those that it has set.
        self._reserved: Collection[str] = ()
        self._changed: list[str] = []

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._reserved or not str(name).isidentifier():
            raise InputError(
                f"A rollout's {name!r} cannot be set. You may change its rewards, and add fields with new names."
            )
        for key, part in ungrouped({name: value}).items():
            self._arrays[key] = _checked_field(name, np.array(part), self.valid.shape)
            self._changed.append(key)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self[name] = value


def store(rollout: Rollout, time: int, arrays: Arrays) -> None:
    """Store arrays that have an entry for every row: the policy's inputs, or its actions and outputs."""
    tables = rollout._arrays
    for name, array in arrays.items():
        if time == 0:
            tables[name] = np.zeros((len(tables["valid"]), *array.shape), array.dtype)
        tables[name][time] = array


def store_results(rollout: Rollout, time: int, rows: Any, steps: Steps) -> None:
    """Store what the envs answered. `rows` picks the rows that were stepped."""
    tables = rollout._arrays
    tables["rewards"][time, rows] = steps.rewards
    tables["terminated"][time, rows] = steps.terminated
    if steps.valid is None:
        tables["valid"][time, rows] = True
    else:
        tables["valid"][time, rows] = steps.valid
    if not steps.last_observations and not rollout._infos:
        return

    row_numbers = np.arange(tables["valid"].shape[1])[rows].tolist()
    for index, last in steps.last_observations.items():
        tables["ended"][time, row_numbers[index]] = True
        rollout._successors[time, row_numbers[index]] = last
    for index, info in enumerate(steps.infos):
        for key, value in info.items():
            rollout._infos[key][time, row_numbers[index]] = value


def finish(rollout: Rollout, length: int, next_inputs: Arrays, times: np.ndarray) -> np.ndarray:
    """Close a rollout after `length` steps. `times` counts each row's steps into its episode, as the rollout began.

    Return those counts as they are now.
    """
    frozen({name: rollout._arrays[name] for name in rollout._input_names})
    tables = take(rollout._arrays, slice(length))
    valid = tables["valid"]

    times_after = _episode_times_after(times, valid, tables["ended"])
    tables["times"] = np.vstack([times, times_after[:-1]])
    tables["rewards"] = tables["rewards"] * valid
    tables["ended"] = (tables["ended"] | tables["terminated"]) & valid
    tables["terminated"] = tables["terminated"] & valid

    last_inputs = split_rows({name: array.copy() for name, array in next_inputs.items()})
    for row in np.flatnonzero(valid[-1]).tolist():
        rollout._successors.setdefault((length - 1, row), last_inputs[row])

    rollout._arrays = tables
    rollout._infos = take(rollout._infos, slice(length))
    add_derived_fields(rollout)
    return times_after[-1]


def _episode_times_after(first_times: np.ndarray, valid: np.ndarray, ended: np.ndarray) -> np.ndarray:
    """Return how many steps into its episode each row is after each step, as (T, N). For a row that begins at 3:

    ended        0  1  0  0  1  0
    steps_taken  4  5  6  7  8  9
    at_last_end  0  5  5  5  8  8
    result       4  0  1  2  0  1
    """
    steps_taken = first_times + np.cumsum(valid, axis=0)
    at_ends = np.where(ended, steps_taken, 0)
    at_last_end = np.maximum.accumulate(at_ends, axis=0)  # The count only grows, so the largest is the latest.
    return steps_taken - at_last_end


def with_values(
    rollout: Rollout, estimate: Callable[[Arrays, np.ndarray], np.ndarray], refresh: bool = False
) -> Rollout:
    """Return a shallow copy with the values of each step and of its true successor.

    `estimate` maps inputs and times to values. If `Collector._act` gave `values`, the rollout has stored them with
    the actions, and they are kept unless `refresh` is set.
    """
    if "values" in rollout._arrays and not refresh:
        values = rollout.values.astype(np.float64)
    else:
        values = np.zeros(rollout.valid.shape)
        values[rollout.valid] = estimate(flat_inputs(rollout), flat(rollout, rollout.times))

    terminated = rollout.terminated
    # The roll wraps the first time round to the last. No valid step keeps that: there, as at an episode's end, the
    # lines below put the value of the stored successor, or 0.
    next_values = np.roll(values, -1, axis=0)
    places = sorted(place for place in rollout._successors if not terminated.item(place))
    if places:
        inputs = {}
        for name in _followed_inputs(rollout):
            inputs[name] = np.array([rollout._successors[place][name] for place in places])
        times, rows = np.transpose(places)
        next_values[times, rows] = estimate(inputs, rollout.times[times, rows] + 1)
    next_values[terminated] = 0
    return shallow_copy(rollout, {"values": values, "next_values": next_values})


def gae_targets(rollout: Rollout, config: Config) -> dict[str, np.ndarray]:
    """Return (T, N) `advantages` and `value_targets`. This is the default `advantage_function`.

    Args:
        rollout: Its rewards and values are in the learner's units, and so are the results.
        config: Supplies the current `gamma`, `gae_lambda`, `value_lambda` and `value_target`.
    """

    gamma = value_at(config.gamma, rollout._step, config.total_steps)

    def estimate(setting: Any) -> np.ndarray:
        weight = value_at(setting, rollout._step, config.total_steps)
        terminated = rollout.terminated
        return gae(rollout.rewards, rollout.values, rollout.next_values, terminated, rollout.ended, gamma, weight)

    advantages = estimate(config.gae_lambda)
    if config.value_target == "returns":
        value_errors = estimate(1.0)
    elif config.value_lambda is not None:
        value_errors = estimate(config.value_lambda)
    else:
        value_errors = advantages
    return {"advantages": advantages, "value_targets": rollout.values + value_errors}


def gae(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    ended: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """Compute generalised advantages (Schulman et al. 2016, arXiv:1506.02438). All arrays are (T, N).

    Args:
        rewards: In any units.
        values: In the same units.
        next_values: The values of the next observations, before any reset.
        terminated: True where the next value does not count.
        ended: True where an episode ended. Nothing is carried back over such a step.
        gamma: The discount factor.
        gae_lambda: With 1, advantage + value is the bootstrapped discounted return.
    """
    if isinstance(gamma, Schedule) or isinstance(gae_lambda, Schedule):
        raise InputError(
            "gae takes numbers, not schedules. "
            'Add an argument `scheduled` to your function, and pass scheduled["gamma"] and scheduled["gae_lambda"].'
        )
    shapes = {array.shape for array in (rewards, values, next_values, terminated, ended)}
    if len(shapes) != 1 or rewards.ndim != 2:
        raise InputError(f"gae takes arrays of one shape (T, N), but these have {shapes}.")
    deltas = rewards.astype(np.float64) + gamma * np.where(terminated, 0.0, next_values) - values
    carried = np.where(ended, 0.0, gamma * gae_lambda)
    advantages = deltas.copy()  # At the last time, the advantage is the TD error alone.
    for time in reversed(range(len(rewards) - 1)):
        advantages[time] = deltas[time] + carried[time] * advantages[time + 1]
    return advantages


def shallow_copy(rollout: Rollout, replacements: Arrays) -> Rollout:
    """Return a new rollout that has these arrays, and shares all others with the old one."""
    copied = copy.copy(rollout)
    copied._arrays = {**rollout._arrays, **replacements}
    return copied


def with_fields(rollout: Rollout, fields: Arrays) -> Rollout:
    """Return a shallow copy with new or changed fields, which will go into the batch."""
    changed = shallow_copy(rollout, fields)
    changed._added = list(dict.fromkeys([*rollout._added, *fields]))
    return changed


def place_fields(rollout: Rollout, first_env: int) -> Arrays:
    """Return the fields that say where in the run each step lies. `first_env` is the index of this rank's first row."""
    valid = rollout.valid
    return {
        ENV_INDICES: np.broadcast_to(first_env + np.arange(valid.shape[1]), valid.shape),
        CLOCK: rollout._step + np.cumsum(valid, axis=0) - 1,
        "times": rollout.times,
        "terminated": rollout.terminated,
        "ended": rollout.ended,
    }


def to_batch(rollout: Rollout) -> Batch:
    """Return the rollout's valid steps as a batch, with one row for each."""
    tables = {"actions": rollout.actions, "old_outputs": rollout.outputs, "old_values": rollout.values}
    for name in rollout._added:
        tables[name] = rollout._arrays[name]
    arrays = {}
    for name, table in tables.items():
        if table.ndim:
            arrays[name] = flat(rollout, table).copy()
        else:
            arrays[name] = np.full(rollout.valid.sum(), table)
    return as_batch(arrays | frozen(flat_inputs(rollout)))


def flat(rollout: Rollout, table: np.ndarray) -> np.ndarray:
    """Return the valid steps of a (T, N, ...) table as (B, ...). The frames of a full rollout are not copied."""
    valid = rollout._arrays["valid"]
    if valid.all():
        return table.reshape(valid.size, *table.shape[2:])
    return table[valid]


def flat_inputs(rollout: Rollout) -> Arrays:
    """Return what the policy acted on in each valid step: observations, and any masks and states."""
    return {name: flat(rollout, rollout._arrays[name]) for name in rollout._input_names}


# The rest makes and checks fields that only a user's functions touch.


def _checked_field(name: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a user's array as the rollout keeps it, or refuse it. `shape` is (T, N)."""
    is_ours = name == "rewards" or name in TARGETS
    if is_ours:
        rule = "is"
        fits = array.shape == shape
    else:
        rule = "begins with"
        fits = array.ndim == 0 or array.shape[:2] == shape
    if not fits or not is_numeric(array):
        raise InputError(
            f"The rollout's {name} must be numbers whose shape {rule} (T, N), here {shape}, "
            f"but they are {array.dtype} of shape {array.shape}."
        )
    if is_ours:
        return array.astype(np.float64)
    return array


def _followed_inputs(rollout: Rollout) -> list[str]:
    """Return the names of the inputs that a successor has."""
    return [name for name in rollout._input_names if name != MASKS]


def add_derived_fields(rollout: Rollout) -> None:
    """Add `info`, and `next_observations` and its like, which are made only if they are read."""
    tables = rollout._arrays
    tables["info"] = {key: _info_table(key, table, tables["valid"]) for key, table in rollout._infos.items()}
    for name in _followed_inputs(rollout):
        if f"next_{name}" not in rollout._added:
            tables[f"next_{name}"] = partial(_following, name, tables[name], rollout._successors)


def _following(name: str, table: np.ndarray, successors: Mapping[Place, Arrays]) -> np.ndarray:
    """Return an input as it was after each step, and before any reset."""
    following = np.roll(table, -1, axis=0)  # What wraps round is replaced: each valid last step has a successor.
    for place, successor in successors.items():
        following[place] = successor[name]
    return following


def successors_of(rollout: Rollout, first_env: int, name: str, samples: Arrays, rows: np.ndarray) -> np.ndarray:
    """Return the observations, or their part of that name, that followed some rows of this rollout's batch."""
    valid = rollout.valid
    if CLOCK in samples and ENV_INDICES in samples:
        envs = samples[ENV_INDICES][rows] - first_env
        counts = samples[CLOCK][rows] - rollout._step
        are_ours = np.isin(envs, range(valid.shape[1])).all()
        if are_ours and ((counts >= 0) & (counts < valid.sum(axis=0)[envs])).all():
            valid_times_first = np.argsort(~valid, axis=0, kind="stable")
            rollout[f"next_{OBSERVATIONS}"]  # Reading them makes them.
            return rollout._arrays[f"next_{name}"][valid_times_first[counts, envs], envs]
    raise InputError(
        "Only rows of this iteration's batch have next_observations. To keep them with other samples, let a "
        "rollout_hook set `rollout.next_observations = rollout.next_observations`."
    )


def _info_table(key: str, objects: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return a table of infos as numbers: NaN where a step lacked the key, and 0 where there was no step."""
    places = [place for place, value in np.ndenumerate(objects) if valid[place] and value is not None]
    shapes = {objects[place].shape for place in places}
    if len(shapes) > 1:
        raise InputError(f"info[{key!r}] must keep one shape, but it has had {' and '.join(map(str, shapes))}.")
    shape = next(iter(shapes), ())
    table = np.full(objects.shape + shape, np.nan)
    table[~valid] = 0
    for place in places:
        table[place] = objects[place]
    return table
