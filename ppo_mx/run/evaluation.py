"""Scoring an agent on whole episodes, in envs of its own, which leaves training untouched."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppo_mx import seeds
from ppo_mx.algorithm.actors import Actors, EnvError
from ppo_mx.algorithm.agent import Agent
from ppo_mx.arrays import STATES, Arrays, take
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.in_process import open_in_process
from ppo_mx.envs.interface import EnvPlan, Envs, EpisodeResult
from ppo_mx.envs.native import NativeEnvs
from ppo_mx.envs.open import evaluates_natively, open_envs
from ppo_mx.envs.probe import EnvDescription
from ppo_mx.errors import RunError
from ppo_mx.parallel.ranks import ALONE, Ranks, split_evenly
from ppo_mx.run.episodes import mean_of_all
from ppo_mx.run.progress import EvaluationProgress

MAX_ENVS = 10
MAX_NATIVE_ENVS = 100  # With fewer, the envs that meet several long games play on alone, and the cores idle.
NATIVE_GROUPS = 2  # One emulates while the network serves the other. No score depends on the cores.


@dataclass(frozen=True)
class Evaluation:
    episodes: list[EpisodeResult]

    @property
    def mean_return(self) -> float:
        return float(np.mean([ending.score for ending in self.episodes]))

    def summary(self) -> dict[str, Any]:
        returns, count = [ending.score for ending in self.episodes], len(self.episodes)
        infos = {key: mean_of_all(ending.info[key] for ending in self.episodes) for key in self.episodes[0].info}
        return {
            "mean_return": self.mean_return,
            "standard_error": float(np.std(returns, ddof=1) / math.sqrt(count)) if count > 1 else None,
            "mean_length": float(np.mean([ending.length for ending in self.episodes])),
            "episodes": count,
            "capped": sum(ending.capped for ending in self.episodes),
            **{f"{key}_mean": mean for key, mean in infos.items()},
        }

    def details(self) -> dict[str, Any]:
        each = {"returns": [end.score for end in self.episodes], "lengths": [end.length for end in self.episodes]}
        return self.summary() | each


def describe_score(summary: dict[str, Any]) -> str:
    spread = "" if summary["standard_error"] is None else f" +- {summary['standard_error']:.2f}"
    capped = f", {summary['capped']} capped by a time limit" if summary["capped"] else ""
    return f"mean return {summary['mean_return']:.2f}{spread} over {summary['episodes']} episodes{capped}"


class Group:
    """Envs that share each call of the network. Each plays its quota, so short episodes are not favoured."""

    def __init__(self, agent: Agent, envs: Envs, quotas: Sequence[int], rng: np.random.Generator) -> None:
        self.envs, self._agent, self._quotas, self._rng = envs, agent, quotas, rng
        self.active = [env for env, quota in enumerate(quotas) if quota]
        self.played: list[list[EpisodeResult]] = [[] for _ in quotas]
        self.steps = self.episodes_ended = 0
        self._actors = Actors(agent, envs)

    def reset(self) -> None:
        self._actors.see(self.envs.reset())
        self._actors.check(self._actors.inputs)

    def choose(self, greedy: bool) -> Arrays:
        return self._agent.act(take(self._actors.inputs, self._actors.rows_of(self.active)), self._rng, greedy=greedy)

    def step(self, choice: Arrays) -> None:
        steps = self._actors.step(
            choice["squashed"], choice.get(STATES), self.active, self._actors.rows_of(self.active)
        )
        self.steps += len(self.active)
        self.episodes_ended += len(steps.episodes)
        for ending in steps.episodes:
            self.played[ending.env].append(ending)
        self.active = [env for env in self.active if len(self.played[env]) < self._quotas[env]]


def _play_side_by_side(groups: Sequence[Group], choose: Callable[[Group], Arrays]) -> None:
    """The network stays in this thread. Native envs step without the GIL."""
    with ThreadPoolExecutor(len(groups)) as pool:
        pending = deque((group, pool.submit(group.reset)) for group in groups)
        while pending:
            group, stepping = pending.popleft()
            stepping.result()
            if group.active:
                pending.append((group, pool.submit(group.step, choose(group))))


def evaluate(
    agent: Agent,
    experiment: Experiment,
    env: EnvDescription,
    stream: seeds.Stream,
    env_state: Sequence[Any] = (),
    ranks: Ranks = ALONE,
    before_step: Callable[[], None] = lambda: None,
    progress: EvaluationProgress | None = None,
) -> Evaluation:
    """By the experiment's `seed` and `eval_*` settings. An env that may remember plays every episode itself."""
    config, is_native = experiment.config, evaluates_natively(experiment.config) and not env.may_remember
    players = 1 if env.may_remember else min(config.eval_episodes, MAX_NATIVE_ENVS if is_native else MAX_ENVS)
    parts = split_evenly(players, NATIVE_GROUPS if is_native else ranks.count)
    if (env.vector_size or 1) > 1:
        players, parts = min(players, env.vector_size or 1), [range(env.vector_size or 1)]
    quotas = [len(part) for part in split_evenly(config.eval_episodes, players)]
    groups: list[Group] = []

    def choose(group: Group) -> Arrays:
        before_step()
        if progress:
            progress.show(sum(each.episodes_ended for each in groups), sum(each.steps for each in groups))
        return group.choose(config.eval_deterministic)

    with ranks.sync_errors(), naming_evaluation_errors(), ExitStack() as cleanup:
        for number in (number for number in ranks.share(len(parts)) if parts[number]):
            plan = EnvPlan(
                parts[number],
                config.seed,
                stream,
                config.eval_max_steps,
                spaces=agent.spaces,
                env_state=env_state,
                prefers_vector=is_native or bool(env.vector_size),
                episodes_in_a_row=config.eval_episodes if env.may_remember else None,
            )
            envs = cleanup.enter_context(closing((open_in_process if env.vector_size else open_envs)(experiment, plan)))
            own_quotas = [quotas[index] if index < players else 0 for index in plan.indices]
            groups.append(Group(agent, envs, own_quotas, seeds.generator(config.seed, stream, number)))
        if len(groups) > 1 and isinstance(groups[0].envs, NativeEnvs):
            _play_side_by_side(groups, choose)
        else:
            for group in groups:
                group.reset()
                while group.active:
                    group.step(choose(group))
    return Evaluation(ranks.concatenate([ending for group in groups for played in group.played for ending in played]))


@contextmanager
def naming_evaluation_errors() -> Iterator[None]:
    try:
        yield
    except EnvError as fault:
        raise RunError(f"{fault} in an evaluation.") from None
