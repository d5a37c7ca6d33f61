"""Whether a folder holds the run that a command describes."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from ppo_mx.config.experiment import Experiment, saved_code, with_defaults
from ppo_mx.config.setting_types import to_flag
from ppo_mx.envs.probe import EnvDescription, probe_env
from ppo_mx.errors import InputError
from ppo_mx.parallel.ranks import launched_ranks
from ppo_mx.run_folder.folder import MODULES, RunFolder

MAY_CHANGE = {"module_files", "workers", "threads"}  # between one call of a command and the next


def identity(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {"module_values": {}} | {
        name: value for name, value in with_defaults(settings).items() if name not in MAY_CHANGE
    }


def probed(experiment: Experiment) -> tuple[Experiment, EnvDescription]:
    """Checked, and with all the code that it needs in memory, where later edits cannot reach it."""
    code = copy.copy(experiment.code)
    code.files = dict(code.files)
    experiment = dataclasses.replace(experiment, code=code).validated()
    with code.in_use():
        return experiment, probe_env(experiment, share_on_host=1 / max(launched_ranks(), 1))


def refuse_other_run(folder: RunFolder, experiment: Experiment, flag: str) -> None:
    """The experiment has been probed. A run may have imported more files since it began."""
    if not folder.holds_run:
        return
    settings = folder.read_settings()
    saved, copies, files = identity(settings), saved_code(settings, folder.path / MODULES).files, experiment.code.files
    for name, value in identity(experiment.to_data()).items():
        if saved.get(name, value) != value:
            raise InputError(
                f"{folder.path} has {name} {to_flag(saved[name])}, not {to_flag(value)}. Choose another {flag}."
            )
    for name in sorted({*copies, *files}):
        if name not in copies or (
            files[name].source != copies[name].source if name in files else copies[name].has_changed
        ):
            raise InputError(f"{folder.path} has other code: your module {name} has changed. Choose another {flag}.")
