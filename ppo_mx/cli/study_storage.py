"""Where Optuna keeps a study: a journal file, which its docs allow on a network file system."""

import os
from contextlib import ExitStack
from pathlib import Path

import optuna
from optuna.storages import JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend

from ppo_mx.run_folder.files import locked

NAME = "ppo_mx"


class _JournalLock:
    """Optuna's own lock is a file, which a killed process leaves behind. The system frees this one."""

    def __init__(self, journal: Path) -> None:
        self._journal, self._held = journal, ExitStack()

    def acquire(self) -> bool:
        self._held.enter_context(locked(self._journal.with_name(f".{self._journal.name}.lock"), wait=True))
        with self._journal.open("rb") as file:  # A full disk may have torn the last line.
            file.seek(max(self._journal.stat().st_size - 1, 0))
            if file.read() not in (b"", b"\n"):
                os.truncate(self._journal, self._journal.read_bytes().rfind(b"\n") + 1)
        return True

    def release(self) -> None:
        self._held.close()


def _journal(path: Path) -> JournalStorage:
    return JournalStorage(JournalFileBackend(str(path), _JournalLock(path)))  # type: ignore[arg-type]


def open_storage(folder: Path) -> JournalStorage:
    """Call it with the folder locked. A study that lies in SQLite is copied, and its file is left as it is."""
    path, database, draft = folder / "study.journal", folder / "study.db", folder / ".study.journal.partial"
    if database.exists() and not path.exists():
        from sqlalchemy import URL

        draft.unlink(missing_ok=True)
        old = RDBStorage(str(URL.create("sqlite", database=str(database))))
        optuna.copy_study(from_study_name=NAME, from_storage=old, to_storage=_journal(draft))
        draft.replace(path)
    return _journal(path)
