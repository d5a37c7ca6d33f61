"""The two interfaces of this package.

`Envs` is what the collector and an evaluation step. `Adapter` is what an `EnvRunner` asks of each type of env.

An env's *position* is its place among those that are stepped together, and its *index* its place in the whole run.
A *row* is one actor: an env, or one agent of a multi-agent env.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppo_mx.arrays import Arrays
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.seeds import Stream, integer_seed


@dataclass(frozen=True)
class EnvPlan:
    """Which of a run's envs to make, and how their episodes are seeded and capped."""

    indices: range
    seed: int
    stream: Stream
    max_steps: int | None = None
    threads: int = 1
    spaces: Spaces | None = None
    """The agent's spaces. The envs must fit them, and their parts are matched by name."""
    env_state: Sequence[Any] = ()
    """What the env and its wrappers keep between episodes, to begin with."""
    prefers_vector: bool = False
    """Whether a factory that can build either type is asked for a vector env."""
    is_new_run: bool = False
    episodes_in_a_row: int | None = None
    """Play this many episodes as a user would: seed only the first, and do not reset after the last."""
    camera: Callable[[Any], None] | None = None
    """It is called with the env after each of its steps and resets."""

    def episode_seed(self, position: int, episode: int) -> int:
        """Return the seed of one episode of one env."""
        return integer_seed(self.seed, self.stream, self.indices[position], episode)


class EpisodeResult(NamedTuple):
    """An episode that has ended."""

    env: int  # its env's position
    score: float  # the sum of its raw rewards; with several agents, the mean of their sums
    length: int
    capped: bool  # a time limit ended it: the env's own, or the plan's `max_steps`
    cut: bool  # `max_steps` ended it before the env did, so its score is partial
    info: dict[str, float | None]  # by `info_keys`


class Steps(NamedTuple):
    """One step of some envs, with an entry for each of their rows."""

    observations: Arrays  # what the policy sees next, masks included; the next step may overwrite them
    rewards: np.ndarray  # for the learner; not finite where the raw reward is not
    terminated: np.ndarray  # for the learner, to whom a lost life may be an end
    valid: np.ndarray | None  # false for a row that did not act; None if all did
    last_observations: dict[int, Arrays]  # by row, for each actor whose episode ended
    episodes: list[EpisodeResult]
    infos: list[Arrays]  # for each row, those of `step_info_keys` that it has; empty without such keys


class Restored(NamedTuple):
    """Where the envs stand after a restore."""

    observations: Arrays
    times: list[int]  # for each row, the steps since its episode began
    reasons: list[str | None]  # for each env, why it had to begin a fresh episode


class Envs(Protocol):
    """A set of envs, in this process or in env workers. When an episode ends, the next one begins at once."""

    spaces: Spaces
    indices: range
    releases_gil: bool
    """Whether other threads can work while these envs step."""

    def reset(self) -> Arrays:
        """Begin a new episode in every env, and return the observations."""

    def step(self, samples: np.ndarray, active: Sequence[int]) -> Steps:
        """Step the envs at the `active` positions, with one of the policy's squashed samples for each of their rows."""

    def set_attribute(self, name: str, value: Any) -> None:
        """Set an attribute in each env, as its next episode begins."""

    def state(self) -> list[dict[str, Any]]:
        """Return what `restore` needs, for each env."""

    def restore(self, states: list[dict[str, Any]]) -> Restored:
        """Bring each env back to its saved state, or begin a fresh episode where that is not possible."""

    def close(self) -> None:
        """Close the envs."""


@dataclass(slots=True)
class AdapterStep:
    """What an adapter reports of one step."""

    # For each row of the envs that were stepped, as in `Steps`:
    rewards: np.ndarray
    terminated: np.ndarray
    valid: np.ndarray | None
    infos: list[Arrays]
    last_observations: dict[int, Arrays]  # only of agents that have left a multi-agent env

    # For each of those envs:
    raw_rewards: np.ndarray  # summed over its agents
    learner_rewards: np.ndarray  # likewise

    done: list[int]  # the positions of the envs that ended their own episodes
    skipped: np.ndarray | None = None  # over all positions, true where the step lay between two episodes


@dataclass(slots=True)
class EpisodeEnds:
    """What an adapter reports of the episodes that ended in its last step."""

    last_observations: dict[int, Arrays]  # by row of that step, less those that `AdapterStep` has

    # For each episode:
    terminated: list[bool]
    infos: list[dict[str, float | None]]  # by `info_keys`
    agent_counts: list[int]  # of those that took part


class Adapter(ABC):
    """Resets and steps envs of one type. It knows nothing of returns, lengths, caps or replays."""

    name: str
    spaces: Spaces
    can_replay = True
    """Whether each env can be seeded and stepped alone."""
    releases_gil = False

    @abstractmethod
    def reset(self, positions: Sequence[int], episodes: Sequence[int]) -> None:
        """Begin a seeded episode in each of these envs. `episodes` holds the episode's number for every position."""

    @abstractmethod
    def next_episode(self, positions: Sequence[int]) -> None:
        """Go on to the next episode without a seed. The last step has ended these envs' episodes, or a cap has."""

    def needs_seed(self, steps_since_seed: int, is_at_cap: bool) -> bool:
        """Return whether an env whose episode has ended goes on with `reset`, and not with `next_episode`."""
        return False

    @abstractmethod
    def step(self, actions: np.ndarray, positions: Sequence[int]) -> AdapterStep:
        """Step these envs, with one packed action for each of their rows."""

    @abstractmethod
    def observe(self, positions: Sequence[int]) -> Arrays:
        """Return the encoded observations and masks of these envs' rows."""

    @abstractmethod
    def episode_ends(self, positions: list[int], places: list[int]) -> EpisodeEnds:
        """Describe the last step as the end of these envs' episodes. `places` index the envs that took it."""

    @abstractmethod
    def require_attribute(self, name: str) -> None:
        """Raise an InputError unless the envs have an attribute of this name that can be set."""

    @abstractmethod
    def set_attribute(self, position: int, name: str, value: Any) -> None:
        """Set an attribute of one env, between two of its episodes."""

    def env_state(self, position: int) -> list[Any]:
        """Return the `state_dict()`s of the env and its wrappers, from just before its episode began."""
        return []

    def load_env_state(self, position: int, states: Sequence[Any]) -> None:  # noqa: B027
        """Load what `env_state` returned."""

    @abstractmethod
    def close(self) -> None:
        """Close the envs."""


def read_step_info(info: Mapping[str, Any], keys: Sequence[str]) -> Arrays:
    """Return copies of the `step_info_keys` that the info has."""
    arrays = {}
    for key in keys:
        if info.get(key) is None:
            continue
        arrays[key] = np.array(info[key])
        if arrays[key].dtype.kind not in "fiub":
            raise InputError(f"step_info_keys takes numbers or arrays, but info[{key!r}] is {repr(info[key])[:80]}.")
    return arrays


def read_episode_info(info: Mapping[str, Any], keys: Sequence[str]) -> dict[str, float | None]:
    """Return the number under each of the `info_keys`, or None where it is missing or not finite."""
    numbers: dict[str, float | None] = {}
    for key in keys:
        numbers[key] = None
        if info.get(key) is None:
            continue
        array = np.asarray(info[key])
        if array.size != 1 or array.dtype.kind not in "fiub":
            raise InputError(f"info_keys takes numbers, but info[{key!r}] is {repr(info[key])[:80]}.")
        if np.isfinite(array).all():
            numbers[key] = float(array.item())
    return numbers
