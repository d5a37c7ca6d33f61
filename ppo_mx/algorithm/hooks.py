"""Calling the user's rollout hook, advantage function and update function.

The first two run once, on the leader, and see all envs however many workers collected them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from ppo_mx import seeds, trees
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.learner import Learner
from ppo_mx.algorithm.loss_data import OUR_FIELDS
from ppo_mx.algorithm.metrics import checked_metrics
from ppo_mx.algorithm.rollout import TARGETS, Rollout, add_derived_fields, shallow_copy, with_fields
from ppo_mx.arrays import Arrays, Batch, frozen, take, whole_names
from ppo_mx.config import references
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel.ranks import Ranks

USER_FUNCTIONS = ("rollout_hook", "advantage_function", "update_function", "loss_function")
"""The settings that replace a step of an iteration."""


class Hooks:
    """Hands the user's functions their arguments, and checks what they give back."""

    def __init__(self, agent: Agent, learner: Learner, ranks: Ranks) -> None:
        self._agent = agent
        self._config: Any = agent.config
        self._learner = learner
        self._ranks = ranks
        self._reserved = {*OUR_FIELDS, *learner.scheduled}
        self._advanced_keys: set[str] = set()
        self._before_advancing: dict[str, Any] = {}

    def seeded_globals(self) -> AbstractContextManager[None]:
        """Seed `np.random` and `random` within a block, if any of the user's functions will run."""
        if any(getattr(self._config, name) for name in USER_FUNCTIONS):
            return seeds.seeded_globals(self._config.seed, self._learner.step)
        return nullcontext()

    def run_rollout_hook(self, rollout: Rollout) -> tuple[Rollout, dict[str, float]]:
        """Return the rollout as any hook has changed it, and the numbers that the hook wants logged."""
        if self._config.rollout_hook is None:
            return rollout, {}
        fields, metrics = self._run_on_leader(self._call_rollout_hook, rollout)
        fields["rewards"] = np.where(rollout.valid, fields["rewards"], 0)
        return with_fields(rollout, fields), metrics

    def _call_rollout_hook(self, shards: list[Rollout]) -> list[tuple[Arrays, dict[str, float]]]:
        scale = self._agent.reward_scale  # A hook works in the env's units.
        view = _editable_view(shards, self._reserved)
        view = shallow_copy(view, frozen({"values": view.values * scale, "next_values": view.next_values * scale}))
        offered = self._offered_arguments(self._learner.state, seeds.Stream.ROLLOUT_HOOK, scale)
        returned = references.call_by_name(self._config.rollout_hook, offered, view)
        metrics = checked_metrics(returned, self._config, "A rollout hook must change the rollout in place, and")
        return [(fields, metrics) for fields in _split_changes(view, shards, "The rollout hook")]

    def run_advantage_function(self, rollout: Rollout, refresh: bool) -> Arrays:
        """Return the advantages, value targets and further fields that the user's function makes."""
        state = self._learner.state
        if refresh:  # The function finds its own entries as it did the first time, and they do not advance again.
            state = {key: item for key, item in state.items() if key not in self._advanced_keys}
            state = trees.copied(state | self._before_advancing, "state")
        elif self._config.fresh_advantages or self._config.update_function:
            before = trees.copied(state, "state")
            targets = self._run_on_leader(partial(self._call_advantage_function, state), rollout)
            self._advanced_keys = {*_changed_items(before, state), *(before.keys() - state.keys())}
            self._before_advancing = {key: item for key, item in before.items() if key in self._advanced_keys}
            return targets
        return self._run_on_leader(partial(self._call_advantage_function, state), rollout)

    def _call_advantage_function(self, state: dict[str, Any], shards: list[Rollout]) -> list[Arrays]:
        view = _editable_view(shards, self._reserved - set(TARGETS))
        offered = self._offered_arguments(state, seeds.Stream.ADVANTAGES)
        targets = references.call_by_name(self._config.advantage_function, offered, view)
        if not isinstance(targets, Mapping) or not all(name in targets for name in TARGETS):
            raise InputError('advantage_function must return a dict with "advantages" and "value_targets".')
        for name, table in targets.items():
            view[name] = table
        return _split_changes(view, shards, "The advantage function")

    def run_update_function(self, batch: Batch) -> dict[str, float]:
        """Run the user's update on this rank's batch, and return the numbers that it wants logged."""
        offered = {"config": self._config}
        with self._ranks.sync_errors(), self._learner._gluon.lent():
            returned = references.call_by_name(self._config.update_function, offered, self._learner, batch)
        self._learner._gluon.share_weights()
        return checked_metrics(returned, self._config, "An update function")

    def refuse_shared_names(self, hook_metrics: Mapping[str, Any], update_metrics: Mapping[str, Any]) -> None:
        for name in hook_metrics:
            if name in update_metrics:
                raise self._ranks.shared(InputError(f"The rollout hook and the update both log {name!r}. Rename one."))

    def _offered_arguments(self, state: dict[str, Any], stream: seeds.Stream, scale: float = 1.0) -> dict[str, Any]:
        """Return what a hook or an advantage function may ask for by name."""
        return {
            "state": state,
            "config": self._config,
            "step": self._learner.step,
            "metrics": dict(self._learner.metrics),
            "scheduled": self._learner.scheduled,
            "rng": seeds.generator(self._config.seed, stream, self._learner.step),
            "predict": partial(self._learner._predict, scale),
            "learner": self._learner,
        }

    def _run_on_leader(self, call: Callable[[list[Rollout]], list[Any]], rollout: Rollout) -> Any:
        """Give `call` all ranks' rollouts, and return this rank's result.

        What the call changes in the user's state or in any weights is changed on every rank.
        """
        gluon = self._learner._gluon
        if self._ranks.count == 1:
            with gluon.lent():
                return call([rollout])[0]
        state = self._learner.state
        shards = self._ranks.gather_on_leader(rollout)
        messages = []
        with self._ranks.sync_errors():
            if self._ranks.is_leader:
                before = trees.copied(state, "state")
                with gluon.lent():
                    results = call(shards)
                after = trees.copied(state, "state")
                changed = _changed_items(before, after)
                messages = [(result, changed, before.keys() - after.keys()) for result in results]
        result, changed, removed = self._ranks.scatter(messages)
        if not self._ranks.is_leader:
            state.update(changed)
            for key in removed:
                state.pop(key, None)
        gluon.share_weights()
        return result


def _changed_items(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in after.items() if key not in before or not trees.same(before[key], item)}


def _editable_view(shards: Sequence[Rollout], reserved: Collection[str]) -> Rollout:
    """Join the ranks' rollouts side by side. Only the rewards and the added fields of the result can be changed."""
    first = shards[0]
    view = shallow_copy(first, {})
    for name, table in first._arrays.items():
        if isinstance(table, np.ndarray) and table.ndim:
            view._arrays[name] = _side_by_side([shard._arrays[name] for shard in shards])
            view._arrays[name].flags.writeable = name in first._added
    view._arrays["rewards"] = view.rewards.copy()

    view._infos = {}
    for key in first._infos:
        view._infos[key] = _side_by_side([shard._infos[key] for shard in shards])
    view._successors = {}
    first_row = 0
    for shard in shards:
        for (time, row), successor in shard._successors.items():
            view._successors[time, first_row + row] = successor
        first_row += shard.valid.shape[1]
    add_derived_fields(view)

    own_names = set(view) - set(whole_names(first._added))
    view._reserved = {*reserved, *own_names} - {"rewards", "next_observations"}
    view._changed = ["rewards"]
    return view


def _side_by_side(tables: list[np.ndarray]) -> np.ndarray:
    """Join tables along their rows. Rollouts of whole episodes differ in length, so the shorter are padded."""
    if len(tables) == 1:
        return tables[0].view()
    longest = max(len(table) for table in tables)
    padded = []
    for table in tables:
        padding = np.zeros((table.ndim, 2), int)
        padding[0, 1] = longest - len(table)
        padded.append(np.pad(table, padding))
    return np.hstack(padded)


def _split_changes(view: Rollout, shards: list[Rollout], owner: str) -> list[Arrays]:
    """Check the fields that a user's function has set, and return each rank's rows of them."""
    fields = {name: view._arrays[name] for name in view._changed}
    floats = {name: array for name, array in fields.items() if array.dtype.kind == "f"}
    for name, array in take(floats, view.valid).items():
        if not np.isfinite(array).all():
            message = f"{owner} left a NaN or infinite number in {name}."
            for key, table in view.info.items():
                if np.isnan(table).any():
                    message += f" Some steps have no info[{key!r}]."
            raise RunError(message)

    split = []
    first_row = 0
    for shard in shards:
        length, width = shard.valid.shape
        split.append(take(fields, np.s_[:length, first_row : first_row + width]))
        first_row += width
    return split
