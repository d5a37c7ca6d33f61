"""The results of `evaluate` that a run folder keeps. docs/run-folder.md describes them."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

from ppo_mx.errors import InputError
from ppo_mx.run_folder.files import write_atomically, writing
from ppo_mx.run_folder.folder import RunFolder, read_json
from ppo_mx.run_folder.migrations import upgraded_score

SCORE, SCORES = "score.json", "scores"
TASK = ("env", "env_factory", "env_kwargs", "env_wrappers", "vector_env", "mode", "difficulty")
"""The settings that choose what is played. A config's `_protocol` names those that say how."""


def record_score(folder: RunFolder, score: dict[str, Any]) -> None:
    """Only a repeat of the same evaluation replaces a file."""
    asked = json.dumps([score[name] for name in ("origin", "seed", "episodes", "changed_settings")], sort_keys=True)
    name = f"{score['origin']['checkpoint']}-{score['step']}-{hashlib.sha256(asked.encode()).hexdigest()[:8]}.json"
    with writing(folder.path / SCORES):
        (folder.path / SCORES).mkdir(exist_ok=True)
    write_atomically(folder.path / SCORES / name, json.dumps(score).encode())


def score_paths(folder: RunFolder, only: str | None = None) -> list[Path]:
    paths = [folder.path / only] if only else [folder.path / SCORE, *sorted((folder.path / SCORES).glob("*.json"))]
    return [path for path in paths if path.exists()]


def read_score(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    score = upgraded_score(read_json(path), settings)
    for name in ("mean_return", "step"):
        if type(score.get(name)) not in (int, float) or not math.isfinite(score[name]):
            raise InputError(f"{path} must have a finite number as its {name}. Evaluate the run again.")
    if not isinstance(score["origin"], dict) or not isinstance(score["changed_settings"], dict):
        raise InputError(f"{path} is not as `ppo-mx evaluate --json` wrote it. Evaluate the run again.")
    return score
