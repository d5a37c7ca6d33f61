"""A config together with the user's code that it names, and how the two are written as JSON."""

import dataclasses
import functools
import sys
from collections import abc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from ppo_mx.config import references
from ppo_mx.config.classes import class_parts, extended_class
from ppo_mx.config.metadata import (
    OUR_NETWORK,
    fixed_settings,
    ignored_by_factory,
    setting_names,
    settings_of_our_network,
)
from ppo_mx.config.setting_types import admits, field_types, flag_of, to_flag, to_json
from ppo_mx.config.settings import Config
from ppo_mx.config.user_code import SourceFile, UserCode
from ppo_mx.errors import InputError

BASE_CLASS = "ppo_mx:Config"  # the public path, so that the class may move inside the package
SUITE_CLASSES = {"": BASE_CLASS, "atari": "atari:AtariConfig"}
"""The config class of each suite. A run folder names only its suite, so reading one imports no stranger's code."""
CODE_KEYS = ("suite", "config_class", "config_module", "module_files", "module_values")
"""The entries of config.json that are no settings."""


class Origin(NamedTuple):
    """What a command loaded an experiment from, and what that builds on."""

    name: str | None
    """The name of the preset or the module."""
    path: str
    base: str
    """The preset, the run or the defaults, in words."""
    base_settings: dict[str, Any]
    """As config.json holds them."""


@dataclass(frozen=True)
class Experiment:
    """All that another process needs to rebuild a run. Whatever builds from it does so under `code.in_use()`."""

    config: Config
    module: str | None = None
    """The user's hyperparameter module. It may register envs, and define `callbacks`."""
    code: UserCode = field(default_factory=UserCode, compare=False)
    _references: dict[int, tuple[Any, str]] = field(default_factory=dict, compare=False, repr=False)
    """Each function or class that has been named or found, with its reference, by its id."""
    origin: Origin | None = field(default=None, compare=False, repr=False)
    is_as_saved: bool = field(default=False, compare=False, repr=False)
    """The settings are those of a run that exists, so they stay as it has recorded them."""

    @classmethod
    def of_file(cls, file: Path) -> "Experiment":
        """Import a hyperparameter module."""
        if not file.is_file():
            raise InputError(f"There is no file {file}.")
        code = UserCode()
        module = code.import_file(file.resolve())
        config = getattr(module, "config", None)
        if not isinstance(config, Config):
            raise InputError(f"{file} must define `config`, a ppo_mx.Config.")
        return cls(config, module.__name__, code)

    def replace(self, **settings: Any) -> "Experiment":
        """Return a copy with these settings changed, as flags change them."""
        changed = dataclasses.replace(self, config=self.config._changed(**settings))
        if settings.keys() & set(settings_of_our_network(type(self.config))):
            refused = [name for name in changed.ignored_settings() if name in settings]
            if refused:
                raise InputError(f"{flag_of(refused[0])} can change nothing here: it needs {OUR_NETWORK.description}.")
        return changed

    def ignored_settings(self) -> list[str]:
        """Return the settings of our network that the `network_factory` has no way to read."""
        with self.code.importable():
            return ignored_by_factory(self.config)

    def validated(self) -> "Experiment":
        """Return a copy whose config has been checked as a whole. Ignored settings go back to their defaults."""
        config = self.config
        if config.network_factory is not None and not self.is_as_saved:
            config = config.replace(**{name: getattr(Config, name) for name in self.ignored_settings()})
        return dataclasses.replace(self, config=config._validated())

    def import_module(self) -> Any:
        """Import the hyperparameter module, if there is one."""
        if self.module is None:
            return None
        return references.import_module(self.module, "This run")

    def code_references(self) -> list[str]:
        """Return the references of the config's class, and of each function or class among the settings."""
        data = self.to_data()
        values = []
        for name in ["config_class", *_code_settings(type(self.config))]:
            if isinstance(data[name], list):
                values += data[name]
            else:
                values.append(data[name])
        return [value for value in values if isinstance(value, str) and references.is_reference(value)]

    def unsaved_references(self) -> list[str]:
        """Return the references of the code that no file holds."""
        return [reference for reference in self.code_references() if reference.startswith(references.UNSAVED)]

    # Writing

    def to_data(self) -> dict[str, Any]:
        """Return the content of config.json."""
        config_class = type(self.config)
        settings = {}
        for name, setting_type in field_types(config_class).items():
            value = getattr(self.config, name)
            try:
                settings[name] = to_json(value, functools.partial(self._reference, name), setting_type)
            except ValueError as error:
                raise InputError(f"{name} is {value!r}, which a run cannot save: {error}.") from None
        data: dict[str, Any] = {
            "suite": self.config._suite.name,
            "config_class": self._class_reference(),
            "config_module": self.module,
            "module_files": {name: file.path for name, file in sorted(self.code.files.items())},
        }
        if self.code.constants:
            data["module_values"] = dict(self.code.constants)
        return data | settings

    def _class_reference(self) -> str | list[str]:
        """Return the reference of the config's class or, if `extend` made that, of each of its parts."""
        if type(self.config) is Config:
            return BASE_CLASS
        parts = [self._reference("config_class", part) for part in class_parts(type(self.config))]
        if len(parts) == 1:
            return parts[0]
        return parts

    def _reference(self, setting: str, target: Any) -> str:
        """Return the text by which a run finds a function or class again."""
        if id(target) not in self._references:
            reference = self._reference_by_name(target) or self._reference_through_config(setting, target)
            self._references[id(target)] = (target, reference or references.unsaved_reference(target))
        return self._references[id(target)][1]

    def _reference_by_name(self, target: Any) -> str | None:
        """Return `module:name` for code at the top level of a file."""
        if isinstance(target, functools.partial):
            function = self._reference_by_name(target.func)
            if function is None or target.args:
                return None
            return references.with_keywords(function, target.keywords)
        module = getattr(target, "__module__", "")
        name = getattr(target, "__qualname__", "")
        if getattr(sys.modules.get(module), name, None) is not target:
            return None
        if module == "__main__":
            module = self.code.add_script(name) or ""
        if module in self.code.files or hasattr(sys.modules.get(module), "__file__"):
            return f"{module}:{name}"
        return None  # A test's or a notebook's module may have no file.

    def _reference_through_config(self, setting: str, target: Any) -> str | None:
        """Return `module:config.setting` for a lambda or a partial that a module's `config` holds."""
        function = getattr(target, "func", target)
        for module in (self.module or "", getattr(function, "__module__", ""), "__main__"):
            value = getattr(getattr(sys.modules.get(module), "config", None), setting, None)
            candidates = {setting: value}
            if isinstance(value, tuple):
                candidates = {f"{setting}.{index}": item for index, item in enumerate(value)}
            paths = [path for path, item in candidates.items() if item is target]
            if paths and module == "__main__":
                module = self.code.add_script("config") or ""
            if paths and module:
                return f"{module}:config.{paths[0]}"
        return None

    # Reading

    @classmethod
    def from_data(cls, data: Mapping[str, Any], code: UserCode, supplied: Config | None = None) -> "Experiment":
        """Rebuild an experiment, which imports a config class of the user's. `supplied` has the unsaved code."""
        code.search_their_folders()
        settings = {name: value for name, value in data.items() if name not in CODE_KEYS}
        known: dict[int, tuple[Any, str]] = {}

        def find(reference: Any, supplied_code: Any = None) -> Any:
            if not isinstance(reference, str):
                return reference
            if supplied_code is not None and reference.startswith(references.UNSAVED):
                # We take the user's word that this is the run's code, unless this process still has another.
                held = references.unsaved.setdefault(reference, supplied_code)
                if held is not supplied_code:
                    return supplied_code
            target = references.resolve(reference)
            known[id(target)] = (target, reference)
            return target

        with code.importable():
            config_class = _find_class(data.get("config_class", BASE_CLASS), supplied, find)
            for name in _code_settings(config_class):
                value = settings.get(name)
                if supplied is not None and references.holds_unsaved(value):
                    supplied_value = getattr(supplied, name)
                    if isinstance(value, list) and len(value) == len(supplied_value):
                        settings[name] = tuple(map(find, value, supplied_value))
                    elif isinstance(value, str):
                        settings[name] = find(value, supplied_value)
                    else:
                        settings[name] = supplied_value
                elif name not in field_types(Config) and isinstance(value, str):
                    settings[name] = find(value)  # The user's own code calls these.
            return cls(config_class(**settings), data.get("config_module"), code, known, is_as_saved=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """Describe the experiment for a child process. Such a message is never stored."""
        try:
            unsaved = cloudpickle.dumps({name: references.resolve(name) for name in self.unsaved_references()})
        except (TypeError, cloudpickle.pickle.PicklingError) as error:
            raise InputError(f"The config's code cannot reach other processes: {error}. Put it in a file.") from None
        return _received, (self.to_data(), self.code, unsaved, self.origin, self.is_as_saved)


def _find_class(saved: Any, supplied: Config | None, find: abc.Callable[[str, Any], Any]) -> type[Config]:
    """Return the config class that one saved reference names, or that `extend` made from a list of them."""
    if not (saved and isinstance(saved, list)):
        saved = [saved]
    supplied_parts = {}
    if supplied is not None:
        supplied_parts = dict(enumerate(class_parts(type(supplied))))
    config_class = Config
    for index, reference in enumerate(saved):
        if not (isinstance(reference, str) and references.is_reference(reference)):
            raise InputError(f"config_class must be a 'module:attribute' reference, not {reference!r}.")
        part = find(reference, supplied_parts.get(index))
        if not (isinstance(part, type) and issubclass(part, Config)):
            raise InputError(f"config_class {reference} is not a subclass of ppo_mx.Config.")
        config_class = extended_class(config_class, part)
    return config_class


def _received(
    data: dict[str, Any], code: UserCode, unsaved: bytes, origin: Origin | None, is_as_saved: bool
) -> Experiment:
    with code.importable():
        references.unsaved.update(cloudpickle.loads(unsaved))
        experiment = Experiment.from_data(data, code)
    return dataclasses.replace(experiment, origin=origin, is_as_saved=is_as_saved)


def base_config(data: Mapping[str, Any]) -> Config:
    """Return the saved settings that ppo_mx itself reads. None of the user's code is imported."""
    suite = str(data.get("suite", ""))
    if suite not in SUITE_CLASSES:
        raise InputError(f"suite cannot be {suite!r}.")
    config_class = references.resolve(SUITE_CLASSES[suite])
    names = field_types(config_class).keys() - {"data"}  # A subclass may use that name for a setting of another type.
    return config_class(**{name: value for name, value in data.items() if name in names})


def with_defaults(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return saved settings in one spelling, with the defaults of those that they lack."""
    config = base_config(data)
    settings = {}
    for name, setting_type in field_types(type(config)).items():
        settings[name] = to_json(getattr(config, name), repr, setting_type)
    return settings | {name: value for name, value in data.items() if name not in settings or name == "data"}


def compare_with_training(
    policy: Mapping[str, Any], settings: Mapping[str, Any], source: str, also_fixed: Iterable[str] = ()
) -> list[str]:
    """Refuse saved `settings` that do not fit the policy, and return a description of each other change."""
    trained = with_defaults(policy["config"])
    now = with_defaults(settings)
    refuse_changes([*fixed_settings(Config), *also_fixed], trained, now, source)
    ignored = {*CODE_KEYS, *setting_names(Config, "hardware", "logging")}
    changes = []
    for name in now:
        if name in trained and name not in ignored and now[name] != trained[name]:
            changes.append(f"{name} {to_flag(now[name])}, not {to_flag(trained[name])}")
    return changes


def refuse_changes(names: Iterable[str], trained: Mapping[str, Any], now: Mapping[str, Any], source: str) -> None:
    """Refuse any change to the settings with these names. `source` says where the new values come from."""
    for name in names:
        is_supplied_again = references.holds_unsaved(trained[name]) and now[name]
        if trained[name] != now[name] and not is_supplied_again:
            new = references.display_name(to_flag(now[name]))
            old = references.display_name(to_flag(trained[name]))
            raise InputError(
                f"{source} has {name} {new}, but the policy was trained with {old}. "
                "This setting cannot change for a trained policy."
            )


def saved_code(settings: Mapping[str, Any], copies: Path, current: bool = False) -> UserCode:
    """Return a run's copies of the user's files or, if `current`, those files as they are now."""
    paths = {copy.stem: str(copy) for copy in sorted(copies.glob("*.py"))}
    paths.update(settings.get("module_files") or {})
    files = {}
    for name, path in paths.items():
        candidates = [copies / f"{name}.py", Path(path)]
        if current:
            candidates.reverse()
        existing = [file for file in candidates if file.is_file()]
        if existing:
            files[name] = SourceFile(path, existing[0].read_bytes())
    return UserCode(files, settings.get("module_values"), is_saved=not current)


def _code_settings(config_class: type) -> list[str]:
    """Return the settings that can hold a function or a class."""
    return [name for name, setting_type in field_types(config_class).items() if admits(setting_type, abc.Callable)]
