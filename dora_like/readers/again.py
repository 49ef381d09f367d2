"""Reading a program's files again, once its setting `metrics` has been corrected."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from dora_like import console
from dora_like.conf import check_metrics
from dora_like.history import log, provenance, writer
from dora_like.history.reader import History
from dora_like.readers import sources, state
from dora_like.readers.copier import Copier
from dora_like.readers.formats import Reading
from dora_like.readers.sources import Source
from dora_like.registry import disk, files, jobs
from dora_like.registry.attempts import Attempt, read_attempts
from dora_like.registry.history_files import OUTSIDE, writer_of
from dora_like.registry.store import Registry


def update_ended(registry: Registry, settings: dict[str, str]) -> None:
    """Bring XPs that have ended in line with the setting `metrics` that each has now."""

    def differs(sig: str) -> bool:
        with suppress(files.DamagedFile):
            return _differs(registry, sig, settings[sig])
        return False

    sigs = [
        sig
        for sig, is_due in zip(settings, files.overlapped(differs, settings), strict=True)
        if is_due
    ]
    changed = 0
    for sig in sigs:
        own = Registry(replace(registry.dora, metrics=settings[sig]))
        with registry.lock():
            attempts = read_attempts(registry, sig)
            if attempts and attempts[-1].outcome and differs(sig):
                changed += _read_again(own, attempts)
    if changed:
        console.say(
            f"Read the metrics of {console.plural(changed, 'XP')} again, as metrics= has changed."
        )


def update_before(registry: Registry, attempt: Attempt) -> None:
    """Do the same for the attempts before one that has just begun."""
    if _differs(registry, attempt.sig, registry.dora.metrics or "", attempt.number):
        _read_again(registry, read_attempts(registry, attempt.sig)[: attempt.number - 1])


def _differs(registry: Registry, sig: str, setting: str, before: float = float("inf")) -> bool:
    history = state.history_of(registry, sig)
    if "setting" in (noted := state.noted(history)):
        return bool(noted["setting"] != setting) and not state.has_pushes(history)
    if state.has_pushes(history):
        return False
    return not history.summary().rows or _in_the_ticket(registry, sig, before, setting) != setting


def _in_the_ticket(registry: Registry, sig: str, before: float, default: str) -> str | None:
    """Return the setting of an XP whose logs do not say it, if its last job does."""
    tokens = [one.start.token for one in read_attempts(registry, sig) if one.number < before]
    with suppress(files.DamagedFile, IndexError):
        if tokens[-1] and (ticket := jobs.read_ticket(registry, tokens[-1])):
            return ticket.dora_config().metrics
    return default


def _read_again(registry: Registry, attempts: Sequence[Attempt]) -> bool:
    """Return False if the setting gives no number, or an output is gone. The old values stay."""
    history, setting = state.history_of(registry, attempts[-1].sig), registry.dora.metrics
    shares = _shares(registry, attempts)
    found, is_a_pattern = [one for _, some in shares for one in some], bool(check_metrics(setting))
    lost = [one.key for one in found if is_a_pattern and not disk.refresh(one.path)]
    has_numbers = not lost and any(map(_has_a_number, found))
    if has_numbers and not _only_adds_files(history, setting, shares):
        first = writer.LogWriter.begin(history, OUTSIDE, is_read=True)
        # The output of an XP that this one extends is not read again, so its rows must stay.
        own = (OUTSIDE, *(writer_of(one.folder) for one in attempts))
        keeps = is_a_pattern and provenance.has_inherited(registry, attempts[0].sig)
        read = (one for one in history.opened_logs()[:-1] if one.name.is_read)
        old = [one for one in read if one.name.writer in own or not keeps]
        anew = state.as_note(state.ReadSoFar(is_anew=True))
        unknown = log.Note({"setting": "", "problems": []}, lasts=True)
        first.append([*(log.Drop(one.start, one.end) for one in old), anew, unknown])
    for attempt, some in shares if has_numbers else ():
        Copier(registry, attempt, some).look(ended=True, completed=bool(attempt.completes(None)))
    problems = state.problems(history)
    if not has_numbers:
        why = f"{lost[0]} is gone" if lost else "it gave no number"
        problems.append(f"metrics={setting!r}: {why}, so the earlier values stay.")
        console.warn(f"XP {attempts[-1].sig}: {problems[-1]}")
    # The setting is noted last, so that the next command redoes the work of a killed one.
    last = [name for name in history.logs()[-1:] if name.is_read and name.number]
    ending = (
        writer.LogWriter(history, last[0])
        if last
        else writer.LogWriter.begin(history, OUTSIDE, True)
    )
    ending.append([log.Note({"setting": setting, "problems": problems}, lasts=True)])
    writer.finish(history, ending.log.name.writer)
    return has_numbers


def _shares(registry: Registry, attempts: Sequence[Attempt]) -> list[tuple[Attempt, list[Source]]]:
    """Give each file to the attempt that wrote to it last."""
    owners: dict[str, tuple[int, Source]] = {}
    if check_metrics(registry.dora.metrics):
        for number, attempt in enumerate(attempts):
            outputs = sources.find(registry, attempt) if attempt.start.log else []
            owners |= {one.key: (number, one) for one in outputs}
    else:
        starts = [one.start.started for one in attempts]
        for source in sources.find(registry, attempts[-1]):
            written = disk.modified(source.path)
            owners[source.key] = max(sum(start <= written for start in starts) - 1, 0), source
    numbers = sorted({number for number, _ in owners.values()})
    return [(attempts[n], [one for owner, one in owners.values() if owner == n]) for n in numbers]


def _only_adds_files(
    history: History, setting: str | None, shares: list[tuple[Attempt, list[Source]]]
) -> bool:
    """A file that was read as it grew is not read again, since only then were its restarts seen."""
    before = state.noted(history).get("setting")
    if not before or check_metrics(before) or check_metrics(setting):
        return False
    return state.load(history)[0].cursors.keys() <= {one.key for _, some in shares for one in some}


def _has_a_number(source: Source) -> bool:
    with suppress(OSError), open(disk.open_fresh(source.path), "rb") as file:
        points = source.format(Reading(file, [], lambda _: None, True, True, True))
        return any(point.values for point in points)
    return False
