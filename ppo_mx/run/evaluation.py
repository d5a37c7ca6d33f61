"""Scoring an agent on whole episodes, in envs of its own, which leaves training untouched."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppo_mx import seeds
from ppo_mx.algorithm.agent import Agent
from ppo_mx.arrays import STATES, Arrays, take
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.interface import Ending, EnvPlan, Envs
from ppo_mx.envs.native import NativeEnvs
from ppo_mx.envs.open import evaluates_natively, open_envs
from ppo_mx.errors import RunError
from ppo_mx.parallel.ranks import ALONE, Ranks, split_evenly
from ppo_mx.run.episodes import mean_of_known
from ppo_mx.run.progress import EvaluationProgress

MAX_ENVS = 10
MAX_NATIVE_ENVS = 100  # With fewer, the envs that meet several long games play on alone, and the cores idle.
NATIVE_GROUPS = 2  # One emulates while the network serves the other. No score depends on the cores.


@dataclass(frozen=True)
class Evaluation:
    endings: list[Ending]

    @property
    def mean_return(self) -> float:
        return float(np.mean([ending.score for ending in self.endings]))

    def summary(self) -> dict[str, Any]:
        returns, count = [ending.score for ending in self.endings], len(self.endings)
        infos = {key: mean_of_known(ending.info[key] for ending in self.endings) for key in self.endings[0].info}
        return {
            "mean_return": self.mean_return,
            "standard_error": float(np.std(returns, ddof=1) / math.sqrt(count)) if count > 1 else None,
            "mean_length": float(np.mean([ending.length for ending in self.endings])),
            "episodes": count,
            "capped": sum(ending.capped for ending in self.endings),
            **{f"{key}_mean": mean for key, mean in infos.items()},
        }

    def details(self) -> dict[str, Any]:
        each = {"returns": [end.score for end in self.endings], "lengths": [end.length for end in self.endings]}
        return self.summary() | each


def describe_score(summary: dict[str, Any]) -> str:
    spread = "" if summary["standard_error"] is None else f" +- {summary['standard_error']:.2f}"
    capped = f", {summary['capped']} capped by a time limit" if summary["capped"] else ""
    return f"mean return {summary['mean_return']:.2f}{spread} over {summary['episodes']} episodes{capped}"


class _Group:
    """Envs that share each call of the network. Each plays its quota, so short episodes are not favoured."""

    def __init__(self, agent: Agent, envs: Envs, quotas: Sequence[int], rng: np.random.Generator) -> None:
        self.envs, self._agent, self._quotas, self._rng = envs, agent, quotas, rng
        self.active = list(range(len(quotas)))
        self.played: list[list[Ending]] = [[] for _ in quotas]
        self.steps = self.episodes_ended = 0
        self._inputs = agent.blank_inputs(len(quotas))

    def reset(self) -> None:
        self._see(self.envs.reset())

    def choose(self, greedy: bool) -> np.ndarray:
        choice = self._agent.act(take(self._inputs, self.active), self._rng, greedy=greedy)
        if STATES in choice:
            self._inputs[STATES][self.active] = choice[STATES]
        return choice["squashed"]

    def step(self, samples: np.ndarray) -> None:
        steps = self.envs.step(samples, self.active)
        if not np.isfinite(steps.rewards).all():
            raise self._fault(int(np.isfinite(steps.rewards).argmin()), "a NaN or infinite reward")
        self._see(steps.observations)
        self.steps += len(self.active)
        self.episodes_ended += len(steps.endings)
        for ending in steps.endings:
            self.played[self.active[ending.row]].append(ending._replace(observation={}))
            if STATES in self._inputs:
                self._inputs[STATES][self.active[ending.row]] = 0
        self.active = [env for env in self.active if len(self.played[env]) < self._quotas[env]]

    def _see(self, observations: Arrays) -> None:
        if fault := self.envs.spaces.find_fault(observations):
            raise self._fault(*fault)
        for name, array in observations.items():
            self._inputs[name][self.active] = array

    def _fault(self, row: int, what: str) -> RunError:
        return RunError(f"Evaluation env {self.envs.indices[self.active[row]]} gave {what}.")


def _play_side_by_side(groups: Sequence[_Group], choose: Callable[[_Group], np.ndarray]) -> None:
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
    stream: seeds.Stream,
    env_state: Sequence[Any] = (),
    ranks: Ranks = ALONE,
    before_step: Callable[[], None] = lambda: None,
    progress: EvaluationProgress | None = None,
) -> Evaluation:
    """By the experiment's `seed` and `eval_*` settings."""
    config, is_native = experiment.config, evaluates_natively(experiment.config)
    count = min(config.eval_episodes, MAX_NATIVE_ENVS if is_native else MAX_ENVS)
    quotas = [len(part) for part in split_evenly(config.eval_episodes, count)]
    parts = split_evenly(count, NATIVE_GROUPS if is_native else ranks.count)
    groups: list[_Group] = []

    def choose(group: _Group) -> np.ndarray:
        before_step()
        if progress:
            progress.show(sum(each.episodes_ended for each in groups), sum(each.steps for each in groups))
        return group.choose(config.eval_deterministic)

    with ranks.together(), ExitStack() as cleanup:
        for number in (number for number in ranks.share(len(parts)) if parts[number]):
            plan = EnvPlan(parts[number], config.seed, stream, config.eval_max_steps, len(parts[number]), env_state)
            envs = cleanup.enter_context(closing(open_envs(experiment, plan)))
            agent.spaces.check_same(envs.spaces)
            rng = seeds.generator(config.seed, stream, number)
            groups.append(_Group(agent, envs, [quotas[index] for index in plan.indices], rng))
        if len(groups) > 1 and isinstance(groups[0].envs, NativeEnvs):
            _play_side_by_side(groups, choose)
        else:
            for group in groups:
                group.reset()
                while group.active:
                    group.step(choose(group))
    return Evaluation(ranks.concatenate([ending for group in groups for played in group.played for ending in played]))
