"""Adapters for vector envs, which step many envs in one call.

In a vector env's info, each key `k` may have a mask `_k` of the rows that really have it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from ppo_mx.arrays import MASKS, Arrays, row_count, take
from ppo_mx.config import Config
from ppo_mx.envs.actions import combine_masks, given_masks
from ppo_mx.envs.adapters import check_result
from ppo_mx.envs.interface import Adapter, AdapterStep, EnvPlan, EpisodeEnds, read_episode_info, read_step_info
from ppo_mx.envs.make import env_name, layers
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.seeds import Stream

LEARNER_INFO_KEYS = ("learner_reward", "learner_terminated", "final_info")


class _BatchAdapter(Adapter):
    """What both adapters share: reading the batches that a vector env returns."""

    def __init__(self, env: Any, config: Config, plan: EnvPlan, resets_in_same_step: bool) -> None:
        if env.num_envs != len(plan.indices):
            raise InputError(
                f"The vector env holds {env.num_envs} envs, and this process needs {len(plan.indices)}. "
                "Give the env factory an argument num_envs, and build that many."
            )
        self.name = env_name(env)
        if plan.spaces:
            self.spaces = plan.spaces.fitted_by(env.single_observation_space, env.single_action_space)
        else:
            self.spaces = Spaces(env.single_observation_space, env.single_action_space, config)
        self._env = env
        self._count: int = env.num_envs
        self._config = config
        self._plan = plan
        self._resets_in_same_step = resets_in_same_step
        self._ask_masks = None
        if config.action_masks:
            self._ask_masks = _find_mask_method(env)

        self._observations: Arrays = {}
        """Of all envs."""
        # What the last step gave, for the envs that took it.
        self._info: dict[str, Any] = {}
        self._terminated = np.zeros(0, bool)
        self._done = np.zeros(0, bool)

    def observe(self, positions: Sequence[int]) -> Arrays:
        if len(positions) == self._count:
            return self._observations
        return take(self._observations, list(positions))

    def close(self) -> None:
        self._env.close()

    def _encode(self, observations: Any, info: dict[str, Any], needs_no_mask: np.ndarray | None = None) -> Arrays:
        """Return a batch of observations as the policy reads them, with their masks."""
        encoded = self.spaces.observations.encode_batch(observations)
        if not self._config.action_masks:
            return encoded
        codec = self.spaces.actions
        encoded[MASKS] = np.ones((row_count(encoded), sum(codec.sizes)), bool)
        asked = self._ask_masks() if self._ask_masks else None
        for row in range(row_count(encoded)):
            if needs_no_mask is not None and needs_no_mask[row]:
                continue
            observation = None
            if isinstance(observations, dict):
                observation = _row_of(observations, row)
            masks = given_masks(observation, _row_of(info, row))
            if asked is not None:
                masks.append(_row_of(asked, row))
            encoded[MASKS][row] = combine_masks(masks, codec, self._env.single_action_space)
        return encoded

    def _read_step(self, result: Any, count: int) -> AdapterStep:
        """Read all but the observations from a step of `count` envs. `done` holds rows of this batch."""
        if len(result) != 5 or type(result[4]) is not dict:  # the quick check
            check_result(self._env, "step", result)
        _, raw_rewards, terminated, truncated, info = result
        raw_rewards = np.asarray(raw_rewards)
        if raw_rewards.shape != (count,) or raw_rewards.dtype.kind not in "fiub":
            raise InputError(
                f"{self.name}: each env's reward must be a single number, but all are {repr(raw_rewards)[:80]}."
            )
        self._info = info
        self._terminated = np.asarray(terminated, bool)
        self._done = self._terminated | np.asarray(truncated, bool)

        rewards = raw_rewards
        learner_terminated = self._terminated
        if not info.keys().isdisjoint(LEARNER_INFO_KEYS):
            rewards = np.where(np.isfinite(raw_rewards), self._info_column("learner_reward", raw_rewards), np.nan)
            learner_terminated = self._terminated | self._info_column("learner_terminated", False).astype(bool)
        infos = []
        if self._config.step_info_keys:
            infos = [read_step_info(self._info_row(row), self._config.step_info_keys) for row in range(count)]
        done = self._done.nonzero()[0].tolist()
        return AdapterStep(rewards, learner_terminated, None, infos, {}, raw_rewards, rewards, done)

    def _info_row(self, row: int) -> dict[str, Any]:
        """Return one env's info. If the env reset in this step, the top level of the info is the reset's."""
        if self._done[row] and "final_info" in self._info:
            return _row_of(self._info["final_info"], row)
        return _row_of(self._info, row)

    def _info_column(self, key: str, default: np.ndarray | bool) -> np.ndarray:
        """Return one key of each env's info, as `_info_row` would find it, or the default."""
        info = self._info
        final_info = info.get("final_info")
        values = np.asarray(default)
        if key in info:
            has_key = info.get(f"_{key}", True)
            if final_info is not None:
                has_key = has_key & ~self._done
            values = np.where(has_key, info[key], values)
        if final_info is not None and key in final_info:
            values = np.where(final_info.get(f"_{key}", True) & self._done, final_info[key], values)
        return values

    def _describe_ends(self, positions: list[int], rows: list[int], places: list[int]) -> EpisodeEnds:
        """Do the work of `episode_ends`. `rows` are these envs' in the batches of the last step."""
        ends = EpisodeEnds({}, [], [], [1] * len(rows))
        for number, row in enumerate(rows):
            if self._resets_in_same_step and self._done[row]:
                observation = self._final_observation(row)
            else:
                observation = {}
                for name in self.spaces.input_shapes:
                    observation[name] = self._observations[name][positions[number]].copy()
            ends.last_observations[places[number]] = observation
            info = {}
            if self._config.info_keys:
                info = read_episode_info(self._info_row(row), self._config.info_keys)
            ends.infos.append(info)
            ends.terminated.append(self._terminated.item(row))
        return ends

    def _final_observation(self, row: int) -> Arrays:
        if "final_obs" not in self._info:
            raise InputError(f'{self.name} resets in the same step, so it must give info["final_obs"].')
        return take(self.spaces.observations.encode([_row_of(self._info["final_obs"], row)]), 0)


class VectorAdapter(_BatchAdapter):
    """Steps any Gymnasium VectorEnv, in any autoreset mode.

    All of its envs take every step, and one seed serves them all, so it cannot be replayed. An env that is not active
    gets any legal action. An env that was cut at a cap idles in the same way, until its own episode ends.
    """

    can_replay = False

    def __init__(self, env: Any, config: Config, plan: EnvPlan) -> None:
        if config.paths:
            raise InputError("paths needs non-vector envs, since a vector env cannot pause those that are done.")
        if "autoreset_mode" not in env.metadata:
            raise InputError(f'{env_name(env)} must say how it resets, in metadata["autoreset_mode"].')
        mode = AutoresetMode(env.metadata["autoreset_mode"])
        super().__init__(env, config, plan, resets_in_same_step=mode == AutoresetMode.SAME_STEP)
        self._resets_in_next_step = mode == AutoresetMode.NEXT_STEP
        self._never_resets = mode == AutoresetMode.DISABLED
        self._single_envs = _single_envs_of(env)
        self._active: Sequence[int] = ()
        self._resetting: np.ndarray | None = None
        """A mask of the envs whose next step only resets them, if there are any."""
        self._idle: set[int] = set()
        self._to_reset: set[int] = set()
        """The envs that we must reset before their next step."""

    def reset(self, positions: Sequence[int], episodes: Sequence[int]) -> None:
        self._reset_all(self._plan.episode_seed(0, sum(episodes)))

    def _reset_all(self, seed: int | None) -> None:
        observations, info = check_result(self._env, "reset", self._env.reset(seed=seed))
        self._observations = self._encode(observations, info)
        self._resetting = None
        self._idle.clear()
        self._to_reset.clear()
        if self._plan.camera:
            self._plan.camera(self._env)

    def next_episode(self, positions: Sequence[int]) -> None:
        if self._plan.max_steps:
            self._idle.update(position for position in positions if not self._done[position])
        self._reset_where_needed()

    def _reset_where_needed(self) -> None:
        """Reset the envs that do not reset themselves, or all of them if every active one idles."""
        if self._to_reset:
            self._reset_waiting_envs()
        if self._idle and self._idle.issuperset(self._active):
            self._reset_all(seed=None)

    def _reset_waiting_envs(self) -> None:
        mask = np.zeros(self._count, bool)
        mask[list(self._to_reset)] = True
        self._to_reset.clear()
        # The env may write the reset's observations into the memory of those that we hold.
        self._observations = {name: array.copy() for name, array in self._observations.items()}
        observations, info = self._env.reset(options={"reset_mask": mask})
        for name, array in self._encode(observations, info, needs_no_mask=~mask).items():
            self._observations[name][mask] = array[mask]

    def step(self, actions: np.ndarray, positions: Sequence[int]) -> AdapterStep:
        self._active = positions
        is_partial = len(positions) < self._count
        if is_partial:
            if self._to_reset:  # An env that has played its last episode must step with the others.
                self._reset_waiting_envs()
            actions = self._with_actions_for_the_rest(actions, positions)
        result = self._env.step(self.spaces.actions.unpack_batch(actions))
        step = self._read_step(result, self._count)
        if self._plan.camera:
            self._plan.camera(self._env)
        if self._resets_in_same_step:
            self._observations = self._encode(result[0], self._info)
        else:
            self._observations = self._encode(result[0], self._info, needs_no_mask=self._done)

        done = step.done
        if self._resetting is not None or self._idle:
            self._mark_skipped(step)
        if is_partial:
            step = _rows_of_step(step, list(positions))
        self._resetting = None
        if self._resets_in_next_step and done:
            self._resetting = self._done
        if self._never_resets:
            self._to_reset.update(done)
        if self._idle:
            self._idle.difference_update(done)
        # If an episode has ended, the runner must first read its end, and then calls `next_episode`.
        if not step.done and (self._idle or self._to_reset):
            self._reset_where_needed()
        return step

    def _with_actions_for_the_rest(self, actions: np.ndarray, positions: Sequence[int]) -> np.ndarray:
        """Return actions for all envs: the given ones, and a legal one for each env that is not active."""
        codec = self.spaces.actions
        all_actions = codec.pack(codec.first_legal(self._count, self._observations.get(MASKS)))
        all_actions[list(positions)] = actions
        return all_actions

    def _mark_skipped(self, step: AdapterStep) -> None:
        """Mark the step as part of no episode in the envs that only reset or idled."""
        skipped = self._resetting
        if skipped is None:
            skipped = np.zeros(self._count, bool)
        for position in self._idle:
            skipped[position] = True
        step.skipped = skipped
        step.valid = ~skipped
        step.done = (self._done & step.valid).nonzero()[0].tolist()

    def episode_ends(self, positions: list[int], places: list[int]) -> EpisodeEnds:
        return self._describe_ends(positions, rows=positions, places=places)

    def require_attribute(self, name: str) -> None:
        if not self._single_envs or not all(self._single_envs.call("has_wrapper_attr", name)):
            raise InputError(f"set_env_attr cannot reach an attribute {name!r} of this vector env's envs.")

    def set_attribute(self, position: int, name: str, value: Any) -> None:
        values = list(self._single_envs.get_attr(name))
        values[position] = value
        self._single_envs.set_attr(name, values)
        if self._resets_in_same_step:  # Its next episode has begun with the old value.
            self._to_reset.add(position)


class PausableVectorAdapter(_BatchAdapter):
    """Steps a vector env that can step and seed some of its envs alone, so that it can be replayed.

    Such an env has `step_some`, `reset_some` and `steps_between_seeds`, and resets in the same step.
    A seed is slow, so an env gets one only now and then, and a replay can span several episodes.
    """

    releases_gil = True

    def __init__(self, env: Any, config: Config, plan: EnvPlan) -> None:
        super().__init__(env, config, plan, resets_in_same_step=True)

    def reset(self, positions: Sequence[int], episodes: Sequence[int]) -> None:
        seeds = [self._plan.episode_seed(position, episodes[position]) for position in positions]
        observations, info = self._env.reset_some(seeds, positions)
        self._store(self._encode(observations, info), positions)

    def needs_seed(self, steps_since_seed: int, is_at_cap: bool) -> bool:
        if is_at_cap:
            return True
        return self._plan.stream == Stream.TRAINING and steps_since_seed >= self._env.steps_between_seeds

    def next_episode(self, positions: Sequence[int]) -> None:
        """Do nothing, since these envs have reset themselves."""

    def step(self, actions: np.ndarray, positions: Sequence[int]) -> AdapterStep:
        result = self._env.step_some(self.spaces.actions.unpack_batch(actions), positions)
        step = self._read_step(result, len(positions))
        step.done = [positions[row] for row in step.done]
        self._store(self._encode(result[0], self._info), positions)
        return step

    def _store(self, observations: Arrays, positions: Sequence[int]) -> None:
        if len(positions) == self._count:
            self._observations = observations
            return
        for name, array in observations.items():
            if name not in self._observations:
                self._observations[name] = np.zeros((self._count, *array.shape[1:]), array.dtype)
            self._observations[name][list(positions)] = array

    def episode_ends(self, positions: list[int], places: list[int]) -> EpisodeEnds:
        return self._describe_ends(positions, rows=places, places=places)

    def require_attribute(self, name: str) -> None:
        raise InputError("set_env_attr cannot reach the games of a native vector env. Use --backend wrappers.")

    def set_attribute(self, position: int, name: str, value: Any) -> None:
        self.require_attribute(name)


def _single_envs_of(env: Any) -> Any:
    """Return the SyncVectorEnv or AsyncVectorEnv inside the wrappers, through which single envs can be reached."""
    innermost = layers(env)[0]
    if isinstance(innermost, SyncVectorEnv | AsyncVectorEnv):
        return innermost
    return None


def _find_mask_method(env: Any) -> Callable[[], Any] | None:
    """Return the outermost `action_masks` of the vector env, or else a function that calls those of its envs."""
    for layer in reversed(layers(env)):
        if hasattr(layer, "action_masks"):
            return layer.action_masks
    single_envs = _single_envs_of(env)
    if single_envs and all(single_envs.call("has_wrapper_attr", "action_masks")):
        return lambda: single_envs.call("action_masks")
    return None


def _rows_of_step(step: AdapterStep, rows: list[int]) -> AdapterStep:
    """Return the part of a step of all envs that belongs to some of them."""
    part = AdapterStep(
        rewards=step.rewards[rows],
        terminated=step.terminated[rows],
        valid=None,
        infos=[],
        last_observations={},
        raw_rewards=step.raw_rewards[rows],
        learner_rewards=step.learner_rewards[rows],
        done=[position for position in step.done if position in rows],
        skipped=step.skipped,
    )
    if step.valid is not None:
        part.valid = step.valid[rows]
    if step.infos:
        part.infos = [step.infos[row] for row in rows]
    return part


def _row_of(batch: Any, row: int) -> Any:
    """Return one env's entry of a batch, which may be a nested dict with masks."""
    if not isinstance(batch, Mapping):
        return batch[row]
    entry = {}
    for key, column in batch.items():
        if str(key).startswith("_") or not isinstance(column, np.ndarray | Mapping | list | tuple):
            continue
        if f"_{key}" in batch and not batch[f"_{key}"][row]:
            continue
        if isinstance(column, tuple):
            entry[key] = tuple(_row_of(part, row) for part in column)
        else:
            entry[key] = _row_of(column, row)
    return entry
