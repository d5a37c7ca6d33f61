"""What the collector and the evaluator ask of a set of envs, wherever those run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppo_mx.arrays import Arrays
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.seeds import Stream, integer_seed


class Ending(NamedTuple):
    """An episode that has ended."""

    row: int  # among the envs that were stepped
    observation: Arrays  # its last one
    score: float  # the sum of its raw rewards
    length: int
    capped: bool  # a time limit cut it short
    info: dict[str, float | None]  # by `info_keys`


class Steps(NamedTuple):
    """One step of some envs. An episode that ends is followed by a reset in the same step."""

    observations: Arrays  # what the policy sees next, masks included
    rewards: np.ndarray  # for the learner; NaN where the raw reward is not finite
    terminated: np.ndarray  # for the learner, to whom a lost life may be an end
    endings: list[Ending]
    infos: list[Arrays]  # for each row, those of `step_info_keys` that it has; empty without such keys


class Restored(NamedTuple):
    observations: Arrays
    lengths: list[int]  # of the episodes so far
    reasons: list[str | None]  # why an env had to begin a fresh episode


@dataclass(frozen=True)
class EnvPlan:
    """Which of a run's envs to make, and how they are seeded and cut."""

    indices: range
    seed: int
    stream: Stream
    max_steps: int | None = None
    threads: int = 1
    env_state: Sequence[Any] = ()
    """What the env and its wrappers keep between episodes, to begin with."""

    def episode_seed(self, index: int, episode: int) -> int:
        return integer_seed(self.seed, self.stream, index, episode)


class Envs(Protocol):
    spaces: Spaces
    indices: range

    def reset(self) -> Arrays:
        """Begin a new episode in every env."""

    def step(self, samples: np.ndarray, active: Sequence[int]) -> Steps:
        """Step the envs at the `active` positions, with one of the policy's squashed samples for each of those."""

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
