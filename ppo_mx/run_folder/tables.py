"""A CSV log whose rows each belong to a step. It is read as a stream, since it may hold millions."""

import csv
import io
import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ppo_mx.errors import InputError
from ppo_mx.messages import say
from ppo_mx.run_folder.files import replacing, sync, writing

Row = Mapping[str, float | None]


class Table:
    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self._columns = list(columns)

    def _cells(self) -> Iterator[list[str]]:
        """The header, and then each row, checked and as long as the header."""
        if not self.path.exists():
            return
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                lines = (line for line in file if line.strip(", \r\n"))
                header = [name.strip() for name in next(csv.reader(lines, skipinitialspace=True), [])]
                if not header:
                    return
                if "step" not in header:
                    raise ValueError(f"its first line, {','.join(header)[:60]!r}, has no column named step")
                step = header.index("step")
                yield header
                # A short last line with no end is still being written, or was torn by a kill.
                whole = (line for line in lines if line[-1] in "\r\n" or line.count(",") + 1 >= len(header))
                for cells in csv.reader(whole, skipinitialspace=True):
                    if len(cells) > len(header) or not float(cells[step]).is_integer():
                        raise ValueError(f"the row {','.join(cells)[:80]} does not fit the header")
                    sum(map(float, filter(None, cells)))
                    yield cells + [""] * (len(header) - len(cells))
        except (IndexError, OSError, ValueError, csv.Error) as error:
            raise InputError(f"{self.path} is not a comma-separated table of numbers by step ({error}).") from None

    def header(self) -> list[str]:
        return next(self._cells(), [])

    def rows(self) -> Iterator[dict[str, float | None]]:
        lines = self._cells()
        header = next(lines, [])
        return (
            {name: float(cell) if cell else None for name, cell in zip(header, cells, strict=True)} for cells in lines
        )

    def column(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which it has a value, and those values."""
        lines, steps, values = self._cells(), array("d"), array("d")
        if name in (header := next(lines, [])):
            step, wanted = header.index("step"), header.index(name)
            for cells in lines:
                if cells[wanted] and math.isfinite(value := float(cells[wanted])):
                    steps.append(float(cells[step]))
                    values.append(value)
        return np.frombuffer(steps), np.frombuffer(values)

    def rewind(self, step: int) -> None:
        """Keep the header, and the rows up to `step`. Call it before the first `append`."""
        if (header := self.header()) and (missing := [name for name in self._columns if name not in header]):
            say(f"{self.path} has no column {' or '.join(missing)}. It is added, and is empty in the earlier rows.")
        self._rewrite([*header, *self._columns], step)

    def _rewrite(self, columns: list[str], last_step: float = math.inf) -> None:
        lines = self._cells()
        header = next(lines, [])
        self._columns = [*header, *(name for name in dict.fromkeys(columns) if name not in header)]
        step, added = self._columns.index("step"), [""] * (len(self._columns) - len(header))
        with replacing(self.path, "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(self._columns)
            writer.writerows(cells + added for cells in lines if float(cells[step]) <= last_step)

    def append(self, rows: Sequence[Row]) -> None:
        if added := [name for row in rows for name in row if name not in self._columns]:
            self._rewrite([*self._columns, *added])
        if rows:
            text = io.StringIO()
            csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
            with writing(self.path), self.path.open("ab") as file:
                file.write(text.getvalue().encode())

    def sync(self) -> None:
        with writing(self.path):
            sync(self.path)
