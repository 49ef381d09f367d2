"""A listing as a table, CSV or Markdown. In each of them, users' text stays text."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from dora_like.console import cut, narrowed, plural, printable, widened
from dora_like.report.listing import Listing
from dora_like.report.marks import Marked, bare
from dora_like.report.means import Mean, coverage
from dora_like.report.values import Names, Size

_LONGEST_CELL = 40
_STAR, _DAGGER = "*", "†"
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# An underscore inside a word means nothing in Markdown.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def cell(value: Any, exact: bool = False) -> str:
    kind = type(value)
    if kind is float:
        return repr(value) if exact else f"{value:.0f}" if 1e4 <= value < 1e9 else f"{value:.4g}"
    if value is None:
        return ""
    if kind is Mean:
        return " ± ".join(cell(part) for part in value[:2] if part is not None)
    return printable(json.dumps(value, ensure_ascii=False) if kind in (list, dict) else value)


def _remark(value: Any) -> str:
    """Say what a mean leaves out, or that a value which looks fine is of a run that diverged."""
    if type(value) is Mean and value.n < value.size:
        return coverage(value.n, value.size, len(value.diverged))
    return "diverged" if type(value) is Marked and value.diverged else ""


def mark(value: Any, in_words: bool = False) -> str:
    """Return what follows a value's text. A sign saves a terminal's width, but needs a legend."""
    signs = {}
    if type(value) is Marked and value.unfinished:
        signs[_STAR] = "unfinished"
    if _is_stale(value):
        signs[_DAGGER] = "stale"
    in_words = in_words or (isinstance(bare(value), str) and _STAR not in signs)
    words = ", ".join(filter(None, [*(signs.values() if in_words else ()), _remark(value)]))
    return "".join(() if in_words else signs) + (f" ({words})" if words else "")


def _is_stale(value: Any) -> bool:
    return type(value) in (Marked, Mean) and bool(value.stale)


class _Column(NamedTuple):
    cells: list[str]  # The label comes first.
    marks: list[str]  # One for each cell, or none at all.
    is_numeric: bool


def _cells(column: Sequence[Any], kinds: set[type], exact: bool) -> list[str]:
    if kinds in ({int}, {str}):  # Such a column often has few values, and each is written once.
        texts = {value: cell(value) for value in set(column)}
        return list(map(texts.__getitem__, column))
    return [cell(value, exact) for value in column]


def _columns(listing: Listing, in_words: bool) -> list[_Column]:
    values = zip(*listing.rows, strict=True)
    columns = []
    for number, (label, column) in enumerate(zip(listing.labels, values, strict=False)):
        kinds, marks = set(map(type, column)), []
        if kinds & {Mean, Marked}:
            marks = ["", *(mark(value, in_words) for value in column)]
            column = tuple(map(bare, column))
            kinds = set(map(type, column))
        cells = [printable(label), *_cells(column, kinds, number < listing.exact)]
        columns.append(_Column(cells, marks, kinds <= {int, float, Size, type(None)}))
    return columns


def _with_marks(cells: list[str], marks: list[str]) -> list[str]:
    if not marks:
        return cells
    return [text + end if text else end.lstrip() for text, end in zip(cells, marks, strict=True)]


def _padded(column: _Column, cuts: bool) -> list[str]:
    """A mark is never cut, and does not push its number out of line."""
    cells, marks, is_numeric = column
    cells = cells if all(map(str.isascii, cells)) else list(map(widened, cells))
    if cuts and max(map(len, cells)) > _LONGEST_CELL:
        cells = [cut(text, _LONGEST_CELL) for text in cells]
    if is_numeric:
        size = max(map(len, cells))
        cells = [text.rjust(size) for text in cells]
    cells = _with_marks(cells, marks)
    size = max(map(len, cells))
    return [text.ljust(size) for text in cells]


def as_table(listing: Listing, width: int | None = None) -> list[str]:
    """Columns that do not fit in `width` leave from the right."""
    padded: list[Sequence[str]] = []
    columns, used = _columns(listing, in_words=False), 0
    for column in columns:
        cells = _padded(column, cuts=bool(width))
        used += len(cells[0]) + 2
        if width and padded and used - 2 > width:
            break
        padded.append(cells)
    lines = [narrowed("  ".join(row).rstrip()) for row in zip(*padded, strict=True)]
    if hidden := len(columns) - len(padded):
        lines.append(
            f"({plural(hidden, 'more column')}: choose with --columns, or pipe to less -S)"
        )
    ends = {end for column in columns[: len(padded)] for end in column.marks}
    legends = {_STAR: "from an unfinished XP", _DAGGER: "from a stale XP"}
    lines += [f"{sign} {text}" for sign, text in legends.items() if any(sign in e for e in ends)]
    return lines


def as_markdown(listing: Listing) -> list[str]:
    columns = []
    for cells, marks, is_numeric in _columns(listing, in_words=True):
        label, *texts = (_MARKUP.sub(r"\\\g<0>", text) for text in _with_marks(cells, marks))
        columns.append([label, "---:" if is_numeric else "---", *texts])
    return [f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)]


def as_csv(listing: Listing) -> str:
    """Numbers keep all their digits, and stay numbers. A mean takes three columns. Remarks and
    stale marks get columns of their own at the end, so that they move no other."""
    rows, labels = list(listing.rows), []
    for label, value in zip(listing.labels, rows[0] if rows else listing.labels, strict=True):
        labels += [f"{label}.{part}" for part in value.json()] if type(value) is Mean else [label]
    remarked = [n for n, column in enumerate(zip(*rows, strict=True)) if any(map(_remark, column))]
    stale = [any(map(_is_stale, row)) for row in rows]
    has_stale = any(stale) and listing.stale_label not in listing.labels
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    labels += [f"{listing.labels[n]}.remark" for n in remarked] + [listing.stale_label] * has_stale
    writer.writerow(map(_csv_cell, labels))
    for row, is_stale in zip(rows, stale, strict=True):
        parts = (part for one in row for part in (one[:3] if type(one) is Mean else [bare(one)]))
        remarks = [_remark(row[n]) for n in remarked] + [str(is_stale)] * has_stale
        writer.writerow([*map(_csv_cell, parts), *remarks])
    return text.getvalue()


def _csv_cell(value: Any) -> str:
    text = cell(int(value) if type(value) is Size else value, exact=True)
    return f"'{text}" if isinstance(value, str | Names) and _FORMULA.match(text) else text
