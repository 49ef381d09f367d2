"""The filters of `--where`. A filter is parsed, and never evaluated."""

import json
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

from dora_like.errors import UsageError, XPError, did_you_mean
from dora_like.registry import files
from dora_like.registry.states import State
from dora_like.report.entries import Entry
from dora_like.report.keys import LABELS, TIMES, Key, Keys, column_of
from dora_like.report.rows import is_number
from dora_like.report.values import Moment, Names, Size, read_period, read_size

_NEEDED = {"disk": "a size such as 2GB"} | dict.fromkeys(TIMES, "a date such as 2026-03-01")
_FILTER = re.compile(r"\s*([^<>=!~]*[^<>=!~\s])\s*(<=|>=|!=|==|=|<|>|~)\s*(.*?)\s*", re.DOTALL)
_COMMIT = re.compile("[0-9a-f]{4,64}")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def sign_of(text: str) -> str | None:
    """None if the text is not a key, a sign and a value."""
    match = _FILTER.fullmatch(text)
    return match[2] if match else None


def parse_filter(text: str) -> tuple[str, Callable[[Any], bool]]:
    """The key, and the test of its value."""
    match = _FILTER.fullmatch(text)
    if not match:
        raise UsageError(
            f"cannot read the filter {text!r}. Write KEY, one of = != < <= > >= ~, and a value, "
            "in quotes for the shell: --where 'lr<1e-3'."
        )
    word, sign, wanted = match.groups()
    if sign == "=" and wanted[:1] in ("<", ">") and _number(wanted[1:]) is not None:
        raise UsageError(f"in the filter {text!r}, write {wanted[0]}= and not ={wanted[0]}.")
    if sign in _ORDERS:
        return word, _order_test(text, word.removeprefix("xp."), sign, wanted)
    if sign == "~":
        return word, lambda value: value is not None and wanted.lower() in str(value).lower()
    choices = [choice.strip().strip("'\"") for choice in wanted.split(",")]
    if word == "state":
        choices = [choice.upper() for choice in choices]
        for choice in set(choices).difference(State.__members__):
            advice = did_you_mean(choice, State.__members__) or f" There are {', '.join(State)}."
            raise UsageError(f"there is no state {choice}.{advice}")
    if word in ("commit", "xp.commit") and all(map(_COMMIT.fullmatch, choices)):
        return word, lambda value: _is_commit(value, choices) != (sign == "!=")
    choices.append(wanted)
    return word, lambda value: any(_equals(value, choice) for choice in choices) != (sign == "!=")


def _order_test(text: str, name: str, sign: str, wanted: str) -> Callable[[Any], bool]:
    holds, limit = _ORDERS[sign], _number(wanted)
    period = read_period(wanted) if name in TIMES else None
    if name == "disk" and limit is None:
        limit = read_size(wanted)
    if limit is None and period is None:
        needed = _NEEDED.get(name, "a number")
        raise UsageError(f"in the filter {text!r}, {sign} needs {needed}. Give one --where each.")

    def test(value: Any) -> bool:
        if period and type(value) is Moment:  # A day counts whole, as it does for `=`.
            return bool(holds(str(value)[: len(period)], period))
        return limit is not None and is_number(value) and holds(value, limit)

    return test


def _is_commit(value: Any, starts: list[str]) -> bool:
    """Whether that one commit, unchanged, made all the numbers."""
    return bool(_COMMIT.fullmatch(str(value))) and str(value).startswith(tuple(starts))


def _number(text: str) -> float | None:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return None


def _equals(value: Any, text: str) -> bool:
    if isinstance(value, str):
        return value == text
    if isinstance(value, Names):
        return text in value or not (text or value)
    if isinstance(value, Moment) and (period := read_period(text)):
        return str(value).startswith(period)
    if is_number(value):
        return bool(value == _number(text))
    spellings = (str(value), json.dumps(value), json.dumps(value).replace('"', ""))
    return text.lower().replace(" ", "") in [one.lower().replace(" ", "") for one in spellings]


def filtered(entries: Sequence[Entry], keys: Keys, filters: Iterable[str]) -> list[Entry]:
    kept = list(entries)
    for text in filters:
        word, test = parse_filter(text)
        if entries:
            key = keys.find(word)
            problem = entries[0].catalog.problem
            if problem and key.kind == "field" and key.name in LABELS:
                raise files.DamagedFile(problem)
            kept = list(compress(kept, map(test, column_of(key, kept))))
            if not kept and sign_of(text) in _ORDERS and _is_never_a_number(key, entries):
                raise XPError(f"{word} is not a number in any XP here. Filter it with =, != or ~.")
    return kept


def _is_never_a_number(key: Key, entries: Sequence[Entry]) -> bool:
    """A key that has only gaps may get its numbers later."""
    kinds = set(map(type, column_of(key, entries))) - {type(None)}
    return bool(kinds) and kinds.isdisjoint({int, float, Moment, Size})
