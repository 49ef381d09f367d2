"""What users are told about the identity of their XPs."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any

from dora_like.console import plural, say
from dora_like.identity.comparison import Candidate, Difference, Request
from dora_like.identity.outside import Supplier
from dora_like.identity.signature import SIGNATURE_DIGITS
from dora_like.registry import files, records
from dora_like.registry.store import Registry

Changes = Mapping[str, tuple[Any, Any]]
_SHOWN = 5
_WAYS_TO_GO_ON = (
    "  --on_drift keep    go on with the recorded values",
    "  --on_drift accept  the change is harmless: same XPs, new values",
)
_WAYS_TO_RESTART = (
    "  --on_drift accept  start the same XPs again with the new values",
    "  --on_drift keep    start them again with the recorded values",
)


def some(words: Iterable[str], most: int = _SHOWN) -> str:
    words = list(words)
    more = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def changes(drifted: Changes) -> list[str]:
    return [f"{key}: {_text(old)} -> {_text(new)}" for key, (old, new) in drifted.items()]


def values(drifted: Changes) -> str:
    return some(f"{key}={_text(old)}" for key, (old, _) in drifted.items())


def _all_changes(found: Difference) -> list[str]:
    lines = changes(found.regrouped)
    for key, line in zip(found.drifted, changes(found.drifted), strict=True):
        lines.append(line + ", from the environment" * (key in found.by_environment))
    if found.gone_program:
        lines.append(f"its program, {found.gone_program}, is gone")
    lines += [
        f"{key}: never had it, and is asked for {_text(v)}" for key, v in found.unproven.items()
    ]
    if found.exchanged and not found.regrouped:
        lines.append(f"lost {some(found.lost)}, and gained {some(found.gained)}")
    return lines


def _declarations(found: Iterable[Difference]) -> list[str]:
    """Lines to paste. A lost key is paired with the gained one that looks most like it."""
    added: dict[str, Any] = {}
    renamed: dict[str, str] = {}
    for one in found:
        added |= one.unproven
        gained = dict(one.gained) if one.exchanged and not one.regrouped else {}
        groups = dict(zip(*one.groups_exchanged, strict=False)) if gained else {}
        renamed |= groups
        for old, value in one.lost.items():
            if old.startswith(tuple(f"{group.replace('/', '.')}." for group in groups)):
                continue
            if gained and old not in renamed:
                likeness = {
                    new: (type(v) is type(value))
                    + (v == value)
                    + SequenceMatcher(None, old, new).ratio()
                    for new, v in gained.items()
                }
                renamed[old] = max(likeness, key=likeness.__getitem__)
            gained.pop(renamed.get(old, ""), None)
    # The value that is asked for would be a guess, and pasted as it is, a wrong one.
    added = {key: "OLD_VALUE" for key in added if key not in renamed.values()}
    lines = []
    for name, pairs, when in (
        ("renamed", renamed, "If keys were renamed,"),
        ("added", added, "To say what the old runs amount to, fill in and"),
    ):
        if pairs:
            as_yaml = ", ".join(f"{key}: {value}" for key, value in pairs.items())
            lines.append(f"{when} put this under `dora:` in Hydra's YAML, or in the decorator:")
            lines += [
                f"  {name}: {{{as_yaml}}}",
                f"  {name}={pairs!r}".replace("'OLD_VALUE'", "OLD_VALUE"),
            ]
    return lines


def takeover(candidates: Sequence[Candidate]) -> str:
    gone = some(dict.fromkeys(one.difference.gone_program for one in candidates))
    others = [replace(one.difference, gone_program="") for one in candidates]
    return "\n".join(
        [
            f"{gone} made {plural(len(candidates), 'XP')} with these arguments "
            f"({some(one.sig for one in candidates)}). That program is gone,",
            "and this one is not known to be the same code.",
            *(f"  {line}" for line in dict.fromkeys(c for o in others for c in _all_changes(o))),
            "Nothing was changed. Run again with one of:",
            "  --on_drift accept  it was renamed: it takes over the XPs and their results",
            "  --on_drift fork    it is another program: start new XPs beside the old ones",
        ]
    )


def added_lines(keys: Iterable[str]) -> list[str]:
    return _declarations([Difference(unproven=dict.fromkeys(keys))])


def drift(candidates: Sequence[Candidate], restarts: bool = False) -> str:
    taken = [one for one in candidates if one.difference.gone_program]
    drifted = [one for one in candidates if not one.difference.gone_program]
    return "\n".join(
        [*([takeover(taken)] if taken else []), *([_drift(drifted, restarts)] if drifted else [])]
    )


def _drift(candidates: Sequence[Candidate], restarts: bool) -> str:
    sigs_by_change: dict[str, list[str]] = {}
    for candidate in candidates:
        for change in _all_changes(candidate.difference):
            sigs_by_change.setdefault(change, []).append(candidate.sig)
    return "\n".join(
        [
            f"the config of {plural(len(candidates), 'XP')} has drifted from what was recorded:",
            *(f"  {change}  ({some(sigs)})" for change, sigs in sigs_by_change.items()),
            *_declarations(candidate.difference for candidate in candidates),
            "Nothing was changed. Put the old values back, or run again with one of:",
            *(_WAYS_TO_RESTART if restarts else _WAYS_TO_GO_ON),
            "  --on_drift fork    start new XPs beside the old ones",
        ]
    )


def job_exchange(sig: str, found: Difference) -> str:
    return (
        f"XP {sig} did not start: since it was submitted, the config has lost {some(found.lost)} "
        f"and gained {some(found.gained)}, so a key may have been renamed.\n"
        "Submit it again with --retry, which asks."
    )


def rival(sig: str, program: str) -> str:
    module = program.partition(":")[0]
    return (
        f"has a longer signature, since {sig} belongs to the program {module}. For both to use the "
        f"same XPs, set share_xps_with={module!r}"
    )


def job_drift(sig: str, drifted: Changes) -> str:
    return (
        f"XP {sig} did not start: its code has changed, and a default with it "
        f"({'; '.join(changes(drifted))}).\n"
        "Submit it again with --retry and --on_drift keep, accept or fork. If the default depends "
        "on the machine, add its key to `exclude`, or give it as an argument. With git_save on, a "
        "job does not see later edits."
    )


def fork(sig: str, left: Candidate | None, candidates: Sequence[Candidate]) -> str:
    if left:
        return f"forked from {left.sig} ({some(_all_changes(left.difference))})"
    short = sig[:SIGNATURE_DIGITS]
    for candidate in candidates:
        if candidate.sig == short:
            found = candidate.difference
            keys = some([*found.contradicted, *found.regrouped, *found.drifted])
            return f"has a longer signature, since {short} was recorded with another {keys}"
    return f"has a longer signature, since other arguments also hash to {short}"


def revision(difference: Difference, accept: bool, has_work: bool = False) -> Iterator[str]:
    if accept and (accepted := _all_changes(replace(difference, gone_program=""))):
        yield f"accepted {some(accepted)}"
    if has_work:
        keys = some(difference.by_environment)
        yield f"tables show the work so far with the {keys} that it had"
    if gained := [key for key in difference.gained if key not in difference.unproven]:
        yield f"the config has gained {some(gained)}, which is a gap in runs that did not have it"
    if difference.lost and not accept:
        yield f"the config has lost {some(difference.lost)}"
    for key, (old, new) in difference.retyped.items():
        yield f"{key} is {_text(new)} here and {_text(old)} in the record, which count as one value"


def own_values(request: Request, difference: Difference, noted: Sequence[str]) -> Iterator[str]:
    keys = [key for key in difference.machine_dependent if key not in noted]
    supplied = [key for key in keys if request.supplier_of(key) is Supplier.ENVIRONMENT]
    if supplied:
        got = (f"{key}={_text(request.description.resolved[key])}" for key in supplied)
        yield f"the environment here gives {some(got)}, which tables will show"
    if keys := [key for key in keys if key not in supplied]:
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
    """Return each note once, with the XPs that it is about."""
    sigs_by_note: dict[str, list[str]] = {}
    for sig, notes in notes_by_sig.items():
        for note in dict.fromkeys(notes):
            sigs_by_note.setdefault(note, []).append(sig)
    lines = [f"XP {some(sigs)}: {note}." for note, sigs in sigs_by_note.items()]
    if len(lines) > 4 * _SHOWN:
        lines[3 * _SHOWN :] = [f"and {len(lines) - 3 * _SHOWN:,} more notes like these."]
    return lines


def say_notes(notes_by_sig: Mapping[str, Sequence[str]]) -> None:
    for line in summary(notes_by_sig):
        say(line, "note: ")
