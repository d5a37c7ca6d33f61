"""The commands that read many runs: `report` and `plot`. pandas and Matplotlib are imported only once they run."""

import argparse
from pathlib import Path

from ppo_mx.analysis.runs import Run, pool, read_runs
from ppo_mx.cli.parser import Parser
from ppo_mx.cli.presets import Presets
from ppo_mx.cli.program import output_file
from ppo_mx.errors import InputError, printing_to_stderr, require_extra, say


def report(arguments: list[str], presets: Presets) -> None:
    parser = Parser("report", "Group runs by method and env, and compare the methods as Agarwal et al. 2021 advise.")
    _add_run_arguments(parser)
    parser.add_argument(
        "--format", choices=["text", "csv", "markdown", "latex"], default="text", help="How the tables are printed."
    )
    parser.add_argument(
        "--scores", metavar="FILE", help="Read only this file of each run, which holds the output of `evaluate --json`."
    )
    parser.add_argument(
        "--reference",
        action="extend",
        nargs="+",
        default=[],
        metavar="ENV=LOW:HIGH ...",
        help="The scores that count as 0 and 1, so that several envs can share an aggregate. Atari has its own.",
    )
    parser.add_argument(
        "--baseline",
        metavar="NAME",
        help="The method that the others are compared with. By default the one named PPO, or else the first.",
    )
    parser.add_argument("--each-run", action="store_true", help="Print a row for each run, in place of the comparison.")
    parser.add_argument("--plots", type=Path, metavar="DIR", help="A folder for profile.png and curves.png.")
    options = parser.parse(arguments)
    require_extra("plot", "report")
    from ppo_mx.analysis.report import Report
    from ppo_mx.analysis.statistics import parse_references

    references = parse_references(options.reference, "--reference")
    result = Report(_read_runs(options), options.scores, references, options.baseline, options.each_run)
    if result.scores.empty:
        raise InputError(f"No finished run has a score. Left out: {'; '.join(result.left_out[:5])}.")
    print(result.table(options.format))
    for note in result.notes():
        say(note)
    if options.plots is None:
        return

    from ppo_mx.analysis import figure

    profiles = result.profiles()
    with printing_to_stderr():
        with output_file(options.plots / "curves.png", [".png"]) as draft:
            figure.save(figure.plot_panels(result.methods), draft)
        if profiles:
            with output_file(options.plots / "profile.png", [".png"]) as draft:
                figure.save(figure.plot_profiles(profiles), draft)


def plot(arguments: list[str], presets: Presets) -> None:
    parser = Parser("plot", "Draw a metric of finished or unfinished runs. The seeds of a method form one curve.")
    _add_run_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="A .png, .svg or .pdf file.")
    parser.add_argument(
        "--metric",
        default="return_mean",
        metavar="NAME",
        help="A column of metrics.csv, evaluations.csv or episodes.csv. By default return_mean.",
    )
    parser.add_argument("--against", choices=["steps", "time"], default="steps", help="The horizontal axis.")
    options = parser.parse(arguments)
    require_extra("plot", "plot")

    runs = _read_runs(options)
    ordinary_runs = {run: name for run, name in runs.items() if not run.record.is_selection}
    pooling = pool(ordinary_runs or runs)
    from ppo_mx.analysis import figure
    from ppo_mx.analysis.formats import printable

    if 0 < len(ordinary_runs) < len(runs):
        say(f"Left out: a study's selection runs ({len(runs) - len(ordinary_runs)}).")
    for reason in pooling.left_out:
        say(f"Left out: {printable(reason)}.")
    for note in pooling.notes:
        say(printable(note))
    with output_file(options.output, [".png", ".svg", ".pdf"]) as draft:
        figure.save(figure.plot_curves(pooling.methods, options.metric, options.against), draft)


def _add_run_arguments(parser: Parser) -> None:
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="Run folders, or folders that hold them.")
    parser.add_argument(
        "--group",
        action="append",
        nargs="+",
        default=[],
        metavar="NAME PATH...",
        help="Pool these runs as one method, whatever they differ in. May be repeated.",
    )


def _read_runs(options: argparse.Namespace) -> dict[Run, str | None]:
    groups: dict[str, list[Path]] = {}
    for name, *paths in options.group:
        if not name.strip() or not paths:
            raise InputError(f"--group takes a name and then paths, as in: --group mine runs/a runs/b. Got: {name!r}")
        groups.setdefault(name, []).extend(Path(path) for path in paths)
    return read_runs(options.runs, groups)
