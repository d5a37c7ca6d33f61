"""ppo-mx sweep"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import UseAppendAction, arg

from ppo_mx.analysis.runs import Run, group_runs
from ppo_mx.cli.flags import split_preset
from ppo_mx.cli.grid import default_folder, plan_trials, read_grid, read_seeds
from ppo_mx.cli.outputs import output_file
from ppo_mx.cli.presets import Presets, StartOptions
from ppo_mx.cli.trials import Outcome, Queue, job_count, taking_turns, work_side_by_side
from ppo_mx.errors import InputError, RunError
from ppo_mx.extras import require_extra
from ppo_mx.messages import printing_to_stderr, say
from ppo_mx.run.identity import refuse_other_run
from ppo_mx.run_folder.folder import CONFIG, RunFolder


@dataclass(frozen=True)
class Options(StartOptions):
    """Train seeds by a grid of settings, then compare them. Run it again to go on. Every setting is a flag too."""

    seeds: Annotated[tuple[str, ...], arg(metavar="SEED")] = ("1-3",)
    """The seeds themselves, as in 1 2 3 or 1-10."""
    grid: Annotated[UseAppendAction[list[list[str]]], arg(metavar="NAME VALUE VALUE ...")] = field(default_factory=list)
    """A setting and its values, as in: --grid epsilon 0 1,0,20000. May be repeated."""
    sweep_dir: Path | None = None
    """The folder of the runs, the table and the plot. By default one under runs/, named after the settings."""
    jobs: int | None = None
    """Runs at a time. By default one for each core."""


def main(arguments: list[str], presets: Presets) -> None:
    preset, flags = split_preset("sweep", arguments)
    options, experiment = presets.parse(Options, "sweep", preset, flags)
    require_extra("plot", "sweep")
    if any(flag.partition("=")[0] == "--seed" for flag in flags):
        raise InputError("A sweep takes --seeds, not --seed.")
    seeds, grid = read_seeds(options.seeds), read_grid(options.grid, experiment.config)
    with printing_to_stderr():
        folder = (options.sweep_dir or default_folder("sweep", preset, experiment)).expanduser()
        trials = plan_trials(experiment, seeds, grid, folder)
    jobs = job_count(options.jobs, [trial.experiment.config for trial in trials])
    for trial in trials:
        refuse_other_run(trial.folder, trial.experiment, "--sweep-dir")

    queue = Queue(trials)
    say(f"Sweeping in {folder}: {len(trials) - len(queue.pending)} of {len(trials)} runs are finished.")
    work_side_by_side(queue.work, jobs)
    with taking_turns(folder):
        _report(folder)
    if queue.pending:
        say(f"Other commands are training {len(queue.pending)} runs. The last to end leaves the whole table.")
    if failed := sum(outcome != Outcome.SCORED for outcome in queue.outcomes.values()):
        raise RunError(f"{failed} of {len(trials)} runs failed. Their logs are in {folder}.")


def _report(folder: Path) -> None:
    """Of every run in the folder, whichever command trained it."""
    from ppo_mx.analysis import figure, formats
    from ppo_mx.analysis.sweep_table import SweepTable

    found = sorted(folder.glob(f"*seed=*/{CONFIG}"), key=lambda path: _in_natural_order(path.parent.name))
    groups = group_runs([Run.read(RunFolder(path.parent)) for path in found])
    table = SweepTable(groups)
    print(formats.as_text(table.table()))
    for reason in table.left_out:
        print(f"Left out: {formats.printable(reason)}.")
    with output_file(folder / "scores.csv", (".csv",)) as draft:
        draft.write_text(formats.as_csv(table.numbers()) + "\n", encoding="utf-8")
    try:
        with output_file(folder / "curves.png", (".png",)) as draft:
            figure.plot(groups, "return_mean", "steps", draft)
    except InputError as nothing_to_draw:
        say(f"There is no plot. {nothing_to_draw}")


def _in_natural_order(name: str) -> list[Any]:
    return [
        float(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+(?:\.\d+)?(?:e-?\d+)?)", name))
    ]
