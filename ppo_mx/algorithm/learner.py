"""What an update function works with, and the default one."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from ppo_mx import seeds, trees
from ppo_mx.algorithm.loss import ppo_loss
from ppo_mx.config import references, setting_types
from ppo_mx.envs.interface import Envs
from ppo_mx.errors import InputError, RunError, suggest
from ppo_mx.fields import Batch, Prediction
from ppo_mx.parallel.ranks import Ranks

if TYPE_CHECKING:  # They import MXNet.
    from ppo_mx.algorithm.agent import Agent
    from ppo_mx.algorithm.fitting import Fitter
    from ppo_mx.algorithm.targets import Targets

FIT_OPTIONS = {
    "epochs": setting_types.CountOrZero,
    "minibatch_size": setting_types.Count,
    "learning_rate": setting_types.NonNegative,
    "optimizer": setting_types.Optimizer,
}
COUNTS = ("gradient_steps", "reached_target_kl")


def ppo_update(learner: "Learner", batch: Batch) -> dict[str, float]:
    """The default `update_function`: `epochs` passes of the run's loss. It returns their metrics.

    Args:
        learner: The network in training.
        batch: This iteration's samples.
    """
    config, loss = learner.config, learner.config.loss_function or ppo_loss
    if not config.fresh_advantages:
        return learner.fit(loss, batch)
    epochs = [learner.fit(loss, batch, 1)]
    while len(epochs) < config.epochs and not epochs[-1].get("reached_target_kl"):
        epochs.append(learner.fit(loss, learner.refresh_targets(), 1))
    totals = {name: sum(epoch[name] for epoch in epochs) for name in epochs[0]}
    return {name: total if name in COUNTS else total / len(epochs) for name, total in totals.items()}


class Learner:
    """The network in training, for one iteration.

    With several workers, each has a learner and its own share of the batch. All must make the same calls of `fit`,
    `set_weights`, `average`, `refresh_targets` and `set_env_attr`, in the same order.
    """

    def __init__(
        self,
        agent: "Agent",
        fitter: "Fitter",
        targets: "Targets",
        envs: Envs,
        ranks: Ranks,
        step: int,
        remake: Callable[[], Batch],
    ) -> None:
        self._agent, self._fitter, self._envs, self._ranks, self._remake = agent, fitter, envs, ranks, remake
        self._targets = targets
        self.config: Any = agent.config
        """The run's `Config`, with any settings of your subclass."""
        self.step: int = step
        """The step at which this iteration's rollout began."""
        self.metrics: dict[str, Any] = dict(targets.last_metrics)
        """Those of the last iteration's update. Empty at first."""
        self.scheduled: dict[str, float] = dict(fitter.scheduled)
        """Each setting that takes a schedule, as it stands now."""
        self.rng: np.random.Generator = seeds.generator(agent.config.seed, seeds.Stream.LEARNER, step)
        """A NumPy generator that repeats on a resume, and is the same on all workers."""

    @property
    def state(self) -> dict[str, Any]:
        """A dict that checkpoints save, and that your hook and advantage function share. Each worker has its own."""
        return self._targets.user_state

    def fit(
        self,
        loss: Callable[..., Any] | str,
        samples: Mapping[str, Any],
        epochs: int | None = None,
        *,
        minibatch_size: int | None = None,
        learning_rate: float | None = None,
        weights: str | Iterable[str] | None = None,
        optimizer: Callable[..., Any] | str | None = None,
    ) -> dict[str, float]:
        """Minimise a loss on shuffled minibatches. Return each term's mean, `grad_norm` and `gradient_steps`.

        With `target_kl`, `reached_target_kl` is 1 if that ended the call early, and otherwise 0.

        Args:
            loss: A function of `(F, data, config)`, as `loss_function` is.
            samples: The batch, or any dict of arrays with B rows that has raw `observations`. The loss finds the
                other entries in `data`. One whose name ends in `_observations` is normalised too.
            epochs: Passes over the samples. By default the run's. With 0 the terms are only measured, and not logged.
            minibatch_size: The most samples in a minibatch, over all workers. By default the run's.
            learning_rate: By default the run's, as it stands now.
            weights: Train only these: names of weights, or of the layers that hold them.
            optimizer: A value of the `optimizer` setting. Calls that give `optimizer` or `weights` leave the run's
                own optimiser alone, and share one with the calls that give the same.
        """
        given = dict(zip(FIT_OPTIONS, (epochs, minibatch_size, learning_rate, optimizer), strict=True))
        changes = {
            name: setting_types.read_setting(name, FIT_OPTIONS[name], value)
            for name, value in given.items()
            if value is not None
        }
        function = references.resolve(setting_types.read_setting("loss_function", setting_types.Factory, loss))
        names = None if weights is None else self._trained_names([weights] if isinstance(weights, str) else weights)
        described = {
            name: references.display_name(value) if callable(value) else value for name, value in changes.items()
        }
        with self._assert_same_call(f"fit({references.display_name(function)})", described, names):
            return self._fitter.fit(function, samples, changes, names)

    def _trained_names(self, wanted: Iterable[str]) -> tuple[str, ...]:
        known = list(self._agent.model.trained.shapes)
        found = {prefix: [name for name in known if f"{name}.".startswith(f"{prefix}.")] for prefix in wanted}
        for prefix in [prefix for prefix, names in found.items() if not names] or [""] * (not found):
            raise InputError(f"No trained weight or layer is named {prefix!r}. The weights are: {', '.join(known)}.")
        return tuple(name for name in known if any(name in names for names in found.values()))

    def predict(self, observations: Any, states: Any = None, global_state: Any = None) -> Prediction:
        """Give all of the network's outputs, with the present weights. Values are in the learner's units.

        Args:
            observations: Raw, as a batch or a rollout holds them, with any leading axes.
            states: (..., S), with memory. None is a blank memory.
            global_state: (..., G). Without it, a central critic gives no `values`.
        """
        return self._agent.predict(observations, states, global_state)

    def weights(self) -> dict[str, np.ndarray]:
        """Copies of all weights, by names such as `network.trunk.0.weight`."""
        return self._agent.model.state()

    def set_weights(self, weights: Mapping[str, Any], reset_optimizer: bool | Mapping[str, Any] = False) -> None:
        """Replace some weights, or all.

        Args:
            weights: Arrays by name, of the shapes that `weights()` gives.
            reset_optimizer: True clears what the optimisers remember of these weights. A dict of boolean masks, each
                of which broadcasts to its weight's shape, clears only those entries.
        """
        current, given = self.weights(), {name: np.asarray(array, np.float32) for name, array in weights.items()}
        cleared = reset_optimizer if isinstance(reset_optimizer, Mapping) else dict.fromkeys(given, reset_optimizer)
        for name in (name for name in (*given, *cleared) if name not in current):
            raise InputError(f"There is no weight named {name!r}.{suggest(str(name), current)}")
        for name, array in given.items():
            if array.shape != current[name].shape:
                raise InputError(f"The weight {name} has the shape {current[name].shape}, not {array.shape}.")
            if not np.isfinite(array).all():
                raise RunError(f"set_weights was given a NaN or infinite number for {name}.")
        try:
            masks = {
                name: np.broadcast_to(np.asarray(mask, bool), current[name].shape) for name, mask in cleared.items()
            }
        except ValueError:
            raise InputError("Each mask of reset_optimizer must broadcast to the shape of its weight.") from None
        with self._assert_same_call("set_weights", given, masks):
            self._agent.model.restore(current | given)
            self._fitter.clear_optimizers({name: mask for name, mask in masks.items() if mask.any()})

    def average(self, values: Any) -> Any:
        """The mean of `values` along its first axis, over the rows of all workers. A single number is one row."""
        rows = np.atleast_1d(np.asarray(values, np.float64))
        with self._assert_same_call("average", rows.shape[1:]):
            return self._ranks.sum(rows.sum(axis=0)) / self._ranks.sum(len(rows))

    def refresh_targets(self) -> Batch:
        """The batch again, with the `old_values`, advantages and targets that the present weights give."""
        with self._assert_same_call("refresh_targets"):
            return self._remake()

    def set_env_attr(self, name: str, value: Any) -> None:
        """Set the attribute `name` to `value` in every training env or its wrapper, as its next episode begins."""
        value = trees.copied(value, f"set_env_attr({name!r})")
        with self._assert_same_call("set_env_attr", name, value), self._ranks.sync_errors():
            self._envs.set_attribute(name, value)

    def _assert_same_call(self, call: str, *arguments: Any) -> AbstractContextManager[None]:
        digest = trees.checksum(*trees.encode(arguments)) if self._ranks.count > 1 else ""
        return self._ranks.assert_same_call(f"learner.{call}", digest)
