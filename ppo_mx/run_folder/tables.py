"""A CSV log whose rows each belong to a step."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ppo_mx.errors import InputError
from ppo_mx.run_folder.files import sync, write_atomically, writing

Row = Mapping[str, float | None]


def _render(columns: Sequence[str], rows: Iterable[Mapping[str, object]], header: bool) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


class Table:
    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self._columns = list(columns)

    def _parse(self) -> tuple[list[str], list[dict[str, str]]]:
        try:
            text = self.path.read_text(encoding="utf-8-sig") if self.path.exists() else ""
            # A last line with no end is still being written, or was torn by a kill.
            reader = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
            rows = [row for row in reader if any(row.values())]
            for row in rows:
                int(row["step"]), [float(cell) for cell in row.values() if cell]
        except (KeyError, TypeError, ValueError, csv.Error) as error:
            raise InputError(f"{self.path} is not a comma-separated table of numbers by step ({error}).") from None
        return list(reader.fieldnames or self._columns), rows

    def read(self) -> list[dict[str, float | None]]:
        return [{name: float(cell) if cell else None for name, cell in row.items()} for row in self._parse()[1]]

    def rewind(self, step: int) -> None:
        """Keep the header, and the rows up to `step`. Call it before the first `append`."""
        columns, rows = self._parse()
        self._columns = list(dict.fromkeys([*columns, *self._columns]))
        kept = [row for row in rows if int(row["step"]) <= step]
        write_atomically(self.path, _render(self._columns, kept, header=True))

    def append(self, rows: Sequence[Row]) -> None:
        columns = list(dict.fromkeys([*self._columns, *(name for row in rows for name in row)]))
        if columns != self._columns:
            write_atomically(self.path, _render(columns, self._parse()[1], header=True))
            self._columns = columns
        if rows:
            with writing(self.path), self.path.open("ab") as file:
                file.write(_render(columns, rows, header=False))

    def sync(self) -> None:
        with writing(self.path):
            sync(self.path)
