"""Dora's helpers for a program's own output."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn


def colorize(text: str, color: str) -> str:
    """`color` is an ANSI code, such as "31"."""
    return f"\033[{color}m{text}\033[0m"


def bold(text: str) -> str:
    return colorize(text, "1")


def red(text: str) -> str:
    return colorize(text, "31")


def simple_log(first: str, *args: Any, color: str | None = None) -> None:
    print(colorize(first, color or "1"), *args, file=sys.stderr)


def fatal(*args: Any) -> NoReturn:
    simple_log("FATAL:", *args)
    sys.exit(1)


class LogProgress:
    """Iterates, and logs the position, the speed and the last metrics `updates` times."""

    def __init__(
        self,
        logger: logging.Logger,
        iterable: Iterable[Any],
        updates: int = 5,
        min_interval: int = 1,
        time_per_it: bool = False,
        total: int | None = None,
        name: str = "LogProgress",
        level: int = logging.INFO,
    ) -> None:
        self.logger, self.iterable, self.name, self.level = logger, iterable, name, level
        self.updates, self.min_interval, self.time_per_it = updates, min_interval, time_per_it
        self.total = len(iterable) if total is None else total  # type: ignore[arg-type]
        self._metrics: dict[str, Any] = {}
        self._index = -1

    def update(self, **metrics: Any) -> bool:
        """Set the metrics to show. Returns whether this step will be logged."""
        self._metrics = metrics
        return self._is_due()

    def __len__(self) -> int:
        return self.total

    def __iter__(self) -> Iterator[Any]:
        self._items, self._index, self._began = iter(self.iterable), -1, time.perf_counter()
        return self

    def __next__(self) -> Any:
        # A step is logged once it is over, so that the line has its metrics.
        if self._is_due():
            self._log()
        item = next(self._items)
        self._index += 1
        return item

    def _is_due(self) -> bool:
        if self.updates <= 0 or self._index < 1:
            return False
        return self._index % max(self.min_interval, self.total // self.updates, 1) == 0

    def _log(self) -> None:
        seconds = max(time.perf_counter() - self._began, 1e-9) / (self._index + 1)
        if self.time_per_it:
            speed = f"{seconds:.2f} sec/it" if seconds > 1 else f"{1000 * seconds:.1f} ms/it"
        else:
            speed = f"{seconds:.1f} sec/it" if seconds > 10 else f"{1 / seconds:.2f} it/sec"
        metrics = [f"{key.capitalize()} {value}" for key, value in self._metrics.items()]
        parts = [self.name, f"{self._index}/{self.total}", speed, *metrics]
        self.logger.log(self.level, " | ".join(parts))
