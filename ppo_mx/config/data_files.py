"""Finding the files that the user's env reads. Runs on different data are different runs."""

import ast
import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", "/run")
_watchers: list[dict[str, bool]] = []


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if _watchers and event == "open" and not isinstance(arguments[0], int):
        path, is_written = os.path.abspath(os.fsdecode(arguments[0])), bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))  # noqa: PTH100
        _watchers[-1][path] = _watchers[-1].get(path) or is_written


@functools.cache
def _listen() -> None:
    sys.addaudithook(_note)


@contextmanager
def watching(opened: dict[str, bool]) -> Iterator[None]:
    """Note each file that Python opens, and whether it is written."""
    _listen()
    _watchers.append(opened)
    try:
        yield
    finally:
        _watchers.pop()


def named_in(source: bytes, folder: Path) -> Iterator[Path]:
    """Those that a call such as np.load("prices.npy") names. It may run later, or read from C."""
    for call in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):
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
