"""The tracker that sends a run to Weights & Biases."""

import secrets
from collections.abc import Mapping
from typing import Any

import wandb

from ppo_mx.run_folder.files import write_atomically
from ppo_mx.run_folder.folder import RunFolder

PROJECT = "ppo_mx"
ID_FILE = "wandb/id"
PATIENCE_SECONDS = 60.0
"""How long a login or the last upload may take. The client would wait for ever."""


class WandbTracker:
    """One W&B run for a run folder, across resumes. W&B's own variables and settings files choose where it goes."""

    def __init__(self, folder: RunFolder, settings: Mapping[str, Any]) -> None:
        chosen = wandb.setup().settings
        self._run = wandb.init(
            id=_run_id(folder),
            resume=None if chosen.mode in ("offline", "dryrun") else "allow",
            dir=folder.path.absolute(),
            project=chosen.project or PROJECT,
            name=chosen.run_name or folder.path.resolve().name,
            group=chosen.run_group or settings["label"],
            config=dict(settings),
            allow_val_change=True,
            reinit="create_new",  # A run that the user has opened stays theirs.
            settings=wandb.Settings(
                console="off",  # It would take over stderr, where the live view is.
                quiet=True,
                login_timeout=chosen.login_timeout or PATIENCE_SECONDS,
                finish_timeout=chosen.finish_timeout or PATIENCE_SECONDS,
            ),
        )
        # Online, W&B has the earlier rows and would drop them with a warning each. Offline, every start is at 0.
        self._first_new_step = self._run.step

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        if step >= self._first_new_step:
            self._run.log(dict(numbers), step=step, commit=True)

    def close(self, summary: Mapping[str, Any]) -> None:
        self._run.summary.update(dict(summary))
        self._run.finish(exit_code=int(summary["status"] == "failed"))


def _run_id(folder: RunFolder) -> str:
    """Return the id of the folder's W&B run, which is drawn at the first start."""
    file = folder.path / ID_FILE
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        write_atomically(file, secrets.token_hex(8).encode())
    return file.read_text(encoding="utf-8").strip()
