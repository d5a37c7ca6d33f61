"""The record of what a run is, which run.json holds. docs/run-folder.md has the rules.

Training writes these facts. Every reader only compares them.
"""

import dataclasses
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal, get_args

from ppo_mx.config import Config
from ppo_mx.config.experiment import CODE_KEYS, base_config
from ppo_mx.config.metadata import setting_names
from ppo_mx.errors import InputError

UNKNOWN = "unknown"
"""A fact that the folder lacks. It never blocks a resume, and it is pooled only with itself."""
DATA_IN_SETTING = "<data>"
"""The mark that takes the place of a path in a setting, since only the contents count."""

Facts = dict[str, Any]
Status = Literal["running", "stopped", "failed", "finished"]


@dataclass(frozen=True)
class RunRecord:
    """What a run is, and how far it has come."""

    current_method: Facts
    """The method's settings as they stand now, with `code`, `constants`, `data`, `init_from` and `stopped_by`."""
    task: Facts
    """The env's name, its arguments, its protocol, and the `package` that defines it."""
    library: str
    """The digest of our own training code. Those that a run has been resumed with are joined by +."""
    seed: int
    changes: list[dict[str, Any]] | str = field(default_factory=list)
    """For each resume that changed a fact: its `step`, the new `values`, and those `before`. Or else UNKNOWN."""
    status: Status = "running"
    error: str | None = None
    step: int = 0
    is_selection: bool = False
    """Whether a study trained it to choose settings, which makes its score too good."""
    starts: list[dict[str, Any]] = field(default_factory=list)
    """The machine, the command and the versions of the first start and of each resume."""
    label: str | None = None
    source: str | None = None
    """The name of the preset or the module that it was started from. It names the run, and is never compared."""
    damage: str | None = None
    """Why run.json could not be read. The facts that only that file holds are then unknown."""

    @cached_property
    def method(self) -> Facts:
        """The method with its history, by which runs are pooled."""
        if isinstance(self.changes, str):
            return self.current_method | {"changes": self.changes}
        changes = []
        for change in self.changes:
            # A run ends somewhere past its total_steps, and on a vector env each seed ends at another step.
            end = change["before"].get("total_steps", change["step"])
            changes.append(change | {"step": min(change["step"], end)})
        return self.current_method | {"changes": changes}

    @property
    def started(self) -> str:
        """When it first began to train, or "" if it has not."""
        if not self.starts:
            return ""
        return str(self.starts[0].get("time", ""))

    def current_facts(self) -> Facts:
        """Return the method, the task and the seed as they stand now. A command that goes on must have the same."""
        facts = self.task | self.current_method | {"seed": self.seed}
        del facts["package"], facts["stopped_by"]
        return facts

    def differences(self, new: "RunRecord") -> Facts:
        """Return the facts that `new` gives other values, with those values."""
        own = self.current_facts()
        different = {}
        for name, value in new.current_facts().items():
            known = own.get(name, value)
            if UNKNOWN in (known, value) or known == value:
                continue
            if name == "code" and value.items() <= own["code"].items():
                continue  # Files that nothing imports can change nothing.
            different[name] = value
        return different

    def with_facts(self, values: Mapping[str, Any]) -> "RunRecord":
        """Return a copy in which these facts have other values."""
        task = {name: values.get(name, value) for name, value in self.task.items()}
        current_method = {name: values.get(name, value) for name, value in self.current_method.items()}
        return dataclasses.replace(self, task=task, current_method=current_method, seed=values.get("seed", self.seed))

    def rewound(self, step: int) -> "RunRecord":
        """Return the record of the weights at `step`, without the changes that they were not yet trained under."""
        if isinstance(self.changes, str):
            return self
        record = self
        kept = list(self.changes)
        while kept and kept[-1]["step"] >= step:
            record = record.with_facts(kept.pop()["before"])
        return dataclasses.replace(record, changes=kept)

    def continued(self, new: "RunRecord", step: int) -> "RunRecord":
        """Return the record of a run that goes on from `step` under the facts of `new`."""
        if step == 0:
            source = self.source or new.source
            return dataclasses.replace(new, is_selection=self.is_selection, starts=self.starts, source=source)
        record = self.rewound(step)
        values = record.differences(new)
        changes = record.changes
        if values and not isinstance(changes, str):
            before = {name: record.current_facts()[name] for name in values}
            changes = [*changes, {"step": step, "values": values, "before": before}]
        package = _joined(record.task["package"], new.task["package"])
        record = record.with_facts(values | {"package": package, "stopped_by": None})
        library = _joined(record.library, new.library)
        return dataclasses.replace(record, changes=changes, library=library, status="running", error=None, step=step)

    def to_data(self) -> dict[str, Any]:
        """Return the content of run.json."""
        return {
            "status": self.status,
            "error": self.error,
            "step": self.step,
            "seed": self.seed,
            "selection": self.is_selection,
            "source": self.source,
            "library": self.library,
            "task": self.task,
            "method": self.current_method,
            "changes": self.changes,
            "starts": self.starts,
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any], settings: Mapping[str, Any]) -> "RunRecord":
        """Read the content of run.json. The run's `settings` give its label, and the settings that it predates."""
        types: dict[str, Any] = {"status": str, "step": int, "seed": int, "library": str, "task": dict, "method": dict}
        types |= {"changes": list | str, "starts": list}
        for name, expected in types.items():
            if not isinstance(data.get(name), expected):
                raise InputError(f"it has no {name}")
        if not all(isinstance(start, dict) for start in data["starts"]):
            raise InputError("its starts are not objects")
        if data["changes"] != UNKNOWN and not all(map(_is_change, data["changes"])):
            raise InputError("each of its changes needs a step, values and before")
        if data["status"] not in get_args(Status):
            raise InputError(f"its status cannot be {data['status']!r}")
        texts = [data.get("source") or "", data.get("error") or "", data["task"].get("env", "")]
        if not all(isinstance(text, str) for text in texts):
            raise InputError("its source, error and env must be text")
        blank = record_from_settings(settings)
        return cls(
            current_method=blank.current_method | data["method"],
            task=blank.task | data["task"],
            library=data["library"],
            seed=data["seed"],
            changes=data["changes"],
            status=data["status"],
            error=data.get("error") or None,
            step=data["step"],
            is_selection=bool(data.get("selection")),
            starts=data["starts"],
            label=settings["label"],
            source=data.get("source") or None,
        )


def record_from_settings(settings: Mapping[str, Any], built_env: str | None = None) -> RunRecord:
    """Return a record of the facts that a run's settings give. The others are unknown, for the caller to fill in.

    `settings` are as `with_defaults` gives them, and `built_env` names the env that was really made.
    """
    config_class = type(_config_of_env(settings))
    task_names = setting_names(config_class, "task", "protocol")
    left_out = {*CODE_KEYS, *task_names, *setting_names(config_class, "seed", "hardware", "logging")}

    task = {name: settings[name] for name in task_names}
    task["env"] = env_name(settings, built_env)
    # The files are part of the method. Two methods may each keep the same wrapper in their own module.
    modules = settings.get("module_files", {})
    task["env_wrappers"] = [_without_module(wrapper, modules) for wrapper in task["env_wrappers"]]
    if task["env_factory"]:
        task["env_factory"] = _without_module(task["env_factory"], modules)
    task["package"] = UNKNOWN

    current_method = {}
    for name, value in settings.items():
        if name in ("code", "constants", "changes", "package", "stopped_by"):  # a subclass's own
            current_method[f"the setting {name}"] = value
        elif name not in left_out:
            current_method[name] = value
    current_method |= {"code": UNKNOWN, "data": UNKNOWN, "stopped_by": None, "constants": {}}
    for module, constants in settings.get("module_values", {}).items():
        for name, text in constants.items():
            current_method["constants"][f"{module}.{name}"] = text
    if current_method["init_from"]:
        current_method["init_from"] = UNKNOWN
    return RunRecord(current_method, task, UNKNOWN, settings["seed"], UNKNOWN, "stopped", label=settings["label"])


def env_name(settings: Mapping[str, Any], built: str | None) -> str:
    """Return the env's name in tables. A factory may have built something other than what `env` says."""
    config = _config_of_env(settings)
    name = config.env
    with suppress(InputError):  # The user's factory may make something that is not in the suite.
        benchmark_task = config._suite.benchmark_task()
        if benchmark_task:
            name = benchmark_task[0]
    if not built or not config.env_factory or built == config.env:
        return name
    if config.env == Config.env or config._suite.name:
        return built
    return f"{built} ({config.env})"


def _config_of_env(settings: Mapping[str, Any]) -> Config:
    """Return a config with only the suite and the env of these settings. Many runs share it, which saves time."""
    names = [name for name in ("suite", "env", "env_factory") if name in settings]
    return _config_of_json(json.dumps({name: settings[name] for name in names}))


@cache
def _config_of_json(text: str) -> Config:
    return base_config(json.loads(text))


def differing_names(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return the names that only one of two dicts has, or that have different values."""
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]


def _is_change(change: Any) -> bool:
    if not isinstance(change, dict):
        return False
    has_values = isinstance(change.get("values"), dict) and isinstance(change.get("before"), dict)
    return has_values and isinstance(change.get("step"), int)


def _without_module(reference: str, modules: Mapping[str, str]) -> str:
    module, _, name = reference.partition(":")
    return name if module in modules else reference


def _joined(history: str, latest: str) -> str:
    if history.split("+")[-1] == latest:
        return history
    return f"{history}+{latest}"
