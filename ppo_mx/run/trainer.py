"""PPO with what a run needs around it: timers, signal checks, agreement between ranks, and a state to save."""

from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ppo_mx import seeds
from ppo_mx.algorithm.ppo import PPO
from ppo_mx.backend.engine import mx
from ppo_mx.backend.optimizers import merged
from ppo_mx.config import Config
from ppo_mx.config.rules import env_count
from ppo_mx.envs.interface import EnvPlan
from ppo_mx.errors import InputError
from ppo_mx.parallel.ranks import ALONE, Ranks
from ppo_mx.run.episodes import EpisodeLog


def plan_envs(config: Config, ranks: Ranks = ALONE, threads: int = 1) -> EnvPlan:
    if env_count(config) < ranks.count:
        raise InputError(f"{ranks.count} workers cannot share {env_count(config)} envs. Raise num_envs or paths.")
    max_steps = config.max_path_length if config.paths else None
    return EnvPlan(ranks.share(env_count(config)), config.seed, seeds.Stream.TRAINING, max_steps, threads)


class Trainer:
    def __init__(self, ppo: PPO, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called before each action and each minibatch, and may raise to abandon the iteration."""
        self.ppo, self.agent, self.episodes = ppo, ppo.agent, EpisodeLog(ppo.config.info_keys)
        self.draws_with_mxnet = False
        """Whether the user's loss or optimiser may use MXNet's generator, which takes milliseconds to seed."""
        self._seconds: Counter[str] = Counter()
        self._wrap(ppo.collector, "act", before=check)
        self._wrap(ppo.collector, "collect", together=True)
        self._wrap(ppo, "gradient", before=self._together(check))

    def _together(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.ppo.ranks.together()(function) if self.ppo.ranks.count > 1 else function

    def _wrap(self, owner: Any, name: str, before: Callable[[], None] = lambda: None, together: bool = False) -> None:
        function = self._together(getattr(owner, name)) if together else getattr(owner, name)

        def timed(*arguments: Any) -> Any:
            before()
            began = perf_counter()
            result = function(*arguments)
            self._seconds[name] += perf_counter() - began  # type: ignore[assignment]
            return result

        setattr(owner, name, timed)

    def iterate(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The iteration's metrics and finished episodes."""
        step, ranks, began = self.episodes.step, self.ppo.ranks, perf_counter()
        self._seconds.clear()
        if self.draws_with_mxnet:
            mx.random.seed(seeds.integer_seed(self.ppo.config.seed, seeds.Stream.GLUON, step, ranks.index))
        rollout, metrics = self.ppo.iterate(step)
        episodes, seconds = self.episodes.add(rollout, ranks), perf_counter() - began
        speed = {
            "steps_per_second": (self.episodes.step - step) / seconds,
            "env_seconds": self._seconds["collect"] - self._seconds["act"],
            "inference_seconds": self._seconds["act"],
            "update_seconds": seconds - self._seconds["collect"],
        }
        return self.episodes.metrics() | metrics | speed, episodes

    def state(self) -> dict[str, Any]:
        """This rank's part of all but the agent's own state."""
        ppo = self.ppo
        parts = {"tally": self.episodes, "optimizer": ppo.optimizer, "hook": ppo.hook, "envs": ppo.collector}
        return {name: part.state() for name, part in parts.items()}  # type: ignore[attr-defined]

    def restore(self, state: dict[str, Any]) -> list[str]:
        """From a `whole_state`. Return why any episodes began afresh."""
        self.episodes.restore(state["tally"])
        self.ppo.optimizer.restore(state["optimizer"] if state["format"] > 1 else state["adam"])
        if "hook" in state:
            self.ppo.hook.restore(state["hook"])
        return self.ppo.collector.restore(state["envs"])


def whole_state(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """From every rank's `Trainer.state`. It does not depend on their number."""
    envs = [env for part in parts for env in part["envs"]]
    return parts[0] | {"envs": envs, "optimizer": merged([part["optimizer"] for part in parts])}
