"""The user's own code: naming it as `module:attribute`, and finding it again in another process."""

import importlib
import importlib.util
import inspect
import pkgutil
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from ppo_mx.errors import InputError

OUR_PACKAGES = ("ppo_mx", "atari", "experiments")

# Modules that are imported from a known file, wherever sys.path points.
located: dict[str, str] = {}
_imports_under_way: list[str] = []


class _FreshLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> Any:
        # Cached bytecode misses an edit of equal length in the same second, and litters run folders.
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        _imports_under_way.append(self.path)
        try:
            super().exec_module(module)
        finally:
            _imports_under_way.pop()


class _LocatedFinder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in located:
            return None
        return importlib.util.spec_from_file_location(name, located[name], loader=_FreshLoader(name, located[name]))


def locate(files: dict[str, str]) -> None:
    """Have each module name come from its file, even if a namesake from another run is loaded."""
    if _LocatedFinder not in sys.meta_path:
        sys.meta_path.insert(0, _LocatedFinder)
    for name, file in files.items():
        if getattr(sys.modules.get(name), "__file__", None) != file:
            sys.modules.pop(name, None)
        located[name] = file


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


def _is_installed(file: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(Path(file).is_relative_to(folder) for folder in folders)


def _name_for(file: Path) -> str:
    """A module name for a file, which hides nothing that is installed."""
    name = re.sub(r"\W", "_", file.stem)
    if name in OUR_PACKAGES or name in sys.stdlib_module_names or name == "__main__":
        return f"{name}_"
    namesake = importlib.util.find_spec(name)
    return f"{name}_" if namesake and namesake.origin and _is_installed(namesake.origin) else name


def import_file(file: Path) -> ModuleType:
    name = _name_for(file)
    search_also(file.parent)
    locate({name: str(file)})
    sys.modules.pop(name, None)
    return importlib.import_module(name)


def reference_to(target: Any) -> str | None:
    """`module:attribute` for a top-level function or class; None for anything that has no such name."""
    module_name, name = getattr(target, "__module__", ""), getattr(target, "__qualname__", "")
    module = sys.modules.get(module_name)
    if getattr(module, name, None) is not target:
        return None
    if module_name == "__main__":
        script = getattr(module, "__file__", "")
        if not Path(script).is_file():
            return None
        module_name = _name_for(Path(script))
        locate({module_name: str(Path(script).absolute())})
    return f"{module_name}:{name}"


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
    import_module(target.partition(":")[0], target)
    try:
        return pkgutil.resolve_name(target)
    except AttributeError as error:
        raise InputError(f"{target} cannot be found: {error}.") from None


def call_factory(target: Callable[..., Any] | str, **offered: Any) -> Any:
    """Call a user's factory with those of the offered arguments that it names."""
    factory = resolve(target)
    if not callable(factory):
        raise InputError(f"{target} is not a function or a class.")
    signature = inspect.signature(factory)
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"{getattr(factory, '__name__', target)} cannot be called: {error}. "
            f"It may ask by name for {', '.join(offered)}."
        ) from None
    return factory(**arguments)


def local_files(module_names: Iterable[str]) -> dict[str, str]:
    """The files of those modules that are not installed, and of the loaded modules that lie beside them."""
    loaded = {name: getattr(module, "__file__", None) for name, module in list(sys.modules.items())}
    local = {
        name: file
        for name, file in {**loaded, **located}.items()
        if isinstance(file, str) and not name.startswith("__") and name.split(".")[0] not in OUR_PACKAGES
        if is_source(file) and "." not in name and Path(file).is_file() and not _is_installed(file)
    }
    roots = {name.split(".")[0] for name in module_names} & local.keys()
    folders = {import_folder(local[name]) for name in roots}
    return {name: file for name, file in local.items() if import_folder(file) in folders}


def is_source(file: str) -> bool:
    return file.lower().endswith(".py")


def is_package(file: str) -> bool:
    return Path(file).name == "__init__.py"


def import_folder(file: str) -> Path:
    """The sys.path entry under which a top-level module or package is found."""
    return Path(file).absolute().parents[is_package(file)]
