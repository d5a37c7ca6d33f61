"""The classes that `Config.extend` makes. No file holds one, so a run saves the names of its parts."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from ppo_mx.errors import InputError


def _extended_class(base: type, added: type) -> Any:
    """Return a config class with the settings of both. Where both change a default or a method, `base` comes first."""
    if issubclass(base, added):
        return base
    if issubclass(added, base):
        return added
    for name in _declarers(base).keys() & _declarers(added).keys():
        if _declarers(base)[name] is not _declarers(added)[name]:
            raise InputError(f"{base.__name__} and {added.__name__} both add a setting named {name}. Rename one.")
    namespace = {"__module__": __name__, "_parts": (*class_parts(base), added)}
    joined = type(f"{base.__name__}+{added.__name__}", (base, added), namespace)
    return dataclasses.dataclass(frozen=True, kw_only=True)(joined)


extended_class: Callable[[type, type], Any] = functools.cache(_extended_class)


def class_parts(config_class: type) -> tuple[type, ...]:
    """Return the classes that `extended_class` joined to make this one, or else the class itself."""
    return vars(config_class).get("_parts", (config_class,))


def _declarers(config_class: type) -> dict[str, type]:
    """Return the class that first declared each setting."""
    declarers = {}
    for base in config_class.__mro__:
        declarers.update(dict.fromkeys(inspect.get_annotations(base), base))
    return declarers
