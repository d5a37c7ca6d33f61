"""What the collector and the evaluator ask of a set of envs, wherever those run."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppo_mx.arrays import Arrays, concatenate
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.seeds import Stream, integer_seed


class EpisodeResult(NamedTuple):
    """An episode that has ended."""

    env: int  # its env's position
    score: float  # the sum of its raw rewards; with several agents, the mean of their sums
    length: int
    capped: bool  # a time limit cut it short
    info: dict[str, float | None]  # by `info_keys`


class Steps(NamedTuple):
    """One step of some envs. A row is one actor: an env, or one of its agents."""

    observations: Arrays  # what the policy sees next, masks included
    rewards: np.ndarray  # for the learner; NaN where the raw reward is not finite
    terminated: np.ndarray  # for the learner, to whom a lost life may be an end
    valid: np.ndarray | None  # false for a row that did not act; None if all did
    last_observations: dict[int, Arrays]  # by row, for each actor whose episode ended
    episodes: list[EpisodeResult]
    infos: list[Arrays]  # for each row, those of `step_info_keys` that it has; empty without such keys


class Restored(NamedTuple):
    observations: Arrays
    times: list[int]  # for each row, the steps since its episode began
    reasons: list[str | None]  # for each env, why it had to begin a fresh episode


@dataclass(frozen=True)
class EnvPlan:
    """Which of a run's envs to make, and how they are seeded and cut."""

    indices: range
    seed: int
    stream: Stream
    max_steps: int | None = None
    threads: int = 1
    spaces: Spaces | None = None
    """Those that the agent has. The envs must fit them, and their parts are matched by name."""
    env_state: Sequence[Any] = ()
    """What the env and its wrappers keep between episodes, to begin with."""
    prefers_vector: bool = False
    """Whether a factory that can build either kind is asked for a vector env."""
    is_new_run: bool = False
    episodes_in_a_row: int | None = None
    """Play this many as a user would: seed the first, and reset for no more."""
    camera: Callable[[Any], None] | None = None
    """It is called with the env after each of its steps and resets."""

    def episode_seed(self, index: int, episode: int) -> int:
        return integer_seed(self.seed, self.stream, index, episode)


class Envs(Protocol):
    spaces: Spaces
    indices: range

    def reset(self) -> Arrays:
        """Begin a new episode in every env."""

    def step(self, samples: np.ndarray, active: Sequence[int]) -> Steps:
        """Step the envs at the `active` positions, with one of the policy's squashed samples for each of their rows."""

    def set_attribute(self, name: str, value: Any) -> None:
        """In each env, as its next episode begins."""

    def state(self) -> list[dict[str, Any]]:
        """For each env, what `restore` needs."""

    def restore(self, states: list[dict[str, Any]]) -> Restored: ...

    def close(self) -> None: ...


def read_step_info(info: Mapping[str, Any], keys: Sequence[str]) -> Arrays:
    arrays = {key: np.array(info[key]) for key in keys if info.get(key) is not None}
    for key in (key for key, array in arrays.items() if array.dtype.kind not in "fiub"):
        raise InputError(f"step_info_keys takes numbers or arrays, but info[{key!r}] is {repr(info[key])[:80]}.")
    return arrays


def read_info(info: Mapping[str, Any], keys: Sequence[str]) -> dict[str, float | None]:
    values: dict[str, float | None] = {}
    for key in keys:
        array = np.asarray(np.nan if info.get(key) is None else info[key])
        if array.size != 1 or array.dtype.kind not in "fiub":
            raise InputError(f"info_keys takes numbers, but info[{key!r}] is {repr(info[key])[:80]}.")
        values[key] = float(array.item()) if np.isfinite(array).all() else None
    return values


def join_steps(parts: Sequence[Steps]) -> Steps:
    """Their rows, one after another."""
    valid = [np.ones(len(part.rewards), bool) if part.valid is None else part.valid for part in parts]
    firsts = itertools.accumulate(map(len, valid), initial=0)
    return Steps(
        concatenate([part.observations for part in parts]),
        np.concatenate([part.rewards for part in parts]),
        np.concatenate([part.terminated for part in parts]),
        np.concatenate(valid),
        {
            first + row: last
            for part, first in zip(parts, firsts, strict=False)
            for row, last in part.last_observations.items()
        },
        [ending for part in parts for ending in part.episodes],
        [info for part in parts for info in part.infos],
    )
