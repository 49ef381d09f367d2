"""What was measured, as Markdown tables for the terminal and for docs/performance.md."""

import re
from dataclasses import dataclass

BEGIN, END = "<!-- make bench: begin -->", "<!-- make bench: end -->"


@dataclass
class Figure:
    """One with no target is only reported."""

    work: str
    measured: str
    target: str = ""
    holds: bool | None = None


def duration(seconds):
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.3g} s"


def table(title, figures, conditions):
    verdicts = {True: "yes", False: "**no**", None: ""}
    rows = [f"| {f.work} | {f.measured} | {f.target} | {verdicts[f.holds]} |" for f in figures]
    head = ["| work | measured | target | holds |", "| --- | --- | --- | --- |"]
    return "\n".join([f"### {title}", "", *head, *rows, "", conditions])


def write_table(page, text, titles):
    """Replace the table that has this one's title. The others stay, in the order of `titles`."""
    before, _, rest = page.read_text().partition(BEGIN)
    old, end, after = rest.partition(END)
    assert end, f"{page} lacks the markers {BEGIN} and {END}"
    parts = [*re.split(r"(?m)^(?=### )", old), text]
    by_heading = {part.partition("\n")[0]: part.strip() for part in parts}
    tables = [by_heading[f"### {title}"] for title in titles if f"### {title}" in by_heading]
    page.write_text("\n\n".join([before + BEGIN, *tables, END + after]))
