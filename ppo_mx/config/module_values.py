"""Constants of the user's modules that a script has set since, as in `my_env.BONUS = 100`.

Any other process would import the file and find the old value, so a run keeps the new ones, as Python literals.
"""

import ast
import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np

from ppo_mx.errors import InputError

NO_LITERAL = "<no literal>"


def _constants(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """An empty container is no constant, but a cache or a log."""
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _constants(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            with suppress(ValueError, TypeError):
                value = ast.literal_eval(node.value)
                pairs = zip(target.elts, value, strict=True) if isinstance(target, ast.Tuple) else [(target, value)]
                yield from ((prefix + ast.unparse(name), item) for name, item in pairs if item not in ([], {}))


@functools.cache
def _set_by_the_file(tree: ast.Module) -> set[str]:
    """Counters, what methods declare global, and what an import sets in another module."""
    targets = [node.target for node in ast.walk(tree) if isinstance(node, ast.AugAssign)]
    targets += [each for node in tree.body for each in getattr(node, "targets", ()) if isinstance(each, ast.Attribute)]
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    declared = [
        name for kind in classes for node in ast.walk(kind) if isinstance(node, ast.Global) for name in node.names
    ]
    return {*declared, *(ast.unparse(target).rpartition(".")[2] for target in targets)}


def changed_values(module: ModuleType, tree: ast.Module, all_trees: Iterable[ast.Module]) -> dict[str, str]:
    ignored, changed = set().union(*map(_set_by_the_file, all_trees)), {}
    for path, written in dict(_constants(tree.body)).items():
        try:
            value = functools.reduce(lambda holder, name: vars(holder)[name], path.split("."), module)
        except (KeyError, TypeError):
            continue
        text = repr(value.item() if isinstance(value, np.generic) else value)
        is_plain = isinstance(value, np.ndarray) or type(value).__module__ in ("builtins", "numpy")
        if (
            is_plain
            and text != repr(written)
            and path.rpartition(".")[2] not in ignored
            and not hasattr(value, "__get__")
        ):
            try:
                ast.literal_eval(text)
                changed[path] = text
            except (ValueError, SyntaxError):
                changed |= {} if written is None else {path: NO_LITERAL}
    return changed


def set_values(module: ModuleType, values: Mapping[str, str]) -> None:
    for path, text in values.items():
        if text == NO_LITERAL:
            raise InputError(
                f"A script set {module.__name__}.{path} to a value that a run cannot keep, so no other process has it. "
                "Set it in a module, or pass it through env_kwargs."
            )
        *holders, name = path.split(".")
        setattr(functools.reduce(getattr, holders, module), name, ast.literal_eval(text))
