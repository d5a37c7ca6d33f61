"""Comparing methods over envs and seeds. Adding a method to a report does not change the other methods' numbers."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ppo_mx.analysis import formats, statistics
from ppo_mx.analysis.pooling import UNNAMED, Pooling
from ppo_mx.analysis.runs import TRAINING, Run, Score, describe, differing, read_scores, split
from ppo_mx.analysis.statistics import ATARI_3_VAL, ATARI_5, Estimate, Reference, estimate
from ppo_mx.errors import InputError, suggest

MEAN_RETURN = "mean return"
VALUE = "value"
RAW_SCALE = "score"
STALLING_GAME = "DoubleDunk"  # Its random and human scores are so close that stalling alone is far above both.
RESULT_COLUMNS = ["step", "mean_return", "standard_error", "episodes", "capped", "cut"]
SCORE_COLUMNS = ["method", "env", "seed", *RESULT_COLUMNS, "shows", "finished", "folder"]
SUMMARY_COLUMNS = ["measure", "env", "method", "seeds", "value", "low", "high", "shows", "episodes", "capped", "cut"]
AGGREGATES = {
    "interquartile mean": statistics.pooled_interquartile_mean,
    "mean": statistics.mean_of_envs,
    "median": statistics.median_of_envs,
}
FORMATS = ("text", "csv", "markdown", "latex")

Row = dict[str, Any]


class Report:
    """The scores of many runs as frames, and the tables that are printed from them.

    Attributes:
        scores: A row for each score. Rows with the same `method`, `env` and `shows` are seeds of one mean.
        left_out: Why any runs or files do not count.
    """

    def __init__(
        self,
        pooling: Pooling,
        score_file: str | None = None,
        references: Mapping[str, Reference] | None = None,
        baseline: str | None = None,
        each_run: bool = False,
    ) -> None:
        """With `each_run` no mean is taken, so unfinished runs stay in."""
        self._each_run = each_run
        self._pooling = pooling
        self.left_out = list(pooling.left_out)
        method_of: dict[Score, str] = {}
        for name, runs in pooling.methods.items():
            for run in runs:
                method_of |= dict.fromkeys(self._read_scores(run, score_file), name)
        self._methods = list(dict.fromkeys(method_of.values()))

        task_of = _name_tasks(method_of)
        self.scores = _score_frame(method_of, task_of)
        self._references = _find_references(task_of, references or {})
        self._baselines = self._choose_baselines(baseline)

    def _read_scores(self, run: Run, score_file: str | None) -> list[Score]:
        """Return those scores of a run that count, and note what is left out."""
        path = run.folder.path
        step = run.record.step
        if not run.is_finished and not self._each_run:
            self.left_out.append(f"{path} is unfinished, at step {step:,} of {run.settings['total_steps']:,}")
            return []
        try:
            scores, reasons = read_scores(run, score_file)
        except InputError as damage:
            self.left_out.append(str(damage).rstrip("."))
            return []
        self.left_out += reasons
        if not scores and not run.is_finished:
            return [Score(run, TRAINING, {"step": step})]
        if not scores and not reasons:
            self.left_out.append(f"{path} has no {score_file or 'score'}")
        return scores

    def _choose_baselines(self, baseline: str | None) -> list[str]:
        """Return the methods that the others are compared with. Two methods are each other's."""
        names = self._methods
        if baseline is not None:
            if baseline not in names:
                raise InputError(f"No method is named {baseline!r}. They are: {', '.join(names)}.")
            return [baseline]
        if len(names) == 2:
            return names
        plain = [name for name in names if name.lower() == UNNAMED]
        return plain[:1] or names[:1]

    # Numbers

    @cached_property
    def means(self) -> pd.DataFrame:
        """A row for the mean return of each method on each env."""
        rows = []
        for (method, shows, env), seeds in self.scores.groupby(["method", "shows", "env"], sort=False):
            returns = seeds["mean_return"].to_numpy()
            row = _summary_row(MEAN_RETURN, method, shows, estimate(statistics.pooled_mean, [returns]))
            row["env"] = env
            row["seeds"] = len(seeds)
            row["episodes"] = seeds["episodes"].sum(min_count=1)
            row["capped"] = seeds["capped"].sum(min_count=1)
            row["cut"] = seeds["cut"].sum(min_count=1)
            rows.append(row)
        return _summary_frame(rows)

    @cached_property
    def aggregates(self) -> pd.DataFrame:
        """A row for each normalised score, each aggregate over a method's envs, and each comparison."""
        rows = []
        for method, shows, scores in self._comparable_scores():
            scale, normalized = self._normalize(scores)
            if scale != RAW_SCALE:
                means = {env: float(seeds.mean()) for env, seeds in normalized.items()}
                measures = {f"{env}, {scale}": mean for env, mean in means.items()}
                if scale != statistics.GIVEN_SCALE:
                    measures |= _atari_medians(means, scores)
                for measure, value in measures.items():
                    rows.append(_summary_row(measure, method, shows, Estimate(value)))
            for name, statistic in AGGREGATES.items():
                # The mean and the median over one env of raw scores would repeat its mean return.
                if normalized and (scale != RAW_SCALE or statistic is statistics.pooled_interquartile_mean):
                    middle = estimate(statistic, list(normalized.values()))
                    on_envs = f"{shows}, on {', '.join(normalized)}"
                    rows.append(_summary_row(f"{name} of the {scale}", method, on_envs, middle))
        for baseline in self._baselines:
            rows += self._compare_with(baseline)
        return _summary_frame(rows)

    def _compare_with(self, baseline: str) -> list[Row]:
        """Return the probability that each other method beats the baseline, on the envs that the two share."""
        rows = []
        returns = {(method, shows): _returns_by_env(scores) for method, shows, scores in self._comparable_scores()}
        for (method, shows), ours in returns.items():
            theirs = returns.get((baseline, shows), {})
            shared = [env for env in ours if env in theirs]
            if method == baseline or not shared:
                continue
            our_returns = [ours[env] for env in shared]
            their_returns = [theirs[env] for env in shared]
            chance = estimate(statistics.probability_of_improvement, our_returns, their_returns)
            measure = f"probability of beating {baseline}"
            rows.append(_summary_row(measure, method, f"{shows}, on {', '.join(shared)}", chance))
        return rows

    def profiles(self) -> dict[str, dict[str, statistics.Scores]]:
        """Return the normalised scores by scale, and then by a label that says what they are."""
        by_scale: dict[str, dict[str, statistics.Scores]] = {}
        for method, shows, scores in self._comparable_scores():
            scale, normalized = self._normalize(scores)
            if normalized:
                label = f"{method}: {shows} on {', '.join(normalized)}"
                by_scale.setdefault(scale, {})[label] = list(normalized.values())
        return by_scale

    def _comparable_scores(self) -> Iterator[tuple[str, str, pd.DataFrame]]:
        """Yield the scores of finished runs that may share an aggregate, with their method and what they show."""
        finished = self.scores[self.scores["finished"]]
        for (method, shows), scores in finished.groupby(["method", "shows"], sort=False):
            yield method, shows, scores

    def _normalize(self, scores: pd.DataFrame) -> tuple[str, dict[str, np.ndarray]]:
        """Return a scale, and the returns of the envs that can be put on it. A single env needs no reference."""
        returns = _returns_by_env(scores)
        references = {env: self._references[env] for env in returns if env in self._references}
        if not references:
            if len(returns) == 1:
                return RAW_SCALE, returns
            return RAW_SCALE, {}
        normalized = {env: reference.normalize(returns[env]) for env, reference in references.items()}
        scales = {reference.scale for reference in references.values()}
        if len(scales) == 1:
            return scales.pop(), normalized
        return statistics.GIVEN_SCALE, normalized

    # Text

    def summary(self) -> pd.DataFrame:
        """Return all numbers in one frame."""
        if self._each_run:
            return self._listed_scores()
        frame = pd.concat([self.means, self.aggregates], ignore_index=True)
        frame["settings"] = frame["method"].map(self._pooling.full_names)
        return frame

    def omissions(self) -> list[str]:
        """Return the runs, files and envs that do not count, each with the reason."""
        if self._each_run:
            return self.left_out
        return self.left_out + self._envs_without_reference()

    def text(self, form: str) -> str:
        """Return the report in one of FORMATS. Each names what is left out."""
        if form not in FORMATS:
            raise InputError(f"The format must be one of {', '.join(FORMATS)}, not {form!r}.")
        left_out = self.omissions()
        if form == "csv":  # What is left out follows the numbers, in the first column and in `shows`.
            frame = self.summary()
            reasons = pd.DataFrame({frame.columns[0]: "left out", "shows": left_out})
            return formats.as_csv(pd.concat([frame, reasons], ignore_index=True))
        if self._each_run:
            tables = [self._run_table()]
        else:
            tables = [self._mean_table(is_brief=form == "latex"), self._aggregate_table()]
        if form == "latex":
            return self._latex(tables, left_out)
        tables.append(pd.DataFrame({"left out": left_out}))
        write = formats.WRITERS[form]
        return "\n\n".join(write(table) for table in tables if not table.empty)

    def _latex(self, tables: Sequence[pd.DataFrame], left_out: Sequence[str]) -> str:
        """Return the tables as narrow as a paper needs them, each with a note that has its long texts."""
        parts = [r"% Needs \usepackage{booktabs}"]
        for table in tables:
            if table.empty:
                continue
            narrow, note = _move_texts_to_note(table)
            if table is tables[0] and not self._each_run:
                seed_counts = " or ".join(str(count) for count in sorted(self.means["seeds"].unique()))
                note += f" Seeds: {seed_counts}{_describe_episodes(self.scores)}."
            parts += [formats.as_latex(narrow), formats.as_latex_note(note), ""]
        parts += [formats.as_latex_note(f"Left out: {reason}.") for reason in left_out]
        return "\n".join(parts).rstrip()

    def notes(self) -> list[str]:
        """Return what a reader should know beside the tables."""
        notes = list(self._pooling.notes)
        seed_counts = self.scores.groupby(["method", "shows", "env"]).size()
        if not self._each_run and (seed_counts < statistics.FEWEST_SEEDS).any():
            notes.append(f"A result with fewer than {statistics.FEWEST_SEEDS} seeds has no confidence interval.")
        for method, _, scores in self._comparable_scores():
            by_env = scores.groupby("env")
            if by_env.size().nunique() > 1:
                notes.append(f"{method} has more seeds on some envs, which weigh more in its interquartile mean.")
            capped = []
            for env, total in by_env[["capped", "episodes"]].sum().iterrows():
                if total["capped"]:
                    capped.append(f"{env} ({total['capped']:,.0f} of {total['episodes']:,.0f})")
            if capped:
                notes.append(f"A time limit ended episodes of {method} on {', '.join(capped)}.")
            if scores["cut"].sum():
                notes.append(f"eval_max_steps cut episodes of {method} short, so their returns are partial.")
        return [formats.printable(note) for note in notes]

    def _envs_without_reference(self) -> list[str]:
        envs = []
        for _, _, scores in self._comparable_scores():
            _, normalized = self._normalize(scores)
            envs += [env for env in scores["env"] if env not in normalized]
        reason = "is not in the interquartile mean, as it has no reference scores. Give them with --reference"
        return [f"{env} {reason}" for env in dict.fromkeys(envs)]

    def _listed_scores(self) -> pd.DataFrame:
        listed = self.scores.drop(columns=["finished", "folder"])
        listed.loc[~self.scores["finished"], "shows"] += ", unfinished"
        return listed

    def _run_table(self) -> pd.DataFrame:
        rows = []
        for score in self._listed_scores().itertuples():
            text = _format_number(score.mean_return, decimals=1)
            if pd.notna(score.standard_error):
                text += f" +- {score.standard_error:,.1f}"
            if pd.notna(score.cut) and score.cut:
                text += f", {score.cut} cut short"
            row = {"method": score.method, "env": score.env, "seed": score.seed, "steps": _format_number(score.step)}
            row["score"] = text
            row["episodes"] = _format_number(score.episodes)
            row["capped"] = _format_number(score.capped)
            row["shows"] = score.shows
            rows.append(row)
        return pd.DataFrame(rows)

    def _mean_table(self, is_brief: bool = False) -> pd.DataFrame:
        """Return the first table. Its heading names only those kinds of spread that it holds.

        If it `is_brief`, a cell has its number of seeds only if those differ, no other count, and no idle digits.
        """
        means = self.means.sort_values("env", kind="stable")
        seeds_of = self.scores.groupby(["method", "shows", "env"])
        has_unequal_seeds = means["seeds"].nunique() > 1
        cells = []
        for mean in means.itertuples():
            seeds = seeds_of.get_group((mean.method, mean.shows, mean.env))
            decimals = 0 if is_brief and abs(mean.value) >= 1000 else 2
            cell = _describe_mean(Estimate(mean.value, mean.low, mean.high), seeds, decimals)
            if not is_brief or has_unequal_seeds:
                cell += f" n={len(seeds)}"
            if not is_brief:
                cell += _describe_episodes(seeds)
            if pd.notna(mean.cut) and mean.cut:
                cell += f", {mean.cut} cut short"
            cells.append(cell)
        heading = MEAN_RETURN
        has_interval = means["low"].notna()
        if has_interval.any():
            heading += " [95% interval]"
        if (~has_interval & (means["seeds"] > 1)).any():
            heading += " (worst to best seed)"
        return self._lay_out(means.assign(cell=cells), "env", heading)

    def _aggregate_table(self) -> pd.DataFrame:
        aggregates = self.aggregates
        cells = [_format_estimate(Estimate(row.value, row.low, row.high)) for row in aggregates.itertuples()]
        heading = VALUE
        if aggregates["low"].notna().any():
            heading += " [95% interval]"
        return self._lay_out(aggregates.assign(cell=cells), "measure", heading)

    def _lay_out(self, frame: pd.DataFrame, key: str, heading: str) -> pd.DataFrame:
        """Arrange the cells with a column for each method if any spans several envs, and otherwise with a row."""
        envs_per_method = self.scores.groupby("method")["env"].nunique()
        if not (envs_per_method > 1).any():
            return frame[[key, "method", "cell", "shows"]].rename(columns={"cell": heading})
        rows = frame[[key, "shows"]].drop_duplicates()
        cells = frame.pivot(index=[key, "shows"], columns="method", values="cell")
        cells = cells.reindex(index=pd.MultiIndex.from_frame(rows), columns=self._methods).fillna("-")
        cells.index.names = [f"{key}: {heading}", "shows"]
        return cells.reset_index(allow_duplicates=True)


def _move_texts_to_note(table: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Return a table without `shows` and without what its first heading says of the cells, and a note with both."""
    position = list(table.columns).index("shows")  # A method may have that name too.
    shows = table.iloc[:, position]
    narrow = table.iloc[:, np.arange(table.shape[1]) != position].copy()
    texts = list(shows.unique())
    if len(texts) > 1:
        marks = {text: f"({number})" for number, text in enumerate(texts, start=1)}
        narrow.insert(narrow.shape[1], "note", shows.map(marks), allow_duplicates=True)
        texts = [f"{mark} {text}" for text, mark in marks.items()]
    note = f"Scores: {'; '.join(texts)}."
    key, _, cells = narrow.columns[0].partition(": ")
    if cells:
        narrow.columns = [key, *narrow.columns[1:]]
    if cells not in ("", VALUE):
        note = f"Cells: {cells}. {note}"
    return narrow, note


def _name_tasks(method_of: Mapping[Score, str]) -> dict[Score, str]:
    """Name what each score played: its env, and the arguments that set it apart from other scores on that env."""
    arguments = {}
    for seeds in split(method_of, lambda score: [method_of[score], score.run.env]):
        # Only a group of the user's can pool runs whose arguments differ.
        mixed = differing([_env_arguments(score.run, {}) for score in seeds])
        for score in seeds:
            arguments[score] = _env_arguments(score.run, dict.fromkeys(mixed, "mixed") | score.changes)
    names = {}
    for scores in split(method_of, lambda score: score.env):
        varied = differing([arguments[score] for score in scores])
        for score in scores:
            names[score] = "  ".join([score.env, *describe(arguments[score], varied)])
    return names


def _env_arguments(run: Run, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that choose what is played, apart from those that the env's name stands for."""
    values = run.record.current_facts() | dict(changes)
    return {name: values.get(name) for name in run.setting_names("task") if name not in ("env", "env_factory")}


def _score_frame(method_of: Mapping[Score, str], task_of: Mapping[Score, str]) -> pd.DataFrame:
    """Return a row for each score. `shows` holds all that sets it apart, so equal texts mean equal protocols."""
    shows = _describe_scores(list(method_of))
    rows = []
    for scores in split(method_of, method_of.get):
        for score in sorted(scores, key=lambda score: (task_of[score], score.run.record.seed)):
            row = {name: score.result.get(name) for name in RESULT_COLUMNS}
            row["method"] = method_of[score]
            row["env"] = task_of[score]
            row["seed"] = score.run.record.seed
            row["shows"] = shows[score]
            row["finished"] = score.run.is_finished
            row["folder"] = str(score.run.folder.path)
            rows.append(row)
    frame = pd.DataFrame(rows, columns=SCORE_COLUMNS)
    frame = frame.astype({"seed": object, "mean_return": float, "standard_error": float, "finished": bool})
    return frame.astype({"step": "Int64", "episodes": "Int64", "capped": "Int64", "cut": "Int64"})


def _describe_scores(all_scores: Sequence[Score]) -> dict[Score, str]:
    """Say what each score shows, under which protocol, and which rules set it apart that no such name stands for."""
    texts = {}
    for scores in split(all_scores, lambda score: [score.protocol, score.shows]):
        protocol = scores[0].protocol
        varied = differing([score.rules for score in (scores if protocol else all_scores)])
        for score in scores:
            text = score.shows
            changed = {*score.changes, "trained_on"}
            if protocol:
                text += _describe_protocol(score)
                changed -= set(score.run.setting_names("protocol"))
            names = [name for name in score.rules if name in varied or name in changed]
            if names:
                text += f" ({', '.join(describe(score.rules, names))})"
            texts[score] = text
    return texts


def _describe_protocol(score: Score) -> str:
    if score.shows == TRAINING:  # Those episodes follow its rules of the game, but not of the score.
        return f", trained under the {score.protocol} protocol"
    if score.protocol != score.run.config._suite.protocol_name():
        return f", scored but not trained under the {score.protocol} protocol"
    return f", under the {score.protocol} protocol"


def _find_references(task_of: Mapping[Score, str], given: Mapping[str, Reference]) -> dict[str, Reference]:
    """Return the reference of each task that has one: the user's for its env, or else a published one."""
    envs = {score.env: score.run for score in task_of}
    for env in given:
        if env not in envs:
            hint = suggest(env, envs)
            raise InputError(f"--reference takes ENV=LOW:HIGH for an env of these runs, not {env!r}.{hint}")
    by_env = {env: given.get(env) or statistics.published_reference(run.config, env) for env, run in envs.items()}
    references = {}
    for score, task in task_of.items():
        reference = by_env[score.env]
        if reference is not None:
            references[task] = reference
    return references


def _returns_by_env(scores: pd.DataFrame) -> dict[str, np.ndarray]:
    return {env: seeds["mean_return"].to_numpy() for env, seeds in scores.groupby("env")}


def _atari_medians(means: Mapping[str, float], scores: pd.DataFrame) -> dict[str, float]:
    """Return those estimates of the median over 57 games for which `means` has the human-normalised scores."""
    medians = {}
    games = set(means)
    if games.issuperset(ATARI_5):
        medians["Atari-5, percent"] = statistics.predicted_median(means, ATARI_5)
    if games.union([STALLING_GAME]).issuperset(ATARI_5):
        totals = scores.groupby("env")[["capped", "episodes"]].sum()
        mostly_capped = totals.index[totals["capped"] > totals["episodes"] / 2]
        stalled = [game for game in ATARI_5 if game == STALLING_GAME or game in mostly_capped]
        skill = statistics.predicted_median(dict(means) | dict.fromkeys(stalled, 0.0), ATARI_5)
        medians[f"Skill: Atari-5 with {' and '.join(stalled)} as random play"] = skill
    if games.issuperset(ATARI_3_VAL):
        medians["Atari-3-Val, percent"] = statistics.predicted_median(means, ATARI_3_VAL)
    return medians


def _summary_row(measure: str, method: str, shows: str, value: Estimate) -> Row:
    return {"measure": measure, "method": method, "shows": shows} | value._asdict()


def _summary_frame(rows: Sequence[Row]) -> pd.DataFrame:
    frame = pd.DataFrame(rows, columns=SUMMARY_COLUMNS)
    frame = frame.astype({"env": object, "value": float, "low": float, "high": float})
    return frame.astype({"seeds": "Int64", "episodes": "Int64", "capped": "Int64", "cut": "Int64"})


def _format_number(number: Any, decimals: int = 0) -> str:
    if pd.isna(number):
        return "-"
    return f"{number:,.{decimals}f}"


def _format_estimate(value: Estimate, decimals: int = 2) -> str:
    text = f"{value.value:.{decimals}f}"
    if pd.notna(value.low):
        text += f" [{value.low:.{decimals}f}, {value.high:.{decimals}f}]"
    return text


def _describe_mean(mean: Estimate, seeds: pd.DataFrame, decimals: int) -> str:
    """Return a mean with its interval or else its seeds' range."""
    text = _format_estimate(mean, decimals)
    if len(seeds) > 1 and pd.isna(mean.low):
        returns = seeds["mean_return"]
        text += f" ({returns.min():.{decimals}f} to {returns.max():.{decimals}f})"
    return text


def _describe_episodes(seeds: pd.DataFrame) -> str:
    """Return how many episodes each seed played, and how many a time limit ended, with a leading comma."""
    text = ""
    episodes = seeds["episodes"].fillna(0)
    if episodes.min() > 0:
        counts = str(episodes.min())
        if episodes.max() > episodes.min():
            counts += f" to {episodes.max()}"
        text += ", 1 episode each" if counts == "1" else f", {counts} episodes each"
    capped = seeds["capped"].sum()
    if capped:
        text += f", {capped} of {episodes.sum()} capped"
    return text
