"""Work that keeps a core busy, spread over a few."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

_MOST = 4  # A login node is shared.
_function: Callable[[Any], Any] = str


def in_forks(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map`. The children inherit `function`, so only the items and the results are pickled."""
    count, forks = min(os.cpu_count() or 1, _MOST), multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(count, forks, _start, (function,))
    try:
        yield from pool.map(_call, items, chunksize=4)
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.


def _call(item: Any) -> Any:
    return _function(item)
