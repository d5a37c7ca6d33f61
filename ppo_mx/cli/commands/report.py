"""ppo-mx report"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from ppo_mx.analysis.references import read_references
from ppo_mx.analysis.runs import find_runs
from ppo_mx.cli.flags import parse_options
from ppo_mx.cli.outputs import output_file
from ppo_mx.cli.presets import Presets
from ppo_mx.extras import require_extra
from ppo_mx.messages import printing_to_stderr, say


@dataclass(frozen=True)
class Options:
    """Group runs by method and env, and compare the methods as Agarwal et al. 2021 advise."""

    runs: Positional[list[Path]]
    """Run folders, or folders that hold them."""
    format: Literal["text", "csv", "markdown", "latex"] = "text"
    """How the tables are printed."""
    scores: str | None = None
    """Read only this file of each run, which holds the output of `evaluate --json`."""
    reference: Annotated[tuple[str, ...], arg(metavar="ENV=LOW:HIGH")] = ()
    """The scores that count as 0 and 1, so that several envs can share an aggregate. Atari games have their own."""
    baseline: str | None = None
    """The method that the others are compared with. By default the one named PPO, or else the first."""
    each_run: bool = False
    """Print a row for each run, in place of the comparison."""
    plots: Path | None = None
    """A folder for profile.png and curves.png."""


def main(arguments: list[str], presets: Presets) -> None:
    options = parse_options(Options, "report", arguments)
    require_extra("plot", "report")
    from ppo_mx.analysis import figure, formats
    from ppo_mx.analysis.report import Report

    references = read_references(options.reference, "--reference")
    report = Report(find_runs(options.runs), options.scores, references, options.baseline, options.each_run)
    left_out = [*report.left_out, *([] if options.each_run else report.left_out_of_aggregates())]
    if options.format == "csv":
        header, *rows = report.run_numbers() if options.each_run else report.numbers()
        rows += [[{header[0]: "left out", "shows": reason}.get(name) for name in header] for reason in left_out]
        print(formats.as_csv([header, *rows]))
    else:
        tables = [report.run_table()] if options.each_run else report.tables()
        tables += [[["left out"], *([reason] for reason in left_out)]] if left_out else []
        print("\n\n".join(map(formats.WRITERS[options.format], tables)))
    for note in report.notes():
        say(formats.printable(note))
    if options.plots:
        with printing_to_stderr():
            with output_file(options.plots / "curves.png", (".png",)) as draft:
                figure.plot_grid(report.runs_by_env(), draft)
            if profiles := report.profiles():
                with output_file(options.plots / "profile.png", (".png",)) as draft:
                    figure.plot_profiles(profiles, draft)
