"""ppo-mx sweep"""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from tyro.conf import UseAppendAction, arg

from experiments.presets import find_recipe
from ppo_mx.cli.flags import parse_with_settings, separate_flags, split_preset
from ppo_mx.cli.grid import Trial, default_sweep_dir, plan_trials, read_grid, read_seeds
from ppo_mx.cli.outputs import output_file
from ppo_mx.cli.trials import run_trials
from ppo_mx.errors import InputError, RunError
from ppo_mx.extras import require_extra
from ppo_mx.messages import say
from ppo_mx.parallel.hardware import core_count
from ppo_mx.run.job import probe_spaces
from ppo_mx.run_folder.folder import RunFolder


@dataclass(frozen=True)
class Options:
    """Train seeds by a grid of settings, then compare them. Run it again to go on. Every setting is a flag too."""

    seeds: Annotated[tuple[str, ...], arg(metavar="SEED")] = ("1-3",)
    """The seeds themselves, as in 1 2 3 or 1-10."""
    grid: Annotated[UseAppendAction[list[list[str]]], arg(metavar="NAME VALUE VALUE ...")] = field(default_factory=list)
    """A setting and its values, as in: --grid epsilon 0 1,0,20000. May be repeated."""
    sweep_dir: Path | None = None
    """The folder of the runs, the table and the plot. By default one under runs/, named after the settings."""
    jobs: int | None = None
    """Runs at a time. By default one for each core."""


def main(arguments: list[str]) -> None:
    preset, flags = split_preset("sweep", arguments)
    recipe = find_recipe(preset)
    options, config = parse_with_settings(Options, recipe.config, "sweep PRESET_OR_FILE.py", flags)
    require_extra("plot", "sweep")
    if config.seed != recipe.config.seed:
        raise InputError("A sweep takes --seeds, not --seed.")
    if options.jobs is not None and options.jobs < 1:
        raise InputError("--jobs must be at least 1.")
    recipe = dataclasses.replace(recipe, config=config)
    folder = (options.sweep_dir or default_sweep_dir(preset, recipe)).expanduser()
    trials = plan_trials(recipe, read_seeds(options.seeds), read_grid(options.grid, config), folder)
    for trial in {trial.label: trial for trial in trials}.values():
        probe_spaces(trial.recipe)
    for trial in trials:
        trial.refuse_other_run()

    with RunFolder(folder).lock():
        unfinished = [trial for trial in trials if trial.score() is None]
        say(f"Sweeping in {folder}: {len(trials) - len(unfinished)} of {len(trials)} runs are finished.")
        cores_each = max((trial.recipe.config.workers or 1) * (trial.recipe.config.threads or 1) for trial in trials)
        jobs = options.jobs or max(core_count() // cores_each, 1)
        try:
            run_trials(unfinished, [preset, *separate_flags(Options, flags)[1]], jobs)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("Interrupted. Run the same command again to go on.") from None
        _report(trials, folder)
    if failed := sum(trial.score() is None for trial in trials):
        raise RunError(f"{failed} of {len(trials)} runs failed. Their logs are in {folder}.")


def _report(trials: list[Trial], folder: Path) -> None:
    from ppo_mx.analysis import figure, scores

    results: dict[str, list[float]] = {trial.label: [] for trial in trials}
    groups: dict[str, list[RunFolder]] = {}
    for trial in trials:
        if (score := trial.score()) is not None:
            results[trial.label].append(score)
            groups.setdefault(trial.label, []).append(trial.folder)
    print(scores.as_text(results))
    with output_file(folder / "scores.csv", (".csv",)) as draft:
        scores.write_csv(results, draft)
    try:
        with output_file(folder / "curves.png", (".png",)) as draft:
            figure.plot(groups, "return_mean", "steps", draft)
    except InputError as nothing_to_draw:
        say(f"There is no plot. {nothing_to_draw}")
