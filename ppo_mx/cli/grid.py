"""From --seeds and --grid to the runs of a sweep."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ppo_mx import Config
from ppo_mx.cli.effects import refuse_idle_setting
from ppo_mx.cli.trials import Trial, ready_for_trials
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.setting_types import to_flag
from ppo_mx.errors import InputError
from ppo_mx.run.identity import identity
from ppo_mx.run_folder.folder import RunFolder

UNSAFE_IN_NAMES = r"[^a-zA-Z0-9_=.,+-]"
MAX_RUNS = 10_000


def _refuse_too_many(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"That would be {runs:,} runs, and a sweep takes up to {MAX_RUNS:,}.")


def read_seeds(words: Sequence[str]) -> list[int]:
    seeds: list[int] = []
    for word in ",".join(words).replace(",", " ").split():
        span = re.fullmatch(r"(\d{1,30})(?:-(\d{1,30}))?", word)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise InputError(f"--seeds takes numbers or ranges, as in 1 2 3 or 1-10, not {word!r}.")
        _refuse_too_many(len(seeds) + int(span[2] or span[1]) - int(span[1]) + 1)
        seeds += range(int(span[1]), int(span[2] or span[1]) + 1)
    if not seeds:
        raise InputError("--seeds needs at least one seed.")
    return list(dict.fromkeys(seeds))


def split_axis(words: Sequence[str]) -> tuple[str, list[str]]:
    """A setting's name and its values, from `NAME A B` or `NAME=A B`."""
    name, *values = [*words[0].split("=", 1), *words[1:]] if words else [""]
    return name.replace("-", "_"), values


def read_grid(axes: Sequence[Sequence[str]], config: Config) -> dict[str, list[str]]:
    """Each setting's values, checked and in one spelling."""
    grid: dict[str, list[str]] = {}
    for words in axes:
        name, values = split_axis(words)
        if len(values) < 2:
            raise InputError(
                "--grid takes a setting and two or more values, with spaces between them, as in: "
                f"--grid learning-rate 1e-3 3e-4. Commas belong to schedules and lists. Got: {' '.join(words)}"
            )
        if name == "seed" or name in grid:
            raise InputError(f"--grid names {name}, which is being varied already.")
        _refuse_too_many(math.prod(map(len, [values, *grid.values()])))
        spellings = (to_flag(getattr(config._changed(**{name: value}), name)) for value in values)
        grid[name] = list(dict.fromkeys(spellings))
    return grid


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:6]


def default_folder(command: str, preset: str, experiment: Experiment, *also: Any) -> Path:
    """The same command finds the same folder. Other settings or other code get another."""
    experiment.gather_code()
    described = [identity(experiment.to_data()), experiment.code.digest, *also]
    return Path("runs", f"{command}-{Path(preset).stem}-{_digest(described)}")


def plan_trials(experiment: Experiment, seeds: Sequence[int], grid: dict[str, list[str]], folder: Path) -> list[Trial]:
    """Seed by seed, so that an interrupted sweep has something for every grid point."""
    _refuse_too_many(len(seeds) * math.prod(map(len, grid.values())))
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    variants = [ready_for_trials(experiment.replace(**point)) for point in points]
    for name in grid:
        refuse_idle_setting(name, variants)
    named = []
    for point, (variant, _) in zip(points, variants, strict=True):
        name = "".join(f"{name}={value}_" for name, value in sorted(point.items()))
        if len(name) > 150 or re.search(UNSAFE_IN_NAMES, name):
            name = re.sub(UNSAFE_IN_NAMES, "-", name)[:150] + f"{_digest(point)}_"
        named.append((variant, name))
    return [
        Trial(variant.replace(seed=seed), RunFolder(folder / f"{name}seed={seed}"))
        for seed in seeds
        for variant, name in named
    ]
