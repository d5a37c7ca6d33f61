"""Methods compared over envs and seeds. A method's figures come from its own runs alone."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppo_mx.analysis import statistics
from ppo_mx.analysis.references import Reference, published_reference
from ppo_mx.analysis.runs import Run, differing, group_runs, in_words
from ppo_mx.analysis.scores import Score, read_scores
from ppo_mx.analysis.statistics import ATARI_3_VAL, ATARI_5, Estimate, estimate
from ppo_mx.errors import InputError, suggest
from ppo_mx.run_folder.folder import RunFolder

LONGEST_NAME = 60
STALLING_GAME = "DoubleDunk"  # Its random and human scores are so close that stalling alone is far above both.

Tasks = dict[str, list[Score]]
"""The seeds' scores on each task."""


class Figure(NamedTuple):
    measure: str
    task: str
    method: str
    shows: str
    estimate: Estimate
    scores: Sequence[Score] = ()


def _values(scores: Sequence[Score]) -> np.ndarray:
    return np.array([score.value for score in scores], float)


def _total(scores: Sequence[Score], name: str) -> float:
    return sum(score.record.get(name) or 0 for score in scores)


def _short_name(runs: Sequence[Run]) -> str:
    """What the runs' folders are called but for the seed, or else the folder that holds them. It may be empty."""
    for names in ([run.folder.path.name for run in runs], [run.folder.path.parent.name for run in runs]):
        bare = {re.sub(r"[-_]?seed=?\d+.*", "", name) for name in names}
        if len(bare) == 1 and all(bare):
            return bare.pop()
    return ""


class Report:
    def __init__(
        self,
        folders: Sequence[RunFolder],
        score_file: str | None = None,
        references: Mapping[str, Reference | None] | None = None,
        baseline: str | None = None,
        lists_runs: bool = False,
    ) -> None:
        """A list of runs takes no mean, so it may hold unfinished ones."""
        self.left_out: list[str] = []
        self._notes: list[str] = []
        found: dict[Run, list[Score]] = {}
        for run in map(Run.read, folders):
            found[run], reasons = (
                read_scores(run, score_file) if run.is_finished or lists_runs else ([], [run.unfinished_note])
            )
            self.left_out += reasons
        scores = [score for each in found.values() for score in each]
        if not scores:
            raise InputError(f"No finished run has a score: {'; '.join(self.left_out[:5])}.")
        self._name_origins(scores)
        self._references = self._find_references(scores, references or {})
        self.methods: dict[str, dict[str, Tasks]] = {}
        """By method, and then by what the scores show."""
        groups = group_runs([run for run, each in found.items() if each], across_envs=True, unnamed="ppo")
        for number, (name, runs) in enumerate(groups.items(), 1):
            short = name if len(name) <= LONGEST_NAME else _short_name(runs)
            short = short if short and short not in self.methods else f"method {number}"
            self._notes += [f"{short}: {name}"] * (short != name)
            self.methods[short] = defaultdict(lambda: defaultdict(list))
            own = [score for run in runs for score in found[run]]
            for score in sorted(own, key=lambda score: (self._tasks[score], score.run.settings["seed"])):
                self.methods[short][self._shows[score]][self._tasks[score]].append(score)
        if baseline is not None and baseline not in self.methods:
            raise InputError(f"No method is named {baseline!r}. They are: {', '.join(self.methods)}.")
        plain = next((name for name in self.methods if name.lower() == "ppo"), next(iter(self.methods)))
        self._baselines = [baseline] if baseline else list(self.methods) if len(self.methods) == 2 else [plain]

    def _name_origins(self, scores: Sequence[Score]) -> None:
        """Each name holds all that sets its scores apart from others, so equal names mean equal origins."""
        by_env: dict[str, list[Score]] = defaultdict(list)
        for score in scores:
            by_env[score.env].append(score)
        self._tasks, self._shows = dict[Score, str](), dict[Score, str]()
        varied = differing([score.rules for score in scores])
        for env, played in by_env.items():
            names = differing([score.task for score in played])
            self._tasks |= {score: "  ".join([env, *in_words(score.task, names)]) for score in played}
        for score in scores:
            words = in_words(score.rules, [name for name in score.rules if name in varied or name in score.changes])
            self._shows[score] = score.shows + (f" ({', '.join(words)})" if words else "")

    def _find_references(self, scores: Sequence[Score], given: Mapping[str, Reference | None]) -> dict[str, Reference]:
        envs = {score.env: score for score in scores}
        for env in (env for env, reference in given.items() if env not in envs or not reference):
            raise InputError(
                f"--reference takes ENV=LOW:HIGH for an env of these runs, not {env!r}.{suggest(env, envs)}"
            )
        found = {env: given.get(env) or published_reference(score.run.settings, env)[1] for env, score in envs.items()}
        return {task: reference for score, task in self._tasks.items() if (reference := found[score.env])}

    def _families(self) -> Iterator[tuple[str, str, Tasks]]:
        return ((method, shows, tasks) for method, each in self.methods.items() for shows, tasks in each.items())

    def normalized(self, tasks: Tasks) -> tuple[str, dict[str, np.ndarray]]:
        """The scale, and the scores of those tasks that can share it. A single task needs no reference."""
        known = {task: self._references[task] for task in tasks if task in self._references}
        if not known:
            return "score", {task: _values(scores) for task, scores in tasks.items() if len(tasks) == 1}
        scales = {reference.scale for reference in known.values()}
        scale = scales.pop() if len(scales) == 1 else Reference(0, 1).scale
        return scale, {task: reference.normalized(_values(tasks[task])) for task, reference in known.items()}

    def profiles(self) -> dict[str, dict[str, statistics.Scores]]:
        """By scale, and then by a label that says all that the scores are."""
        found: dict[str, dict[str, statistics.Scores]] = defaultdict(dict)
        for method, shows, tasks in self._families():
            scale, scores = self.normalized(tasks)
            if scores:
                found[scale][f"{method}: {shows} on {', '.join(scores)}"] = list(scores.values())
        return found

    def runs_by_env(self) -> dict[str, dict[str, list[Run]]]:
        runs = {
            method: {score.run: None for tasks in each.values() for scores in tasks.values() for score in scores}
            for method, each in self.methods.items()
        }
        envs = sorted({run.identity["env"] for each in runs.values() for run in each})
        return {
            env: {
                name: [run for run in each if run.identity["env"] == env and run.is_finished]
                for name, each in runs.items()
            }
            for env in envs
        }

    def _means(self) -> Iterator[Figure]:
        for method, shows, tasks in self._families():
            for task, scores in tasks.items():
                yield Figure(
                    "mean return", task, method, shows, estimate(statistics.pooled_mean, [_values(scores)]), scores
                )

    def _aggregates(self) -> Iterator[Figure]:
        for method, shows, tasks in self._families():
            scale, scores = self.normalized(tasks)
            means = {task: float(each.mean()) for task, each in scores.items() if scale != "score"}
            yield from (Figure(f"{task}, {scale}", "", method, shows, Estimate(mean)) for task, mean in means.items())
            yield from (
                Figure(name, "", method, shows, Estimate(value)) for name, value in _atari_medians(means, tasks, scale)
            )
            if scores:
                middle = estimate(statistics.pooled_interquartile_mean, list(scores.values()))
                yield Figure(
                    f"interquartile mean of the {scale}", "", method, f"{shows}, on {', '.join(scores)}", middle
                )
        for other in self._baselines:
            for method, shows, tasks in self._families():
                theirs = self.methods[other].get(shows, {})
                if method != other and (shared := [task for task in tasks if task in theirs]):
                    pair = ([_values(each[task]) for task in shared] for each in (tasks, theirs))
                    chance = estimate(statistics.probability_of_improvement, *pair)
                    yield Figure(
                        f"probability of beating {other}", "", method, f"{shows}, on {', '.join(shared)}", chance
                    )

    def numbers(self) -> list[list[Any]]:
        rows = [
            [
                each.measure,
                each.task,
                each.method,
                len(each.scores) or None,
                *each.estimate,
                each.shows,
                int(_total(each.scores, "episodes")) or None,
            ]
            for each in (*self._means(), *self._aggregates())
        ]
        return [["measure", "env", "method", "seeds", "value", "low", "high", "shows", "episodes"], *rows]

    def tables(self) -> list[list[list[str]]]:
        def table(title: str, cells: dict[tuple[str, str, str], str]) -> list[list[str]]:
            rows = dict.fromkeys(key[:2] for key in cells)
            return [
                [title, "shows", *self.methods],
                *([*row, *(cells.get((*row, name), "-") for name in self.methods)] for row in rows),
            ]

        means = {
            (each.task, each.shows, each.method): _described(each)
            for each in sorted(self._means(), key=lambda each: each.task)
        }
        aggregates = {(each.measure, each.shows, each.method): str(each.estimate) for each in self._aggregates()}
        return [table("mean return [95% interval]", means), *([table("measure", aggregates)] if aggregates else [])]

    def run_numbers(self) -> list[list[Any]]:
        names = ("step", "mean_return", "standard_error", "episodes", "capped")
        rows = [
            [
                method,
                task,
                score.run.settings["seed"],
                *map(score.record.get, names),
                shows + ", unfinished" * (not score.run.is_finished),
            ]
            for method, shows, tasks in self._families()
            for task, scores in tasks.items()
            for score in scores
        ]
        return [["method", "env", "seed", *names, "shows"], *rows]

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
                shows,
            ]
            for method, env, seed, step, score, error, *counts, shows in self.run_numbers()[1:]
        ]
        return [["method", "env", "seed", "steps", "score", "episodes", "capped", "shows"], *rows]

    def left_out_of_aggregates(self) -> Iterator[str]:
        lacking = {
            task: None for _, _, tasks in self._families() for task in tasks if task not in self.normalized(tasks)[1]
        }
        for task in lacking:
            yield f"{task} is in no interquartile mean, as it has no reference scores. Give them with --reference"

    def notes(self) -> Iterator[str]:
        yield from self._notes
        if any(len(each.scores) < statistics.FEWEST_SEEDS for each in self._means()):
            yield f"A figure with under {statistics.FEWEST_SEEDS} seeds has no interval."
        for method, _, tasks in self._families():
            if len({len(scores) for scores in tasks.values()}) > 1:
                yield f"{method} has more seeds on some envs, which weigh more in its interquartile mean."
            if capped := [
                f"{task} ({count:,.0f})" for task, scores in tasks.items() if (count := _total(scores, "capped"))
            ]:
                yield f"A time limit ended episodes of {method} on {', '.join(capped)}."


def _described(figure: Figure) -> str:
    values, counts = _values(figure.scores), sorted({int(_total([score], "episodes")) for score in figure.scores})
    spread = f" ({values.min():.2f} to {values.max():.2f})" if len(values) > 1 and figure.estimate.low is None else ""
    episodes = f", {' to '.join(map(str, dict.fromkeys([counts[0], counts[-1]])))} episodes each" if counts[0] else ""
    return f"{figure.estimate}{spread} n={len(values)}{episodes}"


def _atari_medians(means: dict[str, float], tasks: Tasks, scale: str) -> Iterator[tuple[str, float]]:
    if scale == Reference(0, 1).scale:
        return
    if means.keys() >= ATARI_5.keys():
        yield "Atari-5, percent", statistics.predicted_median(means, ATARI_5)
    if means.keys() >= ATARI_5.keys() - {STALLING_GAME}:
        stalled = [
            game
            for game in ATARI_5
            if game == STALLING_GAME or _total(tasks[game], "capped") > _total(tasks[game], "episodes") / 2
        ]
        skill = statistics.predicted_median(means | dict.fromkeys(stalled, 0.0), ATARI_5)
        yield f"Skill: Atari-5 with {' and '.join(stalled)} as random play", skill
    if means.keys() >= ATARI_3_VAL.keys():
        yield "Atari-3-Val, percent", statistics.predicted_median(means, ATARI_3_VAL)
