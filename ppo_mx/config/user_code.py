"""The user's own files: finding those that a run depends on, and importing them as they were when it began."""

import ast
import csv
import functools
import hashlib
import importlib.util
import inspect
import linecache
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym

from ppo_mx.config import data_files, module_values
from ppo_mx.errors import InputError

CHECKOUT = Path(__file__).parents[2]
OUR_PACKAGES = ("ppo_mx", "atari", "experiments")
OUR_FILES = ("ppo_mx", "atari", "experiments/__init__.py", "experiments/cli.py")
PRESETS = CHECKOUT / "experiments/hyperparams"

_imports_under_way: list[str] = []


class SourceFile(NamedTuple):
    path: str
    source: bytes

    @property
    def has_changed(self) -> bool:
        """Whether the original is still there, and differs."""
        return Path(self.path).is_file() and Path(self.path).read_bytes() != self.source


def digest(sources: Iterable[bytes]) -> str:
    """Of the contents alone, so that a moved project is the same code. Empty when there is none."""
    digests = sorted(hashlib.sha256(source).digest() for source in sources)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:8] if digests else ""


class _Loader(SourceFileLoader):
    """It runs the source that it was given. `__file__` stays the original's, so data files beside it are found."""

    def __init__(self, name: str, file: SourceFile, values: Mapping[str, str]) -> None:
        super().__init__(name, file.path)
        self.file, self._values = file, values
        self.opened: dict[str, bool] = {}

    def get_code(self, fullname: str) -> Any:
        shown = f"{self.path} (the run's copy)" if self.file.has_changed else self.path
        code = self.source_to_code(self.file.source, shown)
        lines = importlib.util.decode_source(self.file.source).splitlines(keepends=True)
        linecache.cache[shown] = (len(self.file.source), None, lines, shown)  # for tracebacks
        return code

    def exec_module(self, module: ModuleType) -> None:
        _imports_under_way.append(self.path)
        try:
            with data_files.watching(self.opened, is_installed):
                super().exec_module(module)
            module_values.set_values(module, self._values)
        finally:
            _imports_under_way.pop()


class UserCode:
    """Files by module name. Those of a new run grow with what it imports, and those of a saved run are fixed."""

    def __init__(self, files: Mapping[str, SourceFile] | None = None, values: Any = None) -> None:
        self.is_saved = files is not None
        self.files = dict(files or {})
        self.values: dict[str, dict[str, str]] = values or {}
        """By module, the constants that a script had changed when the run began."""

    @property
    def digest(self) -> str:
        return digest(file.source for file in self.files.values())

    def changed_paths(self) -> list[str]:
        return [file.path for file in self.files.values() if file.has_changed]

    def _loaded_values(self) -> dict[str, dict[str, str]]:
        script, trees = sys.modules["__main__"], [_parsed(file.source) for file in self.files.values()]
        script_path, found = str(Path(getattr(script, "__file__", "")).absolute()), {}
        for name, file in self.files.items():
            if module := sys.modules.get(name, None if self.is_saved or file.path != script_path else script):
                found[name] = module_values.changed_values(module, _parsed(file.source), trees)
        return found

    def note_values(self) -> None:
        if not self.is_saved:
            self.values = {name: values for name, values in self._loaded_values().items() if values}

    def data_digests(self, opened: Mapping[str, bool], named: Iterable[str]) -> dict[str, str]:
        """Of the data files among these, and of those that the code reads as it is imported or names in a call."""
        for loader in filter(None, (_loader_of(sys.modules.get(name)) for name in self.files)):
            opened = loader.opened | dict(opened)
        in_calls = [
            path
            for file in self.files.values()
            for path in data_files.named_in(_parsed(file.source), Path(file.path).parent)
        ]
        paths = {str(Path(path).absolute()) for path in (*opened, *named, *map(str, in_calls))}
        return data_files.digests(
            path for path in paths if not opened.get(path) and data_files.is_data(path) and not is_installed(path)
        )

    def _bare_folders(self) -> set[str]:
        """The packages that had no __init__.py."""
        parents = {name[:end] for name in self.files for end, letter in enumerate(name) if letter == "."}
        return parents - self.files.keys()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Python's import system calls this while the code is in use."""
        package = getattr(sys.modules.get(name.partition(".")[0]), "__file__", None)
        if name not in self.files and not (package and is_installed(package)):
            found = PathFinder.find_spec(name, path)
            if name in self._bare_folders() and not (found and found.submodule_search_locations):
                return ModuleSpec(name, None, is_package=True)
            if found and found.origin and _is_users(found.origin) and not self.is_saved:
                self.files[name] = SourceFile(found.origin, Path(found.origin).read_bytes())
        if name not in self.files:
            return None
        return importlib.util.spec_from_file_location(
            name, self.files[name].path, loader=_Loader(name, self.files[name], self.values.get(name, {}))
        )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Have imports give these files. Other versions of them that are loaded step aside, and then return."""
        if self in sys.meta_path:
            yield
            return
        loaded = {name: sys.modules[name] for name in self.files if name in sys.modules}
        differs = any(_loaded_source(module) != self.files[name].source for name, module in loaded.items())
        for name in self._bare_folders() & sys.modules.keys():
            if not hasattr(sys.modules[name], "__path__"):  # a file with the folder's name
                loaded[name], differs = sys.modules[name], True
        if self.is_saved and not differs:
            differs = any(values != self.values.get(name, {}) for name, values in self._loaded_values().items())
        is_a_visit = self.is_saved and (differs or bool(self.changed_paths()))
        registered = dict(gym.registry)
        if differs:
            _forget(loaded)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            if is_a_visit:
                _forget(self.files)
                sys.modules.update(loaded)
                gym.registry.update(registered)

    def import_file(self, file: Path) -> ModuleType:
        """Import a hyperparameter module afresh, and the files that it imports too."""
        _forget([name for name, module in list(sys.modules.items()) if _loader_of(module)])
        importlib.invalidate_caches()
        name = _name_for(file)
        search_also(file.parent)
        self.files[name] = SourceFile(str(file), file.read_bytes())
        _forget([name])
        with self.in_use():
            return importlib.import_module(name)

    def name_script(self, attribute: str) -> str | None:
        """A module name under which an attribute of the running script can be imported, if importing it is safe."""
        script = sys.modules["__main__"]
        path = getattr(script, "__file__", "")
        if not (is_source(path) and Path(path).is_file() and _can_import_script(_loaded_source(script), attribute)):
            return None
        name = _name_for(Path(path))
        self.files.setdefault(name, SourceFile(str(Path(path).absolute()), _loaded_source(script)))
        return name

    def add_imports_of(self, roots: Iterable[str]) -> None:
        """Add the user's modules among `roots`, and all of theirs that those import, in a function or not."""
        roots = set(roots)
        pending, seen = [*self.files, *roots], {"", "__main__"}
        while pending:
            name = pending.pop()
            if name in seen:
                continue
            seen.add(name)
            pending.append(name.rpartition(".")[0])
            path = None if name in self.files else _locate(name)
            if path and _is_users(path, or_preset=name in roots):
                source = _loaded_source(sys.modules[name]) if name in sys.modules else Path(path).read_bytes()
                self.files[name] = SourceFile(str(Path(path).absolute()), source)
            if name in self.files:
                package = name if is_package(self.files[name].path) else name.rpartition(".")[0]
                pending += _imported_names(self.files[name].source, package)


def _forget(names: Iterable[str]) -> None:
    for name in names:
        sys.modules.pop(name, None)


def _loader_of(module: Any) -> _Loader | None:
    loader = inspect.getattr_static(module, "__loader__", None)
    return loader if isinstance(loader, _Loader) else None


def _loaded_source(module: ModuleType) -> bytes:
    """The file as it was when we first met the module. An edit changes nothing until the module is reloaded."""
    if loader := _loader_of(module):
        return loader.file.source
    spec, source = vars(module).get("__first_source__", (None, None))
    if source is None or spec is not module.__spec__:
        file = Path(getattr(module, "__file__", None) or "")
        source = file.read_bytes() if file.is_file() else b""
        vars(module)["__first_source__"] = module.__spec__, source
    return source


def _locate(name: str) -> str | None:
    """A module's file, found without importing anything."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None)
    top, *inner = name.split(".")
    spec = sys.modules[top].__spec__ if top in sys.modules else importlib.util.find_spec(top)
    for part in inner:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return spec.origin if spec else None


@functools.cache
def _parsed(source: bytes) -> ast.Module:
    with suppress(SyntaxError):  # Importing the file reports that.
        return ast.parse(source)
    return ast.Module([], [])


@functools.cache
def _imported_names(source: bytes, package: str) -> list[str]:
    """Modules that the source may import: by a statement, or by a string such as "my_envs:Maze"."""
    names = []
    with suppress(ImportError):
        for node in ast.walk(_parsed(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                names += re.findall(r"^([A-Za-z_][\w.]*):\w[\w./-]*$", node.value)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
                names += [str(argument.value) for argument in node.args[:1] if isinstance(argument, ast.Constant)]
    return names


def _can_import_script(source: bytes, attribute: str) -> bool:
    """Whether the script defines it outside `if __name__ == "__main__"`, and is not training outside that now."""
    statements = ast.parse(source).body
    guards = [node for node in statements if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)]
    bound = {
        node.id if isinstance(node, ast.Name) else getattr(node, "name", None)
        for statement in statements
        if statement not in guards
        for node in ast.walk(statement)
        if not isinstance(getattr(node, "ctx", None), ast.Load)
    }
    frames = [info.frame for info in inspect.stack(0) if info.frame.f_locals is vars(sys.modules["__main__"])]
    guarded = (any(guard.lineno <= frame.f_lineno <= (guard.end_lineno or 0) for guard in guards) for frame in frames)
    return attribute in bound and all(guarded)


def search_also(folder: Path | str) -> None:
    """Let modules be imported from `folder`, behind everything that is installed."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def refuse_training_on_import() -> None:
    if _imports_under_way:
        raise InputError(
            f"{_imports_under_way[-1]} starts training when it is imported. "
            "Put that call under `if __name__ == '__main__':`."
        )


@functools.cache
def is_installed(file: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(map(Path(file).is_relative_to, folders)) or any(
        Path(file) in _recorded(folder) for folder in Path(file).parents
    )


@functools.cache
def _recorded(folder: Path) -> set[Path]:
    """The files that pip has put into a folder, as with --target."""
    records = (record.read_text(encoding="utf-8").splitlines() for record in folder.glob("*.dist-info/RECORD"))
    return {folder / row[0] for lines in records for row in csv.reader(lines) if row}


def _is_users(file: str, or_preset: bool = False) -> bool:
    """A preset's values are saved as settings, so its file counts only when it also defines code."""
    if not is_source(file) or is_installed(file) or not Path(file).is_file():
        return False
    ours = [*(CHECKOUT / name for name in OUR_FILES), *([] if or_preset else [PRESETS])]
    return not any(Path(file).absolute().is_relative_to(path) for path in ours)


def _name_for(file: Path) -> str:
    """A module name for a file, which hides nothing that is installed."""
    name = re.sub(r"\W", "_", file.stem)
    if name in OUR_PACKAGES or name in sys.stdlib_module_names or name == "__main__":
        return f"{name}_"
    namesake = _locate(name)
    return f"{name}_" if namesake and is_installed(namesake) else name


def is_source(file: str) -> bool:
    return file.lower().endswith(".py")


def is_package(file: str) -> bool:
    return Path(file).name == "__init__.py"


def import_folder(name: str, file: str) -> Path:
    """The sys.path entry under which a module is found."""
    parents = Path(file).absolute().parents
    return parents[min(name.count(".") + is_package(file), len(parents) - 1)]
