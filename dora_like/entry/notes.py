"""What users are told about the identity of their XPs."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dora_like.console import plural
from dora_like.registry import files, records
from dora_like.registry.identity import Candidate, Difference
from dora_like.registry.signature import SIGNATURE_DIGITS
from dora_like.registry.store import Registry

Changes = Mapping[str, tuple[Any, Any]]
_SHOWN = 5


def some(words: Iterable[str]) -> str:
    words = list(words)
    more = f" and {len(words) - _SHOWN:,} more" if len(words) > _SHOWN else ""
    return ", ".join(words[:_SHOWN]) + more


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def changes(drifted: Changes) -> list[str]:
    return [f"{key}: {_text(old)} -> {_text(new)}" for key, (old, new) in drifted.items()]


def values(drifted: Changes) -> str:
    return some(f"{key}={_text(old)}" for key, (old, _) in drifted.items())


def drift(candidates: Sequence[Candidate]) -> str:
    sigs_by_change: dict[str, list[str]] = {}
    for candidate in candidates:
        for change in changes(candidate.difference.drifted):
            sigs_by_change.setdefault(change, []).append(candidate.sig)
    return "\n".join(
        [
            f"the config of {plural(len(candidates), 'XP')} has drifted from what was recorded:",
            *(f"  {change}  ({some(sigs)})" for change, sigs in sigs_by_change.items()),
            "Nothing was changed. Put the old values back, or run again with one of:",
            "  --on_drift keep    go on with the recorded values",
            "  --on_drift accept  the change is harmless: same XPs, new values",
            "  --on_drift fork    start new XPs beside the old ones",
        ]
    )


def job_drift(sig: str, drifted: Changes) -> str:
    return (
        f"XP {sig} did not start: its code has changed, and a default with it "
        f"({'; '.join(changes(drifted))}).\n"
        "Submit it again with --retry and --on_drift keep, accept or fork. If the default depends "
        "on the machine, add its key to `exclude`, or give it as an argument. With git_save, a "
        "job does not see later edits."
    )


def fork(sig: str, left: Candidate | None, candidates: Sequence[Candidate]) -> str:
    if left:
        return f"forked from {left.sig} ({some(changes(left.difference.drifted))})"
    short = sig[:SIGNATURE_DIGITS]
    for candidate in candidates:
        if candidate.sig == short:
            keys = some([*candidate.difference.contradicted, *candidate.difference.drifted])
            return f"has a longer signature, since {short} was recorded with another {keys}"
    return f"has a longer signature, since other arguments also hash to {short}"


def revision(difference: Difference, noted: Sequence[str], accept: bool) -> Iterator[str]:
    if accept:
        yield f"accepted {some(changes(difference.drifted))}"
    if difference.added:
        yield f"the config has gained {some(difference.added)}, now recorded"
    if difference.removed:
        yield f"the config has lost {some(difference.removed)}, now recorded"
    if keys := [key for key in difference.machine_dependent if key not in noted]:
        yield (
            f"the default of {some(keys)} differs here though the code is the same, so it counts "
            "as machine-dependent: each process keeps its own value"
        )


def damage(registry: Registry, sig: str, error: files.DamagedFile) -> str:
    if isinstance(error, files.NewerFormat):
        return str(error)
    return (
        f"{error} So the config of XP {sig} cannot be checked. Restore the file; or, if no default "
        f"has changed since it ran, delete {' and '.join(records.IDENTITY_FILES)} in "
        f"{registry.own_file(sig, '')} to record it afresh."
    )


def summary(notes_by_sig: Mapping[str, Sequence[str]]) -> list[str]:
    """Each note once, with the XPs that it is about."""
    sigs_by_note: dict[str, list[str]] = {}
    for sig, notes in notes_by_sig.items():
        for note in dict.fromkeys(notes):
            sigs_by_note.setdefault(note, []).append(sig)
    lines = [f"XP {some(sigs)}: {note}." for note, sigs in sigs_by_note.items()]
    if len(lines) > 4 * _SHOWN:
        lines[3 * _SHOWN :] = [f"and {len(lines) - 3 * _SHOWN:,} more notes like these."]
    return lines
