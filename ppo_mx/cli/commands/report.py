"""ppo-mx report"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from ppo_mx.analysis.runs import find_runs
from ppo_mx.cli.flags import parse_options
from ppo_mx.cli.outputs import output_file
from ppo_mx.cli.presets import Presets
from ppo_mx.extras import require_extra
from ppo_mx.messages import printing_to_stderr, say
from ppo_mx.run_folder.folder import SCORE


@dataclass(frozen=True)
class Options:
    """Group runs by method and env, and compare the methods as Agarwal et al. 2021 advise."""

    runs: Positional[list[Path]]
    """Run folders, or folders that hold them."""
    format: Literal["text", "csv", "markdown", "latex"] = "text"
    """How the tables are printed."""
    scores: str = SCORE
    """The file in each run that holds the output of `evaluate --json`."""
    each_run: bool = False
    """Print a row for each run, in place of the comparison."""
    plots: Path | None = None
    """A folder for profile.png and curves.png."""


def main(arguments: list[str], presets: Presets) -> None:
    options = parse_options(Options, "report", arguments)
    require_extra("plot", "report")
    from ppo_mx.analysis import figure, formats
    from ppo_mx.analysis.report import Report

    report = Report(find_runs(options.runs), options.scores)
    if options.format == "csv":
        print(formats.as_csv(report.run_numbers() if options.each_run else report.numbers()))
    else:
        tables = [report.run_table()] if options.each_run else report.tables()
        print("\n\n".join(map(formats.WRITERS[options.format], tables)))
    for note in report.notes():
        say(note)
    if options.plots:
        with printing_to_stderr():
            with output_file(options.plots / "curves.png", (".png",)) as draft:
                figure.plot_grid(report.runs_by_env(), draft)
            if report.common_envs:
                with output_file(options.plots / "profile.png", (".png",)) as draft:
                    figure.plot_profiles(
                        {name: report.normalized(name) for name in report.methods}, report.scale, draft
                    )
