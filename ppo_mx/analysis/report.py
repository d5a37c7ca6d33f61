"""Methods compared over envs and seeds."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ppo_mx.analysis import statistics
from ppo_mx.analysis.runs import Run, group_runs
from ppo_mx.config.changes import INCIDENTAL
from ppo_mx.config.experiment import base_config
from ppo_mx.config.kinds import as_typed
from ppo_mx.errors import InputError
from ppo_mx.run_folder.folder import SCORE, RunFolder

FEW_SEEDS, LONGEST_NAME = 5, 60
# These change the task or its scoring, and so what a score means.
PROTOCOL = (
    *("eval_deterministic", "eval_max_steps", "env_kwargs", "env_wrappers", "sticky_actions", "full_action_space"),
    *("mode", "difficulty", "frame_skip", "noop_max", "max_frames"),
)
HUMAN_NORMALIZED = "human-normalised score"


class Result(NamedTuple):
    run: Run
    env: str
    score: float
    details: dict[str, Any]
    """As `evaluate --json` names them, and the `source`."""
    anchors: tuple[float, float] | None


class Estimate(NamedTuple):
    measure: str
    method: str
    value: float
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        return f"{self.value:.2f}" + ("" if self.low is None else f" [{self.low:.2f}, {self.high:.2f}]")


def read_result(run: Run, score_file: str) -> Result | None:
    """From the score file. Without the usual one, from the last evaluation, or else the last training episodes."""
    folder, details = run.folder, run.folder.read_score(score_file)
    details = details and details | {"source": score_file}
    for table, name in ((folder.evaluations, "mean_return"), (folder.metrics, "return_mean")):
        if not details and score_file == SCORE and (rows := [row for row in table.rows() if row.get(name) is not None]):
            details = {"step": rows[-1]["step"]} if table is folder.metrics else dict(rows[-1])
            details |= {"mean_return": rows[-1][name], "source": table.path.name}
    if not details:
        return None
    task = None
    with suppress(InputError):  # The user's factory has made something that is no Atari game.
        task = base_config(run.settings)._benchmark_task()
    return Result(run, task[0] if task else run.settings["env"], details["mean_return"], details, task and task[1:])


def _folder_name(runs: Sequence[Run]) -> str:
    """What the runs' folders are called but for the seed, or else the folder that holds them. It may be empty."""
    for names in ([run.folder.path.name for run in runs], [run.folder.path.parent.name for run in runs]):
        bare = {re.sub(r"[-_]?seed=?\d+.*", "", name) for name in names}
        if len(bare) == 1 and all(bare):
            return bare.pop()
    return ""


class Report:
    def __init__(self, folders: Sequence[RunFolder], score_file: str = SCORE) -> None:
        results = {run: read_result(run, score_file) for run in map(Run.read, folders)}
        self._unscored = [run for run, result in results.items() if result is None]
        self._results = {run: result for run, result in results.items() if result}
        if not self._results:
            raise InputError(f"No run has a score yet, or a {score_file} of its last checkpoint.")
        for run, result in self._results.items():
            run.settings["env"] = result.env  # A game has one name, however it was typed.
        groups = group_runs(list(self._results), ("env", "eval_episodes", *INCIDENTAL), unnamed="ppo")
        self.methods: dict[str, list[Result]] = {}
        self._long_names: dict[str, str] = {}
        for number, (name, runs) in enumerate(groups.items(), 1):
            short = name if len(name) <= LONGEST_NAME else _folder_name(runs)
            short = short if short and short not in self.methods else f"method {number}"
            self._long_names |= {short: name} if short != name else {}
            self.methods[short] = [self._results[run] for run in runs]
        self.envs = sorted({result.env for result in self._results.values()})
        self.common_envs = [env for env in self.envs if all(len(self._scores(name, env)) for name in self.methods)]
        self._anchors = {result.env: result.anchors for result in self._results.values() if result.anchors}
        self.scale = HUMAN_NORMALIZED if self._anchors.keys() >= set(self.common_envs) else "score"
        if self.scale == "score" and len(self.common_envs) > 1:
            self.scale = "score from worst run to best"

    def _of(self, method: str, env: str) -> list[Result]:
        return sorted(
            (each for each in self.methods[method] if each.env == env), key=lambda each: each.run.settings["seed"]
        )

    def _scores(self, method: str, env: str) -> np.ndarray:
        return np.array([result.score for result in self._of(method, env)], float)

    def _human_normalized(self, method: str, env: str) -> np.ndarray:
        random, human = self._anchors[env]
        return (self._scores(method, env) - random) / (human - random)

    def normalized(self, method: str) -> list[np.ndarray]:
        """On the envs that all methods have."""
        if self.scale == HUMAN_NORMALIZED:
            return [self._human_normalized(method, env) for env in self.common_envs]
        if len(self.common_envs) == 1:
            return [self._scores(method, self.common_envs[0])]
        everyone = {env: np.concatenate([self._scores(name, env) for name in self.methods]) for env in self.common_envs}
        return [(self._scores(method, env) - scores.min()) / (np.ptp(scores) or 1) for env, scores in everyone.items()]

    def runs_by_env(self) -> dict[str, dict[str, list[RunFolder]]]:
        return {
            env: {name: [each.run.folder for each in self._of(name, env)] for name in self.methods} for env in self.envs
        }

    def _estimate(self, measure: str, method: str, statistic: Any, *scores: statistics.Scores) -> Estimate:
        """With one seed on some env, an interval would leave out that env's spread."""
        has_seeds = min(len(seeds) for each in scores for seeds in each) > 1
        interval = map(float, statistics.stratified_interval(statistic, *scores)) if has_seeds else ()
        return Estimate(measure, method, float(statistic(*scores)), *interval)

    def _means(self) -> Iterator[Estimate]:
        for env, method in itertools.product(self.envs, self.methods):
            if len(scores := self._scores(method, env)):
                yield self._estimate(env, method, lambda each: each[0].mean(axis=-1), [scores])

    def _aggregates(self) -> Iterator[Estimate]:
        for method in self.methods:
            games = [env for env in self._anchors if len(self._scores(method, env))]
            means = {game: float(self._human_normalized(method, game).mean()) for game in sorted(games)}
            yield from (Estimate(f"{game}, {HUMAN_NORMALIZED}", method, mean) for game, mean in means.items())
            if means.keys() >= statistics.ATARI_5.keys():
                yield Estimate("Atari-5, percent", method, statistics.atari_5(means))
        for method in self.methods if self.common_envs else ():
            measure = f"interquartile mean of the {self.scale}"
            yield self._estimate(measure, method, statistics.pooled_interquartile_mean, self.normalized(method))
        for other, method in itertools.permutations(self.methods if self.common_envs else (), 2):
            pair = self.normalized(method), self.normalized(other)
            yield self._estimate(
                f"probability of beating {other}", method, statistics.probability_of_improvement, *pair
            )

    def numbers(self) -> list[list[Any]]:
        means = [
            ["mean return", each.measure, each.method, len(self._of(each.method, each.measure)), *each[2:]]
            for each in self._means()
        ]
        aggregates = [[each.measure, None, each.method, None, *each[2:]] for each in self._aggregates()]
        return [["measure", "env", "method", "seeds", "value", "low", "high"], *means, *aggregates]

    def tables(self) -> list[list[list[str]]]:
        def table(title: str, cells: dict[tuple[str, str], str]) -> list[list[str]]:
            rows = dict.fromkeys(measure for measure, _ in cells)
            return [
                [title, *self.methods],
                *([row, *(cells.get((row, name), "-") for name in self.methods)] for row in rows),
            ]

        means = {each[:2]: f"{each} n={len(self._of(each.method, each.measure))}" for each in self._means()}
        aggregates = {each[:2]: str(each) for each in self._aggregates()}
        return [table("mean return [95% interval]", means), *([table("measure", aggregates)] if aggregates else [])]

    def run_numbers(self) -> list[list[Any]]:
        names = ("step", "mean_return", "standard_error", "episodes", "capped")
        rows = [
            [method, env, result.run.settings["seed"], *map(result.details.get, names)]
            for method, env in itertools.product(self.methods, self.envs)
            for result in self._of(method, env)
        ]
        return [["method", "env", "seed", *names], *rows]

    def run_table(self) -> list[list[str]]:
        def count(number: float | None) -> str:
            return "-" if number is None else f"{number:,.0f}"

        rows = [
            [
                method,
                env,
                str(seed),
                count(step),
                f"{score:,.1f}" + ("" if error is None else f" +- {error:,.1f}"),
                *map(count, counts),
            ]
            for method, env, seed, step, score, error, *counts in self.run_numbers()[1:]
        ]
        return [["method", "env", "seed", "steps", "score", "episodes", "capped"], *rows]

    def notes(self) -> Iterator[str]:
        yield from (f"{short}: {name}" for short, name in self._long_names.items())
        yield from (f"Warning: {run.folder.path} has no score, and is left out." for run in self._unscored)
        for env in self.envs:
            protocols = [_protocol(result) for result in self._results.values() if result.env == env]
            for name in protocols[0]:
                if len(values := sorted({as_typed(protocol[name]) for protocol in protocols})) > 1:
                    yield f"Warning: on {env} the protocols differ in {name}: {', '.join(values)}."
        for method, results in self.methods.items():
            yield from _gaps(method, results, self.envs)
            yield from _time_limits(method, results, self.envs)


def _protocol(result: Result) -> dict[str, Any]:
    settings, details = result.run.settings | (result.details.get("changed_settings") or {}), result.details
    settings["eval_deterministic"] = details.get("deterministic", settings["eval_deterministic"])
    steps = settings["total_steps"] if settings["target_return"] is not None else details.get("step") or 0
    measured = {"steps": float(f"{steps:.2g}"), "source": details["source"], "episodes": details.get("episodes")}
    return measured | {name: settings.get(name) for name in PROTOCOL}


def _gaps(method: str, results: list[Result], envs: list[str]) -> Iterator[str]:
    seeds = {env: sum(result.env == env for result in results) for env in envs}
    if missing := [env for env, count in seeds.items() if not count]:
        yield f"Warning: {method} has no run on {', '.join(missing)}. Aggregates take the envs that all have."
    if 0 < len(lacking := [game for game in statistics.ATARI_5 if not seeds.get(game)]) < len(statistics.ATARI_5):
        yield f"Warning: {method} has no Atari-5 score, as it lacks {', '.join(lacking)}."
    if few := [f"{env} ({count})" for env, count in seeds.items() if 0 < count < FEW_SEEDS]:
        yield f"Warning: {method} has too few seeds for a sound interval, under {FEW_SEEDS}, on {', '.join(few)}."
    if len(set(seeds.values()) - {0}) > 1:
        yield f"Warning: {method} has more seeds on some envs, which weigh more in its interquartile mean."


def _time_limits(method: str, results: list[Result], envs: list[str]) -> Iterator[str]:
    def total(name: str, env: str) -> float:
        return sum(result.details.get(name) or 0 for result in results if result.env == env)

    capped = {env: count for env in envs if (count := total("capped", env))}
    if capped:
        counts = ", ".join(f"{env} ({count:,.0f})" for env, count in capped.items())
        yield f"Note: a time limit ended episodes of {method} on {counts}."
    stalled = [game for game in statistics.ATARI_5 if capped.get(game, 0) > total("episodes", game) / 2]
    if stalled and {result.env for result in results} >= statistics.ATARI_5.keys():
        yield (
            f"Warning: most games of {method} on {', '.join(stalled)} ran to the time limit, "
            "so its Atari-5 score may reward stalling."
        )
