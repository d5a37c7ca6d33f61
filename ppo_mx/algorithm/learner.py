"""The update: epochs of minibatches, with a gradient and an optimiser step for each.

The loop is `Learner._run_epochs`. `ppo_update` reaches it through `Learner.fit`, as a user's update function does.
An update in plain Gluon uses the same minibatches and optimisers, through methods whose work is in `plain_gluon.py`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ppo_mx import seeds, trees
from ppo_mx.algorithm.loss import ppo_loss
from ppo_mx.algorithm.metrics import check_metric_name
from ppo_mx.algorithm.minibatches import minibatch_count, minibatches, rows_in, standardize
from ppo_mx.algorithm.samples import own_sequences, prepare_samples
from ppo_mx.arrays import Arrays, Batch, LossData, Minibatch, Prediction, Tensor, to_numpy
from ppo_mx.config import references, setting_types
from ppo_mx.config.schedules import scheduled_values
from ppo_mx.envs.interface import Envs
from ppo_mx.errors import Diverged, InputError, RunError, suggest
from ppo_mx.parallel.ranks import ALONE, Ranks

if TYPE_CHECKING:  # They import MXNet, which `import ppo_mx` must not.
    from ppo_mx.algorithm.agent import Agent
    from ppo_mx.algorithm.plain_gluon import Successors
    from ppo_mx.runtime import Gradient, Runtime
    from ppo_mx.runtime.optimizers import ShardedOptimizer

MAIN_OPTIMIZER = ""
FIT_OPTIONS = {
    "epochs": setting_types.CountOrZero,
    "minibatch_size": setting_types.Count,
    "learning_rate": setting_types.NonNegative,
    "sequence_length": setting_types.Count,
    "optimizer": setting_types.Optimizer,
}
# Two numbers that are summed over the ranks along with a loss's terms. The colon keeps them apart from any term.
SQUARED_NORM = "squared_norm:"
STOP_REQUESTS = "stop_requests:"  # How many ranks were told to stop, as by Ctrl-C. All then stop at the same minibatch.
Metrics = dict[str, float]


def ppo_update(learner: "Learner", batch: Batch) -> dict[str, float]:
    """Train on the run's loss for `epochs` passes, and return the metrics. This is the default `update_function`.

    Args:
        learner: The network in training.
        batch: This iteration's samples.
    """
    config = learner.config
    loss = config.loss_function or ppo_loss
    if not config.fresh_advantages:
        return learner.fit(loss, batch)

    history = [learner.fit(loss, batch, epochs=1)]
    while len(history) < config.epochs and not history[-1].get("reached_target_kl"):
        history.append(learner.fit(loss, learner.refresh_targets(), epochs=1))
    metrics = _means(history)
    for name in ("gradient_steps", "reached_target_kl"):
        if name in metrics:
            metrics[name] = sum(epoch[name] for epoch in history)
    return metrics


class Learner:
    """The network in training, with its optimisers and schedules.

    `fit` trains it on the fast path. For ordinary autograd, write this loop, which equals the default update in
    float32, except for `target_kl` and `fresh_advantages`:

        for minibatch in learner.minibatches(batch):
            with autograd.record():
                loss = learner.loss(learner.forward(minibatch))["loss"].mean()
            loss.backward()
            learner.apply_gradients()

    With several workers, each has a learner and its own shard of the batch. Samples that are the same on all workers,
    such as a hook's buffer, count once. All workers must draw the same number of minibatches, and make the same calls
    of `fit`, `gradients`, `apply_gradients`, `set_weights`, `average`, `refresh_targets` and `set_env_attr`, in the
    same order.
    """

    def __init__(
        self,
        agent: "Agent",
        envs: Envs,
        runtime: "Runtime",
        ranks: Ranks = ALONE,
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> None:
        # These import MXNet.
        from ppo_mx.algorithm.loss_data import LossCompiler, OldLogProbs
        from ppo_mx.algorithm.plain_gluon import PlainGluon
        from ppo_mx.runtime.optimizers import Optimizers

        self.config: Any = agent.config
        """The run's `Config`, with any settings of your subclass."""
        self.step: int = 0
        """The step at which this iteration's rollout began."""
        self.state: dict[str, Any] = {}
        """A dict that checkpoints save, and that your hook and advantage function share. Each worker has its own."""
        self.metrics: dict[str, Any] = {}
        """The metrics of the last iteration's update. Empty at first."""
        self.rng: np.random.Generator = seeds.generator(self.config.seed, seeds.Stream.LEARNER, self.step)
        """A NumPy generator that gives the same numbers after a resume, and is the same on all workers."""
        self.rank: int = ranks.index
        """This worker's number, from 0."""
        self.workers: int = ranks.count
        """How many workers there are."""
        self.action_space: Any = agent.spaces.actions.space
        """The env's Gymnasium action space."""
        self._agent = agent
        self._envs = envs
        self._runtime = runtime
        self._ranks = ranks
        self._is_stopping = is_stopping
        self._compiler = LossCompiler(agent, runtime)
        self._scheduled = scheduled_values(self.config, self.step)
        self._remake_batch: Callable[[], Batch] | None = None
        self._successors: Successors | None = None
        self._log_probs = OldLogProbs(agent)
        self.optimizers = Optimizers(self.config, ranks)
        self._optimizer_for(None, None)
        self._gluon = PlainGluon(agent, ranks, self.optimizers, self._seed_mxnet)

    @property
    def scheduled(self) -> dict[str, float]:
        """The current value of each setting that takes a schedule."""
        return dict(self._scheduled)

    @property
    def reward_scale(self) -> float:
        """The factor from the learner's reward units to the env's. With `scale_rewards` it changes in training."""
        return self._agent.reward_scale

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
            minibatch_size: The maximum minibatch size, over all workers. By default the run's.
            learning_rate: By default the run's current learning rate.
            weights: Train only these: names of weights, or of the layers that hold them.
            optimizer: A value of the `optimizer` setting. A call that passes `optimizer` or `weights` uses a separate
                optimiser, shared by all calls that pass the same values. The run's `weight_decay` is not carried over
                between SOAP, where it is decoupled, and the other optimisers.
        """
        options = _read_options(
            epochs=epochs, minibatch_size=minibatch_size, learning_rate=learning_rate, optimizer=optimizer
        )
        function = references.resolve(setting_types.read_setting("loss_function", setting_types.Factory, loss))
        names = self._weight_names(weights)
        described = dict(options)
        if callable(options.get("optimizer")):
            described["optimizer"] = references.display_name(options["optimizer"])
        # NumPy need not warn, since a divergence gets a message of its own.
        with (
            self._assert_same_call(f"fit({references.display_name(function)})", described, names),
            self._gluon.taken_back(),
            np.errstate(over="ignore", invalid="ignore", divide="ignore"),
        ):
            return self._fit(function, samples, options, names)

    def _fit(
        self, loss: Callable[..., Any], samples: Any, options: Mapping[str, Any], names: list[str] | None
    ) -> Metrics:
        """Prepare the samples, the optimiser and the compiled loss, and run the epochs."""
        epochs = options.get("epochs", self.config.epochs)
        learning_rate = options.get("learning_rate", self._scheduled["learning_rate"])
        arrays, sequences, count = self._prepare(samples, options)
        with self._ranks.sync_errors():
            optimizer = self._optimizer_for(options.get("optimizer"), names)
            forward_backward = self._compile(loss, arrays, sequences, optimizer)
        if epochs == 0:
            rows, size = next(self._minibatch_rows(arrays, sequences, epochs=1, count=1))
            return self._ranks.sum_by_name(forward_backward(arrays, rows, 1 / size))
        batches = self._minibatch_rows(arrays, sequences, epochs, count)
        return self._run_epochs(loss, forward_backward, optimizer, learning_rate, arrays, batches)

    def _prepare(self, samples: Any, options: Mapping[str, Any]) -> tuple[Arrays, np.ndarray, int]:
        """Return the samples as normalised arrays, this rank's sequences of rows, and the minibatches in an epoch."""
        ranks = self._ranks
        length = options.get("sequence_length")
        with ranks.sync_errors():
            arrays, sequences = prepare_samples(self._agent, samples, length)
        if self.config.update_function is not None:
            sequences = own_sequences(arrays, sequences, ranks)
        sequence_count = int(ranks.sum(len(sequences)))
        if not sequence_count and length:
            raise ranks.shared(
                InputError(f"The samples contain no sequence of {length} consecutive steps from one env.")
            )
        if not sequence_count:
            raise ranks.shared(InputError("The learner was given no samples."))
        # This is how a loss finds `data.clip_range` and the other scheduled settings.
        arrays = {name: np.array(value) for name, value in self._scheduled.items()} | arrays
        count = minibatch_count(self.config, sequence_count, sequences.shape[1], options.get("minibatch_size"))
        return arrays, sequences, count

    def _minibatch_rows(
        self, arrays: Arrays, sequences: np.ndarray, epochs: int, count: int
    ) -> Iterator[tuple[np.ndarray, int]]:
        """Yield each minibatch's rows and its size over all ranks, with its advantages standardised in `arrays`."""
        raw_advantages = None
        if self.config.standardize_advantages == "minibatch":
            raw_advantages = arrays.get("advantages")
        arrays.update(_in_float32(arrays))
        last_rows = None
        for rows, size in minibatches(sequences, epochs, count, self._shuffling_rng, self._ranks):
            if raw_advantages is not None and rows is not last_rows:
                arrays["advantages"][rows] = standardize(raw_advantages[rows], self._ranks)
            last_rows = rows
            yield rows, size

    def _run_epochs(
        self,
        loss: Callable[..., Any],
        forward_backward: "Gradient",
        optimizer: "ShardedOptimizer",
        learning_rate: float,
        arrays: Arrays,
        batches: Iterable[tuple[np.ndarray, int]],
    ) -> Metrics:
        """Take an optimiser step for each minibatch of each epoch, until any `target_kl` is passed."""
        target_kl = self.config.target_kl
        history = []
        steps = 0
        for rows, size in batches:
            terms = forward_backward(arrays, rows, 1 / size)  # It leaves the gradient in `optimizer.gradients`.
            metrics = self._sum_over_ranks(terms, optimizer)
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                name = references.display_name(loss)
                raise Diverged(f"The loss {name} or its gradient became NaN or infinite. Try a lower learning_rate.")
            history.append(metrics)
            if target_kl is not None and metrics.get("approx_kl", 0) > target_kl:
                break
            optimizer.step(learning_rate, metrics["grad_norm"])  # It first clips the gradient to `max_grad_norm`.
            steps += 1

        if not self._agent.model.is_finite():
            raise Diverged("The weights became NaN or infinite. Try a lower learning_rate.")
        return self._log_fit(loss, history, steps)

    def _compile(
        self, loss: Callable[..., Any], arrays: Arrays, sequences: np.ndarray, optimizer: "ShardedOptimizer"
    ) -> "Gradient":
        """Return `forward_backward(arrays, rows, weight)`, which sums the loss over some rows, times the weight.

        It returns the terms, and writes the gradient of the term "loss" to `optimizer.gradients`.
        """
        forward_backward, is_random = self._compiler.compile(loss, arrays, rows_in(sequences), optimizer)
        if is_random or self._agent.may_draw_random_numbers or optimizer.is_users or self._gluon.is_used:
            self._seed_mxnet()
        return forward_backward

    def _sum_over_ranks(self, terms: Metrics, optimizer: "ShardedOptimizer") -> Metrics:
        """Sum the ranks' gradients and terms. Return the terms and the gradient's norm."""
        # On a small network each exchange costs a good part of a gradient, so these travel with the terms.
        terms[SQUARED_NORM] = optimizer.reduce_gradient()
        terms[STOP_REQUESTS] = self._is_stopping()
        metrics = self._ranks.sum_by_name(terms)
        if metrics.pop(STOP_REQUESTS):
            raise self._ranks.shared(KeyboardInterrupt())
        metrics["grad_norm"] = math.sqrt(metrics.pop(SQUARED_NORM))
        return metrics

    def _log_fit(self, loss: Callable[..., Any], history: list[Metrics], steps: int) -> Metrics:
        """Add a call's minibatches to the iteration's, and return the call's own metrics."""
        key = (self._compiler.identify(loss), tuple(history[0]))
        self._histories.setdefault(key, []).extend(history)
        self._gradient_steps += steps
        metrics = _means(history)
        metrics["gradient_steps"] = steps
        if self.config.target_kl is not None:
            metrics["reached_target_kl"] = len(history) - steps
        return metrics

    # An update in plain Gluon

    @property
    def network(self) -> Any:
        """The Gluon block in training. Your block's layers are its attributes, and weights that you set take effect.

        Its `collect_params()` covers all of `weights()`, including the distribution's and a central critic's.
        After each of your functions, all workers take the first worker's weights.
        """
        return self._gluon.network()

    def copy_network(self, name: str) -> Any:
        """Return a copy of `network` that is saved and never trained, such as a target network.

        Args:
            name: The run's first call with this name makes the copy. Its parameters are in the network's order.
        """
        return self._gluon.copy_network(name)

    def block(self, name: str, factory: Callable[..., Any], optimizer: Callable[..., Any] | str | None = None) -> Any:
        """Return a Gluon block of your own, which is built once, is the same on all workers, and is saved.

        It has an optimiser of its own, with the run's settings. The factory may set `lr_mult` and `grad_req`.

        Args:
            name: Any Python name. Its gradients are named as in `NAME.0.weight`.
            factory: Builds the block, of which we train a copy. It may ask by name for `config`, `action_space` and
                `observation_shape`. Weights that it leaves unset are initialised as a network's are.
            optimizer: A value of the `optimizer` setting. By default the run's.
        """
        return self._gluon.block(name, factory, _read_options(optimizer=optimizer).get("optimizer"))

    def minibatches(
        self,
        samples: Mapping[str, Any],
        epochs: int | None = None,
        *,
        minibatch_size: int | None = None,
        sequence_length: int | None = None,
    ) -> Iterator[Minibatch]:
        """Return the shuffled minibatches that `fit` would use, as NDArrays. It seeds MXNet, so resuming is exact.

        Args:
            samples: As for `fit`.
            epochs: Passes over the samples. By default the run's.
            minibatch_size: The maximum minibatch size, over all workers. By default the run's.
            sequence_length: Order the rows in sequences of exactly this many consecutive steps of one env, so that
                `x.reshape((-1, sequence_length))` has one in each row. A sequence continues past the end of an episode,
                and an env's last sequence may overlap the one before it.
        """
        options = _read_options(epochs=epochs, minibatch_size=minibatch_size, sequence_length=sequence_length)
        with self._assert_same_call("minibatches", options):
            arrays, sequences, count = self._prepare(samples, options)
            batches = self._minibatch_rows(arrays, sequences, options.get("epochs", self.config.epochs), count)
            self._seed_mxnet()
            return self._gluon.minibatches(arrays, sequences, self._in_lockstep(batches), self._successors)

    def _in_lockstep(self, batches: Iterator[tuple[np.ndarray, int]]) -> Iterator[np.ndarray]:
        """Yield each minibatch's rows. Drawing one takes all ranks, and a user's loop may have ended on some."""
        while True:
            with self._ranks.assert_same_call("the next of learner.minibatches", ""):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch[0]

    def forward(self, minibatch: Minibatch, network: Any = None, observations: Any = None) -> LossData:
        """Run the network in float32, and return the `data` that a loss gets, with an ActorCritic's `features`.

        It runs as one hybridized operator, unless the run is `eager` or a layer has a forward hook.

        Args:
            minibatch: From `minibatches`.
            network: A copy from `copy_network`, to run in place of the network.
            observations: NDArrays like `minibatch.observations`, to run in their place. Masks and states stay.
        """
        return self._gluon.forward(minibatch, network, observations)

    def loss(self, data: LossData) -> dict[str, Tensor]:
        """Return the (B,) terms of the run's `loss_function`, by default `ppo_loss`, and `log` them.

        Args:
            data: From `forward`, or a `data | {...}` of that.
        """
        terms = self._gluon.loss(references.resolve(self.config.loss_function or ppo_loss), data)
        self.log(terms)
        return terms

    def log(self, terms: Mapping[str, Any]) -> None:
        """Add columns to the metrics. Each has the mean over this iteration's calls, and over the workers.

        Args:
            terms: Numbers by name, or arrays whose means are taken.
        """
        for name, term in terms.items():
            if name not in self._logged:
                check_metric_name(name, self.config, "A metric")
            self._logged.setdefault(name, []).append(float(to_numpy(term).mean()))

    def gradients(self) -> dict[str, np.ndarray]:
        """Return and clear the gradients that `backward` has accumulated, for the network and each block.

        They are NumPy arrays by name, neither clipped nor decayed, and 0 where none arrived. The workers' gradients
        are averaged, weighted by their numbers of rows. A term that mixes samples sees only its worker's rows.
        """
        self._gluon.check_frozen()
        with self._assert_same_call("gradients"):
            summed = {}
            for gradients in self._gluon.take_gradients().values():
                for name, gradient in gradients.items():
                    summed[name] = self._ranks.sum(gradient).astype(np.float32)
            return summed

    def apply_gradients(
        self, gradients: Mapping[str, Any] | None = None, *, learning_rate: float | None = None
    ) -> None:
        """Clip the gradients and take an optimiser step, separately for the network and each block.

        A network or block whose gradient is 0 is skipped.

        Args:
            gradients: Use these instead: arrays by name, for all weights of the network, of any blocks, or of both.
            learning_rate: By default the run's current learning rate.
        """
        rate = _read_options(learning_rate=learning_rate).get("learning_rate", self._scheduled["learning_rate"])
        self._gluon.check_frozen()
        by_block = None
        if gradients is not None:
            by_block = self._gluon.read_gradients(gradients)
        with self._assert_same_call("apply_gradients", rate, list(by_block or ())):
            self._gluon.apply(by_block or self._gluon.take_gradients(), partial(self._step, rate))

    def _step(self, learning_rate: float, block: str, optimizer: "ShardedOptimizer") -> None:
        """Step on the gradients that the ranks have put into an optimiser. The network's `block` has no name."""
        with np.errstate(over="ignore", invalid="ignore"):
            metrics = self._sum_over_ranks({}, optimizer)
        if not math.isfinite(metrics["grad_norm"]):
            raise Diverged(f"The gradient of {block or 'the network'} is NaN or infinite. Try a lower learning_rate.")
        optimizer.step(learning_rate, metrics["grad_norm"])
        if not block:
            self._histories.setdefault("apply_gradients", []).append(metrics)
            self._gradient_steps += 1

    def normalize(self, observations: Any) -> Any:
        """Return observations as a minibatch holds them: as NDArrays, with one leading axis of rows.

        Args:
            observations: Raw, as a batch or a rollout holds them, with any leading axes.
        """
        return self._gluon.normalize(observations)

    # For either kind of update

    def predict(
        self,
        observations: Any,
        states: Any = None,
        global_state: Any = None,
        *,
        actions: Any = None,
        action_masks: Any = None,
    ) -> Prediction:
        """Return all of the network's outputs, with the current weights. Values are in the learner's units.

        Args:
            observations: Raw, as a batch or a rollout holds them, with any leading axes.
            states: (..., S), with memory. None means a state of zeros.
            global_state: (..., G). Without it, a central critic gives no `values`.
            actions: (..., K), as a batch holds them. The result then has their `log_probs`.
            action_masks: (..., logits), for those `log_probs`.
        """
        return self._predict(1.0, observations, states, global_state, actions=actions, action_masks=action_masks)

    def _predict(
        self,
        value_scale: float,
        observations: Any,
        states: Any = None,
        global_state: Any = None,
        *,
        actions: Any = None,
        action_masks: Any = None,
    ) -> Prediction:
        with self._gluon.taken_back():
            prediction = self._agent.predict(
                observations, states, global_state, value_scale=value_scale, runtime=self._runtime
            )
            if actions is None:
                return prediction
            log_probs = self._log_probs.of_actions(
                prediction.outputs, actions, action_masks, self._scheduled["epsilon"]
            )
        return prediction | {"log_probs": log_probs}

    def weights(self) -> dict[str, np.ndarray]:
        """Return copies of all weights, by names such as `network.trunk.0.weight`."""
        with self._gluon.taken_back():
            return self._agent.model.state()

    def set_weights(self, weights: Mapping[str, Any], reset_optimizer: bool | Mapping[str, Any] = False) -> None:
        """Replace some weights, or all.

        Args:
            weights: Arrays by name, of the shapes that `weights()` gives.
            reset_optimizer: True resets the optimisers' state for these weights. A dict of boolean masks, each
                of which broadcasts to its weight's shape, clears only those entries.
        """
        current = self.weights()
        if not isinstance(reset_optimizer, Mapping):
            reset_optimizer = dict.fromkeys(weights, reset_optimizer)
        for name in [*weights, *reset_optimizer]:
            if name not in current:
                raise InputError(f"There is no weight named {name!r}.{suggest(str(name), current)}")
        given = {name: np.asarray(array, np.float32) for name, array in weights.items()}
        for name, array in given.items():
            if array.shape != current[name].shape:
                raise InputError(f"The weight {name} has the shape {current[name].shape}, not {array.shape}.")
            if not np.isfinite(array).all():
                raise RunError(f"set_weights was given a NaN or infinite number for {name}.")
        masks = {}
        for name, mask in reset_optimizer.items():
            try:
                masks[name] = np.broadcast_to(np.asarray(mask, bool), current[name].shape)
            except ValueError:
                raise InputError("Each mask of reset_optimizer must broadcast to the shape of its weight.") from None
        with self._assert_same_call("set_weights", given, masks), self._gluon.taken_back():
            self._agent.model.restore(current | given)
            self.optimizers.clear_entries({name: mask for name, mask in masks.items() if mask.any()})

    def average(self, values: Any) -> Any:
        """Return the mean of `values` along its first axis, over the rows of all workers. A number is one row."""
        rows = np.atleast_1d(to_numpy(values).astype(np.float64))
        with self._assert_same_call("average", rows.shape[1:]):
            return self._ranks.sum(rows.sum(axis=0)) / self._ranks.sum(len(rows))

    def refresh_targets(self) -> Batch:
        """Return the batch again, with the `old_values`, advantages and targets that the current weights give."""
        if self._remake_batch is None:
            raise InputError("refresh_targets can be called only during an update.")
        with self._assert_same_call("refresh_targets"), self._gluon.taken_back():
            return self._remake_batch()

    def set_env_attr(self, name: str, value: Any) -> None:
        """Set the attribute `name` to `value` in every training env or its wrapper, as its next episode begins."""
        value = trees.copied(value, f"set_env_attr({name!r})")
        with self._assert_same_call("set_env_attr", name, value), self._ranks.sync_errors():
            self._envs.set_attribute(name, value)

    # PPO calls the next three. They are not for an update function.

    def begin_iteration(self, step: int, shuffling_rng: np.random.Generator) -> None:
        """Read the schedules at `step`, and derive the iteration's random numbers from it."""
        self.step = step
        self.rng = seeds.generator(self.config.seed, seeds.Stream.LEARNER, step)
        self._scheduled = scheduled_values(self.config, step)
        self._shuffling_rng = shuffling_rng
        self._histories: dict[Any, list[Metrics]] = {}
        self._logged: dict[str, list[float]] = {}
        self._gluon.begin_iteration()
        self._gradient_steps = 0
        self._mxnet_seedings = 0
        if self._agent.may_draw_random_numbers:
            self._seed_mxnet()

    @contextmanager
    def updating(self, remake_batch: Callable[[], Batch], successors: "Successors") -> Iterator[None]:
        """Surround an update, in which `refresh_targets` calls `remake_batch`. One rank's error is raised on all."""
        self._remake_batch = remake_batch
        self._successors = successors
        try:
            with self._ranks.sync_errors():
                yield
                self._gluon.check_update()
        finally:  # Both hold the rollout's frames.
            self._remake_batch = None
            self._successors = None

    def end_iteration(self, update_metrics: Metrics, diagnostics: Mapping[str, Any]) -> dict[str, Any]:
        """Set and return `metrics`. Where losses share a term's name, it is that of the loss that was fitted first."""
        metrics: dict[str, Any] = {}
        for history in self._histories.values():
            for name, mean in _means(history).items():
                metrics.setdefault(name, mean)
        logged = {name: sum(means) / len(means) for name, means in self._logged.items()}
        metrics.update(self._ranks.mean_by_name(logged | update_metrics))
        metrics["gradient_steps"] = self._gradient_steps
        for name, value in diagnostics.items():
            metrics.setdefault(name, value)
        self.metrics = metrics
        return metrics

    def _optimizer_for(self, optimizer: Any, names: list[str] | None) -> "ShardedOptimizer":
        """Return the optimiser that calls of `fit` with this `optimizer` and these weights share."""
        words = sorted(names or ())
        if optimizer:
            words.insert(0, references.display_name(optimizer))
        key = " ".join(words)  # Checkpoints hold these keys.
        if key not in self.optimizers:
            self.optimizers.add(key, self._agent.model, optimizer, names)
        return self.optimizers[key]

    def _weight_names(self, wanted: str | Iterable[str] | None) -> list[str] | None:
        """Return the trained weights that these names of weights or layers cover."""
        if wanted is None:
            return None
        if isinstance(wanted, str):
            wanted = [wanted]
        known = list(self._agent.model.trained.shapes)
        covered = set()
        for prefix in list(wanted) or [""]:
            names = [name for name in known if name == prefix or name.startswith(f"{prefix}.")]
            if not names:
                raise InputError(
                    f"No trained weight or layer is named {prefix!r}. The weights are: {', '.join(known)}."
                )
            covered.update(names)
        return [name for name in known if name in covered]

    def _seed_mxnet(self) -> None:
        """Seed MXNet's generator from the step, since it cannot be saved. That takes milliseconds."""
        from ppo_mx.runtime.engine import mx

        position = (self.step, self._ranks.index, self._mxnet_seedings)
        mx.random.seed(seeds.integer_seed(self.config.seed, seeds.Stream.GLUON, *position))
        self._mxnet_seedings += 1

    def _assert_same_call(self, call: str, *arguments: Any) -> AbstractContextManager[None]:
        """Stop the run unless all ranks have come to this call with these arguments."""
        digest = ""
        if self._ranks.count > 1:
            digest = trees.checksum(*trees.encode(arguments))
        return self._ranks.assert_same_call(f"learner.{call}", digest)


def _read_options(**given: Any) -> dict[str, Any]:
    """Validate the options of `fit` that are not None, as the settings of those names are validated."""
    options = {}
    for name, value in given.items():
        if value is not None:
            options[name] = setting_types.read_setting(name, FIT_OPTIONS[name], value)
    return options


def _in_float32(arrays: Arrays) -> Arrays:
    """Convert float64 once, and not in each minibatch. The advantages are always copied, to be written to."""
    converted = dict(arrays)
    for name, array in arrays.items():
        if name == "advantages" or (array.ndim and array.dtype == np.float64):
            converted[name] = array.astype(np.float32)
    return converted


def _means(history: list[Metrics]) -> Metrics:
    means = {}
    for name in history[0]:
        means[name] = sum(metrics[name] for metrics in history) / len(history)
    return means
