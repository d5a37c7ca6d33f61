"""One iteration of PPO: collect, estimate advantages, update."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from ppo_mx import seeds
from ppo_mx.algorithm.advantages import explained_variance
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.collector import Collector
from ppo_mx.algorithm.normalization import running_returns
from ppo_mx.algorithm.rollout import Decision
from ppo_mx.algorithm.targets import make_batch
from ppo_mx.config.schedules import value_at
from ppo_mx.config.settings import Config
from ppo_mx.envs.interface import EnvPlan, Envs
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel.ranks import ALONE, Ranks, split_evenly
from ppo_mx.run.episodes import Tally

SCHEDULED = ("epsilon", "learning_rate", "clip_range", "value_clip_range")


def env_count(config: Config) -> int:
    return min(config.num_envs, config.paths or config.num_envs)


def plan_envs(config: Config, ranks: Ranks = ALONE, threads: int = 1) -> EnvPlan:
    if env_count(config) < ranks.count:
        raise InputError(f"{ranks.count} workers cannot share {env_count(config)} envs. Raise num_envs or paths.")
    max_steps = config.max_path_length if config.paths else None
    return EnvPlan(ranks.share(env_count(config)), config.seed, seeds.Stream.TRAINING, max_steps, threads)


class Trainer:
    def __init__(self, agent: Agent, envs: Envs, bfloat16: bool = False, ranks: Ranks = ALONE) -> None:
        from ppo_mx.algorithm.learner import Learner

        config = self.config = agent.config
        self.agent = agent
        self.tally = Tally()
        self._ranks = ranks
        self._learner = Learner(agent.model, config, bfloat16, ranks)
        self._actor = agent.model.inference(bfloat16=True) if bfloat16 else agent.model.forward
        self._running_returns = np.zeros(len(envs.indices))
        horizon, quotas = config.horizon, None
        if config.paths:
            shares = split_evenly(config.paths, env_count(config))
            quotas = [len(shares[index]) for index in envs.indices]
            horizon = max(quotas) * config.max_path_length
        self._collector = Collector(envs, horizon, quotas, env_count(config))

    def start(self) -> None:
        self.agent.model.initialize(seeds.integer_seed(self.config.seed, seeds.Stream.WEIGHTS))
        self._collector.start()

    def iterate(self, check: Callable[[], None] = lambda: None) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The iteration's metrics and finished episodes. `check` is called often, and may raise to abandon it."""
        agent, config, ranks, first_step = self.agent, self.config, self._ranks, self.tally.step
        rng = seeds.generator(config.seed, seeds.Stream.TRAINING, first_step, ranks.index)
        settings = {name: getattr(config, name) for name in SCHEDULED}
        scheduled = {
            name: value_at(setting, first_step, config.total_steps)
            for name, setting in settings.items()
            if setting is not None
        }
        greedy = config.epsilon_rule == "greedy"
        inference_seconds = 0.0

        def decide(observations: np.ndarray) -> Decision:
            nonlocal inference_seconds
            check()
            began = perf_counter()
            decision = agent.decide(observations, rng, scheduled["epsilon"], greedy, self._actor)
            inference_seconds += perf_counter() - began
            return decision

        def check_together() -> None:
            with ranks.together():
                check()

        started = perf_counter()
        self._actor.cast_weights()
        with ranks.together():
            rollout = self._collector.collect(decide, first_step)
        collected = perf_counter()

        if agent.reward_scaler:
            returns, self._running_returns = running_returns(
                rollout.rewards, rollout.ended, self._running_returns, config.gamma
            )
            agent.reward_scaler.update(rollout.flat(returns), ranks)
        batch = make_batch(rollout, agent)
        update_metrics = self._learner.update(batch, scheduled, rng, check_together)
        updated = perf_counter()

        # Refitted only now, so that the update saw what the policy saw when it acted.
        if agent.baseline:
            agent.baseline.fit(batch.observations, rollout.flat(rollout.times), batch.value_targets, ranks)
        if agent.normalizer:
            agent.normalizer.update(rollout.flat(rollout.observations), ranks)
        with ranks.together():
            if not agent.model.is_finite():
                raise RunError("The weights became NaN or infinite. Try a lower learning_rate.")

        episodes = self.tally.add(rollout, ranks)
        metrics = {
            **self.tally.metrics(),
            **update_metrics,
            "explained_variance": explained_variance(batch.old_values, batch.value_targets, ranks),
            **scheduled,
            "steps_per_second": (self.tally.step - first_step) / (perf_counter() - started),
            "env_seconds": collected - started - inference_seconds,
            "inference_seconds": inference_seconds,
            "update_seconds": updated - collected,
        }
        return metrics, episodes

    def state(self) -> dict[str, Any]:
        """All but the agent's own state. "envs" holds this rank's envs only."""
        envs = zip(self._collector.envs.state(), self._running_returns.tolist(), strict=True)
        return {
            "tally": self.tally.state(),
            "adam": self._learner.adam.state(),
            "envs": [{**env, "running_return": running_return} for env, running_return in envs],
        }

    def restore(self, state: dict[str, Any]) -> list[str]:
        """From a state whose "envs" are those of all ranks. Return why any episodes began afresh."""
        if len(state["envs"]) != env_count(self.config):
            raise InputError(f"num_envs cannot change on resume: the checkpoint has {len(state['envs'])} envs.")
        self.tally.restore(state["tally"])
        self._learner.adam.restore(state["adam"])
        envs = [state["envs"][index] for index in self._collector.envs.indices]
        reasons = self._collector.restore(envs)
        self._running_returns[:] = [0 if why else env["running_return"] for env, why in zip(envs, reasons, strict=True)]
        return [reason for reason in reasons if reason]
