"""Playing episodes on envs of any type: their returns, lengths and caps, their seeds, and their replay on a resume."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_mx.arrays import Arrays, split_rows, take
from ppo_mx.envs.interface import Adapter, AdapterStep, EnvPlan, EpisodeEnds, EpisodeResult, Restored, Steps
from ppo_mx.envs.observations import ObservationError
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, RunError

MAX_REPLAY_STEPS = 120_000  # above the longest Atari game
MIN_LOG_ROOM = 256  # the steps after which an action log is compacted, at the least
Selection = np.ndarray | None
"""The positions of the envs that took a step. None stands for all, which then need no slow indexing."""


class EpisodeTracker:
    """The current episode of each env: its number, return and length, and the attributes that wait for the next."""

    def __init__(self, count: int, max_steps: int | None) -> None:
        self.max_steps = max_steps
        self.episodes = [-1] * count
        self.returns = np.zeros(count)
        self.lengths = np.zeros(count, int)
        self._ones = np.ones(count, int)  # NumPy adds this faster than the number 1.
        # These dicts are replaced and never changed, so a saved state can share them.
        self.attributes: list[dict[str, Any]] = [{}] * count
        self.pending_attributes: list[dict[str, Any]] = [{}] * count

    def record(self, step: AdapterStep, selection: Selection) -> list[int]:
        """Count a step. Return the positions of the envs whose episodes it ended, or took to the cap."""
        if selection is None:
            self.returns += step.raw_rewards
            self.lengths += self._ones
        else:
            self.returns[selection] += step.raw_rewards
            self.lengths[selection] += 1
        if step.skipped is not None:
            self.returns[step.skipped] = 0.0
            self.lengths[step.skipped] = 0
        if self.max_steps is None:
            return step.done
        at_cap = (self.lengths == self.max_steps).nonzero()[0].tolist()
        return sorted({*step.done, *at_cap})

    def finish(self, positions: list[int], ends: EpisodeEnds, done: list[int]) -> list[EpisodeResult]:
        """Return the results of these envs' episodes, and start to count the next. Those not `done` met the cap."""
        results = []
        for number, position in enumerate(positions):
            score = self.returns.item(position) / ends.agent_counts[number]
            capped = not ends.terminated[number]
            cut = self.max_steps is not None and position not in done
            results.append(EpisodeResult(position, score, self.lengths.item(position), capped, cut, ends.infos[number]))
            self.begin(position, self.episodes[position] + 1)
        return results

    def begin(self, position: int, episode: int) -> None:
        """Start to count the episode of this number."""
        self.episodes[position] = episode
        self.returns[position] = 0.0
        self.lengths[position] = 0

    def request_attribute(self, name: str, value: Any) -> None:
        """Note an attribute that each env gets when its next episode begins."""
        self.pending_attributes = [pending | {name: value} for pending in self.pending_attributes]

    def take_pending_attributes(self, position: int) -> dict[str, Any]:
        """Return the attributes that wait for this env, and note them as set."""
        pending = self.pending_attributes[position]
        self.attributes[position] = self.attributes[position] | pending
        self.pending_attributes[position] = {}
        return pending


class ActionLog:
    """Each env's packed actions since it was last seeded.

    Envs lose their state in a pickle, some of them silently. A replay of the seed and the actions rebuilds that state
    in any deterministic env. Nothing in the log is ever overwritten, so a saved state can hold views of it.
    """

    def __init__(self, count: int, spaces: Spaces) -> None:
        example = spaces.actions.pack(spaces.actions.first_legal(spaces.rows_per_env, None))
        self._has_agents = bool(spaces.agents)
        if self._has_agents:
            example = example[None]  # One entry holds the actions of all of an env's agents.
        # Each env has a section of this array, and its actions lie from its start to its end.
        self._actions = np.empty_like(example[:0])
        self._starts = np.zeros(count, int)
        self._ends = np.zeros(count, int)
        self._ones = np.ones(count, int)
        self._room = 0
        self.seeded_episodes = [-1] * count
        self.learner_rewards = np.zeros(count)
        """Their sum since the seed, by which a replay is checked."""

    def restart(self, position: int, episode: int) -> None:
        """Forget an env's actions, as it is seeded for this episode."""
        self._starts[position] = self._ends[position]
        self.seeded_episodes[position] = episode
        self.learner_rewards[position] = 0.0

    def append(self, actions: np.ndarray, learner_rewards: np.ndarray, selection: Selection) -> None:
        """Store one step of the selected envs."""
        if self._room == 0:
            self._make_room()
        self._room -= 1
        if self._has_agents:
            actions = actions.reshape(-1, *self._actions.shape[1:])
        if selection is None:
            self._actions[self._ends] = actions
            self._ends += self._ones
            self.learner_rewards += learner_rewards
        else:
            self._actions[self._ends[selection]] = actions
            self._ends[selection] += 1
            self.learner_rewards[selection] += learner_rewards

    def length(self, position: int) -> int:
        """Return the env's steps since it was seeded."""
        return self._ends.item(position) - self._starts.item(position)

    def actions(self, position: int) -> np.ndarray | None:
        """Return the env's actions since it was seeded, or None if they are too many to replay."""
        start = self._starts.item(position)
        end = self._ends.item(position)
        if end - start > MAX_REPLAY_STEPS:
            return None
        return self._actions[start:end]

    def _make_room(self) -> None:
        """Move the actions that can still be replayed into a new array, with free entries after each env's."""
        lengths = self._ends - self._starts
        kept_lengths = np.where(lengths <= MAX_REPLAY_STEPS, lengths, 0)
        self._room = max(int(kept_lengths.mean()), MIN_LOG_ROOM)
        ends = np.cumsum(kept_lengths + self._room) - self._room
        moved = np.empty((ends[-1] + self._room, *self._actions.shape[1:]), self._actions.dtype)
        for position in np.flatnonzero(kept_lengths).tolist():
            moved[ends[position] - lengths[position] : ends[position]] = self.actions(position)
        self._actions = moved
        self._starts = ends - lengths
        self._ends = ends


class EnvRunner:
    """The `Envs` of this process. An adapter resets and steps them, and the runner decides when."""

    def __init__(self, adapter: Adapter, plan: EnvPlan) -> None:
        self.spaces = adapter.spaces
        self.indices = plan.indices
        self.releases_gil = adapter.releases_gil
        self._adapter = adapter
        self._plan = plan
        self._count = len(plan.indices)
        self._all = range(self._count)
        self._tracker = EpisodeTracker(self._count, plan.max_steps)
        self._log = ActionLog(self._count, self.spaces)
        for position in self._all:
            adapter.load_env_state(position, plan.env_state)

    def reset(self) -> Arrays:
        """Begin a new episode in every env, and return the observations."""
        try:
            for position in self._all:
                self._begin_episode(position, self._tracker.episodes[position] + 1)
            self._reset_with_seeds(self._all)
            return self._adapter.observe(self._all)
        except (ObservationError, SystemExit) as error:
            raise self._with_env_name(error) from None

    def step(self, samples: np.ndarray, active: Sequence[int]) -> Steps:
        """Step the envs at the `active` positions, and begin the next episode in each whose episode ends."""
        try:
            step, results = self._advance(self.spaces.actions.pack(samples), active)
            if results:
                self._go_on_after(results)
            observations = self._adapter.observe(active)
        except (ObservationError, SystemExit) as error:
            raise self._with_env_name(error) from None
        return Steps(
            observations, step.rewards, step.terminated, step.valid, step.last_observations, results, step.infos
        )

    def _advance(self, actions: np.ndarray, active: Sequence[int]) -> tuple[AdapterStep, list[EpisodeResult]]:
        """Take one step and count it. Return it, with all last observations, and the episodes that it ended."""
        selection = None
        if len(active) < self._count:
            selection = np.array(active)
        step = self._adapter.step(actions, active)
        if self._adapter.can_replay:
            self._log.append(actions, step.learner_rewards, selection)
        ended = self._tracker.record(step, selection)
        if not ended:
            return step, []

        places = ended
        if selection is not None:
            places = [active.index(position) for position in ended]
        ends = self._adapter.episode_ends(ended, places)
        step.last_observations.update(ends.last_observations)
        results = self._tracker.finish(ended, ends, step.done)
        for position in ended:
            if self._tracker.pending_attributes[position]:
                self._set_pending_attributes(position)
        return step, results

    def _begin_episode(self, position: int, episode: int) -> None:
        self._tracker.begin(position, episode)
        self._set_pending_attributes(position)

    def _set_pending_attributes(self, position: int) -> None:
        for name, value in self._tracker.take_pending_attributes(position).items():
            self._adapter.set_attribute(position, name, copy.deepcopy(value))

    def _go_on_after(self, results: list[EpisodeResult]) -> None:
        """Take each env whose episode has ended to its next one, with a seed or without."""
        plan = self._plan
        if plan.episodes_in_a_row:
            results = [result for result in results if self._tracker.episodes[result.env] != plan.episodes_in_a_row]
        if not results:
            return
        if not self._adapter.can_replay:  # Seeds serve only to replay.
            self._adapter.next_episode([result.env for result in results])
            return
        seeded = []
        unseeded = []
        for result in results:
            is_at_cap = result.length == plan.max_steps
            if self._adapter.needs_seed(self._log.length(result.env), is_at_cap):
                seeded.append(result.env)
            else:
                unseeded.append(result.env)
        if seeded:
            self._reset_with_seeds(seeded)
        if unseeded:
            self._adapter.next_episode(unseeded)

    def _reset_with_seeds(self, positions: Sequence[int]) -> None:
        for position in positions:
            self._log.restart(position, self._tracker.episodes[position])
        self._adapter.reset(positions, self._tracker.episodes)

    def _with_env_name(self, error: ObservationError | SystemExit) -> Exception:
        """Return the error to raise in this one's place."""
        if isinstance(error, ObservationError):
            return InputError(f"{self._adapter.name}: {error}.")
        if error.code is None:
            return RunError(f"{self._adapter.name} called sys.exit().")
        return RunError(f"{self._adapter.name} called sys.exit({error.code!r}).")

    def set_attribute(self, name: str, value: Any) -> None:
        """Set an attribute in each env, as its next episode begins."""
        self._adapter.require_attribute(name)
        self._tracker.request_attribute(name, value)

    def state(self) -> list[dict[str, Any]]:
        """Return what `restore` needs, for each env."""
        tracker = self._tracker
        states = [
            {
                "episode": tracker.episodes[position],
                "attributes": tracker.attributes[position],
                "next_attributes": tracker.pending_attributes[position],
                "env_state": self._adapter.env_state(position),
            }
            for position in self._all
        ]
        if self._adapter.can_replay:
            for position, observation in enumerate(self._observation_of_each_env()):
                state = states[position]
                state["seeded_episode"] = self._log.seeded_episodes[position]
                state["actions"] = self._log.actions(position)
                state["observation"] = observation
                state["score"] = tracker.returns.item(position)
                state["learner_rewards"] = self._log.learner_rewards.item(position)
        return states

    def _observation_of_each_env(self) -> list[Arrays]:
        """Return a copy of each env's observation. That of a multi-agent env has a row for each agent."""
        observations = {name: array.copy() for name, array in self._adapter.observe(self._all).items()}
        if self.spaces.agents:
            for name, array in observations.items():
                observations[name] = array.reshape(self._count, -1, *array.shape[1:])
        return split_rows(observations)

    def restore(self, states: list[dict[str, Any]]) -> Restored:
        """Replay each env to its saved state. Begin a fresh episode in those that do not get there."""
        try:
            reasons = [self._why_no_replay(state) for state in states]
            replayed = {position: states[position] for position in self._all if not reasons[position]}
            times = self._replay(replayed)
            for position in self._missed_states(replayed):
                reasons[position] = "the env did not repeat itself from the same seed and actions"

            fresh = [position for position in self._all if reasons[position]]
            for position in fresh:
                self._load(position, states[position])
            self._tracker.pending_attributes = [state["next_attributes"] for state in states]
            for position in fresh:
                self._begin_episode(position, states[position]["episode"] + 1)
                times[position] = 0
            if fresh:
                self._reset_with_seeds(fresh)
            return Restored(self._adapter.observe(self._all), times.ravel().tolist(), reasons)
        except (ObservationError, SystemExit) as error:
            raise self._with_env_name(error) from None

    def _why_no_replay(self, state: dict[str, Any]) -> str | None:
        if not self._adapter.can_replay:
            return "a vector env cannot be replayed"
        if "actions" not in state:  # `state` leaves them out for a vector env, and a resume may switch to plain envs.
            return "the checkpoint does not hold the envs' actions"
        if state["actions"] is None:
            return f"an episode of over {MAX_REPLAY_STEPS:,} steps is too long to replay"
        return None

    def _load(self, position: int, state: dict[str, Any]) -> None:
        """Give an env the attributes and the state that it had before its saved episode began."""
        self._tracker.pending_attributes[position] = state["attributes"]
        self._set_pending_attributes(position)
        self._adapter.load_env_state(position, state["env_state"])

    def _replay(self, states: dict[int, dict[str, Any]]) -> np.ndarray:
        """Seed these envs and take their saved actions. Return each row's steps in its episode, as (envs, agents)."""
        times = np.zeros((self._count, self.spaces.rows_per_env), int)
        if not states:
            return times
        for position, state in states.items():
            self._load(position, state)
            self._begin_episode(position, state["seeded_episode"])
        self._reset_with_seeds(list(states))

        for time in range(max(len(state["actions"]) for state in states.values())):
            # An env that has ended its saved episode has gone astray, and stops there.
            active = [
                position
                for position, state in states.items()
                if time < len(state["actions"]) and self._tracker.episodes[position] <= state["episode"]
            ]
            if not active:
                break
            actions = np.array([states[position]["actions"][time] for position in active])
            if self.spaces.agents:
                actions = np.concatenate(actions)
            step, _ = self._advance(actions, active)
            row_times = times[active].ravel()
            if step.valid is None:
                row_times += 1
            else:
                row_times += step.valid
            row_times[list(step.last_observations)] = 0
            times[active] = row_times.reshape(len(active), -1)
        return times

    def _missed_states(self, states: dict[int, dict[str, Any]]) -> list[int]:
        """Return the positions of the replayed envs that do not stand where the saved ones stood."""
        missed = []
        for position, state in states.items():
            observation = self._adapter.observe([position])
            if not self.spaces.agents:
                observation = take(observation, 0)
            is_same = (
                self._tracker.episodes[position] == state["episode"]
                and self._tracker.returns[position] == state["score"]
                # A saved None means that the checkpoint did not record them.
                and state["learner_rewards"] in (self._log.learner_rewards[position], None)
                and all(np.array_equal(array, state["observation"].get(name)) for name, array in observation.items())
            )
            if not is_same:
                missed.append(position)
        return missed

    def close(self) -> None:
        """Close the envs."""
        self._adapter.close()
