"""Epochs of minibatches: gradients and optimiser steps, for any loss on any samples."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ppo_mx import seeds
from ppo_mx.algorithm.advantages import standardize
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.loss import ppo_loss
from ppo_mx.algorithm.loss_checks import check_loss
from ppo_mx.algorithm.loss_data import BoundLoss
from ppo_mx.algorithm.minibatches import minibatches, sequence_length
from ppo_mx.algorithm.samples import prepare_samples
from ppo_mx.arrays import Arrays, zero_scalars
from ppo_mx.config import references
from ppo_mx.config.schedules import highest, scheduled_values
from ppo_mx.config.setting_types import DISTRIBUTIONS
from ppo_mx.errors import Diverged, InputError
from ppo_mx.parallel.ranks import Ranks
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.graph import draws_random_numbers
from ppo_mx.runtime.interface import Gradient, Runtime
from ppo_mx.runtime.optimizers import ShardedOptimizer

KEPT_GRADIENTS = 4  # Each holds an executor's memory.
MAIN, STOPPING = "", "stopping:"


class Fitter:
    def __init__(self, agent: Agent, runtime: Runtime, ranks: Ranks, is_stopping: Callable[[], bool]) -> None:
        """`is_stopping` is asked in each minibatch whether to abandon the iteration."""
        self._agent, self._config, self._runtime, self._ranks = agent, agent.config, runtime, ranks
        self._is_stopping = is_stopping
        config, symbol = agent.config, agent.model.symbol
        self.optimizers = {MAIN: ShardedOptimizer(agent.model, config, ranks)}
        self._unused_states: dict[str, Any] = {}
        """Of optimisers that a resumed run has not asked for yet."""
        self._gradients: dict[Any, Gradient] = {}
        self._checked: set[Any] = set()
        self._length = sequence_length(config, agent.has_memory)
        self._network_draws = (
            config.eager or config.distribution not in DISTRIBUTIONS or draws_random_numbers(symbol.tojson())
        )

    def begin(self, step: int, rng: np.random.Generator) -> None:
        self._step, self._rng, self._seedings = step, rng, 0
        self.scheduled = scheduled_values(self._config, step)
        self._histories: dict[Any, list[dict[str, float]]] = {}
        self.gradient_steps = 0
        if self._network_draws:
            self._seed_mxnet()

    def _seed_mxnet(self) -> None:
        """Its generator cannot be saved, and takes milliseconds to seed."""
        position = self._step, self._ranks.index, self._seedings
        mx.random.seed(seeds.integer_seed(self._config.seed, seeds.Stream.GLUON, *position))
        self._seedings += 1

    @np.errstate(over="ignore", invalid="ignore", divide="ignore")  # It names a divergence itself.
    def fit(
        self,
        function: Callable[..., Any],
        samples: Any,
        changes: Mapping[str, Any],
        weights: tuple[str, ...] | None = None,
    ) -> dict[str, float]:
        """`changes` replace settings for this call. Return the mean of each of the loss's terms."""
        config, ranks = self._config, self._ranks
        with ranks.sync_errors():
            arrays, sequences = prepare_samples(self._agent, samples, self._length)
            arrays = {name: np.array(value) for name, value in self.scheduled.items()} | arrays
            optimizer = self._optimizer(changes.get("optimizer"), weights)
            gradient = self._gradient(function, arrays, sequences, optimizer)
        if not ranks.sum(len(sequences)):
            raise ranks.shared(InputError("learner.fit was given no samples."))

        epochs, advantages = changes.get("epochs", config.epochs), arrays.get("advantages")
        standardizing = "none" if advantages is None else config.standardize_advantages
        if advantages is not None:
            whole = (
                standardize(advantages, ranks)
                if standardizing == "rollout" or (standardizing == "minibatch" and not epochs)
                else advantages
            )
            arrays["advantages"] = whole.astype(np.float32)
        arrays |= {
            name: array.astype(np.float32) for name, array in arrays.items() if array.ndim and array.dtype == float
        }
        size = changes.get("minibatch_size", config.minibatch_size)
        count = None if "minibatch_size" in changes else config.num_minibatches
        learning_rate = changes.get("learning_rate", self.scheduled["learning_rate"])

        if not epochs:
            rows = sequences[sequences >= 0]
            return ranks.sum_by_name(gradient(arrays, rows, 1 / float(ranks.sum(len(rows)))))

        history, steps, last_rows = [], 0, None
        for rows, total in minibatches(sequences, epochs, size, count, self._rng, ranks):
            if advantages is not None and standardizing == "minibatch" and rows is not last_rows:
                arrays["advantages"][rows], last_rows = standardize(advantages[rows], ranks), rows
            metrics = gradient(arrays, rows, 1 / total)
            # On a small network, each exchange between ranks costs a good part of a gradient.
            metrics["grad_norm"], metrics[STOPPING] = optimizer.reduce_gradient(), self._is_stopping()
            metrics = ranks.sum_by_name(metrics)
            if metrics.pop(STOPPING):
                raise ranks.shared(KeyboardInterrupt())
            metrics["grad_norm"] = math.sqrt(metrics["grad_norm"])
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                name = references.display_name(function)
                raise Diverged(f"The loss {name} or its gradient became NaN or infinite. Try a lower learning_rate.")
            history.append(metrics)
            if config.target_kl is not None and metrics.get("approx_kl", 0) > config.target_kl:
                break
            optimizer.step(learning_rate, metrics["grad_norm"])
            steps += 1

        if not self._agent.model.is_finite():
            raise Diverged("The weights became NaN or infinite. Try a lower learning_rate.")
        self._histories.setdefault((_code_of(function), *history[0]), []).extend(history)
        self.gradient_steps += steps
        stopping = {} if config.target_kl is None else {"reached_target_kl": len(history) - steps}
        return _means(history) | {"gradient_steps": steps} | stopping

    def metrics(self) -> dict[str, float]:
        """Of this iteration. Where losses share a term's name, it is that of the loss that was fitted first."""
        metrics: dict[str, float] = {}
        for history in self._histories.values():
            metrics |= {name: mean for name, mean in _means(history).items() if name not in metrics}
        return metrics

    def _optimizer(self, kind: Any, weights: tuple[str, ...] | None) -> ShardedOptimizer:
        key = " ".join([references.display_name(kind)] * bool(kind) + sorted(weights or ()))
        if key not in self.optimizers:
            config = self._config.replace(optimizer=kind) if kind else self._config
            self.optimizers[key] = ShardedOptimizer(self._agent.model, config, self._ranks, weights)
            if key in self._unused_states:
                self.optimizers[key].restore(self._unused_states.pop(key))
        return self.optimizers[key]

    def _gradient(
        self, function: Callable[..., Any], arrays: Arrays, sequences: np.ndarray, optimizer: ShardedOptimizer
    ) -> Gradient:
        """A loss is checked once. It is compiled again whenever a Python value that it reads has changed."""
        loss, eager = BoundLoss(self._agent, function, bool(arrays["epsilon"].any())), self._config.eager
        layout = tuple((name, array.shape[1:], array.dtype) for name, array in arrays.items())
        if (_code_of(function), layout) not in self._checked and len(sequences):
            check_loss(
                self._agent.model,
                BoundLoss(self._agent, function, highest(self._config.epsilon) > 0),
                arrays,
                sequences[sequences >= 0],
                eager,
            )
            self._checked.add((_code_of(function), layout))
        outline = "" if eager or function is ppo_loss else loss.outline(arrays)
        if self._network_draws or optimizer.is_users or draws_random_numbers(outline):
            self._seed_mxnet()
        key = outline, layout, optimizer, zero_scalars(arrays), loss.mixes
        gradient = None if eager else self._gradients.pop(key, None)
        self._gradients[key] = gradient or self._runtime.gradient(
            loss, optimizer.gradients, self._length, optimizer.names
        )
        if len(self._gradients) > KEPT_GRADIENTS:
            del self._gradients[next(iter(self._gradients))]
        return self._gradients[key]

    def clear_optimizers(self, masks: Arrays) -> None:
        self._unused_states = {
            key: state | {"cleared": [*state.get("cleared", []), masks]} for key, state in self._unused_states.items()
        }
        for optimizer in self.optimizers.values():
            optimizer.clear(masks)

    def state(self) -> dict[str, Any]:
        """This rank's part of each optimiser's state."""
        used = {key: optimizer.state() for key, optimizer in self.optimizers.items()}
        return used | (self._unused_states if self._ranks.is_leader else {})

    def restore(self, states: dict[str, Any]) -> None:
        self._unused_states = dict(states)
        self.optimizers[MAIN].restore(self._unused_states.pop(MAIN))


def _code_of(function: Any) -> Any:
    """What the closures and partials of one function have in common."""
    function = getattr(function, "func", function)
    return getattr(function, "__code__", type(function))


def _means(history: list[dict[str, float]]) -> dict[str, float]:
    return {name: sum(metrics[name] for metrics in history) / len(history) for name in history[0]}
