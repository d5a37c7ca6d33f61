"""Finding runs, and gathering those that differ only in their seed."""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_mx.config.experiment import with_defaults
from ppo_mx.config.kinds import as_typed
from ppo_mx.errors import InputError
from ppo_mx.run_folder.folder import CONFIG, RunFolder

# The code's digest stands for the last two.
NOT_COMPARED = {"seed", "label", "module_files", "config_module"}


def find_runs(paths: Sequence[Path]) -> list[RunFolder]:
    """A folder that holds runs, such as a sweep's, stands for them. Files that a shell pattern caught are skipped."""

    def runs_in(path: Path, depth: int) -> list[Path]:
        if (path / CONFIG).is_file():
            return [path]
        inner = sorted(path.glob("[!.]*/")) if depth else []
        return [run for folder in inner for run in runs_in(folder, depth - 1)]

    folders = [path.expanduser() for path in paths if not path.expanduser().is_file()]
    found = dict.fromkeys(run.resolve() for folder in folders for run in runs_in(folder, 2) or [folder])
    if not found:
        raise InputError("Name at least one run folder.")
    return [RunFolder(path) for path in found]


@dataclass(frozen=True, eq=False)
class Run:
    folder: RunFolder
    settings: dict[str, Any]
    """With the true env, and the digests of its code."""

    @classmethod
    def read(cls, folder: RunFolder) -> "Run":
        settings, starts = folder.read_settings(), folder.starts()
        try:
            settings = with_defaults(settings)
        except InputError as fault:
            raise InputError(f"{folder.path / CONFIG}: {fault}") from None
        # A run that changed on a resume is like no run that had one code and one config throughout.
        codes = dict.fromkeys([*(str(start["code"]) for start in starts if start.get("code")), folder.code_digest])
        edits = [start["changed_settings"] for start in starts if start.get("changed_settings")]
        history = {"code": "+".join(filter(None, codes)) or None, "edited": str(edits) if edits else None}
        built = next((str(start["env"]) for start in starts if "env" in start), None)
        if built and settings["env_factory"] and settings["env"] != built:
            settings["env"] = (
                built if settings["env"] == "CartPole-v1" or "noop_max" in settings else f"{built} ({settings['env']})"
            )
        return cls(folder, settings | history)


def _differing(groups: Sequence[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for settings in groups for name in settings)
    return [name for name in names if len({json.dumps(settings.get(name)) for settings in groups}) > 1]


def _apart_from_repeats(runs: list[Run]) -> dict[str, list[Run]]:
    """A seed that is run again is no new sample. The parts are named by their folders."""

    def has_repeats(members: list[Run]) -> bool:
        return len({(run.settings["env"], run.settings["seed"]) for run in members}) < len(members)

    if not has_repeats(runs):
        return {"": runs}
    parts: dict[Path, list[Run]] = {}
    for run in runs:
        parts.setdefault(run.folder.path.parent, []).append(run)
    if any(map(has_repeats, parts.values())):
        parts = {run.folder.path: [run] for run in runs}
    is_unique = len({path.name for path in parts}) == len(parts)
    return {f"[{path.name if is_unique else path}]": members for path, members in parts.items()}


def group_runs(runs: Sequence[Run], ignored: Collection[str] = (), unnamed: str = "") -> dict[str, list[Run]]:
    """Each group is named by its label, and by what sets it apart from the others of that label."""
    by_label: dict[str | None, dict[str, list[Run]]] = {}
    for run in runs:
        compared = {name: value for name, value in run.settings.items() if name not in (*NOT_COMPARED, *ignored)}
        by_label.setdefault(run.settings["label"], {}).setdefault(json.dumps(compared), []).append(run)
    named: dict[str, list[Run]] = {}
    for label, groups in by_label.items():
        envs = Counter(env for members in groups.values() for env in {run.settings["env"] for run in members})
        if label and "env" in ignored and max(envs.values()) == 1:  # one method, with settings for each env
            groups = {"{}": [run for members in groups.values() for run in members]}
        differing = _differing([json.loads(key) for key in groups])
        for key, members in groups.items():
            settings = json.loads(key)
            words = [f"{name}={as_typed(settings[name])}" for name in differing if name in settings]
            title = "  ".join(filter(None, [label, *words])) or unnamed or members[0].settings["env"]
            for suffix, part in _apart_from_repeats(members).items():
                name = f"{title} {suffix}".strip()
                named[f"{name} [{part[0].folder.path}]" if name in named else name] = part
    return named


def group_seeds(folders: Sequence[RunFolder]) -> dict[str, list[RunFolder]]:
    return {name: [run.folder for run in runs] for name, runs in group_runs(list(map(Run.read, folders))).items()}
