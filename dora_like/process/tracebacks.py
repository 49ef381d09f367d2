"""Showing an error: ours as one message, the user's as a whole traceback."""

import os
import sys
import traceback

from dora_like import console
from dora_like.errors import XPError

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = _OURS + "demo" + os.sep


def one_line(error: BaseException) -> str:
    """As in "ValueError: bad shape"."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ".join(lines)[:1000]
    if isinstance(error, XPError):
        return text + error.advice
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def show_error(error: BaseException) -> None:
    if console.verbose:
        traceback.print_exception(error)
    if isinstance(error, XPError):
        console.say(f"{error}{error.advice}", "error: ")
    elif console.verbose:
        return
    elif _passed_through_user_code(error):
        frames = error.__traceback__
        while frames and _is_plumbing(frames.tb_frame.f_code.co_filename):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
    elif isinstance(error, OSError) and error.filename:
        console.say(f"{error.filename}: {error.strerror}.", "error: ")
    else:
        console.say(f"{one_line(error)}\nThis is a bug in xp. -v shows where.", "error: ")
    sys.stderr.flush()


def _passed_through_user_code(error: BaseException) -> bool:
    """A file that does not compile leaves no frame, and neither does a `main` that is installed."""
    paths = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    return isinstance(error, SyntaxError) or not all(map(_is_plumbing, paths))


def _is_plumbing(path: str) -> bool:
    in_stdlib = path.startswith(os.path.dirname(os.__file__)) and "-packages" not in path
    ours = path.startswith(_OURS) and not path.startswith(_DEMO)
    return ours or in_stdlib or path.startswith("<frozen ")
