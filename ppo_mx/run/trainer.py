"""PPO with what a run needs around it: the count of steps and episodes, and a state to save."""

from time import perf_counter
from typing import Any

from ppo_mx import seeds, trees
from ppo_mx.algorithm.ppo import PPO
from ppo_mx.config import Config
from ppo_mx.envs.interface import EnvPlan
from ppo_mx.errors import InputError
from ppo_mx.parallel.ranks import ALONE, Ranks
from ppo_mx.run.episodes import EpisodeLog
from ppo_mx.runtime.optimizers import merged


def plan_envs(config: Config, ranks: Ranks = ALONE, threads: int = 1) -> EnvPlan:
    if config._env_count < ranks.count:
        raise InputError(f"{ranks.count} workers cannot share {config._env_count} envs. Raise num_envs or paths.")
    max_steps = config.max_path_length if config.paths else None
    return EnvPlan(ranks.share(config._env_count), config.seed, seeds.Stream.TRAINING, max_steps, threads)


class Trainer:
    def __init__(self, ppo: PPO) -> None:
        self.ppo, self.agent, self.episodes = ppo, ppo.agent, EpisodeLog(ppo.config.info_keys)

    def iterate(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The iteration's metrics and finished episodes."""
        step, began = self.episodes.step, perf_counter()
        rollout, metrics = self.ppo.iterate(step)
        episodes = self.episodes.add(rollout, self.ppo.ranks)
        speed = (self.episodes.step - step) / (perf_counter() - began)
        return self.episodes.metrics() | metrics | {"steps_per_second": speed}, episodes

    def state(self) -> dict[str, Any]:
        """This rank's part of all but the agent's own state."""
        ppo = self.ppo
        return {
            "tally": self.episodes.state(),
            "optimizers": ppo.fitter.state(),
            "last_metrics": ppo.targets.last_metrics,
            "user_states": [trees.copied(ppo.targets.user_state, "state")],
            "envs": ppo.collector.state(),
        }

    def restore(self, state: dict[str, Any]) -> list[str]:
        """From a `whole_state`. Return why any episodes began afresh."""
        ppo, user_states = self.ppo, state["user_states"]
        if len(user_states) not in (1, ppo.ranks.count):
            count = len(user_states)
            raise InputError(f"Each of {count} workers has a learner.state of its own. Resume with --workers {count}.")
        self.episodes.restore(state["tally"])
        ppo.fitter.restore(state["optimizers"])
        ppo.targets.user_state = user_states[ppo.ranks.index % len(user_states)]
        ppo.targets.last_metrics = state["last_metrics"]
        return ppo.collector.restore(state["envs"])


def whole_state(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """From every rank's `Trainer.state`. It depends on their number only if the user's states differ."""
    first, *others = user_states = [part["user_states"][0] for part in parts]
    return parts[0] | {
        "envs": [env for part in parts for env in part["envs"]],
        "optimizers": merged([part["optimizers"] for part in parts]),
        "user_states": [first] if all(trees.same(first, other) for other in others) else user_states,
    }
