"""The user's `rollout_hook`. It sees the rollout of all envs once, however many workers collected it."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_mx import seeds
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.loss_data import OUR_FIELDS
from ppo_mx.algorithm.rollout import Rollout
from ppo_mx.arrays import OBSERVATIONS, STATES, Arrays, Fields, is_observation, ungrouped
from ppo_mx.config import references
from ppo_mx.config.rules import check_metric_name
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel.ranks import Ranks

TABLES = ("actions", "outputs", "values", "rewards", "terminated", "ended", "times", "valid")


def _joined(tables: list[np.ndarray]) -> np.ndarray:
    """The ranks' envs side by side. Rollouts of whole episodes differ in length."""
    if len(tables) == 1:
        return tables[0].view()
    longest = max(map(len, tables))
    return np.hstack([np.pad(table, [(0, longest - len(table))] + [(0, 0)] * (table.ndim - 1)) for table in tables])


class RolloutFields(Fields):
    """(T, N, ...) arrays. The rewards may be changed, and fields added."""

    def __init__(self, rollouts: list[Rollout], reserved: list[str]) -> None:
        arrays = {name: _joined([rollout.inputs[name] for rollout in rollouts]) for name in rollouts[0].inputs}
        arrays |= {name: _joined([getattr(rollout, name) for rollout in rollouts]) for name in TABLES}
        for array in arrays.values():
            array.flags.writeable = False
        super().__init__(arrays | {"rewards": arrays["rewards"].copy()})
        self._rollouts, self._changed = rollouts, {"rewards": None}
        self._reserved = {*reserved, *self, "next_observations", "next_states"} - {"rewards"}

    def __getitem__(self, name: str) -> Any:
        source = name.removeprefix("next_")
        if name in ("next_observations", "next_states") and name not in self.keys():  # a second copy, so on demand
            for key in (key for key in self._rollouts[0].inputs if key.partition(".")[0] == source):
                self._arrays[f"next_{key}"] = _joined([rollout.following(key) for rollout in self._rollouts])
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._reserved or not name.isidentifier():
            raise InputError(f"A rollout hook may change the rewards and add fields of new names, but not {name!r}.")
        array, shape = np.array(value), self._arrays["valid"].shape
        fits = array.shape == shape if name == "rewards" else not array.ndim or array.shape[:2] == shape
        if not fits or array.dtype.kind not in "fiub":
            raise InputError(
                f"The rollout's {name} must be numbers whose shape begins with (T, N), here {shape}, "
                f"but they are {array.dtype} of shape {array.shape}."
            )
        self._arrays[name] = array.astype(np.float64) if name == "rewards" else array
        self._changed[name] = None

    def __setattr__(self, name: str, value: Any) -> None:
        (super().__setattr__ if name.startswith("_") else self.__setitem__)(name, value)

    def _changes(self) -> list[Arrays]:
        """For each rank."""
        changed = {name: self._arrays[name] for name in self._changed}
        for name, array in changed.items():
            if not np.isfinite(array[self._arrays["valid"]] if array.ndim else array).all():
                raise RunError(f"The rollout hook left a NaN or infinite number in {name}.")
        ends = np.cumsum([rollout.valid.shape[1] for rollout in self._rollouts])
        return [
            {name: array[:length, end - width : end] if array.ndim else array for name, array in changed.items()}
            for end, (length, width) in zip(ends, (rollout.valid.shape for rollout in self._rollouts), strict=True)
        ]


def predict(agent: Agent, observations: Any, states: np.ndarray | None = None) -> Fields:
    """All of the network's outputs, with the same leading axes as the observations."""
    arrays = {name: np.asarray(array) for name, array in ungrouped(OBSERVATIONS, observations).items()}
    shapes = {name: shape for name, shape in agent.model.input_shapes.items() if is_observation(name)}
    if {name: array.shape[-len(shapes.get(name, ())) :] for name, array in arrays.items()} != shapes:
        raise InputError(f"predict takes observations as the rollout holds them, with shapes that end in {shapes}.")
    first = next(iter(shapes))
    leading = arrays[first].shape[: -len(shapes[first])]
    if agent.has_memory:
        arrays[STATES] = (
            np.zeros((*leading, *agent.model.input_shapes[STATES]), np.float32) if states is None else states
        )
    inputs = {name: array.reshape(-1, *agent.model.input_shapes[name]) for name, array in arrays.items()}
    outputs = agent.backend.outputs(agent.normalize(inputs), agent.model.output_names)
    return Fields({name: array.reshape(*leading, *array.shape[1:]) for name, array in outputs.items()})


class RolloutHook:
    def __init__(self, agent: Agent, ranks: Ranks) -> None:
        self._agent, self._ranks = agent, ranks
        self.user_state: dict[str, Any] = {}
        self.last_metrics: dict[str, Any] = {}

    def apply(self, rollout: Rollout, step: int) -> dict[str, float]:
        """Change the rollout, and return the numbers that the hook wants logged."""
        if self._agent.config.rollout_hook is None:
            return {}
        rollouts, results = self._ranks.gather_on_leader(rollout), []
        with self._ranks.together():
            if rollouts:
                results = self._call(rollouts, step)
        rollout.added, metrics = self._ranks.scatter(results)
        rollout.rewards = np.where(rollout.valid, rollout.added.pop("rewards"), 0)
        return metrics

    def _call(self, rollouts: list[Rollout], step: int) -> list[tuple[Arrays, dict[str, float]]]:
        config = self._agent.config
        fields = RolloutFields(rollouts, [*OUR_FIELDS, *config._scheduled_settings()])
        offered = {
            "state": self.user_state,
            "config": config,
            "step": step,
            "metrics": dict(self.last_metrics),
            "rng": seeds.generator(config.seed, seeds.Stream.ROLLOUT_HOOK, step),
            "predict": functools.partial(predict, self._agent),
        }
        logged = references.call_by_name(config.rollout_hook or "", offered, fields)
        if not isinstance(logged, Mapping | None) or any(np.size(value) != 1 for value in (logged or {}).values()):
            raise InputError(
                "A rollout hook changes the rollout in place, and returns None or a dict of numbers to log."
            )
        for name in logged or {}:
            check_metric_name(name, config, "A metric of the rollout hook", taken=self.last_metrics)
        metrics = {name: float(np.asarray(value).item()) for name, value in (logged or {}).items()}
        return [(changes, metrics) for changes in fields._changes()]

    def state(self) -> dict[str, Any]:
        return {"state": copy.deepcopy(self.user_state), "metrics": self.last_metrics}

    def restore(self, state: dict[str, Any]) -> None:
        self.user_state, self.last_metrics = state["state"], state["metrics"]
