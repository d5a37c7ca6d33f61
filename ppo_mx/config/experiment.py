"""A config together with the user's modules that it depends on, as plain data."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ppo_mx.config import references
from ppo_mx.config.kinds import plain, setting_kinds
from ppo_mx.config.settings import Config
from ppo_mx.errors import InputError


@dataclass(frozen=True)
class Recipe:
    """All that another process needs to rebuild a run's envs and network."""

    config: Config
    module: str | None = None
    """The user's hyperparameter module. It is imported before envs are made, as it may register them."""
    files: dict[str, str] = field(default_factory=dict)
    """The user's modules and packages by name."""

    def with_local_files(self) -> "Recipe":
        """Note which of the user's files are in use. Call it once the env and network have been built."""
        data = self.to_data()
        texts = [
            data["config_class"],
            *(data[name] or "" for name in ("env", "env_factory", "network_factory")),
        ]
        names = [text.partition(":")[0] for text in texts if ":" in text]
        return dataclasses.replace(self, files=references.local_files([*names, self.module or ""]))

    def replace(self, **settings: Any) -> "Recipe":
        return dataclasses.replace(self, config=self.config.replace(**settings))

    def settled(self) -> "Recipe":
        return dataclasses.replace(self, config=self.config._settled())

    def to_data(self) -> dict[str, Any]:
        data: dict[str, Any] = {}
        for name in setting_kinds(type(self.config)):
            value = getattr(self.config, name)
            data[name] = self._reference(name, value) if callable(value) else plain(value)
        # Saved runs name the public path, so that the class may move inside the package.
        is_base = type(self.config) is Config
        config_class = "ppo_mx:Config" if is_base else self._reference("config_class", type(self.config))
        return {
            "config_class": config_class,
            "config_module": self.module,
            "module_files": self.files,
            **data,
        }

    def _reference(self, setting: str, target: Any) -> str:
        reference = references.reference_to(target)
        if reference:
            return reference
        if self.module and getattr(references.resolve(f"{self.module}:config"), setting, None) is target:
            return f"{self.module}:config.{setting}"
        raise InputError(
            f"{setting} is {target!r}, which has no name that a saved run could import. "
            "Define it at the top level of a .py file."
        )

    @classmethod
    def from_data(cls, data: dict[str, Any], copies: Path | None = None) -> "Recipe":
        """Rebuild a recipe. A user's module that has changed or gone is taken from `copies`."""
        settings = dict(data)
        files = settings.pop("module_files", {})
        for name, file in files.items():
            references.search_also(references.import_folder(file))
            if not references.is_package(file):
                references.locate({name: _unchanged_source(Path(file), copies and copies / f"{name}.py")})
        config_class = references.resolve(settings.pop("config_class", "ppo_mx:Config"))
        if not (isinstance(config_class, type) and issubclass(config_class, Config)):
            raise InputError(f"config_class {data['config_class']} is not a kind of ppo_mx.Config.")
        module = settings.pop("config_module", None)
        return cls(config_class(**settings), module, files)

    def for_child(self) -> dict[str, Any]:
        """`to_data`, with each module's file as this process resolves it."""
        data = self.to_data()
        return {**data, "module_files": {**self.files, **references.located}}


def _unchanged_source(original: Path, copy: Path | None) -> str:
    # The original is preferred while it is the same, for it may read files that lie beside it.
    if copy and copy.is_file() and not (original.is_file() and original.read_bytes() == copy.read_bytes()):
        return str(copy)
    return str(original)
