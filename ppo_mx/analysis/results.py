"""`ppo_mx.results`: many runs as frames, a table and a figure. pandas and Matplotlib are imported only on use."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

from ppo_mx.analysis.pooling import pool
from ppo_mx.analysis.runs import Run, differing, read_runs
from ppo_mx.config.experiment import CODE_KEYS
from ppo_mx.config.setting_types import to_flag
from ppo_mx.errors import InputError, require_extra, say
from ppo_mx.run_folder.folder import PathLike

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from ppo_mx.analysis.report import Report

KEY_COLUMNS = ["method", "env", "seed"]
RUN_COLUMNS = ["folder", "status", "step", "total_steps", "return", "error", "source", *KEY_COLUMNS]

Paths = PathLike | Sequence[PathLike]


def results(*paths: PathLike, groups: Mapping[str, Paths] | None = None) -> "Results":
    """Read runs, finished or not, and gather their seeds into methods. None of the runs' own code is imported.

    Args:
        *paths: Run folders, folders that hold them at any depth, or `pretrained:NAME`.
        groups: More paths, by name. The runs of each name are pooled as one method, even if they differ.
    """
    require_extra("plot", "Reading results")
    named_paths = {}
    for name, group in (groups or {}).items():
        named_paths[name] = [group] if isinstance(group, str) or not isinstance(group, Sequence) else group
    return Results(*read_runs(paths, named_paths))


class Results:
    """Many runs as pandas frames, a table and a figure. `ppo_mx.results` makes it.

    Every frame has the columns `method`, `env` and `seed`. All but `runs` leave out repeated seeds and a study's
    selection runs. Whatever is left out, such as a damaged folder, is named on stderr.
    """

    def __init__(self, runs: Mapping[Run, str | None], damage: Sequence[str]) -> None:
        self._runs = list(runs)
        self._damage = list(damage)
        self._said: set[str] = set()
        counted = {run: name for run, name in runs.items() if not run.record.is_selection}
        self._has_only_selection = not counted
        self._pooling = pool(counted or runs)
        self._pooling.left_out += damage
        if 0 < len(counted) < len(runs):
            count = len(runs) - len(counted)
            self._pooling.left_out.append(
                f"a study's selection runs ({count}), whose scores were used to choose the settings"
            )

    def __repr__(self) -> str:
        return f"<Results of {len(self._runs)} runs: {', '.join(self._pooling.methods)}>"

    @cached_property
    def runs(self) -> "pd.DataFrame":
        """A row for each run: its `folder`, `status`, `step`, `total_steps`, latest `return`, `error` and `source`.

        Each setting in which the runs differ has a column too.
        """
        import pandas as pd

        varied = differing([run.settings for run in self._runs])
        settings = [name for name in varied if name not in (*CODE_KEYS, "env", "seed", "total_steps")]
        left_out = list(self._damage)
        rows = []
        for run in self._runs:
            try:
                rows.append(self._describe(run) + [_as_cell(run.settings.get(name)) for name in settings])
            except InputError as damage:
                left_out.append(str(damage))
        if not rows:
            raise InputError(left_out[-1])
        self._say(left_out)
        setting_columns = [f"the setting {name}" if name in RUN_COLUMNS else name for name in settings]
        frame = pd.DataFrame(rows, columns=RUN_COLUMNS + setting_columns, dtype=object)
        whole_columns = frame.dropna(axis="columns")  # Beside a None, whole numbers would become floats.
        return frame.astype({**whole_columns.infer_objects().dtypes, "return": float})

    def _describe(self, run: Run) -> list[Any]:
        """Return a run's values of RUN_COLUMNS."""
        latest = run.folder.metrics.last_row()
        if run.is_finished and latest.get("step") != run.record.step:  # A spreadsheet may have sorted the rows.
            latest = max(run.folder.metrics.rows(), key=lambda row: row["step"] or 0, default={})
        step = max(run.record.step, int(latest.get("step") or 0))  # The record has that of the last checkpoint.
        progress = [run.status(), step, run.settings["total_steps"], latest.get("return_mean"), run.record.error]
        method = self._pooling.method_of.get(run)
        return [str(run.folder.path), *progress, run.source, method, run.env, run.record.seed]

    @cached_property
    def metrics(self) -> "pd.DataFrame":
        """The rows of each run's metrics.csv."""
        return self._read_logs("metrics")

    @cached_property
    def episodes(self) -> "pd.DataFrame":
        """The rows of each run's episodes.csv."""
        return self._read_logs("episodes")

    @cached_property
    def evaluations(self) -> "pd.DataFrame":
        """The rows of each run's evaluations.csv."""
        return self._read_logs("evaluations")

    def _read_logs(self, table_name: str) -> "pd.DataFrame":
        import pandas as pd

        left_out = list(self._pooling.left_out)
        frames = []
        for method, runs in self._pooling.methods.items():
            for run in runs:
                try:
                    rows = pd.DataFrame(getattr(run.folder, table_name).rows(), dtype=float)
                except InputError as damage:
                    left_out.append(str(damage))
                    continue
                rows = rows.drop(columns="", errors="ignore")  # A spreadsheet may end each line with a comma.
                keys = pd.DataFrame({"method": method, "env": run.env, "seed": run.record.seed}, index=rows.index)
                if len(rows):
                    frames.append(keys.join(rows, rsuffix=" (logged)"))
        self._say(left_out, self._pooling.notes)
        if not frames:
            return pd.DataFrame(columns=[*KEY_COLUMNS, "step"])
        return pd.concat(frames, ignore_index=True).astype({"step": int})

    @cached_property
    def scores(self) -> "pd.DataFrame":
        """A row for each score of a finished run. Rows with equal `method`, `env` and `shows` are seeds of one mean."""
        report = self._report()
        self._say(report.left_out, self._pooling.notes)
        return report.scores.drop(columns="finished")

    @overload
    def table(self, format: None = None, **options: Any) -> "pd.DataFrame": ...

    @overload
    def table(self, format: str, **options: Any) -> str: ...

    def table(  # type: ignore[misc]
        self,
        format: str | None = None,
        *,
        scores: str | None = None,
        reference: Mapping[str, tuple[float, float]] | None = None,
        baseline: str | None = None,
        each_run: bool = False,
    ) -> "pd.DataFrame | str":
        """Return the report: each method's mean returns, aggregates and probability of beating a baseline.

        Args:
            format: "text", "csv", "markdown" or "latex" gives text. By default it is a frame with a row per number.
            scores: Read only this file of each run, which holds the output of `evaluate --json`.
            reference: The scores that are normalised to 0 and 1 on each env. Atari games have their own.
            baseline: The method that the others are compared with. By default the one named PPO, or else the first.
            each_run: Give a row for each run, unfinished ones too, in place of the comparison.
        """
        report = self._report(scores, reference, baseline, each_run)
        if report.scores.empty:
            raise InputError(f"No finished run has a score. Left out: {'; '.join(report.left_out[:5])}.")
        if format is None:
            self._say(report.omissions(), report.notes())
            return report.summary()
        text = report.text(format)
        self._say([], report.notes())
        return text

    def _report(
        self,
        scores: str | None = None,
        reference: Mapping[str, tuple[float, float]] | None = None,
        baseline: str | None = None,
        each_run: bool = False,
    ) -> "Report":
        from ppo_mx.analysis.report import Report
        from ppo_mx.analysis.statistics import given_reference

        if self._has_only_selection:
            raise InputError(
                "These are a study's selection runs, whose scores were used to choose the settings and so are biased "
                "upwards. Train best.py on new seeds, and report those runs."
            )
        references = {env: given_reference(env, ends) for env, ends in (reference or {}).items()}
        return Report(self._pooling, scores, references, baseline, each_run)

    def plot(
        self, metric: str | Sequence[str] | None = None, *, against: str = "steps", width: float | None = None
    ) -> "Figure":
        """Draw each method's mean over its seeds, with a panel for each env and metric.

        Args:
            metric: One or more columns of the three logs. By default the training return, or an overview of one run.
            against: The horizontal axis: "steps", "frames" (on Atari) or "time".
            width: In inches. By default 3.25, a paper's column, for one panel, and 5.5 for several.
        """
        from ppo_mx.analysis import curves, figure

        methods = self._pooling.methods
        if isinstance(metric, str):
            metric = [metric]
        self._say(self._pooling.left_out, self._pooling.notes)
        panels, notes = curves.read_panels(methods, metric or curves.default_metrics(methods), against)
        self._say([], notes)
        return figure.plot_panels(panels, list(methods), against, width)

    def _say(self, left_out: Sequence[str], notes: Sequence[str] = ()) -> None:
        """Print what is left out and the notes, each only once."""
        from ppo_mx.analysis.formats import printable

        messages = [f"Left out: {reason.rstrip('.')}." for reason in left_out]
        for message in map(printable, [*messages, *notes]):
            if message not in self._said:
                self._said.add(message)
                say(message)


def _as_cell(value: Any) -> Any:
    """Return a setting's value so that a frame can be grouped by it."""
    if isinstance(value, list | dict):
        return to_flag(value)
    return value
