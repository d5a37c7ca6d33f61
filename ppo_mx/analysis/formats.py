"""Writing a frame as text, CSV, Markdown or LaTeX. Text in a cell, such as a user's label, stays text in each."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

# What a terminal would obey, or XML forbids.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
FORMULA_START = re.compile(r"\s*[=+@-]|[\t\r]")
NEGATIVE_NUMBER = re.compile(r"-[\d.e-]+")
MARKDOWN_SIGNS = re.compile(r"[\\|`*<>&$~]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])|\](?=[(\[])")
LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
} | {sign: "\\" + sign for sign in "&%$#_{}"}


def printable(value: Any) -> str:
    """Return a value as one line of text, with spaces in place of control characters."""
    return CONTROL_CHARACTERS.sub(" ", str(value))


def as_text(frame: pd.DataFrame) -> str:
    """Return a table for the terminal, with its columns aligned on the left."""
    cells = _escaped_cells(frame, printable)
    padded = [cells[column].str.ljust(cells[column].str.len().max()) for column in cells]
    return "\n".join("   ".join(row).rstrip() for row in zip(*padded, strict=True))


def as_csv(frame: pd.DataFrame) -> str:
    """Return a table as CSV, with numbers at full precision."""
    # As objects, since a column of whole numbers with gaps would otherwise become floats.
    escape = np.vectorize(_escape_formula, otypes=[object])
    guarded = pd.DataFrame(escape(frame.to_numpy(object)), columns=frame.columns, dtype=object)
    return guarded.to_csv(index=False, lineterminator="\n").removesuffix("\n")


def as_markdown(frame: pd.DataFrame) -> str:
    """Return a table as GitHub's Markdown."""
    header, *rows = _escaped_cells(frame, _escape_markdown).agg(" | ".join, axis="columns")
    lines = [f"| {header} |", "|---" * len(frame.columns) + "|"]
    lines += [f"| {row} |" for row in rows]
    return "\n".join(lines)


def as_latex(frame: pd.DataFrame) -> str:
    """Return a table as a `tabular` with the rules of the booktabs package."""
    header, *rows = _escaped_cells(frame, _escape_latex).agg(" & ".join, axis="columns")
    alignment = "l" + "r" * (len(frame.columns) - 1)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", rf"{header} \\", r"\midrule"]
    lines += [rf"{row} \\" for row in rows]
    lines += [r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines)


def as_latex_note(text: str) -> str:
    """Return a paragraph in small type, to stand under a table."""
    return rf"\par\smallskip{{\footnotesize\raggedright\noindent {_escape_latex(text)}\par}}\smallskip"


WRITERS = {"text": as_text, "markdown": as_markdown}


def _escaped_cells(frame: pd.DataFrame, escape: Callable[[Any], str]) -> pd.DataFrame:
    """Return the cells as text, with the header as the first row."""
    rows = [list(frame.columns), *frame.itertuples(index=False)]
    return pd.DataFrame(rows, dtype=object).map(escape)


def _escape_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and FORMULA_START.match(cell) and not NEGATIVE_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def _escape_markdown(cell: Any) -> str:
    return MARKDOWN_SIGNS.sub(r"\\\g<0>", printable(cell))


def _escape_latex(cell: Any) -> str:
    text = printable(cell).translate(str.maketrans(LATEX_ESCAPES))
    text = re.sub(r"-(?=-)", "-{}", text)  # Two hyphens would become a dash.
    # After a rule or the \\ that ends a row, a bracket or a star would be read as its option.
    return re.sub(r"^\s*([\[*])", r"{\1}", text)
