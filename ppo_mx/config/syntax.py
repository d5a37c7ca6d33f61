"""Reading Python source without running it: its digest, its imports and its `__main__` block."""

import ast
import functools
import hashlib
import importlib.util
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeGuard

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@functools.cache
def parse(source: bytes) -> ast.Module:
    """Return the syntax tree, which is empty if there is a syntax error. Importing the file reports that."""
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])


def digest_of(data: Any) -> str:
    """Return a short name for any JSON value."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:8]


@functools.cache
def source_digest(source: bytes) -> str:
    """Return a digest of what the source does. Comments, layout, docstrings and the `__main__` block do not count."""
    words: list[str] = []
    _describe(_statements_run_on_import(source), words)
    return digest_of(words)


def _describe(node: Any, words: list[str]) -> None:
    """Append a node to `words`. Unlike `ast.dump`, this is the same in each version of Python."""
    if isinstance(node, list):
        for item in node:
            _describe(item, words)
    elif isinstance(node, ast.Constant):
        words.append(repr(node.value))
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return  # a docstring
    elif isinstance(node, ast.AST):
        words.append(type(node).__name__)
        for name, value in ast.iter_fields(node):
            if value:
                words.append(name)
                _describe(value, words)
        words.append(")")
    else:
        words.append(repr(node))


def _statements_run_on_import(source: bytes) -> list[ast.stmt]:
    statements: list[ast.stmt] = []
    for statement in parse(source).body:
        if is_main_block(statement):
            statements += statement.orelse
        else:
            statements.append(statement)
    return statements


def _nodes_run_on_import(source: bytes) -> Iterator[ast.AST]:
    """Yield every node outside the `__main__` block, those within functions too."""
    for statement in _statements_run_on_import(source):
        yield from ast.walk(statement)


def is_main_block(statement: ast.AST) -> TypeGuard[ast.If]:
    """Return whether a statement is `if __name__ == "__main__":`."""
    if not isinstance(statement, ast.If):
        return False
    return ast.unparse(statement.test) in ("__name__ == '__main__'", "'__main__' == __name__")


def is_in_main_block(source: bytes, line: int) -> bool:
    for statement in parse(source).body:
        if is_main_block(statement) and statement.lineno <= line <= (statement.body[-1].end_lineno or 0):
            return True
    return False


def names_set_on_import(source: bytes) -> set[str]:
    """Return the names that the source binds outside its `__main__` block."""
    names = set()
    for node in _nodes_run_on_import(source):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, DEFINITIONS):
            names.add(node.name)
    return names


@functools.cache
def imported_modules(source: bytes, package: str) -> list[str]:
    """Return the modules that the source may import: by a statement, or by a string such as "my_envs:Maze"."""
    names = []
    for node in _nodes_run_on_import(source):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names.append(module)
                names += [f"{module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names += re.findall(r"^([A-Za-z_][\w.]*):\w[\w./-]*$", node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names += [str(argument.value) for argument in node.args[:1] if isinstance(argument, ast.Constant)]
    return names
