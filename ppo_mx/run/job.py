"""What the process that trains is asked to do."""

from dataclasses import dataclass
from typing import Any

from ppo_mx.config.experiment import Experiment
from ppo_mx.run_folder.folder import RunFolder


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    folder: RunFolder
    resuming: bool
    quiet: bool
    provenance: dict[str, Any]
