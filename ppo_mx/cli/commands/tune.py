"""ppo-mx tune"""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import UseAppendAction, arg

from ppo_mx.cli.effects import refuse_idle_setting
from ppo_mx.cli.flags import split_preset
from ppo_mx.cli.grid import MAX_RUNS, default_folder
from ppo_mx.cli.outputs import output_file
from ppo_mx.cli.presets import Presets, StartOptions, as_keywords
from ppo_mx.cli.trials import holding, job_count, probed, refuse_other_run, run_trials
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.user_code import is_source
from ppo_mx.errors import InputError, RunError
from ppo_mx.extras import require_extra
from ppo_mx.messages import printing_to_stderr, say
from ppo_mx.run_folder.files import write_atomically
from ppo_mx.run_folder.folder import RunFolder

if TYPE_CHECKING:
    from ppo_mx.cli.study import Study

MODULE_COPY = "before_tuning"


@dataclass(frozen=True)
class Options(StartOptions):
    """Search for better settings, and write them as best.py. Run it again to go on. Every setting is a flag too."""

    trials: int = 30
    """How many the study is to have in all."""
    search: Annotated[UseAppendAction[list[list[str]]], arg(metavar="NAME LOW:HIGH | log:LOW:HIGH | A B ...")] = field(
        default_factory=list
    )
    """A setting, and its range or choices. May be repeated, and adds to the module's `search`."""
    study_dir: Path | None = None
    """The folder of the study and its runs. By default one under runs/, named after the settings."""
    jobs: int | None = None
    """Trials at a time. By default one for each core."""
    finalists: int = 3
    """This many of the best trials are trained again, and the winner is chosen from those runs alone."""
    final_seeds: int = 3
    """Fresh seeds for each finalist."""
    no_pruning: bool = False
    """Train every trial to its end."""


def main(arguments: list[str], presets: Presets) -> None:
    source, flags = split_preset("tune", arguments)
    if not is_source(source) and not presets.has(source):
        presets.module(source)  # best.py builds on a preset or a module, so a run folder will not do.
    options, experiment = presets.parse(Options, "tune", source, flags)
    require_extra("tune", "tune")
    from ppo_mx.cli.search_space import read_search_space
    from ppo_mx.cli.study import Study

    if not all(1 <= count <= MAX_RUNS for count in (options.trials, options.finalists, options.final_seeds)):
        raise InputError(f"--trials, --finalists and --final-seeds must lie between 1 and {MAX_RUNS:,}.")
    jobs = job_count(options.jobs, [experiment.config])
    with printing_to_stderr():
        base, env = probed(experiment)
        with base.code.in_use():
            module = base.import_module() or presets.module(source)
        space = read_search_space(getattr(module, "search", {}), options.search, base.config)
        if len(space) == 1:  # One of several may be what gives another its effect.
            refuse_idle_setting(next(iter(space)), [(base, env)])
        folder = (options.study_dir or default_folder("tune", source, base, repr(space))).expanduser()
    record = RunFolder(folder / ".base")
    refuse_other_run(record, base, "--study-dir")

    with holding(folder):
        with printing_to_stderr():
            with record.lock():
                record.write_experiment(base.to_data(), base.code)
            study = Study(folder, base, space, prune=not options.no_pruning)
            say(f"Searching in {folder}: {len(study.optuna.trials)} of {options.trials} trials have begun.")
            run_trials(study.trials(options.trials), jobs, study.should_stop, study.record)
            finals = _train_finalists(study, options, jobs)
        with output_file(folder / "trials.csv", (".csv",)) as draft:
            draft.write_text(_table_of_trials(study, list(space), finals), encoding="utf-8")
        if not finals:
            raise RunError(f"No trial, or no finalist, could be trained. See trials.csv and the logs in {folder}.")
        winner = study.optuna.trials[max(finals, key=lambda number: fmean(finals[number]))]
        _draw_importances(study, folder)
        with output_file(folder / "best.py", (".py",)) as draft:
            summary = f"Trial {winner.number} of a search. On fresh seeds it scored {_listed(finals[winner.number])}."
            draft.write_text(_best_module(summary, base.replace(**winner.params), module, folder), encoding="utf-8")
        say(summary)


def _listed(scores: list[float]) -> str:
    return ", ".join(f"{score:.2f}" for score in scores)


def _train_finalists(study: "Study", options: Options, jobs: int) -> dict[int, list[float]]:
    """By trial number, the scores of those that trained on every seed."""
    from ppo_mx.cli.study import FIRST_FINAL_SEED

    seeds = range(FIRST_FINAL_SEED, FIRST_FINAL_SEED + options.final_seeds)
    finals = {
        best.number: [study.trial(f"final-{best.number:04d}-seed{seed}", best.params, seed) for seed in seeds]
        for best in study.best(options.finalists)
    }
    run_trials((trial for trials in finals.values() for trial in trials if trial.score() is None), jobs)
    scores: dict[int, Any] = {number: [trial.score() for trial in trials] for number, trials in finals.items()}
    return {number: each for number, each in scores.items() if None not in each}


def _table_of_trials(study: "Study", names: list[str], finals: dict[int, list[float]]) -> str:
    from ppo_mx.analysis.formats import as_csv

    rows: list[list[Any]] = [["trial", "state", "score", "fresh_seeds_mean", *names, "fault"]]
    for trial in study.optuna.trials:
        state, fresh = trial.state.name.lower(), fmean(finals[trial.number]) if trial.number in finals else None
        score = trial.value if state == "complete" else None
        rows.append([trial.number, state, score, fresh, *map(trial.params.get, names), trial.user_attrs.get("fault")])
    return as_csv(rows) + "\n"


def _draw_importances(study: "Study", folder: Path) -> None:
    from ppo_mx.analysis.figure import plot_shares

    with output_file(folder / "importance.png", (".png",)) as draft:
        plot_shares(study.importances(), "share in what sets the better trials apart", draft)


def _best_module(summary: str, best: Experiment, module: Any, folder: Path) -> str:
    """A user's module is copied beside it, as it was when the search began."""
    imports = [f"from {module.__name__} import config"]
    if best.module in best.code.files:
        file = best.code.files[best.module or ""]
        taken = {*best.code.files, best.module}
        name = next(name for count in range(len(taken) + 1) if (name := MODULE_COPY + "_" * count) not in taken)
        header = f"import sys\n\nsys.path.append({str(Path(file.path).parent)!r})  # for the files that it imports\n"
        write_atomically(folder / f"{name}.py", file.source)
        imports = [header, f"from {name} import *"]
    values = as_keywords(best.config, module.config)
    imports += ["from ppo_mx import Schedule"] * ("Schedule(" in values)
    return "\n".join([f'"""{summary}"""', "", *imports, "", "config = config.replace(", f"{values})", ""])
