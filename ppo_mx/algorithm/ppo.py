"""One iteration of PPO. Read `PPO.iterate`, and then these files in turn:

collector.py    act, and step the envs
rollout.py      store the steps, and make values, advantages and the batch
minibatches.py  shuffle the batch and divide it
loss.py         the loss
learner.py      the epochs, in `Learner._run_epochs`: a gradient and an optimiser step for each minibatch
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from ppo_mx import seeds, trees
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.auxiliary import AuxiliaryPhase
from ppo_mx.algorithm.collector import Collector
from ppo_mx.algorithm.hooks import Hooks
from ppo_mx.algorithm.learner import Learner, ppo_update
from ppo_mx.algorithm.loss_data import PolicyKl
from ppo_mx.algorithm.metrics import EpisodeLog, value_metrics
from ppo_mx.algorithm.minibatches import sequence_fields, sequence_length, standardize
from ppo_mx.algorithm.normalization import running_returns
from ppo_mx.algorithm.rollout import (
    Rollout,
    flat,
    flat_inputs,
    gae_targets,
    place_fields,
    successors_of,
    to_batch,
    with_fields,
    with_values,
)
from ppo_mx.arrays import Batch
from ppo_mx.config.schedules import value_at
from ppo_mx.envs.interface import Envs
from ppo_mx.errors import InputError
from ppo_mx.parallel.ranks import ALONE, Ranks
from ppo_mx.runtime import Runtime
from ppo_mx.runtime.optimizers import merged


class PPO:
    """Trains an agent, one iteration at a time. With several workers, each rank has one, and its own envs."""

    def __init__(
        self,
        agent: Agent,
        envs: Envs,
        runtime: Runtime,
        ranks: Ranks = ALONE,
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> None:
        """`is_stopping` is asked at each action and each minibatch whether to abandon the iteration."""
        self.agent = agent
        self.config = agent.config
        self.envs = envs
        self.ranks = ranks
        self.collector = Collector(agent, envs, runtime, is_stopping)
        self.learner = Learner(agent, envs, runtime, ranks, is_stopping)
        self.episode_log = EpisodeLog(self.config.info_keys)
        self._hooks = Hooks(agent, self.learner, ranks)
        self._auxiliary = AuxiliaryPhase()
        self._first_env = envs.indices.start * envs.spaces.rows_per_env
        self._estimate_values = partial(agent.values, runtime=runtime)
        self._policy_kl = PolicyKl(agent, runtime)

    @property
    def step(self) -> int:
        """The env steps taken so far, over all ranks."""
        return self.episode_log.step

    def start(self) -> None:
        """Begin the first episodes of a new run. A resumed run calls `restore` instead."""
        self.collector.start()

    def has_reached_target(self) -> bool:
        return self.episode_log.has_reached(self.config.target_return)

    def iterate(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Collect a rollout and learn from it. Return the metrics, and a row for each episode that ended."""
        began = perf_counter()
        first_step = self.step
        rng = seeds.generator(self.config.seed, seeds.Stream.TRAINING, first_step, self.ranks.index)
        self.learner.begin_iteration(first_step, rng)

        # The agent's statistics are the means and variances that normalise observations.
        self.agent.begin_statistics(self.collector.inputs, self.ranks)
        with self.ranks.sync_errors():
            rollout = self.collector.collect(rng, self.learner.scheduled["epsilon"], first_step)
        collected = perf_counter()

        with self._hooks.seeded_globals():
            metrics = self._learn(rollout)
        episodes = self.episode_log.add(rollout.valid, self.collector.episodes, self.ranks)
        finished = perf_counter()

        timings = {
            "env_seconds": collected - began - self.collector.inference_seconds,
            "inference_seconds": self.collector.inference_seconds,
            "update_seconds": finished - collected,
            "steps_per_second": (self.step - first_step) / (finished - began),
        }
        return self.episode_log.metrics() | metrics | timings, episodes

    def _learn(self, rollout: Rollout) -> dict[str, Any]:
        """Make the advantages, update the network, and then the observation normalisation. Return the metrics."""
        rollout = with_values(rollout, self._estimate_values)
        rollout, hook_metrics = self._hooks.run_rollout_hook(rollout)
        self._update_reward_scale(rollout)
        batch = self.make_batch(rollout)

        # An update function may change the batch, so these read it first.
        value_targets = batch.value_targets.copy()
        diagnostics = value_metrics(batch.old_values, value_targets, self.ranks)
        self._auxiliary.store(self.learner, batch)

        remake_batch = partial(self.make_batch, rollout, refresh=True)
        with self.learner.updating(remake_batch, partial(successors_of, rollout, self._first_env)):
            if self.config.update_function is None:
                update_metrics = ppo_update(self.learner, batch)
            else:
                update_metrics = self._hooks.run_update_function(batch)
            self._auxiliary.run_if_due(self.learner)

        inputs = flat_inputs(rollout)
        policy_kl = self._policy_kl(inputs, flat(rollout, rollout.outputs))
        diagnostics["policy_kl"] = float(self.ranks.sum(policy_kl)) / self.ranks.count

        # Observation normalisation (and any fitted baseline) moves only now, so the update saw what the policy saw.
        self.agent.update_statistics(inputs, flat(rollout, rollout.times), value_targets, self.ranks)

        metrics = self.learner.end_iteration(update_metrics, diagnostics)
        self._hooks.refuse_shared_names(hook_metrics, metrics)
        return metrics | self.learner.scheduled | hook_metrics

    def _update_reward_scale(self, rollout: Rollout) -> None:
        """With `scale_rewards`, add the rollout's running returns to the moments that the scale comes from."""
        if self.agent.reward_scaler:
            carried = self.collector.running_returns
            gamma = value_at(self.config.gamma, self.learner.step, self.config.total_steps)
            returns, carried[:] = running_returns(rollout.rewards, rollout.ended, carried, gamma)
            self.agent.reward_scaler.update(returns[rollout.valid], self.ranks)

    def make_batch(self, rollout: Rollout, refresh: bool = False) -> Batch:
        """Add advantages and value targets to a rollout, and flatten it. With `refresh`, estimate its values again."""
        if refresh:
            rollout = with_values(rollout, self._estimate_values, refresh=True)
        rollout = with_fields(rollout, {"rewards": rollout.rewards / self.agent.reward_scale})

        if self.config.advantage_function is None:
            targets = gae_targets(rollout, self.config)
        else:
            targets = self._hooks.run_advantage_function(rollout, refresh)
        rollout = with_fields(rollout, targets | place_fields(rollout, self._first_env))

        if self.agent.has_memory:
            rollout = with_fields(rollout, sequence_fields(rollout.times, sequence_length(self.config), self.step))
        batch = to_batch(rollout)
        # Acting stores the network's outputs and no log-probabilities. These are computed from `batch.old_outputs`.
        batch.old_log_probs = self.learner._log_probs(batch, self.learner.scheduled["epsilon"])
        if self.config.standardize_advantages == "rollout":
            batch.advantages = standardize(batch.advantages, self.ranks)
        return batch

    def state(self) -> dict[str, Any]:
        """Return this rank's part of a checkpoint. The agent saves its own weights and statistics."""
        state = {
            "tally": self.episode_log.state(),
            "optimizers": self.learner.optimizers.state(),
            "last_metrics": dict(self.learner.metrics),
            "user_states": [trees.copied(self.learner.state, "state")],
            "auxiliary": self._auxiliary.rollouts,
            "envs": self.collector.state(),
        }
        blocks = self.learner._gluon.state()
        if blocks and self.ranks.is_leader:  # All ranks hold the same.
            state["blocks"] = blocks
        return state

    @staticmethod
    def merge_states(parts: list[dict[str, Any]]) -> dict[str, Any]:
        """Join every rank's `state()`. Any number of ranks can restore the result, unless the user's states differ."""
        env_states = []
        user_states = []
        for part in parts:
            env_states.extend(part["envs"])
            user_states.extend(part["user_states"])
        if all(trees.same(user_states[0], other) for other in user_states[1:]):
            user_states = user_states[:1]
        return parts[0] | {
            "envs": env_states,
            "auxiliary": AuxiliaryPhase.merge([part["auxiliary"] for part in parts]),
            "optimizers": merged([part["optimizers"] for part in parts]),
            "user_states": user_states,
        }

    def restore(self, state: dict[str, Any]) -> list[str]:
        """Go on from a merged state. Return the reasons why any envs had to begin a fresh episode."""
        count = len(state["user_states"])
        if count not in (1, self.ranks.count):
            raise InputError(
                f"The checkpoint has a separate learner.state for each of {count} workers. "
                f"Resume with --workers {count}."
            )
        self.episode_log.restore(state["tally"])
        self.learner.optimizers.restore(state["optimizers"])
        self.learner._gluon.restore(state.get("blocks", {}))
        self.learner.state = state["user_states"][self.ranks.index % count]
        self.learner.metrics = state["last_metrics"]
        self._auxiliary.restore(state["auxiliary"], self.ranks.index, self.ranks.count)
        return self.collector.restore(state["envs"])
