"""ppo-mx tune"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import UseAppendAction, arg

from ppo_mx.analysis.references import Reference, published_reference, read_references
from ppo_mx.cli.effects import refuse_idle_setting
from ppo_mx.cli.flags import split_preset
from ppo_mx.cli.grid import MAX_RUNS, default_folder
from ppo_mx.cli.outputs import output_file
from ppo_mx.cli.presets import Presets, StartOptions, as_keywords
from ppo_mx.cli.trials import Outcome, Queue, job_count, ready_for_trials, taking_turns, work_side_by_side
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.user_code import is_source
from ppo_mx.errors import InputError, RunError
from ppo_mx.extras import require_extra
from ppo_mx.messages import printing_to_stderr, say
from ppo_mx.run.identity import refuse_other_run
from ppo_mx.run_folder.files import write_atomically, writing
from ppo_mx.run_folder.folder import RunFolder

if TYPE_CHECKING:
    from ppo_mx.cli.study import Study

MODULE_COPY = "before_tuning"
LOST = "Some runs could not write to {}, so no winner is chosen. Make room, and run the same command again."


@dataclass(frozen=True)
class Options(StartOptions):
    """Search for better settings, and write them as best.py. Run it again to go on. Every setting is a flag too."""

    trials: int = 30
    """How many the study is to have in all."""
    search: Annotated[UseAppendAction[list[list[str]]], arg(metavar="NAME LOW:HIGH | log:LOW:HIGH | A B ...")] = field(
        default_factory=list
    )
    """A setting, and its range or choices. May be repeated, and adds to the module's `search`."""
    envs: Annotated[tuple[str, ...], arg(metavar="ENV=LOW:HIGH")] = ()
    """Train each trial on all of these, with the scores that count as 0 and 1. An Atari game needs only its name."""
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
        base, env = ready_for_trials(experiment)
        envs = _read_envs(options.envs, base)
        with base.code.in_use():
            module = base.import_module() or presets.module(source)
        space = read_search_space(getattr(module, "search", {}), options.search, base.config)
        if len(space) == 1:  # One of several may be what gives another its effect.
            refuse_idle_setting(next(iter(space)), [(base, env)])
        folder = (options.study_dir or default_folder("tune", source, base, repr(space), repr(envs))).expanduser()
    record = RunFolder(folder / ".base")
    with printing_to_stderr(), writing(folder):
        with taking_turns(folder):
            refuse_other_run(record, base, "--study-dir")
            with record.lock():
                record.write_experiment(base.to_data(), base.code)
            study = Study(folder, base, space, not options.no_pruning, envs)
        say(f"Searching in {folder}: {len(study.optuna.trials)} of {options.trials} trials have begun.")
        work_side_by_side(partial(study.work, options.trials), jobs)
        if study.lost:
            raise RunError(LOST.format(folder))
        finals = _train_finalists(study, options, jobs, folder) if study.is_over() else None
    if finals is None:
        say("Other commands are training the last runs. The last to end writes best.py.")
        return

    with taking_turns(folder):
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


def _read_envs(words: Sequence[str], base: Experiment) -> dict[str, Reference]:
    envs = {}
    for env, given in read_references(words, "--envs").items():
        ready_for_trials(base.replace(env=env))
        if not (reference := given or published_reference(base.to_data(), env)[1]):
            raise InputError(f"Scores on several envs need one scale. Give those that count as 0 and 1: {env}=LOW:HIGH")
        envs[env] = reference
    return envs


def _train_finalists(study: "Study", options: Options, jobs: int, folder: Path) -> dict[int, list[float]] | None:
    """By trial number, the scores of those that trained on every seed. None while other commands train some."""
    from ppo_mx.cli.study import FIRST_FINAL_SEED

    seeds = range(FIRST_FINAL_SEED, FIRST_FINAL_SEED + options.final_seeds)
    finals = {
        best.number: [study.runs(f"final-{best.number:04d}-seed{seed}", best.params, seed) for seed in seeds]
        for best in study.best(options.finalists)
    }
    queue = Queue([run for each in finals.values() for runs in each for run in runs])
    work_side_by_side(queue.work, jobs)
    if Outcome.LOST in queue.outcomes.values():
        raise RunError(LOST.format(folder))
    scores: dict[int, Any] = {number: list(map(study.score, each)) for number, each in finals.items()}
    return None if queue.pending else {number: each for number, each in scores.items() if None not in each}


def _table_of_trials(study: "Study", names: list[str], finals: dict[int, list[float]]) -> str:
    from ppo_mx.analysis.formats import as_csv

    rows: list[list[Any]] = [["trial", "state", "score", "fresh_seeds_mean", *names, "fault"]]
    for trial in study.optuna.trials:
        state = "fail" if "fault" in trial.user_attrs else trial.state.name.lower()
        fresh = fmean(finals[trial.number]) if trial.number in finals else None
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
