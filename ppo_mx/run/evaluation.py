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
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.collector import Actors, EnvError
from ppo_mx.algorithm.metrics import mean_of_all
from ppo_mx.arrays import STATES, Arrays, take
from ppo_mx.config import Config
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.interface import EnvPlan, Envs, EpisodeResult
from ppo_mx.envs.open import evaluates_natively, open_envs, open_in_process
from ppo_mx.envs.probe import EnvDescription
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel.ranks import ALONE, Ranks, split_evenly
from ppo_mx.run.progress import EvaluationProgress

DEFAULT_MAX_STEPS = 10_000
MAX_ENVS = 10
MAX_NATIVE_ENVS = 100  # With fewer, the envs that meet several long games play on alone, and the cores idle.
NATIVE_GROUPS = 2  # One emulates while the network serves the other. No score depends on the cores.


@dataclass(frozen=True)
class Evaluation:
    """The episodes of one evaluation."""

    episodes: list[EpisodeResult]

    @property
    def returns(self) -> list[float]:
        return [episode.score for episode in self.episodes]

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    def summary(self) -> dict[str, Any]:
        """Return the numbers of a row of evaluations.csv."""
        count = len(self.episodes)
        standard_error = None
        if count > 1:
            standard_error = float(np.std(self.returns, ddof=1) / math.sqrt(count))
        summary = {
            "mean_return": self.mean_return,
            "standard_error": standard_error,
            "mean_length": float(np.mean([episode.length for episode in self.episodes])),
            "episodes": count,
            "capped": sum(episode.capped for episode in self.episodes),
            "cut": sum(episode.cut for episode in self.episodes),
        }
        for key in self.episodes[0].info:
            summary[f"{key}_mean"] = mean_of_all(episode.info[key] for episode in self.episodes)
        return summary

    def details(self) -> dict[str, Any]:
        """Return the summary, and each episode's return and length."""
        return self.summary() | {"returns": self.returns, "lengths": [episode.length for episode in self.episodes]}


def describe_score(summary: dict[str, Any]) -> str:
    text = f"mean return {summary['mean_return']:.2f}"
    if summary["standard_error"] is None:
        text += " in 1 episode"
    else:
        text += f" +- {summary['standard_error']:.2f} over {summary['episodes']} episodes"
    if summary["capped"]:
        text += f", {summary['capped']} capped by a time limit"
    if summary["cut"]:
        text += f". The score is partial: eval_max_steps cut {summary['cut']} of the episodes short"
    return text


def step_cap(config: Config, time_limit: int) -> int:
    """Return the step at which an evaluation cuts an episode. By default that is never within the env's time limit."""
    return config.eval_max_steps or max(time_limit, DEFAULT_MAX_STEPS)


class Group:
    """Envs that share each call of the network. Each plays its quota, so short episodes are not favoured."""

    def __init__(self, agent: Agent, envs: Envs, quotas: Sequence[int], rng: np.random.Generator) -> None:
        self.envs = envs
        self.active = [env for env, quota in enumerate(quotas) if quota]
        self.played: list[list[EpisodeResult]] = [[] for _ in quotas]
        self.steps = 0
        self.episodes_ended = 0
        self._agent = agent
        self._quotas = quotas
        self._rng = rng
        self._actors = Actors(agent, envs)
        self._time = 0
        self._noise_seed: int | None = None

    @property
    def inputs(self) -> Arrays:
        """What each row's next action will be chosen from."""
        return self._actors.inputs

    def reset(self) -> None:
        self._actors.see(self.envs.reset())
        self._actors.check(self._actors.inputs)

    def choose(self, greedy: bool, epsilon: float = 0.0) -> Arrays:
        """Return the actions of the envs that are still playing."""
        rows = self._actors.rows_of(self.active)
        noise_interval = self._agent.distribution.noise_interval
        if greedy or not noise_interval:
            return self._agent.act(take(self._actors.inputs, rows), self._rng, epsilon, greedy)

        # Hold the noise as training does, where each rollout also begins with new noise.
        config = self._agent.config
        if self._time == config.horizon and not config.paths:
            self._time = 0
        if self._time % noise_interval == 0:
            self._noise_seed = int(self._rng.integers(2**63))
        self._time += 1
        # A row's noise depends on its place in the batch, so the envs that have finished keep theirs.
        return take(self._agent.act(self._actors.inputs, self._rng, epsilon, greedy, self._noise_seed), rows)

    def step(self, choice: Arrays) -> None:
        rows = self._actors.rows_of(self.active)
        steps = self._actors.step(choice["squashed"], choice.get(STATES), self.active, rows)
        self.steps += len(self.active)
        self.episodes_ended += len(steps.episodes)
        for episode in steps.episodes:
            self.played[episode.env].append(episode)
        self.active = [env for env in self.active if len(self.played[env]) < self._quotas[env]]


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
    """Play the episodes that the experiment's `seed` and `eval_*` settings ask for."""
    config = experiment.config
    is_native = evaluates_natively(config) and not env.may_remember
    group_indices, quotas = _divide_episodes(config.eval_episodes, env, is_native, ranks.count)
    open_group = open_in_process if env.is_vector else open_envs
    episodes_in_a_row = None
    if env.may_remember:
        episodes_in_a_row = config.eval_episodes
    groups: list[Group] = []

    def choose(group: Group) -> Arrays:
        before_step()
        if progress:
            episodes_ended = sum(each.episodes_ended for each in groups)
            progress.show(episodes_ended, sum(quotas), sum(each.steps for each in groups))
        return group.choose(config.eval_deterministic, config.eval_epsilon)

    with ranks.sync_errors(), naming_evaluation_errors(), ExitStack() as cleanup:
        for number in ranks.share(len(group_indices)):
            indices = group_indices[number]
            if not indices:
                continue
            plan = EnvPlan(
                indices,
                config.seed,
                stream,
                step_cap(config, env.time_limit),
                spaces=agent.spaces,
                env_state=env_state,
                prefers_vector=is_native or env.is_vector,
                episodes_in_a_row=episodes_in_a_row,
            )
            envs = cleanup.enter_context(closing(open_group(experiment, plan)))
            rng = seeds.generator(config.seed, stream, number)
            groups.append(Group(agent, envs, [quotas[index] for index in indices], rng))
        if len(groups) > 1 and groups[0].envs.releases_gil:
            _play_side_by_side(groups, choose)
        else:
            _play_in_turn(groups, choose)
    episodes = []
    for group in groups:
        for played in group.played:
            episodes += played
    return Evaluation(ranks.concatenate(episodes))


def _divide_episodes(
    episodes: int, env: EnvDescription, is_native: bool, rank_count: int
) -> tuple[list[range], list[int]]:
    """Return the envs of each group, and how many episodes each env plays."""
    if env.vector_size:  # Each of its envs may be another task, so all play equally often.
        quota = math.ceil(episodes / env.vector_size)
        if env.may_remember:
            quota = episodes
        return [range(env.vector_size)], [quota] * env.vector_size
    if env.may_remember:
        env_count = 1
    elif is_native:
        env_count = min(episodes, MAX_NATIVE_ENVS)
    else:
        env_count = min(episodes, MAX_ENVS)
    quotas = [len(part) for part in split_evenly(episodes, env_count)]
    if is_native:
        return split_evenly(env_count, NATIVE_GROUPS), quotas
    return split_evenly(env_count, rank_count), quotas


def _play_in_turn(groups: Sequence[Group], choose: Callable[[Group], Arrays]) -> None:
    for group in groups:
        group.reset()
        while group.active:
            group.step(choose(group))


def _play_side_by_side(groups: Sequence[Group], choose: Callable[[Group], Arrays]) -> None:
    """Step each group in a thread, since native envs release the GIL. The network stays in this thread."""
    with ThreadPoolExecutor(len(groups)) as pool:
        pending = deque((group, pool.submit(group.reset)) for group in groups)
        while pending:
            group, stepping = pending.popleft()
            stepping.result()
            if group.active:
                pending.append((group, pool.submit(group.step, choose(group))))


@contextmanager
def naming_evaluation_errors() -> Iterator[None]:
    """Add to an env's error that it came in an evaluation."""
    try:
        yield
    except EnvError as error:
        raise RunError(f"{error} in an evaluation.") from None


def refuse_unusable_epsilon(config: Config, spaces: Spaces) -> None:
    if config.eval_epsilon and not spaces.actions.sizes:
        raise InputError(f"eval_epsilon is for discrete actions, but the action space is {spaces.actions.space}.")
