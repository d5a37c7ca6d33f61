"""PPO with what a run needs around it: the count of steps and episodes, and a state to save."""

from time import perf_counter
from typing import Any

from ppo_mx import seeds, trees
from ppo_mx.algorithm.auxiliary import merged_rollouts
from ppo_mx.algorithm.ppo import OPEN_STEPS, PPO
from ppo_mx.config import Config, references
from ppo_mx.envs.interface import EnvPlan
from ppo_mx.envs.open import prefers_vector_env
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.parallel.ranks import ALONE, Ranks
from ppo_mx.run.episodes import EpisodeLog
from ppo_mx.runtime.optimizers import merged


def plan_envs(
    config: Config, ranks: Ranks = ALONE, threads: int = 1, spaces: Spaces | None = None, is_new_run: bool = True
) -> EnvPlan:
    if config._env_count < ranks.count:
        raise InputError(f"{ranks.count} workers cannot share {config._env_count} envs. Raise num_envs or paths.")
    max_steps = config.max_path_length if config.paths else None
    indices, prefers_vector = ranks.share(config._env_count), prefers_vector_env(config)
    return EnvPlan(
        indices, config.seed, seeds.Stream.TRAINING, max_steps, threads, spaces, (), prefers_vector, is_new_run
    )


class Trainer:
    def __init__(self, ppo: PPO) -> None:
        self.ppo, self.agent, self.episodes = ppo, ppo.agent, EpisodeLog(ppo.config.info_keys)
        self._fingerprints, self._unsaved_before = self._take_fingerprints(), list[str]()

    def _take_fingerprints(self) -> dict[str, str]:
        functions = {name: getattr(self.ppo.config, name) for name in OPEN_STEPS}
        return {
            name: references.fingerprint(references.resolve(each), depth=5) for name, each in functions.items() if each
        }

    def unsaved_state(self) -> list[str]:
        """The settings whose functions have changed a global variable, a closure or an attribute."""
        changed = [name for name, now in self._take_fingerprints().items() if now != self._fingerprints[name]]
        return sorted({*self._unsaved_before, *changed})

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
            "auxiliary": ppo.auxiliary.rollouts,
            "envs": ppo.collector.state(),
        }

    def restore(self, state: dict[str, Any]) -> list[str]:
        """From a `whole_state`. Return why any episodes began afresh."""
        ppo, user_states = self.ppo, state["user_states"]
        if len(user_states) not in (1, ppo.ranks.count):
            count = len(user_states)
            raise InputError(f"Each of {count} workers has a learner.state of its own. Resume with --workers {count}.")
        self._unsaved_before = state["unsaved_state"]
        self.episodes.restore(state["tally"])
        ppo.fitter.restore(state["optimizers"])
        ppo.targets.user_state = user_states[ppo.ranks.index % len(user_states)]
        ppo.targets.last_metrics = state["last_metrics"]
        ppo.auxiliary.restore(state["auxiliary"], ppo.ranks)
        return ppo.collector.restore(state["envs"])


def whole_state(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """From every rank's `Trainer.state`. It depends on their number only if the user's states differ."""
    first, *others = user_states = [part["user_states"][0] for part in parts]
    return parts[0] | {
        "envs": [env for part in parts for env in part["envs"]],
        "auxiliary": merged_rollouts([part["auxiliary"] for part in parts]),
        "optimizers": merged([part["optimizers"] for part in parts]),
        "user_states": [first] if all(trees.same(first, other) for other in others) else user_states,
    }
