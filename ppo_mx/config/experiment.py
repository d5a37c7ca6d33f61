"""A config together with the user's code that it names. These two are a run's identity."""

import dataclasses
import functools
import sys
from collections import abc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from ppo_mx.config import references
from ppo_mx.config.setting_types import admits, field_types, to_json
from ppo_mx.config.settings import Config
from ppo_mx.config.user_code import SourceFile, UserCode, import_folder, search_also
from ppo_mx.errors import InputError

BASE_CLASS = "ppo_mx:Config"  # the public path, so that the class may move inside the package
ATARI_CLASS, ATARI_SETTINGS = "atari:AtariConfig", {"noop_max", "fire_on_reset", "terminal_on_life_loss"}
CODE_KEYS = ("config_class", "config_module", "module_files", "module_values")


@dataclass(frozen=True)
class Experiment:
    """All that another process needs to rebuild a run. Whatever builds from it does so under `code.in_use()`."""

    config: Config
    module: str | None = None
    """The user's hyperparameter module. It may register envs, and define `callbacks`."""
    code: UserCode = field(default_factory=UserCode, compare=False)
    _known: dict[int, tuple[Any, str]] = field(default_factory=dict, compare=False, repr=False)
    """Code that has been named or found, with its reference, by its id."""

    @classmethod
    def of_file(cls, file: Path) -> "Experiment":
        if not file.is_file():
            raise InputError(f"There is no file {file}.")
        code = UserCode()
        module = code.import_file(file.resolve())
        config = getattr(module, "config", None)
        if not isinstance(config, Config):
            raise InputError(f"{file} must define `config`, a ppo_mx.Config.")
        return cls(config, module.__name__, code)

    def replace(self, **settings: Any) -> "Experiment":
        return dataclasses.replace(self, config=self.config._changed(**settings))

    def validated(self) -> "Experiment":
        return dataclasses.replace(self, config=self.config._validated())

    def import_module(self) -> Any:
        return references.import_module(self.module, "This run") if self.module else None

    def gather_code(self, classes: Iterable[type] = ()) -> None:
        """Note the user's files behind the settings, and behind the classes of the env that they built."""
        data = self.to_data()
        texts = [data["env"], *_references_in(data, type(self.config))]
        roots = [text.partition(":")[0] for text in texts if ":" in text and not text.startswith(references.UNSAVED)]
        unsaved = [references.unsaved.get(text) for text in self.unsaved_references()]
        roots += [getattr(item, "__module__", "") for item in [*classes, *unsaved]]
        self.code.add_imports_of([*roots, self.module or ""])
        self.code.note_values()

    def unsaved_references(self) -> list[str]:
        found = _references_in(self.to_data(), type(self.config))
        return [reference for reference in found if reference.startswith(references.UNSAVED)]

    def to_data(self) -> dict[str, Any]:
        kind = type(self.config)
        config_class = BASE_CLASS if kind is Config else self._reference("config_class", kind)
        settings = {}
        for name, setting_kind in field_types(kind).items():
            value = getattr(self.config, name)
            try:
                settings[name] = to_json(value, functools.partial(self._reference, name), setting_kind)
            except ValueError as error:
                raise InputError(f"{name} is {value!r}, which a run cannot save: {error}.") from None
        files = {name: file.path for name, file in sorted(self.code.files.items())}
        values = {"module_values": self.code.values} if self.code.values else {}
        return {"config_class": config_class, "config_module": self.module, "module_files": files, **values, **settings}

    def _reference(self, setting: str, target: Any) -> str:
        if id(target) not in self._known:
            reference = self._importable(target) or self._through_config(setting, target)
            self._known[id(target)] = target, reference or references.unsaved_reference(target)
        return self._known[id(target)][1]

    def _importable(self, target: Any) -> str | None:
        if isinstance(target, functools.partial):
            function = None if target.args else self._importable(target.func)
            return function and references.with_keywords(function, target.keywords)
        module, name = getattr(target, "__module__", ""), getattr(target, "__qualname__", "")
        if getattr(sys.modules.get(module), name, None) is not target:
            return None
        module = self.code.name_script(name) if module == "__main__" else module
        # A test's or a notebook's module may have no file.
        return (
            f"{module}:{name}"
            if module in self.code.files or hasattr(sys.modules.get(module or ""), "__file__")
            else None
        )

    def _through_config(self, setting: str, target: Any) -> str | None:
        """A lambda or a partial is found again through the `config` of the module that holds it."""
        inner = getattr(getattr(target, "func", target), "__module__", None)
        for name in filter(None, (self.module, inner, "__main__")):
            held = getattr(getattr(sys.modules.get(name), "config", None), setting, None)
            places = {f"{setting}.{index}": item for index, item in enumerate(held)} if isinstance(held, tuple) else {}
            for place, item in ({setting: held} | places).items():
                module = item is target and (self.code.name_script("config") if name == "__main__" else name)
                if module:
                    return f"{module}:config.{place}"
        return None

    @classmethod
    def from_data(cls, data: Mapping[str, Any], code: UserCode, supplied: Config | None = None) -> "Experiment":
        """It imports a config class of the user's. `supplied` gives the code that no file holds."""
        for name, file in code.files.items():
            search_also(import_folder(name, file.path))
        settings = {name: value for name, value in data.items() if name not in CODE_KEYS}
        known = {}

        def found(reference: Any) -> Any:
            target = references.resolve(reference)
            if isinstance(reference, str):
                known[id(target)] = target, reference
            return target

        with code.in_use():
            class_reference = data.get("config_class", BASE_CLASS)
            if not (isinstance(class_reference, str) and references.is_reference(class_reference)):
                raise InputError(f"config_class must be a 'module:attribute' reference, not {class_reference!r}.")
            is_supplied = supplied is not None and class_reference.startswith(references.UNSAVED)
            kind = type(supplied) if is_supplied else found(class_reference)
            if not (isinstance(kind, type) and issubclass(kind, Config)):
                raise InputError(f"config_class {class_reference} is not a kind of ppo_mx.Config.")
            for name in _code_settings(kind) & settings.keys():
                if supplied is not None and references.UNSAVED in str(settings[name]):
                    settings[name] = getattr(supplied, name)
                elif name not in field_types(Config) and isinstance(settings[name], str):
                    settings[name] = found(settings[name])  # The user's own code calls these.
            return cls(kind(**settings), data.get("config_module"), code, known)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.for_child(),)

    def for_child(self) -> bytes:
        """A message for a process that we start. It is never stored."""
        data = self.to_data()
        try:
            unsaved = cloudpickle.dumps({name: references.resolve(name) for name in self.unsaved_references()})
        except (TypeError, cloudpickle.pickle.PicklingError) as error:
            raise InputError(f"The config's code cannot reach other processes: {error}. Put it in a file.") from None
        return cloudpickle.dumps((data, self.code.files, self.code.is_saved, unsaved))

    @classmethod
    @contextmanager
    def from_parent(cls, message: bytes) -> Iterator["Experiment"]:
        data, files, is_saved, unsaved = cloudpickle.loads(message)
        code = UserCode(files, data.get("module_values"))
        code.is_saved = is_saved
        with code.in_use():
            references.unsaved.update(cloudpickle.loads(unsaved))
            yield cls.from_data(data, code)


def _received(message: bytes) -> Experiment:
    with Experiment.from_parent(message) as experiment:
        return experiment


def base_config(data: Mapping[str, Any]) -> Config:
    """The settings that ppo_mx itself reads. None of the user's code is imported."""
    kind = references.resolve(ATARI_CLASS) if data.keys() >= ATARI_SETTINGS else Config
    return kind(**{name: value for name, value in data.items() if name in field_types(kind)})


def with_defaults(data: Mapping[str, Any]) -> dict[str, Any]:
    """Saved settings in one spelling, with those that an earlier release did not have."""
    config = base_config(data)
    ours = {name: to_json(getattr(config, name), kind=kind) for name, kind in field_types(type(config)).items()}
    return ours | {name: value for name, value in data.items() if name not in ours}


def saved_code(settings: Mapping[str, Any], copies: Path, current: bool = False) -> UserCode:
    """A run's copies of the user's files or, if `current`, those files as they are now."""
    files, paths = {}, settings.get("module_files") or {}
    for name, path in {**{copy.stem: str(copy) for copy in sorted(copies.glob("*.py"))}, **paths}.items():
        candidates = [copies / f"{name}.py", Path(path)][:: -1 if current else 1]
        if source := next((file for file in candidates if file.is_file()), None):
            files[name] = SourceFile(path, source.read_bytes())
    return UserCode(files, settings.get("module_values"))


def _code_settings(kind: type) -> set[str]:
    return {name for name, setting_kind in field_types(kind).items() if admits(setting_kind, abc.Callable)}


def _references_in(data: Mapping[str, Any], kind: type) -> list[str]:
    values = [data[name] for name in ("config_class", *sorted(_code_settings(kind)))]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [item for item in items if isinstance(item, str) and references.is_reference(item)]
