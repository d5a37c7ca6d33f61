"""Naming a function or class as text, finding it by that name, and calling it.

A reference is `module:attribute`, or `module:attribute(size=4)` with literal keywords.
"""

import ast
import functools
import importlib
import inspect
import re
import secrets
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from ppo_mx.errors import InputError

UNSAVED = "<unsaved>"
unsaved: dict[str, Any] = {}
"""Code that no file holds, such as a notebook's, by the reference that runs save in its place."""
_object_ids: dict[int, tuple[Any, str]] = {}


def _split(reference: str) -> tuple[str, dict[str, Any]]:
    """Return a reference's name and keywords, or raise ValueError."""
    name, bracket, arguments = reference.partition("(")
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name):
        raise ValueError(reference)
    if not bracket:
        return name, {}
    call = ast.parse(f"f({arguments}", mode="eval").body
    if not isinstance(call, ast.Call) or call.args:
        raise ValueError(reference)
    return name, {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}


def is_reference(text: str) -> bool:
    if text.startswith(UNSAVED):
        return True
    try:
        _split(text)
    except (SyntaxError, TypeError, ValueError):
        return False
    return True


def with_keywords(reference: str, keywords: Mapping[str, Any]) -> str | None:
    """Return the reference with keywords, or None if they would not read back as they are."""
    arguments = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
    text = f"{reference}({arguments})"
    if is_reference(text) and _split(text)[1] == keywords:
        return text
    return None


def object_id(target: Any) -> str:
    """Return a random id, which stays the same for one object in one process."""
    if id(target) not in _object_ids:
        _object_ids[id(target)] = (target, secrets.token_hex(4))  # Held, so that Python never reuses its id.
    return _object_ids[id(target)][1]


def unsaved_reference(target: Any) -> str:
    """Return a reference to code that no file holds. It resolves only in this process and its children."""
    reference = f"{UNSAVED}:{display_name(target)}#{object_id(target)}"
    unsaved[reference] = target
    return reference


def holds_unsaved(value: Any) -> bool:
    """Return whether a saved setting is, or lists, code that no file holds."""
    if isinstance(value, list):
        return any(holds_unsaved(item) for item in value)
    return isinstance(value, str) and value.startswith(UNSAVED)


def import_module(name: str, purpose: str) -> ModuleType:
    """Import a module. If there is none, say that `purpose` needs it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, and its own import failed.
        raise InputError(f"{purpose} needs the module {name}, which cannot be found.") from None


def resolve(target: Callable[..., Any] | str) -> Any:
    """Return the function or class that a reference names. A function or class is returned as it is."""
    if not isinstance(target, str):
        return target
    if target.startswith(UNSAVED):
        if target not in unsaved:
            raise InputError(
                f"The run needs {display_name(target)}, which is not defined in a file. From Python, pass a config "
                "that has it to ppo_mx.resume(run, code=config) or ppo_mx.evaluate(run, code=config)."
            )
        return unsaved[target]
    name, keywords = _split(target)
    module, _, path = name.partition(":")
    found: Any = import_module(module, name)
    try:
        for part in path.split("."):
            found = found[int(part)] if part.isdecimal() else getattr(found, part)
    except (AttributeError, LookupError) as error:
        raise InputError(f"{name} cannot be found: {error}.") from None
    if not callable(found):
        raise InputError(f"{name} is not a function or a class.")
    if keywords:
        return functools.partial(found, **keywords)
    return found


def display_name(target: Any) -> str:
    """Return a name for a function, a class or a reference, for use in messages."""
    if isinstance(target, str):
        return target.removeprefix(f"{UNSAVED}:").partition("#")[0]
    if isinstance(target, functools.partial):
        return display_name(target.func)
    return getattr(target, "__name__", type(target).__name__)


def parameter_names(target: Callable[..., Any] | str) -> list[str]:
    return list(inspect.signature(resolve(target)).parameters)


def call_by_name(target: Callable[..., Any] | str, offered: Mapping[str, Any], *positional: Any, **given: Any) -> Any:
    """Call the user's code with the given arguments, and with those of the offered ones that it names."""
    function = resolve(target)
    signature = inspect.signature(function)
    open_names = set(list(signature.parameters)[len(positional) :])
    open_names -= set(getattr(function, "keywords", ()))  # A partial has filled these.
    arguments = {name: value for name, value in offered.items() if name in open_names}
    arguments.update(given)
    try:
        signature.bind(*positional, **arguments)
    except TypeError as error:
        message = f"{display_name(target)} cannot be called: {error}."
        if offered:
            message += f" It may take these arguments by name: {', '.join(offered)}."
        raise InputError(message) from None
    return function(*positional, **arguments)
