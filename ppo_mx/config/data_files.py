"""Finding the files that the user's env reads. Runs on different data are different runs."""

import ast
import functools
import hashlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", "/run")
_watchers: list[Callable[[str, int], None]] = []


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if _watchers and event == "open" and not isinstance(arguments[0], int):
        _watchers[-1](os.fsdecode(arguments[0]), arguments[2])


def _modules_running() -> list[str]:
    """The files whose top-level code is on the stack, innermost first."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return [code.co_filename for code in codes if code.co_name == "<module>"]


@functools.cache
def _listen() -> None:
    sys.addaudithook(_note)


@contextmanager
def watching(opened: dict[str, bool], is_installed: Callable[[str], bool]) -> Iterator[None]:
    """Note each file that Python opens, and whether it is written."""
    outer_modules = len(_modules_running())

    def note(name: str, flags: int) -> None:
        if name.endswith((".py", ".pyc", "/RECORD")):
            return
        # What a library reads as it is imported, such as a tracker's settings, is not the user's data.
        modules = _modules_running()
        if len(modules) == outer_modules or not is_installed(modules[0]):
            path = str(Path(name).absolute())
            opened[path] = opened.get(path) or bool(flags & (os.O_WRONLY | os.O_RDWR))

    _listen()
    _watchers.append(note)
    try:
        yield
    finally:
        _watchers.pop()


def named_in(tree: ast.Module, folder: Path) -> Iterator[Path]:
    """Those that a call such as np.load("prices.npy") names. It may run later, or read from C."""
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        texts = [
            node.value for node in ast.walk(call) if isinstance(node, ast.Constant) and isinstance(node.value, str)
        ]
        is_read = re.search(r"(read|load|from|open)\w*$", ast.unparse(call.func))
        if is_read and not any(re.fullmatch(r"[wax][bt+]*", text) for text in texts):
            yield from (base / text for text in texts for base in (Path.cwd(), folder))


def is_data(path: str) -> bool:
    is_code = re.search(r"\.(pyc?|so)(\.\d+)*$", path)
    return os.path.isfile(path) and not is_code and not any(map(Path(path).is_relative_to, SYSTEM_FOLDERS))  # noqa: PTH113


def digests(paths: Iterable[str]) -> dict[str, str]:
    """By the files' own names, so that a moved project has the same data."""
    hashes: dict[str, Any] = {}
    for path in sorted(map(Path, paths)):
        with path.open("rb") as file:
            for chunk in iter(functools.partial(file.read, 1 << 20), b""):
                hashes.setdefault(path.name, hashlib.sha256()).update(chunk)
    return {name: hashed.hexdigest()[:8] for name, hashed in hashes.items()}
