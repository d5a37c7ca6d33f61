"""The constants of the user's modules, which a script may change before it trains, as in `my_env.BONUS = 100`.

Any other process would import the file and find the old value, so a run keeps the new one, as a Python literal.
What changes while ppo_mx runs the user's code, such as a cache or a counter, is that code's own state.
"""

import ast
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ppo_mx.config import references, syntax
from ppo_mx.errors import InputError

NO_LITERAL = "<no literal>"
EMPTY_CONTAINERS = ("[]", "{}", "set()")

Values = dict[str, str]
"""The `repr` of each value, by a name such as `BONUS` or `Maze.SIZE`."""


class StateChange(NamedTuple):
    """A value before and after ppo_mx ran the user's code."""

    before: str
    after: str


class LoadedModule:
    """A module of the user's that this process has imported, and the names that its file sets to literals."""

    def __init__(self, module: ModuleType, source: bytes) -> None:
        self.source = source
        self.spec = module.__spec__
        self.values_after_import: Values | None = None
        """None if the user imported it, so that we did not see them."""
        self.values_before_run: Values = {}
        self.state_changes: dict[str, StateChange] = {}
        self._namespace = vars(module)
        self._literals = dict(_literal_assignments(syntax.parse(source).body))

    def current_values(self) -> Values:
        values = {}
        for name in self._literals:
            try:
                value = self._value(name)
            except KeyError:
                continue
            values[name] = _to_text(value)
        return values

    def script_values(self) -> Values:
        """Return the values as the script left them, without what ppo_mx's runs have changed."""
        values = self.current_values()
        for name, change in self.state_changes.items():
            if values.get(name) == change.after:
                values[name] = change.before
        return values

    def begin_run(self) -> None:
        self.values_before_run = self.script_values()

    def end_run(self) -> None:
        """Mark what has changed since `begin_run` as the code's own state."""
        self.state_changes = {}
        for name, after in self.current_values().items():
            before = self.values_before_run.get(name, after)
            if before != after:
                self.state_changes[name] = StateChange(before, after)

    def is_as_written(self) -> bool:
        """Return whether the script has left each name at the literal that the file gives it."""
        values = self.script_values()
        return all(values[name] == self._literals[name] for name in values if self._is_constant(name))

    def changed_constants(self) -> Values:
        """Return the constants that the script has changed. It needs `values_after_import`."""
        assert self.values_after_import is not None
        changed = {}
        for name, value in self.script_values().items():
            original = self.values_after_import.get(name, value)
            if value == original or not self._is_constant(name) or not _is_literal(original):
                continue
            if _is_literal(value):
                changed[name] = value
            elif original != "None":  # None marks a cache, which each process fills for itself.
                changed[name] = f"{NO_LITERAL} {references.object_id(self._value(name))}"
        return changed

    def _is_constant(self, name: str) -> bool:
        """Return whether a name is a constant. An empty container is only a place to collect things."""
        return self._literals[name] not in EMPTY_CONTAINERS

    def _value(self, name: str) -> Any:
        first, *attributes = name.split(".")
        value = self._namespace[first]
        for attribute in attributes:
            value = getattr(value, "__dict__", {})[attribute]
        return value


_loaded_modules: WeakKeyDictionary[ModuleType, LoadedModule] = WeakKeyDictionary()


def loaded_module(module: ModuleType, source: bytes | None = None) -> LoadedModule:
    """Return what is known of a module. Its source is the file as first seen, until the module is reloaded."""
    known = _loaded_modules.get(module)
    if known is None or known.spec is not module.__spec__:
        if source is None:
            file = Path(getattr(module, "__file__", None) or "")
            source = file.read_bytes() if file.is_file() else b""
        known = LoadedModule(module, source)
        _loaded_modules[module] = known
    return known


def set_constants(module: ModuleType, constants: Mapping[str, str]) -> None:
    """Give a newly imported module the constants that a run has kept."""
    for name, text in constants.items():
        if text.startswith(NO_LITERAL):
            raise InputError(
                f"A script set {module.__name__}.{name} to a value that a run cannot save, so other processes would "
                "not see it. Set it in a module, or pass it through env_kwargs."
            )
        *class_names, attribute = name.split(".")
        owner = module
        for class_name in class_names:
            owner = getattr(owner, class_name)
        setattr(owner, attribute, ast.literal_eval(text))


def _literal_assignments(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each name that a module or one of its classes sets to a literal, with that literal's `repr`."""
    for statement in body:
        if isinstance(statement, ast.ClassDef):
            yield from _literal_assignments(statement.body, f"{prefix}{statement.name}.")
        elif isinstance(statement, ast.Assign):
            for target in statement.targets:
                yield from _literal_targets(target, statement.value, prefix)
        elif isinstance(statement, ast.AnnAssign) and statement.value:
            yield from _literal_targets(statement.target, statement.value, prefix)


def _literal_targets(target: ast.expr, value: ast.expr, prefix: str) -> Iterator[tuple[str, str]]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for inner_target, inner_value in zip(target.elts, value.elts, strict=False):
            yield from _literal_targets(inner_target, inner_value, prefix)
    elif isinstance(target, ast.Name) and _is_literal(value):
        yield prefix + target.id, _to_text(ast.literal_eval(value))


def _to_text(value: Any) -> str:
    """Return a value's `repr`. A set is sorted, since its order differs between processes."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, set) and value:
        return "{" + ", ".join(sorted(repr(item) for item in value)) + "}"
    return repr(value)


def _is_literal(expression: str | ast.expr) -> bool:
    try:
        ast.literal_eval(expression)
    except (ValueError, TypeError, SyntaxError):
        return False
    return True
