"""The commands that read many runs: `runs`, `report` and `plot`. Each is a call of `ppo_mx.results`."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppo_mx.analysis.curves import AXES, TRAINING_RETURN
from ppo_mx.analysis.results import RUN_COLUMNS, Results, results
from ppo_mx.analysis.runs import describe, differing, split
from ppo_mx.cli.parser import Parser
from ppo_mx.cli.presets import Presets
from ppo_mx.cli.program import output_file
from ppo_mx.errors import InputError, printing_to_stderr, say

if TYPE_CHECKING:
    import pandas as pd

MOST_COMPARED_SETTINGS = 8


def runs(arguments: list[str], presets: Presets) -> None:
    parser = Parser("runs", "List runs with their status, progress, latest return, and the settings that differ.")
    parser.add_argument("runs", nargs="*", metavar="PATH", help="Folders that hold runs. By default runs/.")
    parser.add_argument("--json", action="store_true", help="Print a list with an object for each run.")
    options = parser.parse(arguments)

    frame = results(*options.runs or ["runs"]).runs
    is_missing = frame.isna() | frame.isin([float("inf"), float("-inf")])
    rows = frame.astype(object).mask(is_missing, None).to_dict("records")
    if options.json:
        print(json.dumps(rows))
    else:
        from ppo_mx.analysis.formats import as_text

        print(as_text(_listing(rows)))


def _listing(rows: list[dict[str, Any]]) -> "pd.DataFrame":
    """Return the cells that `runs` prints. Of too many settings, only those are shown that differ within a source."""
    import pandas as pd

    settings = [name for name in rows[0] if name not in RUN_COLUMNS]
    shown = dict.fromkeys((row["source"] for row in rows), settings)
    if len(settings) > MOST_COMPARED_SETTINGS and len(shown) > 1:
        say("Only settings that differ among runs of the same preset or module are shown. --json has all that differ.")
        for namesakes in split(rows, lambda row: row["source"]):
            shown[namesakes[0]["source"]] = [name for name in differing(namesakes) if name in settings]
    lines = []
    for row in rows:
        line = {"folder": row["folder"].removeprefix(f"{Path.cwd()}/"), "status": row["status"]}
        line["progress"] = f"{row['step']:,}/{row['total_steps']:,}"
        line["return"] = "-" if row["return"] is None else f"{row['return']:,.2f}"
        line |= {"env": row["env"], "seed": row["seed"], "source": row["source"] or ""}
        line["settings"] = " ".join(describe(row, shown[row["source"]]))
        line["error"] = row["error"] or ""
        lines.append(line)
    listing = pd.DataFrame(lines)
    return listing.loc[:, (listing != "").any()]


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
        help="The scores that are normalised to 0 and 1, so that several envs can be aggregated. Atari has its own.",
    )
    parser.add_argument(
        "--baseline",
        metavar="NAME",
        help="The method that the others are compared with. By default the one named PPO, or else the first.",
    )
    parser.add_argument("--each-run", action="store_true", help="Print a row for each run, in place of the comparison.")
    parser.add_argument("--plots", type=Path, metavar="DIR", help="A folder for profile.png and curves.png.")
    options = parser.parse(arguments)
    found = _read_results(options)
    from ppo_mx.analysis.statistics import parse_references

    reference = {env: ends and ends[:2] for env, ends in parse_references(options.reference).items()}
    choices = {"scores": options.scores, "reference": reference}
    print(found.table(options.format, baseline=options.baseline, each_run=options.each_run, **choices))
    if options.plots is None:
        return

    from ppo_mx.analysis.figure import plot_profiles

    profiles = found._report(**choices).profiles()
    with printing_to_stderr():
        with output_file(options.plots / "curves.png", [".png"]) as draft:
            found.plot(TRAINING_RETURN).savefig(draft)
        if profiles:
            with output_file(options.plots / "profile.png", [".png"]) as draft:
                plot_profiles(profiles).savefig(draft)


def plot(arguments: list[str], presets: Presets) -> None:
    parser = Parser("plot", "Draw finished or unfinished runs, with a panel for each env and a curve for each method.")
    _add_run_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="A .png, .svg or .pdf file.")
    parser.add_argument(
        "--metric",
        action="append",
        metavar="NAME",
        help="A column of metrics.csv, evaluations.csv or episodes.csv. May be repeated. "
        "By default the training return, or an overview of a single run.",
    )
    parser.add_argument("--against", choices=AXES, default="steps", help="The horizontal axis.")
    parser.add_argument(
        "--width",
        type=float,
        metavar="INCHES",
        help="The plot's width. By default 3.25 for one panel, and 5.5 for several.",
    )
    options = parser.parse(arguments)

    found = _read_results(options)
    with output_file(options.output, [".png", ".svg", ".pdf"]) as draft:
        found.plot(options.metric, against=options.against, width=options.width).savefig(draft)


def _add_run_arguments(parser: Parser) -> None:
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="Run folders, or folders that hold them.")
    parser.add_argument(
        "--group",
        action="append",
        nargs="+",
        default=[],
        metavar="NAME PATH...",
        help="Pool these runs as one method, even if they differ. May be repeated.",
    )


def _read_results(options: argparse.Namespace) -> Results:
    groups: dict[str, list[Path]] = {}
    for name, *paths in options.group:
        if not name.strip() or not paths:
            raise InputError(f"--group takes a name and then paths, as in: --group mine runs/a runs/b. Got: {name!r}")
        groups.setdefault(name, []).extend(Path(path) for path in paths)
    return results(*options.runs, groups=groups)
