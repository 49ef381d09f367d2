"""history.jsonl and history.json, which show the history to other programs."""

import filecmp
import os
import re
from contextlib import ExitStack, suppress
from typing import BinaryIO

from dora_like.history.reader import History
from dora_like.history.rows import STEP
from dora_like.registry import files

_STEP = re.compile(rb'%s[^,{}"]+\}\n' % re.escape(f', "{STEP}": '.encode()))
_ONLY_A_STEP = re.compile(rb'%s[^,{}"]+\}\n' % re.escape(f'{{"{STEP}": '.encode()))


def write(history: History, with_list: bool) -> None:
    """Write the lines anew and, `with_list`, history.json too. The summary is made on the way.

    The views of a history that has lost a log may hold its only copy, so they are left alone.
    """
    outlines = history.outlines()
    if not any(one.has_rows for one in outlines) or history.missing_logs():
        return
    is_read = all(one.log.is_read for one in outlines if one.has_rows)
    paths = [history.read_view if is_read else history.pushed_view, history.path][: 1 + with_list]
    temporaries = list(map(files.temporary_name, paths))
    try:
        with ExitStack() as stack:
            _fill(history, *(stack.enter_context(open(name, "xb")) for name in temporaries))
        for temporary, path in zip(temporaries, paths, strict=True):
            # A file that keeps its time is not pulled again, and `tail -f` goes on following it.
            if not (os.path.exists(path) and filecmp.cmp(temporary, path, shallow=False)):
                os.replace(temporary, path)
    except OSError as error:
        raise files.cannot_write(paths[-1], error) from None
    finally:
        for leftover in temporaries if is_read else [*temporaries, history.read_view]:
            with suppress(OSError):
                os.unlink(leftover)


def _fill(history: History, lines: BinaryIO, listed: BinaryIO | None = None) -> None:
    separator = b"[\n"

    def show(text: bytes) -> None:
        nonlocal separator
        lines.write(text)
        if listed and text:
            bare = _ONLY_A_STEP.sub(b"{}\n", _STEP.sub(b"}\n", text))
            listed.write(separator + bare[:-1].replace(b"\n", b",\n"))
            separator = b",\n"

    history.sum_up(show)
    if listed:
        listed.write(b"[\n]\n" if separator == b"[\n" else b"\n]\n")
