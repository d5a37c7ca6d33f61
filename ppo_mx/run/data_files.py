"""Finding the user's files that a run reads, and their digests. docs/run-folder.md has the rule.

Python tells an audit hook of each file that it opens. The hook is added when ppo_mx is imported.
"""

import functools
import glob
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from ppo_mx.config import syntax
from ppo_mx.config.constants import loaded_module
from ppo_mx.config.user_code import is_installed, is_users
from ppo_mx.errors import InputError
from ppo_mx.run_folder.folder import RunFolder, expand_path, shipped_agents, weights_digest
from ppo_mx.run_folder.record import DATA_IN_SETTING

SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib/", "/usr/share/", "/run/")
CODE_FILE = re.compile(r"\.(pyc?|so)(\.\d+)*$|\.(egg|dist)-info/", re.IGNORECASE)


class Opening(NamedTuple):
    """One file that was opened."""

    path: str
    is_written: bool
    line: int
    """The line that the top level of a module had reached."""


class _Import(NamedTuple):
    spec: Any  # Held, so that Python never reuses its id.
    openings: set[Opening]


_imports: dict[int, _Import] = {}
"""What was opened during each import, by the id of the module's spec."""
_watchers: list[tuple[FrameType | None, set[Opening]]] = []
_imported_before_us = set(sys.modules) - {"__main__"}


def _note_opening(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(arguments[0], int):
        return
    name = os.fsdecode(arguments[0])
    if name.startswith(SYSTEM_FOLDERS) or CODE_FILE.search(name):
        return
    frame = _running_module()
    module_file = str(frame.f_globals.get("__file__", "")) if frame else ""
    is_written = bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
    opening = Opening(os.path.abspath(name), is_written, frame.f_lineno if frame else 0)  # noqa: PTH100
    for outer_frame, openings in _watchers:
        # What a library reads as it is imported, such as a tracker's settings, is not the user's data.
        if frame is outer_frame or not is_installed(module_file):
            openings.add(opening)
    if frame and not _watchers:
        spec = frame.f_globals.get("__spec__")
        _imports.setdefault(id(spec), _Import(spec, set())).openings.add(opening)


def _running_module() -> FrameType | None:
    """Return the innermost frame that runs the top level of a module."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame


sys.addaudithook(_note_opening)


@contextmanager
def watching() -> Iterator[set[Opening]]:
    """Collect the files that are opened in this block."""
    openings: set[Opening] = set()
    _watchers.append((_running_module(), openings))
    try:
        yield openings
    finally:
        _watchers.pop()


def opened_on_import(module: ModuleType) -> set[Opening] | None:
    """Return the files that a module opened as it was imported, or None if that was before ppo_mx was."""
    if module.__name__ in _imported_before_us:
        return None
    known = _imports.get(id(module.__spec__), _Import(None, set()))
    source = loaded_module(module).source
    return {opening for opening in known.openings if not syntax.is_in_main_block(source, opening.line)}


def files_read(openings: Iterable[Opening]) -> set[Path]:
    """Return the user's data files that were opened, and never for writing."""
    return {Path(opening.path) for opening in openings if _is_data(Path(opening.path))} - _files_written(openings)


def _files_written(openings: Iterable[Opening]) -> set[Path]:
    return {Path(opening.path) for opening in openings if opening.is_written}


def _is_data(path: Path) -> bool:
    name = str(path)
    if name.startswith(SYSTEM_FOLDERS) or CODE_FILE.search(name):
        return False
    return os.path.isfile(name) and is_users(name)  # noqa: PTH113  (Path raises on a name that is too long.)


class DataFinder:
    """Gathers the digests of a run's data, each under the name of its setting, pattern or file."""

    def __init__(self, openings: set[Opening]) -> None:
        self._read = files_read(openings)
        self._written = _files_written(openings)
        self._covered: set[Path] = set()
        self._digests: dict[str, str] = {}

    def add_setting(self, name: str, value: Any) -> Any:
        """Add the data that a setting names. Return its value with a mark in place of each such path."""
        if isinstance(value, Mapping):
            return {key: self.add_setting(f"{name}.{key}", item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.add_setting(f"{name}.{index}", item) for index, item in enumerate(value)]
        if not isinstance(value, str) or not value or "\0" in value:
            return value
        path = Path(os.path.abspath(os.path.expanduser(value)))  # noqa: PTH100, PTH111
        if value in shipped_agents():
            path = expand_path(value)
        digest = self._digest_of_named(path)
        if digest is None:
            return value
        self._digests[name] = digest
        self._covered.add(path)
        return DATA_IN_SETTING

    def _digest_of_named(self, path: Path) -> str | None:
        if _is_data(path) and path not in self._written:
            return _file_digest(path)
        if not os.path.isdir(path) or Path.cwd().is_relative_to(path):  # noqa: PTH112
            return None
        if RunFolder(path).holds_weights:
            return weights_digest(path)
        if any(file.is_relative_to(path) for file in self._read):
            return self._digest_of_files(path.rglob("*"), path)
        return None

    def add_patterns(self, patterns: Iterable[str]) -> None:
        """Add the files of the `data` setting."""
        for index, pattern in enumerate(patterns):
            matches = glob.glob(os.path.expanduser(pattern), recursive=True)  # noqa: PTH111, PTH207
            if not matches:
                raise InputError(f"data has the pattern {pattern!r}, which matches no file in {Path.cwd()}.")
            paths = [Path(os.path.abspath(match)) for match in matches]  # noqa: PTH100
            self._covered.update(paths)
            folder = Path(os.path.commonpath(paths))
            for path in list(paths):
                paths += path.rglob("*")
            self._digests[f"data.{index}"] = self._digest_of_files(paths, folder)

    def _digest_of_files(self, paths: Iterable[Path], folder: Path) -> str:
        digests = {}
        for path in paths:
            name = path.relative_to(folder)
            is_hidden = any(part.startswith(".") for part in name.parts)
            if _is_data(path) and not is_hidden and path not in self._written:
                digests[str(name)] = _file_digest(path)
        return syntax.digest_of(digests)

    def digests(self) -> dict[str, str]:
        """Return what has been added, and the opened files that no setting or pattern covers."""
        by_name: dict[str, set[str]] = {}
        for path in self._read:
            if self._covered.intersection([path, *path.parents]):
                continue
            runs = [folder for folder in path.parents if RunFolder(folder).holds_weights]
            if runs:
                by_name.setdefault(runs[0].name, set()).add(weights_digest(runs[0]))
            else:
                by_name.setdefault(path.name, set()).add(_file_digest(path))
        return self._digests | {name: "+".join(sorted(digests)) for name, digests in sorted(by_name.items())}


def _file_digest(path: Path) -> str:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        for chunk in iter(functools.partial(file.read, 1 << 20), b""):
            hashed.update(chunk)
    return hashed.hexdigest()[:8]
