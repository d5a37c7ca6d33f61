"""A table as text, CSV, Markdown or LaTeX. Its first row is the header, and text in a cell stays text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

Table = Sequence[Sequence[Any]]
LATEX_NAMES = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}


def printable(text: Any) -> str:
    """On one line, and with nothing that a terminal would obey or that XML forbids."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]", " ", str(text))


def _cells(table: Table) -> list[list[str]]:
    return [list(map(printable, row)) for row in table]


def as_text(table: Table) -> str:
    rows = _cells(table)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_csv(table: Table) -> str:
    """An apostrophe keeps a spreadsheet from reading text as a formula."""

    def guarded(cell: Any) -> Any:
        is_formula = (
            isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r]", cell) and not re.fullmatch(r"-[\d.e-]+", cell)
        )
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(guarded, row) for row in table)
    return text.getvalue().removesuffix("\n")


def as_markdown(table: Table) -> str:
    special = r"[\\|`*<>&$~]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])|\](?=[(\[])"
    header, *rows = ([re.sub(special, r"\\\g<0>", cell) for cell in row] for row in _cells(table))
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def as_latex(table: Table) -> str:
    def escaped(match: re.Match[str]) -> str:
        sign = match[0]
        return f"\\{LATEX_NAMES[sign]}{{}}" if sign in LATEX_NAMES else f"{{{sign}}}" if sign in "[]*" else f"\\{sign}"

    special = r"[\\~^<>|&%$#_{}]|^[\[*]"  # After a row's \\, those two would be its options.
    header, *rows = (" & ".join(re.sub(special, escaped, cell) for cell in row) + r" \\" for row in _cells(table))
    columns = "l" + "r" * (len(table[0]) - 1)
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    )


WRITERS = {"text": as_text, "markdown": as_markdown, "latex": as_latex}
