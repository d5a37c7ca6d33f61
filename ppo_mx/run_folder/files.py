"""Writing files so that a crash or a full disk leaves the old state whole."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ppo_mx.errors import InputError, WriteError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror or error}.") from None


def sync(path: Path) -> None:
    """Wait until a file or a folder's listing is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with partial.open(mode, **options) as file:
                yield file
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path, "wb") as file:
        file.write(content)


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[IO[bytes] | None]:
    """The open lock file, or None if another has it. The system frees it however its holders end."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    except OSError as error:
        raise InputError(f"{path.parent} cannot be written to: {error.strerror}.") from None
    with file:
        held: IO[bytes] | None = file
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            held = None
        except OSError as error:
            raise InputError(
                f"{path} cannot be locked: {error.strerror}. The file system must support flock."
            ) from None
        yield held
