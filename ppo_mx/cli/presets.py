"""Finding what to train: a shipped preset, the user's hyperparameter module, or a saved run's settings and code."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from ppo_mx.cli.flags import parse_with_settings
from ppo_mx.config import Config
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.schedules import Schedule
from ppo_mx.config.setting_types import field_types, to_json
from ppo_mx.config.user_code import is_source
from ppo_mx.errors import InputError, suggest
from ppo_mx.messages import printing_to_stderr, say
from ppo_mx.parallel.ranks import job_ranks
from ppo_mx.run_folder.folder import RunFolder


@dataclass(frozen=True)
class StartOptions:
    current_code: bool = False
    """When starting from a run folder, use your files as they are now, and not the run's copies."""


Options = TypeVar("Options", bound=StartOptions)


@dataclass(frozen=True)
class Presets:
    package: str
    """Each of its modules defines a `config`."""
    pretrained: Path

    def names(self) -> list[str]:
        modules = pkgutil.iter_modules(importlib.import_module(self.package).__path__)
        return [module.name.replace("_", "-") for module in modules]

    def has(self, name: str) -> bool:
        return name.lower().replace("_", "-") in self.names()

    def module(self, name: str) -> ModuleType:
        if not self.has(name):
            raise InputError(
                f"There is no preset {name!r}.{suggest(name, self.names())} "
                "`ppo-mx presets` lists them; a module of your own must end in .py."
            )
        return importlib.import_module(f"{self.package}.{name.lower().replace('-', '_')}")

    def find(self, source: str, current_code: bool = False) -> Experiment:
        if is_source(source):
            return Experiment.of_file(Path(source).expanduser())
        if self.has(source) or not Path(source).expanduser().is_dir():
            module = self.module(source)
            return Experiment(module.config, module.__name__ if hasattr(module, "callbacks") else None)
        experiment = RunFolder(source).read_experiment(current_code)
        for path in experiment.code.changed_paths():
            say(f"{path} has changed, and the run's copy is used. To take the change, add --current-code.")
        return experiment

    def parse(self, kind: type[Options], command: str, source: str, flags: Sequence[str]) -> tuple[Options, Experiment]:
        """A command's own options, and the experiment with its flags applied."""
        with printing_to_stderr(), job_ranks().sync_errors() if command == "train" else nullcontext():
            experiment = self.find(source, "--current-code" in flags or "--current_code" in flags)
        options, config = parse_with_settings(kind, experiment.config, f"{command} PRESET_OR_FILE.py", flags)
        return options, dataclasses.replace(experiment, config=config)


def as_keywords(config: Config, base: Config) -> str:
    """Lines of Python, one for each setting in which the two differ."""
    lines = []
    for name in field_types(type(config)):
        if (value := getattr(config, name)) != getattr(base, name):
            source = repr(value if isinstance(value, dict | tuple) else to_json(value))
            if isinstance(value, Schedule) and not value.corners:
                shape = "" if value.shape == "linear" else f", shape={value.shape!r}"
                source = f"Schedule({value.start}, {value.end}{f', {value.duration}' if value.duration else ''}{shape})"
            lines.append(f"    {name}={source},\n")
    return "".join(lines)
