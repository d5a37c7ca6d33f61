"""The `tune` command: a search, its finalists on fresh seeds, and the winner as best.py."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import TYPE_CHECKING

from ppo_mx.cli.parser import Parser
from ppo_mx.cli.presets import Presets, as_keywords
from ppo_mx.cli.program import output_file
from ppo_mx.cli.scheduler import MAX_RUNS, Outcome, Queue, count_slots, folder_lock, plan_for_children, run_jobs
from ppo_mx.cli.sweep import default_folder, expand_env_sets
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.metadata import refuse_idle_setting
from ppo_mx.config.user_code import is_source
from ppo_mx.errors import InputError, RunError, printing_to_stderr, require_extra, say
from ppo_mx.run.announcement import announce_origin
from ppo_mx.run_folder.files import write_atomically, writing
from ppo_mx.run_folder.folder import RunFolder

if TYPE_CHECKING:  # These need the extra, so they are imported only after `require_extra`.
    from ppo_mx.analysis.statistics import Reference
    from ppo_mx.cli.study import Study

MODULE_COPY = "before_tuning"
BASE_FOLDER = ".base"
"""A run that is never trained. It records the settings and code that the study began with."""
LOST_RUNS = (
    "Some runs could not write to {}, so no winner is chosen. Free some disk space, and run the same command again."
)

FinalScores = Mapping[int, Sequence[float]]
"""Each finalist's scores on the fresh seeds, by the number of its trial."""


def _make_parser() -> Parser:
    parser = Parser("tune", "Search for better settings, and write them as best.py. Run it again to continue.")
    parser.add_argument(
        "--trials", type=int, default=30, metavar="N", help="The total number of trials in the study. By default 30."
    )
    parser.add_argument(
        "--search",
        action="append",
        nargs="+",
        default=[],
        metavar="NAME LOW:HIGH | log:LOW:HIGH | A B ...",
        help="A setting, and its range or choices. May be repeated, and adds to the module's `search`.",
    )
    parser.add_argument(
        "--envs",
        action="extend",
        nargs="+",
        default=[],
        metavar="ENV=LOW:HIGH ...",
        help="Train each trial on all of these envs. LOW and HIGH are the scores that are normalised to 0 and 1. "
        "For Atari, give only the names of games or of sets of games.",
    )
    parser.add_argument(
        "--study-dir",
        type=Path,
        metavar="DIR",
        help="The folder of the study and its runs. By default one under runs/, named after the settings.",
    )
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="The number of trials to train in parallel. By default one for each core."
    )
    parser.add_argument(
        "--finalists",
        type=int,
        default=3,
        metavar="N",
        help="This many of the best trials, by default 3, are trained again. Those runs alone choose the winner.",
    )
    parser.add_argument(
        "--final-seeds", type=int, default=3, metavar="N", help="Fresh seeds for each finalist. By default 3."
    )
    parser.add_argument("--no-pruning", action="store_true", help="Train every trial to its end.")
    return parser


def tune(arguments: list[str], presets: Presets) -> None:
    options, experiment = presets.parse_experiment(_make_parser(), arguments)
    if not is_source(options.source) and not presets.has(options.source):
        raise InputError(f"best.py builds on a preset or a .py file, so tune cannot start from {options.source}.")
    require_extra("tune", "tune")
    from ppo_mx.cli.study import Study, parse_search_space

    if not all(1 <= count <= MAX_RUNS for count in (options.trials, options.finalists, options.final_seeds)):
        raise InputError(f"--trials, --finalists and --final-seeds must lie between 1 and {MAX_RUNS:,}.")
    slot_count = count_slots(options.jobs, [experiment.config])
    with printing_to_stderr():
        announce_origin(experiment)
        plan = plan_for_children(experiment)
        base = plan.experiment
        envs = _parse_envs(options.envs, base)
        with base.code.in_use():
            module = base.import_module() or presets.module(options.source)
        space = parse_search_space(getattr(module, "search", {}), options.search, base.config)
        if len(space) == 1:  # Of several, one may be what gives another its effect.
            refuse_idle_setting(next(iter(space)), [(base, plan.env)])

    search = [repr(space), repr(envs), base.config.seed]
    folder = options.study_dir or default_folder("tune", options.source, plan, search=search)
    folder = folder.expanduser()
    with printing_to_stderr(), writing(folder):
        with folder_lock(folder):
            base_folder = RunFolder(folder / BASE_FOLDER)
            plan.refuse_other_run(base_folder, "--study-dir")
            if not base_folder.holds_run:
                plan.create(base_folder, is_selection=True)
            study = Study(folder, base, space, not options.no_pruning, envs)
        say(f"Searching in {folder}: {len(study.optuna.trials)} of {options.trials} trials have begun.")
        run_jobs(lambda: study.next_job(options.trials), slot_count)
        if study.has_lost_runs:
            raise RunError(LOST_RUNS.format(folder))
        final_scores = None
        if study.is_over():
            final_scores = _train_finalists(study, options.finalists, options.final_seeds, slot_count)
    if final_scores is None:
        say("Other commands are training the last runs. The last to finish writes best.py.")
        return
    with folder_lock(folder):
        _write_trials(study, list(space), final_scores)
        if not final_scores:
            raise RunError(f"No trial, or no finalist, could be trained. See trials.csv and the logs in {folder}.")
        _write_importances(study)
        _write_winner(study, final_scores, base, module)


def _parse_envs(words: Sequence[str], base: Experiment) -> dict[str, "Reference"]:
    """Read --envs, and check that each env can be trained on."""
    from ppo_mx.analysis.statistics import parse_references, published_reference

    envs = {}
    for env, given in parse_references(expand_env_sets(base.config, words)).items():
        plan_for_children(base.replace(env=env))
        reference = given or published_reference(base.config, env)
        if reference is None:
            raise InputError(
                f"Scores on several envs need a common scale. Give the scores to normalise to 0 and 1: {env}=LOW:HIGH"
            )
        envs[env] = reference
    return envs


def _train_finalists(study: "Study", finalists: int, seed_count: int, slot_count: int) -> FinalScores | None:
    """Return the scores of the finalists that trained on every seed, or None while other commands train some."""
    from ppo_mx.cli.study import FIRST_FINAL_SEED

    best_trials = study.best_trials(finalists)
    seeds = range(FIRST_FINAL_SEED, FIRST_FINAL_SEED + seed_count)
    runs_of = {}
    all_runs = []
    for trial in best_trials:
        for seed in seeds:
            runs = study.plan_runs(f"final-{trial.number:04d}-seed{seed}", trial.params, seed, is_selection=False)
            runs_of[trial.number, seed] = runs
            all_runs += runs
    queue = Queue(all_runs, "--study-dir")
    run_jobs(queue.next_job, slot_count)
    if Outcome.LOST in queue.outcomes:
        raise RunError(LOST_RUNS.format(study.folder))
    if queue.pending:
        return None
    for (number, _), runs in runs_of.items():
        for run in runs:
            study.refuse_changed_data(run, study.optuna.trials[number].params)

    final_scores = {}
    for trial in best_trials:
        scores = [study.score(runs_of[trial.number, seed]) for seed in seeds]
        known_scores = [score for score in scores if score is not None]
        if len(known_scores) == seed_count:
            final_scores[trial.number] = known_scores
    return final_scores


def _write_trials(study: "Study", setting_names: list[str], final_scores: FinalScores) -> None:
    """Write trials.csv, with each trial's state, score and values."""
    import pandas as pd

    from ppo_mx.analysis.formats import as_csv
    from ppo_mx.cli.study import ERROR_KEY

    rows = []
    for trial in study.optuna.trials:
        state = trial.state.name.lower()
        error = trial.user_attrs.get(ERROR_KEY)
        if error is not None:
            state = "fail"
        score = None
        if state == "complete":
            score = trial.value
        final_mean = None
        if trial.number in final_scores:
            final_mean = fmean(final_scores[trial.number])
        values = [trial.params.get(name) for name in setting_names]
        rows.append([trial.number, state, score, final_mean, *values, error])
    columns = ["trial", "state", "score", "fresh_seeds_mean", *setting_names, ERROR_KEY]
    with output_file(study.folder / "trials.csv", [".csv"]) as draft:
        draft.write_text(as_csv(pd.DataFrame(rows, columns=columns, dtype=object)) + "\n", encoding="utf-8")


def _write_importances(study: "Study") -> None:
    from ppo_mx.analysis import figure

    bars = figure.plot_fractions(study.importances(), "hyperparameter importance")
    with output_file(study.folder / "importance.png", [".png"]) as draft:
        bars.savefig(draft)


def _write_winner(study: "Study", final_scores: FinalScores, base: Experiment, module: ModuleType) -> None:
    """Write best.py, a hyperparameter module with the values of the finalist that did best on the fresh seeds."""
    number = max(final_scores, key=lambda number: fmean(final_scores[number]))
    scores = ", ".join(f"{score:.2f}" for score in final_scores[number])
    summary = f"Trial {number} of a search. On fresh seeds it scored {scores}."
    winner = base.replace(**study.optuna.trials[number].params)
    keywords = as_keywords(winner.config, module.config)

    if base.module in base.code.files:
        imports = _copy_user_module(base, study.folder)
    else:
        imports = f"from {module.__name__} import config\n"
    if "Schedule(" in keywords:
        imports += "from ppo_mx import Schedule\n"
    source = f'"""{summary}"""\n\n{imports}\nconfig = config.replace(\n{keywords})\n'
    with output_file(study.folder / "best.py", [".py"]) as draft:
        draft.write_text(source, encoding="utf-8")
    say(summary)


def _copy_user_module(base: Experiment, folder: Path) -> str:
    """Copy the user's module into the study's folder, and return the lines with which best.py imports it."""
    file = base.code.files[str(base.module)]
    name = MODULE_COPY
    while name in base.code.files:  # The module may itself be the winner of an earlier search.
        name += "_"
    write_atomically(folder / f"{name}.py", file.source)
    original_folder = str(Path(file.path).parent)
    return (
        f"import sys\n\nsys.path.append({original_folder!r})  # for the files that it imports\n\nfrom {name} import *\n"
    )
