"""Finding runs, and gathering those that differ only in their seed. Every table and plot pools by this rule."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ppo_mx.analysis.references import published_reference
from ppo_mx.config.changes import INCIDENTAL, compare_with_training
from ppo_mx.config.experiment import with_defaults
from ppo_mx.config.setting_types import to_flag
from ppo_mx.errors import InputError
from ppo_mx.run_folder.folder import CONFIG, RunFolder

FEWEST_EPISODES_FOR_TARGET = 10
# The code's digest stands for the last two.
NOT_COMPARED = {"seed", "label", "eval_episodes", *INCIDENTAL, "module_files", "config_module"}


def find_runs(paths: Sequence[Path]) -> list[RunFolder]:
    """A folder stands for the runs in it, at any depth. Files that a shell pattern caught are skipped."""

    def runs_in(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if (path / CONFIG).is_file():
            yield path
        elif path not in above:  # A link may lead back up.
            yield from (
                run for inner in sorted(path.glob("[!.]*/")) for run in runs_in(inner.resolve(), (*above, path))
            )

    folders = [path.expanduser().resolve() for path in paths if not path.expanduser().is_file()]
    found = dict.fromkeys(run for folder in folders for run in list(runs_in(folder, ())) or [folder])
    if not found:
        raise InputError("Name at least one run folder.")
    return [RunFolder(path) for path in found]


@dataclass(frozen=True, eq=False)
class Run:
    folder: RunFolder
    settings: dict[str, Any]
    starts: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: RunFolder) -> "Run":
        settings = folder.read_settings()
        try:
            return cls(folder, with_defaults(settings), folder.starts())
        except InputError as fault:
            raise InputError(f"{folder.path / CONFIG}: {fault}") from None

    def _noted(self, key: str) -> list[Any]:
        return [start[key] for start in self.starts if start.get(key)]

    @cached_property
    def step(self) -> int:
        """Of its last checkpoint or, where those have been deleted, of its last metrics."""
        return int(max(self.folder.checkpoints.steps() or self.folder.metrics.column("step")[0], default=0))

    @cached_property
    def is_finished(self) -> bool:
        if self.step >= self.settings["total_steps"] or any(
            stop["step"] == self.step for stop in self._noted("stopped")
        ):
            return True
        target = self.settings["target_return"]
        rows = [] if target is None else [row for row in self.folder.metrics.rows() if row["step"] == self.step]
        return any(
            (row.get("episodes") or 0) >= FEWEST_EPISODES_FOR_TARGET and (row.get("return_mean") or 0) >= target
            for row in rows
        )

    @property
    def unfinished_note(self) -> str:
        return f"{self.folder.path} is unfinished, at step {self.step:,} of {self.settings['total_steps']:,}"

    @staticmethod
    def env_name(settings: dict[str, Any], built: str | None) -> str:
        """A factory may have built something other than what `env` says. A game has one name, however it is typed."""
        if not built or not settings["env_factory"] or settings["env"] == built:
            return published_reference(settings, settings["env"])[0]
        return built if settings["env"] == "CartPole-v1" or "noop_max" in settings else f"{built} ({settings['env']})"

    @cached_property
    def data(self) -> dict[str, str]:
        """The digests of the files that its env read. Those of a file that changed on a resume are joined."""
        digests: dict[str, dict[str, None]] = defaultdict(dict)
        for name, digest in (item for files in self._noted("data") for item in files.items()):
            digests[name][digest] = None
        return {name: "+".join(each) for name, each in digests.items()}

    def _edits_since_training(self) -> list[str]:
        """A config.json that was edited and never resumed does not describe the weights."""
        if not (self.is_finished and self.folder.checkpoints.steps()):
            return []
        config, policy = self.folder.path / CONFIG, self.folder.policy_path("latest")
        if not policy.exists() or config.stat().st_mtime <= policy.stat().st_mtime:
            return []
        edits = compare_with_training(self.folder.read_policy(), self.settings, str(config))
        return [f"{edit} after training" for edit in edits]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Its settings and its history. A run that changed on its way is like no run that stayed the same."""
        codes = dict.fromkeys([*map(str, self._noted("code")), self.folder.code_digest])
        edits = [
            f"{', '.join(start['changed_settings'])} from step {start['step']}"
            for start in self.starts
            if start.get("changed_settings")
        ]
        stoppers = [name for stop in self._noted("stopped") if stop["step"] == self.step for name in stop["by"]]
        return self.settings | {
            "env": self.env_name(self.settings, next(iter(self._noted("env")), None)),
            "code": "+".join(filter(None, codes)) or None,
            "edited": "; ".join(dict.fromkeys([*edits, *self._edits_since_training()])) or None,
            "history": "lost" if self.folder.has_lost_history else None,
            "init_from_weights": next(reversed(self._noted("init_from")), None),
            "stopped_by": ",".join(stoppers) or None,
        }


def differing(described: Sequence[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for each in described for name in each)
    return [name for name in names if len({json.dumps(each.get(name), sort_keys=True) for each in described}) > 1]


def in_words(described: dict[str, Any], names: Iterable[str]) -> list[str]:
    return [f"{name}={to_flag(described[name])}" for name in names if name in described]


def _split(runs: Iterable[Run], describe: Callable[[Run], Any]) -> dict[str, list[Run]]:
    parts: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        parts[json.dumps(describe(run), sort_keys=True)].append(run)
    return parts


def _apart_by_data(runs: list[Run]) -> dict[str, list[Run]]:
    """Only a file that differs counts, since an env may open other files with each seed."""
    versions = Counter(
        name for _, name, _ in {(run.identity["env"], *item) for run in runs for item in run.data.items()}
    )
    envs = Counter(name for _, name in {(run.identity["env"], name) for run in runs for name in run.data})
    changed = sorted(name for name in versions if versions[name] > envs[name])
    parts = _split(runs, lambda run: in_words(run.data, changed))
    return {"  ".join(json.loads(key)): members for key, members in parts.items()}


def _apart_from_repeats(runs: list[Run]) -> dict[str, list[Run]]:
    """A seed that is run again is no new sample. The parts are named by their hardware settings, or their folders."""

    def have_no_repeats(parts: dict[str, list[Run]]) -> bool:
        return all(
            len({(run.identity["env"], run.settings["seed"]) for run in part}) == len(part) for part in parts.values()
        )

    names = differing([{name: run.settings[name] for name in (*INCIDENTAL, "eval_episodes")} for run in runs])
    ways: list[Callable[[Run], str]] = [
        lambda run: "",
        lambda run: "  ".join(in_words(run.settings, names)),
        lambda run: f"[{run.folder.path.parent.name}]",
        lambda run: f"[{run.folder.path.parent}]",
        lambda run: f"[{run.folder.path.name}]",
        lambda run: f"[{run.folder.path}]",
    ]
    parts = next(parts for way in ways if have_no_repeats(parts := _split(runs, way)))
    return {json.loads(key): members for key, members in parts.items()}


def group_runs(runs: Sequence[Run], across_envs: bool = False, unnamed: str = "") -> dict[str, list[Run]]:
    """Each group is named by its label, and by what sets it apart from the others of that label."""
    ignored, named = NOT_COMPARED | ({"env"} if across_envs else set()), dict[str, list[Run]]()
    for labelled in _split(runs, lambda run: run.settings["label"]).values():
        label = labelled[0].settings["label"]
        groups = _split(
            labelled, lambda run: {name: value for name, value in run.identity.items() if name not in ignored}
        )
        envs = Counter(env for members in groups.values() for env in {run.identity["env"] for run in members})
        if label and across_envs and max(envs.values()) == 1:  # one method, with settings for each env
            groups = {"{}": labelled}
        names = differing([json.loads(key) for key in groups])
        for members in groups.values():
            for data, same_data in _apart_by_data(members).items():
                for suffix, part in _apart_from_repeats(same_data).items():
                    words = [label, *in_words(part[0].identity, names), data, suffix]
                    if not any(words[:-2]) and (unnamed or not any(words)):
                        words[0] = unnamed or part[0].identity["env"]
                    name = "  ".join(filter(None, words))
                    named[f"{name} [{part[0].folder.path}]" if name in named else name] = part
    return named
