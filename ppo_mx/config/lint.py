"""The one check of a hyperparameter module's syntax: an edit in it must not go without effect."""

import ast
import re
from collections.abc import Iterator, Sequence
from types import ModuleType

from ppo_mx.config import syntax
from ppo_mx.config.constants import loaded_module
from ppo_mx.config.metadata import PEER_HINTS, setting_called
from ppo_mx.config.settings import Config
from ppo_mx.errors import InputError

REFERENCED_NAME = re.compile(r"\w:(\w+)")


def refuse_lost_edits(modules: Sequence[ModuleType], arguments: Sequence[str]) -> None:
    """Refuse a module that makes a config and drops it, or that sets a setting's name and never reads it.

    The modules that define `config` are checked. Any module may use their names, and so may the command's `arguments`.
    """
    trees = {module: syntax.parse(loaded_module(module).source) for module in modules}
    for module, tree in trees.items():
        if not isinstance(vars(module).get("config"), Config):
            continue
        used = set(REFERENCED_NAME.findall(" ".join(arguments)))
        for other in trees.values():
            used |= _names_taken_from(module, other)
        lost = sorted([*_dropped_results(module, tree), *_unread_names(module, tree, used - {"config"})])
        if lost:
            line, problem = lost[0]
            raise InputError(f"{module.__file__}, line {line}: {problem}")


def _dropped_results(module: ModuleType, tree: ast.Module) -> Iterator[tuple[int, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and _makes_config(module, node.value):
            yield node.lineno, "this makes a new config and discards it. Write: config = config.replace(...)"


def _unread_names(module: ModuleType, tree: ast.Module, used: set[str]) -> Iterator[tuple[int, str]]:
    """Yield the line and a message for each value that nothing reads. The statements are taken from the last."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):  # It may be called at any time.
            used = used | _names_read(node)
    read_later = {"config"}
    set_later: set[str] = set()
    for statement in reversed(tree.body):
        names = set(_names_set(statement))
        is_assignment = isinstance(statement, ast.Assign)
        if not is_assignment:  # A loop or a block may read what it sets.
            read_later |= _names_read(statement)
        for name in names - read_later - used:
            setting = setting_called(name.lower(), type(module.config))
            if name in set_later:
                if isinstance(statement, ast.Assign) and _makes_config(module, statement.value):
                    yield statement.lineno, f"this config is discarded, since `{name}` is reassigned before it is used."
            elif isinstance(vars(module).get(name), Config):
                yield statement.lineno, f"`{name}` is never used. The config that trains is the one named `config`."
            elif setting:
                advice = f"Write: config = config.replace({setting}=...)"
                if name.lower() in PEER_HINTS:
                    advice = f"{PEER_HINTS[name.lower()].format(name=setting)} {advice}"
                yield statement.lineno, f"`{name}` is never read, so it changes nothing. {advice}"
        if is_assignment:
            set_later |= names
            read_later = (read_later - names) | _names_read(statement)


def _makes_config(module: ModuleType, node: ast.expr) -> bool:
    """Return whether an expression calls a config class, or a config's `replace` or `extend`."""
    if not isinstance(node, ast.Call):
        return False
    owner, _, called = ast.unparse(node.func).rpartition(".")
    if called in ("replace", "extend"):
        if isinstance(vars(module).get(owner), Config):
            return True
        return any(keyword.arg is None or hasattr(module.config, keyword.arg) for keyword in node.keywords)
    target = vars(module).get(called)
    return called == "Config" or (isinstance(target, type) and issubclass(target, Config))


def _names_set(node: ast.AST) -> Iterator[str]:
    """Yield the public names that a statement assigns or defines on import. A loop's variable is not one."""
    if isinstance(node, syntax.DEFINITIONS):
        if not node.decorator_list:  # A decorator may register it.
            yield node.name
    elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        for target in targets:
            for part in ast.walk(target):
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store) and not part.id.startswith("_"):
                    yield part.id
    elif not syntax.is_main_block(node):
        for child in ast.iter_child_nodes(node):
            yield from _names_set(child)


def _names_read(node: ast.AST) -> set[str]:
    """Return the names that code reads, less a function's own parameters."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        return {node.id}
    names: set[str] = set()
    for child in ast.iter_child_nodes(node):
        names |= _names_read(child)
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        parameters = {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
        names = (names - parameters) | _names_read(node.args)
    return names


def _names_taken_from(module: ModuleType, tree: ast.Module) -> set[str]:
    """Return the names that a file takes from a module: by an import, as `module.name`, or as "module:name"."""
    spellings = {module.__name__.rpartition(".")[2]}
    for node in ast.walk(tree):
        if isinstance(node, ast.alias) and node.asname and node.name.rpartition(".")[2] in spellings:
            spellings.add(node.asname)
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").rpartition(".")[2] in spellings:
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value).rpartition(".")[2] in spellings:
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.update(REFERENCED_NAME.findall(node.value))
    if "*" in names:
        names |= _names_read(tree)
    return names
