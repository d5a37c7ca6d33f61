"""One iteration of PPO: collect, hook, targets, update."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from time import perf_counter
from typing import Any

from ppo_mx import seeds
from ppo_mx.algorithm.advantages import explained_variance
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.auxiliary import AuxiliaryPhase
from ppo_mx.algorithm.collector import Collector
from ppo_mx.algorithm.fitting import Fitter
from ppo_mx.algorithm.learner import Learner, ppo_update
from ppo_mx.algorithm.metrics import checked_metrics
from ppo_mx.algorithm.targets import Targets, fill_values
from ppo_mx.algorithm.transitions import Transitions
from ppo_mx.config import references
from ppo_mx.envs.interface import Envs
from ppo_mx.errors import InputError
from ppo_mx.parallel.ranks import ALONE, Ranks
from ppo_mx.runtime.interface import Runtime

OPEN_STEPS = ("rollout_hook", "advantage_function", "update_function", "loss_function")


class PPO:
    def __init__(
        self,
        agent: Agent,
        envs: Envs,
        runtime: Runtime,
        ranks: Ranks = ALONE,
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> None:
        """`is_stopping` is asked at each action and each minibatch whether to abandon the iteration."""
        self.agent, self.config, self.ranks = agent, agent.config, ranks
        self.collector = Collector(agent, envs, runtime, is_stopping)
        self.targets = Targets(agent, ranks)
        self.fitter = Fitter(agent, runtime, ranks, is_stopping)
        self.auxiliary = AuxiliaryPhase()

    def iterate(self, step: int) -> tuple[Transitions, dict[str, Any]]:
        config, began = self.config, perf_counter()
        rng = seeds.generator(config.seed, seeds.Stream.TRAINING, step, self.ranks.index)
        self.fitter.begin(step, rng)

        self.agent.begin_statistics(self.collector.inputs, self.ranks)
        with self.ranks.sync_errors():
            rollout = self.collector.collect(rng, self.fitter.scheduled["epsilon"], step)
        collected = perf_counter()

        runs_users_code = any(getattr(config, name) for name in OPEN_STEPS)
        with seeds.seeded_globals(config.seed, step) if runs_users_code else nullcontext():
            metrics = self._learn(rollout, step)
        return rollout, metrics | {
            "env_seconds": collected - began - self.collector.inference_seconds,
            "inference_seconds": self.collector.inference_seconds,
            "update_seconds": perf_counter() - collected,
        }

    def _learn(self, rollout: Transitions, step: int) -> dict[str, Any]:
        agent, targets, ranks = self.agent, self.targets, self.ranks
        fill_values(rollout, agent)
        hook_metrics = targets.apply_hook(rollout, step)

        agent.update_reward_scale(rollout, self.collector.running_returns, ranks)
        batch = targets.make_batch(rollout, step)
        value_targets = batch.value_targets.copy()
        explained = explained_variance(batch.old_values, value_targets, ranks)
        if self.config.auxiliary_interval:  # Ahead of an update function, which may change the batch.
            self.auxiliary.keep(batch, agent.reward_scale)

        remake = partial(targets.make_batch, rollout, step, again=True)
        learner = Learner(agent, self.fitter, targets, self.collector.envs, ranks, step, remake)
        with ranks.sync_errors():
            returned = references.call_by_name(
                self.config.update_function or ppo_update, {"config": self.config}, learner, batch
            )
            logged = checked_metrics(returned, self.config, "An update function")
            if self.config.auxiliary_interval:
                self.auxiliary.run_if_due(learner, agent.reward_scale)
        measured = {"gradient_steps": self.fitter.gradient_steps, "explained_variance": explained}
        metrics = self.fitter.metrics() | ranks.mean_by_name(logged) | measured
        for name in hook_metrics.keys() & metrics.keys():
            raise ranks.shared(InputError(f"The rollout hook and the update both log {name!r}. Rename one."))

        agent.update_statistics(rollout, value_targets, ranks)  # Only now, so that the update saw what the policy had.
        targets.last_metrics = metrics
        return metrics | self.fitter.scheduled | hook_metrics
