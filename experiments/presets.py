"""Finding a config: a shipped preset by name, or the user's own hyperparameter module."""

import importlib
import pkgutil
from pathlib import Path
from types import ModuleType

from experiments import hyperparams
from ppo_mx import Config
from ppo_mx.config import references
from ppo_mx.config.experiment import Recipe
from ppo_mx.errors import InputError, suggest


def preset_names() -> list[str]:
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules(hyperparams.__path__)]


def preset_module(name: str) -> ModuleType:
    if name.lower().replace("_", "-") not in preset_names():
        raise InputError(
            f"There is no preset {name!r}.{suggest(name, preset_names())} "
            "`ppo-mx presets` lists them; a module of your own must end in .py."
        )
    return importlib.import_module(f"{hyperparams.__name__}.{name.lower().replace('-', '_')}")


def find_recipe(preset_or_file: str) -> Recipe:
    if not references.is_source(preset_or_file):
        return Recipe(preset_module(preset_or_file).config)
    file = Path(preset_or_file).expanduser()
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    module = references.import_file(file.resolve())
    config = getattr(module, "config", None)
    if not isinstance(config, Config):
        raise InputError(f"{file} must define `config`, a ppo_mx.Config.")
    return Recipe(config, module.__name__)
