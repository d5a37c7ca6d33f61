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
_watchers: list[tuple[dict[str, bool], Callable[[str], bool]]] = []


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if _watchers and event == "open" and not isinstance(arguments[0], int):
        opened, path = _watchers[-1][0], str(Path(os.fsdecode(arguments[0])).absolute())
        if not path.endswith((".py", ".pyc", "/RECORD")) and not _is_importing(_watchers[-1][1]):
            opened[path] = opened.get(path) or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))


def _is_importing(is_installed: Callable[[str], bool]) -> bool:
    """What a library reads as it is imported, such as a tracker's settings, is not the user's data."""
    frame = next(
        (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "<module>"), None
    )
    return bool(frame and frame.f_globals.get("__name__") != "__main__" and is_installed(frame.f_code.co_filename))


@functools.cache
def _listen() -> None:
    sys.addaudithook(_note)


@contextmanager
def watching(opened: dict[str, bool], is_installed: Callable[[str], bool]) -> Iterator[None]:
    """Note each file that Python opens, and whether it is written."""
    _listen()
    _watchers.append((opened, is_installed))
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
