"""A vector env that can step and seed some of its envs alone, as Atari's can. So it can be replayed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_mx.arrays import Arrays, take
from ppo_mx.config import Config
from ppo_mx.envs.interface import EnvPlan, EpisodeResult, Restored, Steps, read_info, read_step_info
from ppo_mx.envs.replay import DID_NOT_REPEAT, Tape, too_long
from ppo_mx.envs.vector_results import VectorReader, step_info
from ppo_mx.errors import InputError
from ppo_mx.seeds import Stream


def is_pausable(env: Any) -> bool:
    """Whether it has `step_some`, `reset_some` and `steps_between_seeds`, and resets in the same step."""
    return hasattr(env, "step_some")


class NativeEnvs:
    """Each env is seeded anew now and then, and can be replayed from there."""

    def __init__(self, env: Any, config: Config, plan: EnvPlan) -> None:
        self._reader = VectorReader(env, config, plan)
        self.spaces, self.indices, self._env, self._config, self._plan = (
            self._reader.spaces,
            plan.indices,
            env,
            config,
            plan,
        )
        self._tapes = [Tape(self.spaces) for _ in plan.indices]
        self._all = range(len(plan.indices))
        self._current: Arrays = {}

    def reset(self) -> Arrays:
        for tape in self._tapes:
            tape.next_episode()
        self._seed(self._all)
        return self._observe(self._all)

    def _observe(self, positions: Sequence[int]) -> Arrays:
        return take(self._current, list(positions))

    def _seed(self, positions: Sequence[int]) -> None:
        seeds = [self._plan.episode_seed(self.indices[at], self._tapes[at].episode) for at in positions]
        for position in positions:
            self._tapes[position].mark_seeded()
        self._see(self._reader.observe(*self._env.reset_some(seeds, positions)), positions)

    def _see(self, observations: Arrays, positions: Sequence[int]) -> None:
        for name, array in observations.items():
            if name not in self._current:
                self._current[name] = np.zeros((len(self._tapes), *array.shape[1:]), array.dtype)
            self._current[name][list(positions)] = array

    def set_attribute(self, name: str, value: Any) -> None:
        raise InputError("set_env_attr cannot reach the games of a native vector env. Use --backend wrappers.")

    def step(self, samples: np.ndarray, active: Sequence[int]) -> Steps:
        steps, may_be_replayed = (
            self._advance(self.spaces.actions.pack(samples), active),
            self._plan.stream == Stream.TRAINING,
        )
        due = [
            ending.env
            for ending in steps.episodes
            if ending.length == self._plan.max_steps
            or (may_be_replayed and self._tapes[ending.env].steps >= self._env.steps_between_seeds)
        ]
        if due:
            self._seed(due)
        return steps._replace(observations=self._observe(active)) if due else steps

    def _advance(self, packed: np.ndarray, active: Sequence[int]) -> Steps:
        result = self._env.step_some(self.spaces.actions.unpack_batch(packed), active)
        observations, info, keys = self._reader.observe(result[0], result[-1]), result[-1], self._config.step_info_keys
        self._see(observations, active)
        raw, rewards, terminated, learner_terminated, over = self._reader.signals(result, len(active))
        infos = [read_step_info(step_info(info, row, over[row]), keys) for row in range(len(over))] if keys else []
        lasts, endings = {}, []
        for row, (reward, learner_reward) in enumerate(zip(raw.tolist(), rewards.tolist(), strict=True)):
            tape = self._tapes[active[row]]
            tape.record(packed[row], reward, learner_reward)
            if over[row] or tape.length == self._plan.max_steps:
                lasts[row] = self._reader.final_observation(info, row) if over[row] else take(observations, row)
                values = read_info(step_info(info, row, over[row]), self._config.info_keys)
                endings.append(EpisodeResult(active[row], tape.score, tape.length, not terminated[row], values))
                tape.next_episode()
        return Steps(observations, rewards, learner_terminated, None, lasts, endings, infos)

    def state(self) -> list[dict[str, Any]]:
        observations = self._observe(self._all)
        return [tape.state(take(observations, row)) | {"env_state": []} for row, tape in enumerate(self._tapes)]

    def restore(self, states: list[dict[str, Any]]) -> Restored:
        reasons: list[str | None] = ["the checkpoint does not hold the games' actions"] * len(states)
        if all("seeded_episode" in state for state in states):
            reasons = self._replay(states)
        if fresh := [position for position, reason in enumerate(reasons) if reason]:
            for position in fresh:
                self._tapes[position].episode = states[position]["episode"]
                self._tapes[position].next_episode()
            self._seed(fresh)
        return Restored(self._observe(self._all), [tape.length for tape in self._tapes], reasons)

    def _replay(self, states: list[dict[str, Any]]) -> list[str | None]:
        for tape, state in zip(self._tapes, states, strict=True):
            tape.episode = state["seeded_episode"]
        tapes = {position: state["actions"] for position, state in enumerate(states) if state["actions"] is not None}
        self._seed(self._all)
        for time in range(max(map(len, tapes.values()), default=0)):
            active = [position for position, actions in tapes.items() if time < len(actions)]
            self._advance(np.array([tapes[position][time] for position in active]), active)
        reached = [self._tapes[at].has_reached(state, take(self._current, at)) for at, state in enumerate(states)]
        return [too_long() if at not in tapes else None if ok else DID_NOT_REPEAT for at, ok in enumerate(reached)]

    def close(self) -> None:
        self._env.close()
