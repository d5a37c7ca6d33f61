"""PPO's update: epochs of minibatches over one batch."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ppo_mx.algorithm.advantages import standardize
from ppo_mx.algorithm.objective import METRICS, behaviour_log_prob, ppo_objective
from ppo_mx.algorithm.rollout import Batch
from ppo_mx.backend.compiled.rewrites import OBSERVATIONS
from ppo_mx.backend.engine import mx
from ppo_mx.backend.model import Model
from ppo_mx.backend.optimizers import Adam
from ppo_mx.config.settings import Config
from ppo_mx.errors import RunError
from ppo_mx.parallel.ranks import ALONE, Ranks

SAMPLE_INPUTS = ("actions", "old_log_probs", "old_values", "advantages", "value_targets", "shares")
SCHEDULED_INPUTS = ("epsilon", "clip_range", "value_clip_range")


class Learner:
    def __init__(self, model: Model, config: Config, bfloat16: bool = False, ranks: Ranks = ALONE) -> None:
        self._model = model
        self._config = config
        self._ranks = ranks
        self.adam = Adam(model.trained, config, model.context, ranks)
        (outputs, values), tiling = model.optimized(bfloat16)
        inputs = {name: mx.sym.var(name) for name in (*SAMPLE_INPUTS, *SCHEDULED_INPUTS)}
        loss, metrics = ppo_objective(mx.sym, config, model.distribution, outputs, values, inputs)
        symbol = mx.sym.Group([mx.sym.make_loss(loss), mx.sym.stop_gradient(metrics)])
        self._program = model.program(symbol, tiling, self.adam.gradients)

    def update(
        self,
        batch: Batch,
        scheduled: Mapping[str, float],
        rng: np.random.Generator,
        before_minibatch: Callable[[], None] = lambda: None,
    ) -> dict[str, float]:
        """Train on the batch, and return the means of the metrics over its minibatches."""
        config, ranks = self._config, self._ranks
        samples = {
            OBSERVATIONS: batch.observations,
            "actions": batch.actions,
            "old_log_probs": self._old_log_probs(batch, scheduled["epsilon"]),
            "old_values": batch.old_values,
            "value_targets": batch.value_targets,
        }
        by_rollout = config.standardize_advantages == "rollout"
        all_advantages = standardize(batch.advantages, ranks) if by_rollout else batch.advantages
        history, applied = [], 0
        for indices in self._minibatches(len(all_advantages), rng):
            before_minibatch()
            advantages = all_advantages[indices]
            if config.standardize_advantages == "minibatch":
                advantages = standardize(advantages, ranks)
            metrics = self._compute_gradient(samples, indices, advantages, scheduled)
            metrics["grad_norm"] = self.adam.reduce_gradient()
            if not math.isfinite(sum(metrics.values())):
                with ranks.together():
                    raise RunError("The loss or its gradient became NaN or infinite. Try a lower learning_rate.")
            history.append(metrics)
            if config.target_kl is not None and metrics["approx_kl"] > config.target_kl:
                break
            self.adam.step(scheduled["learning_rate"], metrics["grad_norm"])
            applied += 1
        self.adam.exchange_moments()
        means = {name: sum(metrics[name] for metrics in history) / len(history) for name in history[0]}
        return {**means, "gradient_steps": applied}

    def _old_log_probs(self, batch: Batch, epsilon: float) -> np.ndarray:
        inputs = {"actions": mx.nd.array(batch.actions), "epsilon": mx.nd.array([epsilon])}
        outputs = mx.nd.array(batch.old_outputs)
        return behaviour_log_prob(mx.nd, self._config, self._model.distribution, outputs, inputs).asnumpy()

    def _minibatches(self, own_samples: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Each sample once an epoch. Every rank yields as many minibatches, though some may be empty."""
        counts = self._ranks.gather(own_samples)
        wanted = self._config.num_minibatches or math.ceil(sum(counts) / self._config.minibatch_size)
        for _ in range(self._config.epochs):
            yield from np.array_split(rng.permutation(own_samples), min(wanted, max(counts)))

    def _compute_gradient(
        self,
        samples: Mapping[str, np.ndarray],
        indices: np.ndarray,
        advantages: np.ndarray,
        scheduled: Mapping[str, float],
    ) -> dict[str, float]:
        """Leave this rank's part of the minibatch's mean gradient with Adam. Return the minibatch's metrics."""
        shares = np.full(len(indices), 1 / self._ranks.sum(len(indices)))
        gradient = self.adam.gradients.whole
        metrics = np.zeros(len(METRICS))
        if not len(indices):
            gradient.host[:] = 0
        for start in range(0, len(indices), self._program.piece_rows):
            piece = slice(start, start + self._program.piece_rows)
            rows = {name: array[indices[piece]] for name, array in samples.items()}
            earlier = gradient.host.copy() if start else None
            metrics += self._program.run(rows | {"advantages": advantages[piece], "shares": shares[piece]}, scheduled)
            gradient.download()
            if earlier is not None:
                gradient.host += earlier
        return dict(zip(METRICS, self._ranks.sum(metrics).tolist(), strict=True))
