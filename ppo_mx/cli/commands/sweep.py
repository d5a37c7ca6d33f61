"""ppo-mx sweep"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from tyro.conf import UseAppendAction, arg

from ppo_mx.cli.flags import split_preset
from ppo_mx.cli.grid import default_folder, plan_trials, read_grid, read_seeds
from ppo_mx.cli.outputs import output_file
from ppo_mx.cli.presets import Presets, StartOptions
from ppo_mx.cli.trials import Trial, holding, job_count, run_trials
from ppo_mx.errors import InputError, RunError
from ppo_mx.extras import require_extra
from ppo_mx.messages import printing_to_stderr, say
from ppo_mx.run_folder.folder import RunFolder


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
        trial.refuse_other_run("--sweep-dir")

    with holding(folder):
        unfinished = [trial for trial in trials if trial.score() is None]
        say(f"Sweeping in {folder}: {len(trials) - len(unfinished)} of {len(trials)} runs are finished.")
        run_trials(iter(unfinished), jobs)
        _report(trials, folder)
    if failed := sum(trial.score() is None for trial in trials):
        raise RunError(f"{failed} of {len(trials)} runs failed. Their logs are in {folder}.")


def _report(trials: list[Trial], folder: Path) -> None:
    from ppo_mx.analysis import figure, formats, scores

    groups: dict[str, list[RunFolder]] = {trial.label: [] for trial in trials}
    for trial in trials:
        if trial.score() is not None:
            groups[trial.label].append(trial.folder)
    print(formats.as_text(scores.sweep_table(groups)))
    with output_file(folder / "scores.csv", (".csv",)) as draft:
        draft.write_text(formats.as_csv(scores.sweep_numbers(groups)) + "\n", encoding="utf-8")
    try:
        with output_file(folder / "curves.png", (".png",)) as draft:
            figure.plot(groups, "return_mean", "steps", draft)
    except InputError as nothing_to_draw:
        say(f"There is no plot. {nothing_to_draw}")
