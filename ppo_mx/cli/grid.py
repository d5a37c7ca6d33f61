"""From --seeds and --grid to the runs of a sweep."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_mx import Config
from ppo_mx.config.experiment import Recipe
from ppo_mx.config.kinds import as_typed
from ppo_mx.errors import InputError
from ppo_mx.run_folder.folder import RunFolder, read_json

# These may change between one call of a sweep and the next.
INCIDENTAL_SETTINGS = {"module_files", "workers", "threads"}
UNSAFE_IN_NAMES = r"[^a-zA-Z0-9_=.,+-]"


@dataclass(frozen=True)
class Trial:
    label: str
    """The same for each seed of one grid point."""
    changes: dict[str, str]
    recipe: Recipe
    folder: RunFolder

    @property
    def score_file(self) -> Path:
        return self.folder.path / "score.json"

    def score(self) -> float | None:
        """None until the run has ended and its last checkpoint has been evaluated."""
        result = read_json(self.score_file) if self.score_file.exists() else {}
        return result["mean_return"] if self.folder.checkpoints.steps()[-1:] == [result.get("step")] else None

    def refuse_other_run(self) -> None:
        saved = self.folder.read_settings() if self.folder.holds_run else {}
        for name, value in _identity(self.recipe).items():
            if saved.get(name, value) != value:
                raise InputError(
                    f"{self.folder.path} has {name} {as_typed(saved[name])}, not {as_typed(value)}. "
                    "Choose another --sweep-dir."
                )


def read_seeds(words: Sequence[str]) -> list[int]:
    seeds: list[int] = []
    for word in ",".join(words).replace(",", " ").split():
        span = re.fullmatch(r"(\d+)(?:-(\d+))?", word)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise InputError(f"--seeds takes numbers or ranges, as in 1 2 3 or 1-10, not {word!r}.")
        seeds += range(int(span[1]), int(span[2] or span[1]) + 1)
    if not seeds:
        raise InputError("--seeds needs at least one seed.")
    return list(dict.fromkeys(seeds))


def read_grid(axes: Sequence[Sequence[str]], config: Config) -> dict[str, list[str]]:
    """Each setting's values, checked and in one spelling."""
    grid: dict[str, list[str]] = {}
    for words in axes:
        name, *values = [*words[0].split("=", 1), *words[1:]] if words else [""]
        name = name.replace("-", "_")
        if len(values) < 2:
            raise InputError(
                "--grid takes a setting and two or more values, with spaces between them, as in: "
                f"--grid learning-rate 1e-3 3e-4. Commas belong to schedules and lists. Got: {' '.join(words)}"
            )
        if name == "seed" or name in grid:
            raise InputError(f"--grid names {name}, which is being varied already.")
        spellings = (as_typed(getattr(config.replace(**{name: value}), name)) for value in values)
        grid[name] = list(dict.fromkeys(spellings))
    return grid


def _identity(recipe: Recipe) -> dict[str, Any]:
    return {name: value for name, value in recipe.to_data().items() if name not in INCIDENTAL_SETTINGS}


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:6]


def default_sweep_dir(preset: str, recipe: Recipe) -> Path:
    """The same command finds the same folder, and other settings get another."""
    return Path("runs", f"sweep-{Path(preset).stem}-{_digest(_identity(recipe))}")


def plan_trials(recipe: Recipe, seeds: Sequence[int], grid: dict[str, list[str]], folder: Path) -> list[Trial]:
    """Seed by seed, so that an interrupted sweep has something for every grid point."""
    trials = []
    for seed, values in itertools.product(seeds, itertools.product(*grid.values())):
        point = dict(zip(grid, values, strict=True))
        label = "  ".join(f"{name}={value}" for name, value in point.items())
        name = "".join(f"{name}={value}_" for name, value in sorted(point.items()))
        if len(name) > 150 or re.search(UNSAFE_IN_NAMES, name):
            name = re.sub(UNSAFE_IN_NAMES, "-", name)[:150] + f"{_digest(point)}_"
        changes = {**point, "seed": str(seed)}
        run = RunFolder(folder / f"{name}seed={seed}")
        trials.append(Trial(label or f"env={recipe.config.env}", changes, recipe.replace(**changes).settled(), run))
    return trials
