"""One iteration of PPO: collect, hook, targets, update."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from time import perf_counter
from typing import Any

from ppo_mx import seeds, trees
from ppo_mx.algorithm.advantages import explained_variance
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.auxiliary import AuxiliaryPhase, merged_rollouts
from ppo_mx.algorithm.collector import Collector
from ppo_mx.algorithm.fitting import Fitter
from ppo_mx.algorithm.learner import Learner, ppo_update
from ppo_mx.algorithm.metrics import EpisodeLog, checked_metrics
from ppo_mx.algorithm.targets import Targets, fill_values
from ppo_mx.algorithm.transitions import Transitions
from ppo_mx.config import references
from ppo_mx.envs.interface import Envs
from ppo_mx.errors import InputError
from ppo_mx.parallel.ranks import ALONE, Ranks
from ppo_mx.runtime.interface import Runtime
from ppo_mx.runtime.optimizers import merged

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
        self.envs = envs
        self.episode_log = EpisodeLog(self.config.info_keys)

    @property
    def step(self) -> int:
        return self.episode_log.step

    def start(self) -> None:
        self.collector.start()

    def has_reached_target(self) -> bool:
        return self.episode_log.has_reached(self.config.target_return)

    def iterate(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        step, began = self.step, perf_counter()
        rollout, metrics = self._iterate(step)
        episodes = self.episode_log.add(rollout, self.ranks)
        speed = (self.step - step) / (perf_counter() - began)
        return self.episode_log.metrics() | metrics | {"steps_per_second": speed}, episodes

    def state(self) -> dict[str, Any]:
        """This rank's part of all but the agent's own state."""
        return {
            "tally": self.episode_log.state(),
            "optimizers": self.fitter.state(),
            "last_metrics": self.targets.last_metrics,
            "user_states": [trees.copied(self.targets.user_state, "state")],
            "auxiliary": self.auxiliary.rollouts,
            "envs": self.collector.state(),
        }

    def restore(self, state: dict[str, Any]) -> list[str]:
        """From a `whole_state`. Return why any episodes began afresh."""
        user_states = state["user_states"]
        if len(user_states) not in (1, self.ranks.count):
            count = len(user_states)
            raise InputError(f"Each of {count} workers has a learner.state of its own. Resume with --workers {count}.")
        self.episode_log.restore(state["tally"])
        self.fitter.restore(state["optimizers"])
        self.targets.user_state = user_states[self.ranks.index % len(user_states)]
        self.targets.last_metrics = state["last_metrics"]
        self.auxiliary.restore(state["auxiliary"], self.ranks)
        return self.collector.restore(state["envs"])

    @staticmethod
    def merge_states(parts: list[dict[str, Any]]) -> dict[str, Any]:
        """From every rank's `Trainer.state`. It depends on their number only if the user's states differ."""
        first, *others = user_states = [part["user_states"][0] for part in parts]
        return parts[0] | {
            "envs": [env for part in parts for env in part["envs"]],
            "auxiliary": merged_rollouts([part["auxiliary"] for part in parts]),
            "optimizers": merged([part["optimizers"] for part in parts]),
            "user_states": [first] if all(trees.same(first, other) for other in others) else user_states,
        }

    def _iterate(self, step: int) -> tuple[Transitions, dict[str, Any]]:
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
