# SHIM: these are methods of RunFolder.
from pathlib import Path
from typing import Any

from ppo_mx.run_folder.folder import SCORE, SCORES, RunFolder  # noqa: F401

TASK = ("env", "env_factory", "env_kwargs", "env_wrappers", "vector_env", "mode", "difficulty")
score_paths = RunFolder.score_paths


def read_score(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    return RunFolder(path.parent.parent if path.parent.name == SCORES else path.parent).read_score(path, settings)
