"""Which attempt wrote which rows of an XP's history, and so which code made its numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dora_like.history.summary import Summary
from dora_like.registry import disk, files
from dora_like.registry.attempts import Attempt
from dora_like.registry.history_files import CONVERTED
from dora_like.registry.store import Registry


@dataclass
class Span:
    """The rows from `first_row`, counted from 0, up to the next span."""

    first_row: int
    sig: str
    attempt: int
    git: dict[str, Any] = field(default_factory=dict)  # As in `Start`.

    @property
    def commit(self) -> str:
        commit = str(self.git.get("commit") or "")
        return f"{commit}-dirty" if commit and self.git.get("dirty") else commit


@dataclass
class _Inherited:
    spans: list[Span]


def spans(
    registry: Registry, sig: str, attempts: Sequence[Attempt], summary: Summary
) -> list[Span]:
    """Return the spans of the summed history. Rows from outside any attempt have none."""
    own = {str(one.number): one for one in attempts}
    signature, found, inherited = sig.partition("@")[0], list[Span](), None
    ends = [first for _, first in summary.writers[1:]] + [summary.rows]
    for (writer, first), end in zip(summary.writers, ends, strict=False):
        their_sig, _, number = writer.rpartition("-")
        if their_sig == signature and number in own:
            found.append(Span(first, signature, own[number].number, own[number].start.git))
            continue
        if inherited is None:
            stored = files.read_if_sound(_Inherited, registry.own_file(sig, "inherited.json"))
            inherited = stored.spans if stored else []
        if writer == CONVERTED:
            found += [
                one for one in _before_logs(signature, attempts, inherited) if one.first_row < end
            ]
        elif number.isdecimal():
            gits = (
                one.git for one in inherited if (one.sig, one.attempt) == (their_sig, int(number))
            )
            found.append(Span(first, their_sig, int(number), next(gits, {})))
    return found


def _before_logs(sig: str, attempts: Sequence[Attempt], inherited: list[Span]) -> list[Span]:
    from dora_like.registry.format1 import first_row_pushed

    found = list(inherited)
    for attempt in attempts:
        row, is_sure = first_row_pushed(attempt.folder)
        if row is not None:
            found = [span for span in found if span.first_row < row or not is_sure]
            found.append(Span(row, sig, attempt.number, attempt.start.git))
    return found


def commits(found: Sequence[Span]) -> str | None:
    """Return each in turn, as in "ab12… -> cd34…"."""
    named = [span.commit or "(no commit)" for span in found]
    distinct = [name for n, name in enumerate(named) if n == 0 or name != named[n - 1]]
    return " -> ".join(distinct) if any(span.commit for span in found) else None


def has_inherited(registry: Registry, sig: str) -> bool:
    return disk.exists(registry.own_file(sig, "inherited.json"))


def note_inherited(registry: Registry, sig: str, found: Sequence[Span]) -> None:
    files.write_record(registry.own_file(sig, "inherited.json"), {"spans": list(map(vars, found))})
