"""The `sweep` command: each seed at each point of a grid of settings, and then their report."""

import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ppo_mx.analysis.curves import TRAINING_RETURN
from ppo_mx.analysis.results import results
from ppo_mx.cli.parser import Parser
from ppo_mx.cli.presets import Presets
from ppo_mx.cli.program import output_file
from ppo_mx.cli.scheduler import (
    MAX_RUNS,
    Outcome,
    PlannedRun,
    Queue,
    count_slots,
    folder_lock,
    plan_for_children,
    run_jobs,
    safe_name,
)
from ppo_mx.config import Config
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.metadata import refuse_idle_setting, setting_names
from ppo_mx.config.setting_types import to_flag
from ppo_mx.config.syntax import digest_of
from ppo_mx.errors import InputError, RunError, printing_to_stderr, require_extra, say
from ppo_mx.run.announcement import announce_origin
from ppo_mx.run.planning import RunPlan
from ppo_mx.run_folder.folder import RunFolder

LONGEST_FOLDER_NAME = 150

Grid = Mapping[str, Sequence[str]]
"""The values of each setting that is varied, as text."""


def _make_parser() -> Parser:
    parser = Parser("sweep", "Train a grid of settings on several seeds, then compare them. Run it again to continue.")
    parser.add_argument(
        "--seeds",
        nargs="+",
        default=["1-3"],
        metavar="SEED ...",
        help="The seeds to train, as in 1 2 3 or 1-10. By default 1-3.",
    )
    parser.add_argument(
        "--grid",
        action="append",
        nargs="+",
        default=[],
        metavar="NAME VALUE VALUE ...",
        help="A setting and its values, as in: --grid epsilon 0 1,0,20000. May be repeated. "
        "For env, a value may be a set of Atari games, such as atari-5.",
    )
    parser.add_argument(
        "--sweep-dir",
        type=Path,
        metavar="DIR",
        help="The folder of the runs, the table and the plot. By default one under runs/, named after the settings.",
    )
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="The number of runs to train in parallel. By default one for each core."
    )
    return parser


def sweep(arguments: list[str], presets: Presets) -> None:
    options, experiment = presets.parse_experiment(_make_parser(), arguments)
    require_extra("plot", "sweep")
    if "seed" in options.settings:
        raise InputError("A sweep takes --seeds, not --seed.")
    seeds = parse_seeds(options.seeds)
    grid = _parse_grid(options.grid, experiment.config)
    _refuse_too_many(len(seeds) * _count_points(grid))
    with printing_to_stderr():
        announce_origin(experiment)
        plans = _plan_grid(experiment, grid, options.settings)
    slot_count = count_slots(options.jobs, [plan.experiment.config for plan in plans.values()])

    folder = options.sweep_dir or default_folder("sweep", options.source, next(iter(plans.values())), varied=grid)
    folder = folder.expanduser()
    runs = []
    for seed in seeds:  # Seed by seed, so that an interrupted sweep has something for every grid point.
        for prefix, plan in plans.items():
            runs.append(PlannedRun(plan.with_seed(seed), RunFolder(folder / f"{prefix}seed={seed}")))
    queue = Queue(runs, "--sweep-dir")
    say(f"Sweeping in {folder}: {len(runs) - len(queue.pending)} of {len(runs)} runs are finished.")
    run_jobs(queue.next_job, slot_count)

    if any(run.folder.holds_run for run in runs):  # Other commands may have claimed them all, and created none yet.
        with folder_lock(folder):
            _write_report(folder)
    if queue.pending:
        say(f"Other commands are training {len(queue.pending)} runs. The last to finish writes the complete table.")
    failures = len(queue.outcomes) - queue.outcomes.count(Outcome.SCORED)
    if failures:
        raise RunError(f"{failures} of {len(runs)} runs failed. Their logs are in {folder}.")


def parse_seeds(words: Sequence[str]) -> list[int]:
    """Read numbers and ranges, with spaces or commas between them."""
    seeds: list[int] = []
    for word in " ".join(words).replace(",", " ").split():
        match = re.fullmatch(r"(\d{1,30})(?:-(\d{1,30}))?", word)
        error = InputError(f"--seeds takes numbers or ranges, as in 1 2 3 or 1-10, not {word!r}.")
        if match is None:
            raise error
        first = int(match[1])
        last = int(match[2] or first)
        if last < first:
            raise error
        _refuse_too_many(len(seeds) + last - first + 1)
        seeds += range(first, last + 1)
    if not seeds:
        raise InputError("--seeds needs at least one seed.")
    return list(dict.fromkeys(seeds))


def split_axis(words: Sequence[str]) -> tuple[str, list[str]]:
    """Return a setting's name and its values, from `NAME A B` or `NAME=A B`."""
    name, equals, first_value = words[0].partition("=")
    values = list(words[1:])
    if equals:
        values.insert(0, first_value)
    return name.replace("-", "_"), values


def expand_env_sets(config: Config, names: Sequence[str]) -> list[str]:
    """Return env names in which each named set, such as atari-5, is replaced by its games."""
    sets = config._suite.env_sets()
    envs: list[str] = []
    for name in names:
        envs += sets.get(name.lower(), [name])
    return envs


def parse_value(config: Config, name: str, value: Any) -> Any:
    """Return a value as the config would hold it for that setting, or refuse it."""
    return getattr(config._changed(**{name: value}), name)


def _parse_grid(axes: Sequence[Sequence[str]], config: Config) -> Grid:
    """Read the --grid flags. Each value is checked, and brought into one spelling."""
    grid: dict[str, list[str]] = {}
    for words in axes:
        name, values = split_axis(words)
        if name == "env":
            values = expand_env_sets(config, values)
        if len(values) < 2:
            raise InputError(
                "--grid takes a setting and two or more values, with spaces between them, as in: --grid learning-rate "
                f"1e-3 3e-4. Commas are only for schedules and lists. Got: {' '.join(words)}"
            )
        if name == "seed" or name in grid:
            raise InputError(f"--grid names {name}, which is being varied already.")
        _refuse_too_many(_count_points(grid) * len(values))
        spellings = [to_flag(parse_value(config, name, value)) for value in values]
        grid[name] = list(dict.fromkeys(spellings))
    return grid


def _count_points(grid: Grid) -> int:
    return math.prod(len(values) for values in grid.values())


def _refuse_too_many(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"That would be {runs:,} runs, and a sweep takes up to {MAX_RUNS:,}.")


def _plan_grid(experiment: Experiment, grid: Grid, flags: Mapping[str, str]) -> dict[str, RunPlan]:
    """Return the plan of each grid point, by the prefix of its runs' folders."""
    # A grid over init_from changes these two schedules, unless they are set along with it.
    schedules = {name: flags[name] for name in ("epsilon", "learning_rate") if name in flags}
    plans = {}
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        variant = _label_point(experiment.replace(**schedules | point), point)
        plans[_folder_prefix(point)] = plan_for_children(variant)
    variants = [(plan.experiment, plan.env) for plan in plans.values()]
    for name in grid:
        refuse_idle_setting(name, variants)
    return plans


def _label_point(variant: Experiment, point: Mapping[str, str]) -> Experiment:
    """Put varied hardware and logging settings into the label, or their runs would count as repeats of a seed."""
    outside_method = setting_names(type(variant.config), "hardware", "logging")
    words = [f"{name}={value}" for name, value in point.items() if name in outside_method and name != "label"]
    if not words:
        return variant
    if variant.config.label:
        words.insert(0, variant.config.label)
    return variant.replace(label="  ".join(words))


def _folder_prefix(point: Mapping[str, str]) -> str:
    text = "".join(f"{name}={value}_" for name, value in sorted(point.items()))
    shortened = safe_name(text)[:LONGEST_FOLDER_NAME]
    if shortened == text:
        return text
    return f"{shortened}{_digest(point)}_"


def default_folder(command: str, source: str, plan: RunPlan, varied: Collection[str] = (), search: Any = None) -> Path:
    """Return a folder under runs/ that the same method and task find again, whatever values the `varied` take."""
    config = plan.experiment.config
    facts = plan.record.method | plan.record.task | {"label": config.label, "eval_episodes": config.eval_episodes}
    fixed_facts = {name: value for name, value in facts.items() if name not in varied}
    return Path("runs", f"{command}-{Path(source).stem}-{_digest([fixed_facts, search])}")


def _digest(data: Any) -> str:
    return digest_of(data)[:6]


def _write_report(folder: Path) -> None:
    """Print and save the report of every run in the folder, whichever command trained it, and plot their curves."""
    found = results(folder)
    try:
        print(found.table("text"))
        with output_file(folder / "scores.csv", [".csv"]) as draft:
            draft.write_text(found.table("csv") + "\n", encoding="utf-8")
    except InputError as error:
        say(f"There is no table. {error}")
    try:
        with output_file(folder / "curves.png", [".png"]) as draft:
            found.plot(TRAINING_RETURN).savefig(draft)
    except InputError as error:
        say(f"There is no plot. {error}")
