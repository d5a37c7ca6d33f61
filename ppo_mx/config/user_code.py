"""The user's own files: finding those that a run depends on, and importing them as they were when it began."""

import csv
import functools
import importlib.util
import inspect
import linecache
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym

from ppo_mx.config import syntax
from ppo_mx.config.constants import NO_LITERAL, LoadedModule, Values, loaded_module, set_constants
from ppo_mx.errors import InputError
from ppo_mx.parallel.children import Child

CHECKOUT = Path(__file__).parents[2]
OUR_PACKAGES = ("ppo_mx", "atari", "experiments")
OUR_FILES = tuple(
    f"{CHECKOUT}/{name}" for name in ("ppo_mx/", "atari/", "experiments/__init__.py", "experiments/cli.py")
)
PRESETS = f"{CHECKOUT}/experiments/hyperparams/"
LIBRARY_FOLDERS = tuple(
    f"{folder}/" for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
)

_imports_under_way: list[str] = []
_registrations: dict[str, tuple[Any, str]] = {}
"""By a Gymnasium id, its spec and the module whose import registered that."""


class SourceFile(NamedTuple):
    """A file's original path, and its content as a run has it."""

    path: str
    source: bytes

    @property
    def has_changed(self) -> bool:
        """Whether the original is still there, and differs."""
        original = Path(self.path)
        return original.is_file() and original.read_bytes() != self.source


class UserCode:
    """The user's files by module name, and an import hook that serves them.

    The files of a new run grow with what it imports, and those of a saved run are fixed. Import them under
    `importable()`. Run them under `in_use()`, which also notes the state that they keep, so that it is not mistaken
    for a script's constants. Python holds one version of a module, so if `differs_from_loaded()`, use `call_in_child`.
    """

    def __init__(
        self,
        files: Mapping[str, SourceFile] | None = None,
        constants: Mapping[str, Values] | None = None,
        is_saved: bool = False,
    ) -> None:
        self.files = dict(files or {})
        self.constants = dict(constants or {})
        """By module, the constants that a script had changed when the run began."""
        self.is_saved = is_saved

    def changed_paths(self) -> list[str]:
        return [file.path for file in self.files.values() if file.has_changed]

    # Importing

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Tell Python's import system how to load a module of the user's."""
        if name not in self.files:
            package_file = _file_of(sys.modules.get(name.partition(".")[0]))
            if package_file and is_installed(package_file):
                return None
            found = PathFinder.find_spec(name, path)
            if name in self._bare_folders() and not (found and found.submodule_search_locations):
                return ModuleSpec(name, None, is_package=True)
            if self.is_saved or not (found and found.origin and _is_users_source(found.origin)):
                return None
            self.files[name] = SourceFile(found.origin, Path(found.origin).read_bytes())
        loader = _Loader(name, self.files[name], self.constants.get(name, {}))
        return importlib.util.spec_from_file_location(name, loader.path, loader=loader)

    def search_their_folders(self) -> None:
        """Let modules be imported from the folders in which these files were found."""
        for name, file in self.files.items():
            parents = Path(file.path).absolute().parents
            depth = name.count(".")
            if _is_package(file.path):
                depth += 1
            search_also(parents[min(depth, len(parents) - 1)])

    def _bare_folders(self) -> set[str]:
        """Return the packages that had no __init__.py."""
        packages = set()
        for name in self.files:
            while "." in name:
                name = name.rpartition(".")[0]
                packages.add(name)
        return packages - self.files.keys()

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Have imports give these files."""
        if self in sys.meta_path:
            yield
            return
        not_yet_loaded = (self.files.keys() | self._bare_folders()) - sys.modules.keys()
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            if self.is_saved and (self.constants or self.changed_paths()):
                _forget(not_yet_loaded)  # The user's own import must give the file as it is now.

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Have imports give these files, and count what changes in them meanwhile as their own state."""
        with self.importable():
            for module in _users_modules():
                module.begin_run()
            try:
                yield
            finally:
                for module in _users_modules():
                    module.end_run()

    def import_file(self, file: Path) -> ModuleType:
        """Import a hyperparameter module afresh, and the files that it imports too."""
        _forget([name for name, module in list(sys.modules.items()) if _was_loaded_by_us(module)])
        importlib.invalidate_caches()
        name = _module_name(file)
        search_also(file.parent)
        self.files[name] = SourceFile(str(file), file.read_bytes())
        _forget([name])
        with self.importable():
            return importlib.import_module(name)

    # Finding the files

    def add_script(self, attribute: str) -> str | None:
        """Add the running script and return its module name, if importing it would safely give `attribute`."""
        script = sys.modules["__main__"]
        path = _file_of(script)
        if not (is_source(path) and Path(path).is_file()):
            return None
        source = loaded_module(script).source
        if attribute not in syntax.names_set_on_import(source):
            return None
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            if frame.f_locals is vars(script) and not syntax.is_in_main_block(source, line):
                return None  # Importing it would start the training again.
        name = _module_name(Path(path))
        self.files.setdefault(name, SourceFile(str(Path(path).absolute()), source))
        return name

    def add_modules(self, roots: Iterable[str]) -> set[str]:
        """Add the user's modules among `roots` and all of theirs that those import. Return the names of them all."""
        roots = set(roots)
        pending = list(roots)
        seen = {"", "__main__"}
        while pending:
            name = pending.pop()
            if name in seen:
                continue
            seen.add(name)
            parent = name.rpartition(".")[0]
            pending.append(parent)
            if name not in self.files and not self.is_saved:
                self._add_module(name, may_be_preset=name in roots)
            if name in self.files:
                file = self.files[name]
                pending += syntax.imported_modules(file.source, name if _is_package(file.path) else parent)
        return seen & self.files.keys()

    def _add_module(self, name: str, may_be_preset: bool) -> None:
        path = _locate(name)
        if not _is_users_source(path, may_be_preset):
            return
        if name in sys.modules:
            source = loaded_module(sys.modules[name]).source
        else:
            source = Path(path).read_bytes()
        self.files[name] = SourceFile(str(Path(path).absolute()), source)

    # The modules that this process has loaded

    def loaded(self) -> dict[str, ModuleType]:
        """Return this process's modules that have these files' names. The running script goes by its file's."""
        script = sys.modules["__main__"]
        script_path = str(Path(_file_of(script)).absolute())
        modules = {}
        for name, file in self.files.items():
            if file.path == script_path and not self.is_saved:
                modules[name] = script
            elif name in sys.modules:
                modules[name] = sys.modules[name]
        return modules

    def note_constants(self) -> None:
        """Keep the constants that a script has changed in the loaded modules."""
        for name, module in self.loaded().items():
            self.constants[name] = self._changed_constants(name, loaded_module(module))
            if not self.constants[name]:
                del self.constants[name]

    def _changed_constants(self, name: str, module: LoadedModule) -> Values:
        if module.values_after_import is None:
            if module.is_as_written():
                return {}
            # The file itself may have changed the value after its first line. Only a new import can tell.
            as_written = UserCode(self.files)
            module.values_after_import = as_written.call_in_child(_values_after_import, name).result()
        return module.changed_constants()

    def has_other_version_loaded(self) -> bool:
        """Return whether this process has loaded other source under the name of one of these files."""
        for name in self._bare_folders() & sys.modules.keys():
            if not hasattr(sys.modules[name], "__path__"):  # a file with the folder's name
                return True
        return any(loaded_module(module).source != self.files[name].source for name, module in self.loaded().items())

    def differs_from_loaded(self) -> bool:
        """Return whether this process has loaded another version of a file, or has other constants in it."""
        if self.has_other_version_loaded():
            return True
        for name, module in self.loaded().items():
            if self._changed_constants(name, loaded_module(module)) != self.constants.get(name, {}):
                return True
        return False

    def holds_state(self) -> bool:
        """Return whether an earlier run in this process has left state in these modules, such as a cache."""
        return any(loaded_module(module).state_changes for module in self.loaded().values())

    def is_bound_to_process(self) -> bool:
        """Return whether a script has set a constant to a value that no other process can have."""
        return NO_LITERAL in str(self.constants)

    def call_in_child(self, function: Callable[..., Any], *arguments: Any) -> Child:
        """Start a call in a new process, whose imports give these files."""
        return Child(_call_with_code, self, cloudpickle.dumps((function, arguments)))


class _Loader(SourceFileLoader):
    """Runs the source that it was given. `__file__` stays the original's, so data files beside it are found."""

    def __init__(self, name: str, file: SourceFile, constants: Values) -> None:
        super().__init__(name, file.path)
        self._file = file
        self._constants = constants

    def get_code(self, fullname: str) -> Any:
        shown_path = self.path
        if self._file.has_changed:
            shown_path += " (the run's copy)"
        code = self.source_to_code(self._file.source, shown_path)
        lines = importlib.util.decode_source(self._file.source).splitlines(keepends=True)
        linecache.cache[shown_path] = (len(self._file.source), None, lines, shown_path)  # for tracebacks
        return code

    def exec_module(self, module: ModuleType) -> None:
        earlier_specs = dict(gym.registry)
        _imports_under_way.append(self.path)
        try:
            super().exec_module(module)
        finally:
            _imports_under_way.pop()
        for env_id, spec in gym.registry.items():
            if spec is not earlier_specs.get(env_id) and not registering_module(env_id):
                _registrations[env_id] = (spec, self.name)
        loaded = loaded_module(module, self._file.source)
        loaded.values_after_import = loaded.current_values()
        set_constants(module, self._constants)
        loaded.begin_run()


def _call_with_code(code: UserCode, call: bytes) -> Any:
    code.search_their_folders()
    with code.importable():
        function, arguments = cloudpickle.loads(call)
        return function(*arguments)


def _values_after_import(name: str) -> Values:
    return loaded_module(importlib.import_module(name)).current_values()


def registering_module(env_id: str) -> str:
    """Return the user's module that registered an env as we imported it, or "" if none did."""
    spec, module = _registrations.get(env_id, (None, ""))
    return module if spec is gym.registry.get(env_id) else ""


def refuse_training_on_import() -> None:
    if _imports_under_way:
        raise InputError(
            f"{_imports_under_way[-1]} starts training when it is imported. "
            "Put that call under `if __name__ == '__main__':`."
        )


def search_also(folder: Path | str) -> None:
    """Let modules be imported from `folder`, behind everything that is installed."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def is_source(file: str) -> bool:
    return file.lower().endswith(".py")


@functools.cache
def is_installed(file: str) -> bool:
    """Return whether a file belongs to Python or to a package that pip has installed."""
    if file.startswith(LIBRARY_FOLDERS):
        return True
    return any(Path(file) in _files_installed_in(folder) for folder in Path(file).parents)


@functools.cache
def _files_installed_in(folder: Path) -> set[Path]:
    """Return the files that pip has put into a folder, as with --target."""
    files = set()
    for record in folder.glob("*.dist-info/RECORD"):
        rows = csv.reader(record.read_text(encoding="utf-8").splitlines())
        files.update({folder / row[0] for row in rows if row})
    return files


def is_users(file: str) -> bool:
    """Return whether a file is neither ours nor installed."""
    return not file.startswith(OUR_FILES) and not is_installed(file)


def _is_users_source(file: str, may_be_preset: bool = False) -> bool:
    """Return whether a file is the user's source. A preset counts only where it defines code."""
    if file.startswith(PRESETS) and not may_be_preset:
        return False
    return is_source(file) and is_users(file) and Path(file).is_file()


def _users_modules() -> list[LoadedModule]:
    """Return every loaded module of the user's."""
    found = []
    for module in list(sys.modules.values()):
        file = _file_of(module)
        if file.startswith(LIBRARY_FOLDERS):  # as thousands are, so this quick test comes first
            continue
        if _is_users_source(file, may_be_preset=True):
            found.append(loaded_module(module))
    return found


def _is_package(file: str) -> bool:
    return Path(file).name == "__init__.py"


def _attribute_of(module: Any, name: str) -> Any:
    """Return a module's attribute, without waking a module that loads on first use."""
    if not issubclass(type(module), ModuleType):
        return None
    return object.__getattribute__(module, "__dict__").get(name)


def _file_of(module: Any) -> str:
    return _attribute_of(module, "__file__") or ""


def _was_loaded_by_us(module: Any) -> bool:
    return isinstance(_attribute_of(module, "__loader__"), _Loader)


def _forget(names: Iterable[str]) -> None:
    for name in names:
        sys.modules.pop(name, None)


def _locate(name: str) -> str:
    """Return a module's file, or "" if it has none. Nothing is imported."""
    if name in sys.modules:
        return _file_of(sys.modules[name])
    top, *inner = name.split(".")
    if top in sys.modules:
        spec = sys.modules[top].__spec__
    else:
        spec = importlib.util.find_spec(top)
    for part in inner:
        if not (spec and spec.submodule_search_locations):
            return ""
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    if spec is None:
        return ""
    return spec.origin or ""


def _module_name(file: Path) -> str:
    """Return a module name for a file, which hides nothing that is installed."""
    name = re.sub(r"\W", "_", file.stem)
    if name in OUR_PACKAGES or name in sys.stdlib_module_names or name == "__main__":
        return f"{name}_"
    namesake = _locate(name)
    if namesake and is_installed(namesake):
        return f"{name}_"
    return name
