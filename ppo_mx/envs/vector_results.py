"""Reading what a vector env returns. Each info key `k` may have a mask `_k` of the rows that really have it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from ppo_mx.arrays import MASKS, Arrays, take
from ppo_mx.config import Config
from ppo_mx.envs import masks
from ppo_mx.envs.interface import EnvPlan
from ppo_mx.envs.layers import env_name, layers
from ppo_mx.envs.observations import NamingFaults
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError


class VectorReader:
    def __init__(self, env: Any, config: Config, plan: EnvPlan) -> None:
        if env.num_envs != len(plan.indices):
            raise InputError(
                f"The vector env holds {env.num_envs} envs, and this process needs {len(plan.indices)}. "
                "Give the env factory an argument num_envs, and build that many."
            )
        declared = env.single_observation_space, env.single_action_space
        self.spaces = plan.spaces.fitted_by(*declared) if plan.spaces else Spaces(*declared, config)
        self._env, self._name, self._has_masks = env, env_name(env), config.action_masks
        self._naming_faults, innermost = NamingFaults(self._name), layers(env)[0]
        self.singles: Any = innermost if isinstance(innermost, SyncVectorEnv | AsyncVectorEnv) else None
        """The vector env, if it is made of single envs that can be reached."""
        self._ask_masks = next(
            (layer.action_masks for layer in layers(env)[::-1] if hasattr(layer, "action_masks")), None
        )
        if (
            self._has_masks
            and not self._ask_masks
            and self.singles
            and all(innermost.call("has_wrapper_attr", "action_masks"))
        ):
            self._ask_masks = lambda: innermost.call("action_masks")

    def observe(self, observations: Any, info: dict[str, Any], idle: np.ndarray | None = None) -> Arrays:
        """The `idle` rows need no mask."""
        with self._naming_faults:
            encoded = self.spaces.observations.encode_batch(observations)
        if self._has_masks:
            count, codec = len(next(iter(encoded.values()))), self.spaces.actions
            asked = self._ask_masks() if self._ask_masks else None
            encoded[MASKS] = np.ones((count, sum(codec.sizes)), bool)
            for row in range(count) if idle is None else np.flatnonzero(~idle):
                given = masks.given_masks(
                    row_of(observations, row) if isinstance(observations, dict) else None, row_of(info, row)
                )
                given += [] if asked is None else [row_of(asked, row)]
                encoded[MASKS][row] = masks.legal_in_all(given, codec, self._env.single_action_space)
        return encoded

    def final_observation(self, info: dict[str, Any], row: int) -> Arrays:
        """With same-step autoreset."""
        if "final_obs" not in info:
            raise InputError(f'{self._name} resets in the same step, so it must give info["final_obs"].')
        with self._naming_faults:
            return take(self.spaces.observations.encode([row_of(info["final_obs"], row)]), 0)

    def signals(self, result: Any, count: int) -> tuple[np.ndarray, ...]:
        """The raw rewards, the learner's, the true terminations, the learner's, and the episodes that are over."""
        _, rewards, terminated, truncated, info = result
        rewards, terminated = np.asarray(rewards), np.asarray(terminated, bool)
        if rewards.shape != (count,) or rewards.dtype.kind not in "fiub":
            raise InputError(
                f"{self._name}: each env's reward must be a single number, but all are {repr(rewards)[:80]}."
            )
        over = terminated | np.asarray(truncated, bool)
        if info.keys().isdisjoint(("learner_reward", "learner_terminated", "final_info")):
            return rewards, rewards, terminated, terminated, over
        shown = np.where(np.isfinite(rewards), _step_values(info, "learner_reward", over, rewards), np.nan)
        lost = _step_values(info, "learner_terminated", over, terminated).astype(bool)
        return rewards, shown, terminated, terminated | lost, over


def _step_values(info: dict[str, Any], key: str, over: np.ndarray, default: np.ndarray) -> np.ndarray:
    """With same-step autoreset, the top level holds the reset's info at an episode's end."""
    final, values = info.get("final_info"), default
    if key in info:
        values = np.where(info.get(f"_{key}", True) & (True if final is None else ~over), info[key], values)
    if final is not None and key in final:
        values = np.where(final.get(f"_{key}", True) & over, final[key], values)
    return values


def step_info(info: dict[str, Any], row: int, is_over: bool) -> dict[str, Any]:
    return row_of(info.get("final_info", info) if is_over else info, row)


def row_of(batch: Any, row: int) -> Any:
    if not isinstance(batch, Mapping):
        return batch[row]
    columns = {key: part for key, part in batch.items() if isinstance(part, np.ndarray | Mapping | list | tuple)}
    return {
        key: tuple(row_of(item, row) for item in part) if isinstance(part, tuple) else row_of(part, row)
        for key, part in columns.items()
        if not str(key).startswith("_") and (f"_{key}" not in batch or batch[f"_{key}"][row])
    }
