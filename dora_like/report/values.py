"""Values that are plain data in JSON, and that people read and filter in a form of their own."""

import re
import time
from contextlib import suppress
from datetime import datetime

_UNITS = ("B", "kB", "MB", "GB", "TB")


class Names(list[str]):
    """Tags or grids. A filter's `=` matches any one of them."""

    def __str__(self) -> str:
        return ",".join(self)


class Moment(float):
    """Seconds since 1970, shown in local time."""

    def __str__(self) -> str:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self))


class Size(int):
    """Bytes."""

    def __str__(self) -> str:
        count = float(self)
        for unit in _UNITS[:-1]:
            if count < 999.5:
                return f"{count:.3g} {unit}"
            count /= 1000
        return f"{count:,.1f} {_UNITS[-1]}"


def read_period(text: str) -> str | None:
    """A year, day or any such unit, as a `Moment` in it starts: `2026`, `2026-03-01 14:30`."""
    if re.fullmatch(r"\d{4}(-\d\d(-\d\d([ T]\d\d(:\d\d){0,2})?)?)?", text):
        with suppress(ValueError):
            return str(datetime.fromisoformat(text + "0000-01-01"[len(text) :]))[: len(text)]
    return None


def read_size(text: str) -> float | None:
    """From `500MB` or `1.5G`."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([kmgt]?)b?", text.lower())
    return float(match[1]) * 1000 ** " kmgt".index(match[2] or " ") if match else None


def short_commits(text: str) -> str:
    """Cut each hash in the text to 8 digits."""
    return re.sub("([0-9a-f]{8})[0-9a-f]+", r"\1", text)
