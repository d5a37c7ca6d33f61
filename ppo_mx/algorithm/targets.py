"""From a rollout to a batch, through the user's hook and the advantage function.

A user's function runs once, on the leader, and sees all envs however many workers collected them.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ppo_mx import seeds, trees
from ppo_mx.algorithm.advantages import gae_targets
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.loss_data import OUR_FIELDS, OldLogProbs
from ppo_mx.algorithm.metrics import checked_metrics
from ppo_mx.algorithm.minibatches import sequence_fields, sequence_length
from ppo_mx.algorithm.rollout import Rollout
from ppo_mx.algorithm.transitions import Transitions
from ppo_mx.arrays import Arrays, frozen
from ppo_mx.config import references
from ppo_mx.config.schedules import scheduled_values
from ppo_mx.errors import InputError
from ppo_mx.fields import Batch
from ppo_mx.parallel.ranks import ALONE, Ranks

TARGETS = ("advantages", "value_targets")


def fill_values(rollout: Transitions, agent: Agent, afresh: bool = False) -> None:
    """The values of each step and of its true successor. Those that acting gave are kept unless `afresh`."""
    places = sorted(place for place in rollout.successors if not rollout.terminated[place])
    values, where = rollout.values.astype(np.float64), tuple(np.array(places, int).reshape(-1, 2).T)
    if afresh or not values.size:
        values = np.zeros(rollout.valid.shape)
        values[rollout.valid] = agent.values(rollout.flat_inputs(), rollout.flat(rollout.times))
    next_values = np.roll(values, -1, axis=0)
    if places:
        names = agent.model.input_shapes
        inputs = {name: np.array([rollout.successors[place][name] for place in places]) for name in names}
        next_values[where] = agent.values(inputs, rollout.times[where] + 1)
    rollout.values, rollout.next_values = values, np.where(rollout.terminated, 0.0, next_values)


class Targets:
    def __init__(self, agent: Agent, ranks: Ranks = ALONE) -> None:
        self._agent, self._config, self._ranks = agent, agent.config, ranks
        self._reserved = {*OUR_FIELDS, *agent.config._scheduled_settings()}
        self._old_log_probs = OldLogProbs(agent)
        self.user_state: dict[str, Any] = {}
        self.last_metrics: dict[str, Any] = {}

    def apply_hook(self, transitions: Transitions, step: int) -> dict[str, float]:
        """Change the rollout, and return the numbers that the hook wants logged."""
        if (hook := self._config.rollout_hook) is None:
            return {}

        def work(parts: list[Transitions]) -> list[Any]:
            scale = self._agent.reward_scale
            rollout = Rollout(parts, self._reserved, scale)
            offered = self._offered(self.user_state, seeds.Stream.ROLLOUT_HOOK, step, scale)
            logged = references.call_by_name(hook, offered, rollout)
            owner = "A rollout hook changes the rollout in place, and"
            metrics = checked_metrics(logged, self._config, owner)
            return [(changes, metrics) for changes in rollout._changes("The rollout hook")]

        transitions.added, metrics = self._on_leader(transitions, work)
        transitions.rewards = np.where(transitions.valid, transitions.added.pop("rewards"), 0)
        return metrics

    def make_batch(self, transitions: Transitions, step: int, again: bool = False) -> Batch:
        """Made `again`, it has the present weights' values, and the user's state does not advance a second time."""
        agent, config, scaled = self._agent, self._config, copy.copy(transitions)
        scaled.rewards = transitions.rewards / agent.reward_scale
        if again:
            fill_values(scaled, agent, afresh=True)
        if config.advantage_function is None:  # Ours never mixes envs, so each rank does its own.
            targets = gae_targets(Rollout([scaled], ()), config)
        else:
            state = trees.copied(self.user_state, "state") if again else self.user_state
            targets = self._on_leader(scaled, partial(self._users_targets, state, step))
        tables = {"actions": scaled.actions, "old_outputs": scaled.outputs, "old_values": scaled.values}
        tables |= {"rewards": scaled.rewards, **scaled.added, **targets}
        if length := sequence_length(config, agent.has_memory):
            tables |= sequence_fields(scaled.times, length, step)
        count = int(scaled.valid.sum())
        arrays = {
            name: scaled.flat(table).copy() if table.ndim else np.full(count, table) for name, table in tables.items()
        }
        arrays |= frozen(scaled.flat_inputs())
        return Batch._of(
            arrays | {"old_log_probs": self._old_log_probs(arrays, scheduled_values(config, step)["epsilon"])}
        )

    def _users_targets(self, state: dict[str, Any], step: int, parts: list[Transitions]) -> list[Arrays]:
        rollout = Rollout(parts, self._reserved - {*TARGETS})
        offered = self._offered(state, seeds.Stream.ADVANTAGES, step)
        targets = references.call_by_name(self._config.advantage_function or "", offered, rollout)
        if not isinstance(targets, Mapping) or not targets.keys() >= {*TARGETS}:
            raise InputError('advantage_function must return a dict with "advantages" and "value_targets".')
        for name, table in targets.items():
            rollout[name] = table
        return rollout._changes("The advantage function")

    def _offered(self, state: dict[str, Any], stream: seeds.Stream, step: int, scale: float = 1.0) -> dict[str, Any]:
        return {
            "state": state,
            "config": self._config,
            "step": step,
            "metrics": dict(self.last_metrics),
            "scheduled": scheduled_values(self._config, step),
            "rng": seeds.generator(self._config.seed, stream, step),
            "predict": partial(self._agent.predict, value_scale=scale),
        }

    def _on_leader(self, transitions: Transitions, work: Callable[[list[Transitions]], list[Any]]) -> Any:
        """This rank's part of the result. What the work does to the user's state is done on every rank."""
        if self._ranks.count == 1:
            return work([transitions])[0]
        parts, messages, state = self._ranks.gather_on_leader(transitions), [], self.user_state
        with self._ranks.sync_errors():
            if parts:
                before, results = trees.copied(state, "state"), work(parts)
                after = trees.copied(state, "state")
                stored = {
                    key: item for key, item in after.items() if key not in before or not trees.same(before[key], item)
                }
                messages = [(result, stored, before.keys() - after.keys()) for result in results]
        result, stored, removed = self._ranks.scatter(messages)
        if not parts:
            state.update(stored)
            for key in removed:
                state.pop(key, None)
        return result
