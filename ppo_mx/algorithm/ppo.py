"""One iteration of PPO: collect, make targets, update. `run/trainer.py` adds timers, signals and saving."""

import math
from typing import Any

import numpy as np

from ppo_mx import seeds
from ppo_mx.algorithm.advantages import explained_variance, standardize
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.collector import Collector
from ppo_mx.algorithm.hook import RolloutHook
from ppo_mx.algorithm.loss_data import bind_loss
from ppo_mx.algorithm.minibatches import minibatches, sequence_length
from ppo_mx.algorithm.rollout import Rollout
from ppo_mx.algorithm.targets import make_batch
from ppo_mx.arrays import Arrays
from ppo_mx.backend.interface import Backend
from ppo_mx.backend.optimizers import Optimizer
from ppo_mx.config.schedules import scheduled_values
from ppo_mx.envs.interface import Envs
from ppo_mx.errors import Diverged
from ppo_mx.parallel.ranks import ALONE, Ranks


class PPO:
    def __init__(self, agent: Agent, envs: Envs, backend: Backend, ranks: Ranks = ALONE) -> None:
        self.agent, self.config, self.ranks = agent, agent.config, ranks
        self.collector = Collector(agent, envs, backend)
        self.hook = RolloutHook(agent, ranks)
        self.optimizer = Optimizer(agent.model, agent.config, ranks)
        self.gradient = backend.gradient(bind_loss(agent), self.optimizer.gradients, sequence_length(agent))

    def iterate(self, step: int) -> tuple[Rollout, dict[str, Any]]:
        agent, ranks = self.agent, self.ranks
        rng = seeds.generator(self.config.seed, seeds.Stream.TRAINING, step, ranks.index)
        scheduled = scheduled_values(self.config, step)

        agent.begin_statistics(self.collector.inputs, ranks)
        rollout = self.collector.collect(rng, scheduled["epsilon"], step)
        hook_metrics = self.hook.apply(rollout, step)

        agent.update_reward_scale(rollout, self.collector.running_returns, ranks)
        batch = make_batch(rollout, agent, scheduled)

        metrics: dict[str, Any] = self.update(batch, rollout.valid, scheduled["learning_rate"], rng)
        agent.update_statistics(rollout, batch, ranks)  # Only now, so that the update saw what the policy had seen.

        metrics["explained_variance"] = explained_variance(batch["old_values"], batch["value_targets"], ranks)
        self.hook.last_metrics = metrics
        return rollout, metrics | scheduled | hook_metrics

    def update(
        self, batch: Arrays, valid: np.ndarray, learning_rate: float, rng: np.random.Generator
    ) -> dict[str, Any]:
        """Epochs of minibatches. Return the mean of each of the loss's terms."""
        config, ranks = self.config, self.ranks
        advantages = batch["advantages"]
        if config.standardize_advantages == "rollout":
            advantages = standardize(advantages, ranks)
        batch = batch | {"advantages": advantages.astype(np.float32)}

        history, gradient_steps, last_rows = [], 0, None
        for rows, size in minibatches(valid, sequence_length(self.agent) or 1, config, rng, ranks):
            if config.standardize_advantages == "minibatch" and rows is not last_rows:
                batch["advantages"][rows], last_rows = standardize(advantages[rows], ranks), rows
            metrics = ranks.sum_by_name(self.gradient(batch, rows, 1 / size))
            metrics["grad_norm"] = self.optimizer.reduce_gradient()
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                raise Diverged("The loss or its gradient became NaN or infinite. Try a lower learning_rate.")
            history.append(metrics)
            if config.target_kl is not None and metrics["approx_kl"] > config.target_kl:
                break
            self.optimizer.step(learning_rate, metrics["grad_norm"])
            gradient_steps += 1

        if not self.agent.model.is_finite():
            raise Diverged("The weights became NaN or infinite. Try a lower learning_rate.")
        means = {name: sum(metrics[name] for metrics in history) / len(history) for name in history[0]}
        return means | {"gradient_steps": gradient_steps}
