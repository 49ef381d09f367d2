"""The errors that reach users as one message, with no traceback."""

from collections.abc import Iterable


class XPError(Exception):
    """Something that the user can act on. The message says what happened and what to do."""

    exit_code = 1
    advice = ""  # Shown after a message whose text must stay as it is.


class UsageError(XPError):
    """A command line that makes no sense."""

    exit_code = 2


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, with a leading space, or nothing."""
    import difflib

    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
