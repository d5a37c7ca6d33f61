"""ppo-mx plot"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from ppo_mx.analysis.runs import Run, find_runs, group_runs
from ppo_mx.cli.flags import parse_options
from ppo_mx.cli.outputs import output_file
from ppo_mx.cli.presets import Presets
from ppo_mx.extras import require_extra


@dataclass(frozen=True)
class Options:
    """Draw a metric. Runs that differ only in seed form one curve."""

    runs: Positional[list[Path]]
    """Run folders, finished or not, or folders that hold them."""
    output: Path
    """A .png, .svg or .pdf file."""
    metric: str = "return_mean"
    """A column of metrics.csv, evaluations.csv or episodes.csv."""
    against: Literal["steps", "time"] = "steps"
    """The horizontal axis."""


def main(arguments: list[str], presets: Presets) -> None:
    options = parse_options(Options, "plot", arguments)
    require_extra("plot", "plot")
    groups = group_runs([Run.read(folder) for folder in find_runs(options.runs)])
    from ppo_mx.analysis.figure import plot

    with output_file(options.output, (".png", ".svg", ".pdf")) as draft:
        plot(groups, options.metric, options.against, draft)
