"""Writing files so that a crash or a full disk leaves the old state whole, locking them, and the CSV logs."""

import csv
import fcntl
import io
import math
import os
import struct
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil

from ppo_mx.errors import InputError, WriteError, say

Row = Mapping[str, float | None]

TAIL_BYTES = 4096  # a few rows
LOCK_LAYOUT = struct.Struct("hhqqi4x")  # C's struct flock: type, whence, start, length and pid
WHOLE_FILE_LOCK = LOCK_LAYOUT.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
LOCAL_LOCK_OPTIONS = {"nolock", "local_lock=all", "local_lock=posix", "localflock", "localflocks", "nobrl"}
"""The mount options of NFS, Lustre, GFS2 and SMB that keep a lock on its own host."""
BEEGFS_CLIENTS = Path("/proc/fs/beegfs")
BEEGFS_GLOBAL_LOCKS = "tuneUseGlobalFileLocks = 1"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError in this block into a WriteError that names the path."""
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
    """Open a file that takes the place of `path` once it is whole."""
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
    """Write a file so that a reader sees either the old content or all of the new."""
    with replacing(path, "wb") as file:
        file.write(content)


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[IO[bytes] | None]:
    """Yield the open, locked file, or None if another has it. The system frees it however its holders end.

    It is a POSIX record lock, since `flock` does not reach other hosts on GPFS. It belongs to the open file and not
    to the process, so a child can inherit it, and closing the same file elsewhere does not drop it.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    except OSError as error:
        raise InputError(f"{path.parent} cannot be written to: {error.strerror}.") from None
    command = fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK
    with file:
        held: IO[bytes] | None = file
        try:
            fcntl.fcntl(file, command, WHOLE_FILE_LOCK)
        except (BlockingIOError, PermissionError):  # POSIX allows either for a lock that is taken.
            held = None
        except OSError as error:
            raise InputError(
                f"{path} cannot be locked: {error.strerror}. Choose a folder on a file system with fcntl locks."
            ) from None
        yield held


def is_locked(path: Path) -> bool:
    """Return whether a file's lock is held. This takes no lock and makes no file."""
    try:
        with path.open("rb") as file:
            blocking_lock = fcntl.fcntl(file, fcntl.F_OFD_GETLK, WHOLE_FILE_LOCK)
    except OSError:
        return False
    return LOCK_LAYOUT.unpack(blocking_lock)[0] != fcntl.F_UNLCK


def has_local_locks(path: Path) -> bool:
    """Return whether the path is on a network file system whose mount keeps locks from other hosts."""
    path = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    if not mounts:
        return False
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))  # A later mount hides an earlier one.
    if mount.fstype == "beegfs":
        clients = [file.read_text() for file in BEEGFS_CLIENTS.glob("*/config")]
        return not clients or not all(BEEGFS_GLOBAL_LOCKS in client for client in clients)
    return not LOCAL_LOCK_OPTIONS.isdisjoint(mount.opts.split(","))


class Table:
    """A CSV log of numbers, in which each row belongs to a step. It is read as a stream, since it may be huge."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self._columns = list(columns)

    def header(self) -> list[str]:
        """Return the names of the file's columns. A missing or empty file has none."""
        return next(self._read(), [])

    def rows(self) -> Iterator[dict[str, float | None]]:
        """Yield each row, with None for an empty cell."""
        return _to_rows(self._read())

    def last_row(self) -> dict[str, float | None]:
        """Return the last whole row, without reading those before it. A table with no row gives {}."""
        rows = deque(_to_rows(self._read(only_tail=True)), maxlen=1)
        if not rows:  # The tail may hold no whole row.
            rows.extend(self.rows())
        return rows[0] if rows else {}

    def column(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps at which a column has a finite value, and those values."""
        steps = array("d")
        values = array("d")
        lines = self._read()
        header = next(lines, [])
        if name in header:
            step_index = header.index("step")
            index = header.index(name)
            for cells in lines:
                if cells[index] and math.isfinite(float(cells[index])):
                    steps.append(float(cells[step_index]))
                    values.append(float(cells[index]))
        return np.frombuffer(steps), np.frombuffer(values)

    def rewind(self, step: int) -> None:
        """Keep the header, and the rows up to `step`. Call it before the first `append`."""
        header = self.header()
        missing = [name for name in self._columns if name not in header]
        if header and missing:
            say(f"{self.path} has no column {' or '.join(missing)}. It is added, and is empty in the earlier rows.")
        self._rewrite(self._columns, step)

    def append(self, rows: Sequence[Row]) -> None:
        """Add rows. A new name adds a column, which is empty in the earlier rows."""
        if not rows:
            return
        new_columns = []
        for row in rows:
            new_columns += [name for name in row if name not in self._columns]
        if new_columns:
            self._rewrite(self._columns + new_columns)
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        with writing(self.path), self.path.open("ab") as file:
            file.write(text.getvalue().encode())

    def sync(self) -> None:
        """Wait until the rows are on the disk."""
        with writing(self.path):
            sync(self.path)

    def _rewrite(self, columns: list[str], last_step: float = math.inf) -> None:
        """Replace the file by one that also has these columns, and no row after `last_step`."""
        lines = self._read()
        header = next(lines, [])
        new_columns = [name for name in dict.fromkeys(columns) if name not in header]
        self._columns = header + new_columns
        step_index = self._columns.index("step")
        padding = [""] * len(new_columns)
        with replacing(self.path, "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(self._columns)
            writer.writerows(cells + padding for cells in lines if float(cells[step_index]) <= last_step)

    def _read(self, only_tail: bool = False) -> Iterator[list[str]]:
        """Yield the header, and then the cells of each row, or of the last few."""
        if not self.path.exists():
            return
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                yield from _parse_table(_header_and_tail(file) if only_tail else file)
        except (IndexError, OSError, ValueError, csv.Error) as error:
            raise InputError(f"{self.path} is not a comma-separated table of numbers by step ({error}).") from None


def _to_rows(lines: Iterator[list[str]]) -> Iterator[dict[str, float | None]]:
    header = next(lines, [])
    for cells in lines:
        row: dict[str, float | None] = dict.fromkeys(header)
        for name, cell in zip(header, cells, strict=True):
            if cell:
                row[name] = float(cell)
        yield row


def _header_and_tail(file: IO[str]) -> Iterator[str]:
    """Yield the first line that is not blank, and the whole lines among the last bytes."""
    start = os.fstat(file.fileno()).st_size - TAIL_BYTES
    if start > TAIL_BYTES:
        yield next((line for line in file if line.strip(", \r\n")), "")
        file.seek(start)
        file.readline()
    yield from file


def _parse_table(file: Iterable[str]) -> Iterator[list[str]]:
    """Yield the header, and then each row, checked and padded to its length. Blank lines and spaces are skipped."""
    lines = (line for line in file if line.strip(", \r\n"))
    first_cells = next(csv.reader(lines, skipinitialspace=True), [])
    header = [name.strip() for name in first_cells]
    if not header:
        return
    if "step" not in header:
        raise ValueError(f"its first line, {','.join(header)[:60]!r}, has no column named step")
    yield header

    step_index = header.index("step")
    # A short last line with no end is still being written, or was torn by a kill.
    whole_lines = (line for line in lines if line[-1] in "\r\n" or line.count(",") + 1 >= len(header))
    for cells in csv.reader(whole_lines, skipinitialspace=True):
        if len(cells) > len(header) or not float(cells[step_index]).is_integer():
            raise ValueError(f"the row {','.join(cells)[:80]} does not fit the header")
        _check_numbers(cells)
        yield cells + [""] * (len(header) - len(cells))


def _check_numbers(cells: list[str]) -> None:
    """Raise a ValueError if a cell is neither empty nor a number."""
    for cell in cells:
        if cell:
            float(cell)
