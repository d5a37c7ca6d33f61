"""Naming a function or class as text, finding it by that name, and calling it."""

import ast
import functools
import hashlib
import importlib
import inspect
import re
from collections import deque
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ppo_mx.errors import InputError

UNSAVED = "<unsaved>"
unsaved: dict[str, Any] = {}
"""Code that no file holds, such as a notebook's, by the reference that runs save in its place."""


def _split(reference: str) -> tuple[str, dict[str, Any]]:
    """`module:attribute(size=4)` as the name and the keywords, which are literals."""
    name, bracket, _ = reference.partition("(")
    call = ast.parse(f"f{reference.removeprefix(name)}", mode="eval").body if bracket else ast.Call(None, [], [])  # type: ignore[arg-type]
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name) or not isinstance(call, ast.Call) or call.args:
        raise ValueError(reference)
    return name, {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}


def is_reference(text: str) -> bool:
    try:
        return text.startswith(UNSAVED) or bool(_split(text))
    except (SyntaxError, TypeError, ValueError):
        return False


def with_keywords(reference: str, keywords: Mapping[str, Any]) -> str | None:
    """None unless the keywords read back as they are."""
    text = f"{reference}({', '.join(f'{name}={value!r}' for name, value in keywords.items())})"
    return text if is_reference(text) and _split(text)[1] == keywords else None


def import_module(name: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, and its own import failed.
        raise InputError(f"{purpose} needs the module {name}, which cannot be found.") from None


def resolve(target: Callable[..., Any] | str) -> Any:
    if not isinstance(target, str):
        return target
    if target.startswith(UNSAVED):
        if target not in unsaved:
            raise InputError(
                f"The run needs {display_name(target)}, which no file holds. From Python, hand a config that has it to "
                "ppo_mx.resume(run, code=config) or ppo_mx.evaluate(run, code=config)."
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
    return functools.partial(found, **keywords) if keywords else found


def display_name(target: Any) -> str:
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
    taken = {*list(signature.parameters)[: len(positional)], *getattr(function, "keywords", ())}
    arguments = {name: value for name, value in offered.items() if name in signature.parameters.keys() - taken} | given
    try:
        signature.bind(*positional, **arguments)
    except TypeError as error:
        offer = f" It may ask by name for {', '.join(offered)}." if offered else ""
        raise InputError(f"{display_name(target)} cannot be called: {error}.{offer}") from None
    return function(*positional, **arguments)


def unsaved_reference(target: Any) -> str:
    """A reference that holds in this process only. Its digest keeps runs of different code apart."""
    known = next((reference for reference, held in unsaved.items() if held is target), None)
    reference = known or f"{UNSAVED}:{display_name(target)}#{fingerprint(target)}"
    unsaved[reference] = target
    return reference


def fingerprint(target: Any, depth: int = 8) -> str:
    outline = _outline(target, getattr(getattr(target, "func", target), "__module__", ""), depth)
    return hashlib.sha256(repr(outline).encode()).hexdigest()[:8]


def _outline(value: Any, module: str, depth: int) -> Any:
    """What a function does and the values that it holds, in a form that is the same in any process."""

    def each(items: Any) -> list[Any]:
        return [_outline(item, module, depth - 1) for item in items] if depth else []

    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        return value
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, list | tuple | deque):
        return each(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, each(value)))
    if isinstance(value, dict):
        return each(value.items())
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, each(value.co_consts)
    if isinstance(value, functools.partial):
        return each([value.func, value.args, value.keywords])
    if isinstance(value, MethodType):
        return each([value.__func__, value.__self__])
    if isinstance(value, FunctionType | type) and value.__module__ in (module, "__main__"):
        if isinstance(value, type):
            public = (item for name, item in vars(value).items() if callable(item) or not name.startswith("_"))
            return each([*value.__bases__, *public])
        held = [*inspect.getclosurevars(value).nonlocals.values(), *map(value.__globals__.get, _names(value.__code__))]
        return each([value.__code__, value.__defaults__, value.__kwdefaults__, *held])
    if isinstance(value, FunctionType | type | ModuleType):
        return value.__name__
    return each([type(value), getattr(value, "__dict__", None)])


def _names(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]
