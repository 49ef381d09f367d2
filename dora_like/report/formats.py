"""A listing as a table, CSV or Markdown. In each of them, users' text stays text."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

from dora_like.console import cut, narrowed, plural, printable, widened
from dora_like.report.listing import Listing
from dora_like.report.means import Mean
from dora_like.report.values import Names, Size

_LONGEST_CELL = 40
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


def _caveat(mean: Mean, count: int) -> str:
    """What follows a mean that is not over all `count` XPs of its row."""
    fewer = f" (n={mean.n})" if 0 < mean.n < count else ""
    return fewer + (f", {len(mean.diverged)} diverged" if mean.diverged else "")


def _cells(column: Sequence[Any], kinds: set[type], exact: bool) -> list[str]:
    if kinds in ({int}, {str}):  # Such a column often has few values, and each is written once.
        texts = {value: cell(value) for value in set(column)}
        return list(map(texts.__getitem__, column))
    return [cell(value, exact) for value in column]


def _columns(listing: Listing) -> list[tuple[list[str], bool]]:
    """Each column's label and cells, and whether it holds numbers."""
    values = list(zip(*listing.rows, strict=True))
    columns = []
    for number, (label, column) in enumerate(zip(listing.labels, values, strict=False)):
        exact, kinds = number < listing.exact, set(map(type, column))
        cells = _cells(column, kinds, exact)
        for row, mean in enumerate(column if Mean in kinds else ()):
            cells[row] = (cells[row] + _caveat(mean, values[listing.exact - 1][row])).lstrip(", ")
        columns.append(([printable(label), *cells], kinds <= {int, float, Size, type(None)}))
    return columns


def as_table(listing: Listing, width: int | None = None) -> list[str]:
    """Columns that do not fit in `width` leave from the right."""
    padded: list[Sequence[str]] = []
    columns, used = _columns(listing), 0
    for cells, is_numeric in columns:
        cells = cells if all(map(str.isascii, cells)) else list(map(widened, cells))
        if width and max(map(len, cells)) > _LONGEST_CELL:
            cells = [cut(text, _LONGEST_CELL) for text in cells]
        size = max(map(len, cells))
        used += size + 2
        if width and padded and used - 2 > width:
            break
        padded.append([text.rjust(size) if is_numeric else text.ljust(size) for text in cells])
    lines = [narrowed("  ".join(row).rstrip()) for row in zip(*padded, strict=True)]
    if hidden := len(columns) - len(padded):
        lines.append(
            f"({plural(hidden, 'more column')}: choose with --columns, or pipe to less -S)"
        )
    return lines


def as_markdown(listing: Listing) -> list[str]:
    columns = [
        [_MARKUP.sub(r"\\\g<0>", text) for text in (label, "---:" if is_numeric else "---", *cells)]
        for (label, *cells), is_numeric in _columns(listing)
    ]
    return [f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)]


def as_csv(listing: Listing) -> str:
    """Numbers keep all their digits. A mean takes three columns."""
    rows, labels = list(listing.rows), []
    for label, value in zip(listing.labels, rows[0] if rows else listing.labels, strict=True):
        labels += [f"{label}.{part}" for part in value.json()] if type(value) is Mean else [label]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in [labels, *rows]:
        parts = (part for value in row for part in (value[:3] if type(value) is Mean else [value]))
        writer.writerow(map(_csv_cell, parts))
    return text.getvalue()


def _csv_cell(value: Any) -> str:
    text = cell(int(value) if type(value) is Size else value, exact=True)
    return f"'{text}" if isinstance(value, str | Names) and _FORMULA.match(text) else text
