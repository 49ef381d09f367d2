"""What an attempt has done to the work that it found, and what follows for its XP.

An evaluation's writes over the training's files are undone. A run with new excluded arguments that
trains nothing, such as one with `test_only=true`, does not complete an unfinished XP.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from dora_like import console
from dora_like.attempt import training_signs
from dora_like.registry import changes, files, jobs, records, spares, working
from dora_like.registry.attempts import Attempt, Outcome, have_completed, read_attempts
from dora_like.registry.store import Registry
from dora_like.runtime.xp import COMMAND

_TRAINED_NOTHING = "it had other excluded arguments than the training, and trained nothing"


def note_work(registry: Registry, attempt: Attempt, earlier: Sequence[Attempt]) -> None:
    """Record the work that an attempt finds, once it has the claim."""
    sig, start = attempt.sig, attempt.start
    if earlier and (left := changes.read_found(registry.folder(sig))):
        _put_back(registry, earlier[-1], left)  # That attempt was killed, or is being overridden.
        changes.forget_found(registry, sig)
    may_only_look = _has_new_arguments(attempt, earlier)
    if start.token and not may_only_look:
        return
    now = changes.stamps(registry, sig)
    found = changes.Found(attempt.number, {} if start.evaluates else now)
    # Beside a forced attempt the training may be going on, and its writes must stay.
    if (start.evaluates or may_only_look) and not start.forced:
        theirs = changes.of_the_training(registry, sig, attempt.folder, now)
        found.trainings = list(theirs)
        if start.evaluates:
            sizes = {name: size for name, (size, _) in theirs.items()}
            found.stamps, found.modes = theirs, spares.modes_to_restore(registry, sig, sizes)
    if not (found.stamps or any(changes.is_history(registry, name) for name in now)):
        return
    changes.write_found(registry, sig, found)
    if start.evaluates:
        record = records.read_record(registry, sig)
        is_a_command = bool(record and COMMAND in dict(record.delta))
        spares.keep(registry, sig, found.trainings, found.modes, is_guarded=not is_a_command)


def settle(registry: Registry, attempt: Attempt, outcome: Outcome) -> None:
    """Tidy an attempt's working folder, and add to its outcome what became of earlier work."""
    working.leave(registry.folder(attempt.sig), attempt.number, attempt.start.forced)
    if attempt.start.token and attempt.number == 1:
        return
    with suppress(files.DamagedFile, files.CannotWrite):
        found = changes.read_found(registry.folder(attempt.sig))
        if found is None or found.attempt != attempt.number:
            return
        if attempt.start.evaluates:
            _settle_evaluation(registry, attempt, outcome, found)
        else:
            _settle_training(registry, attempt, outcome, found)
        changes.forget_found(registry, attempt.sig)


def _put_back(registry: Registry, attempt: Attempt, found: changes.Found) -> list[str]:
    aside = f"{attempt.folder}/written"
    try:
        return spares.put_back(registry, attempt.sig, found.trainings, found.modes, aside)
    except OSError as error:
        raise files.cannot_write(registry.folder(attempt.sig), error) from None


def _settle_evaluation(
    registry: Registry, attempt: Attempt, outcome: Outcome, found: changes.Found
) -> None:
    at_risk = found.stamps.keys() - _put_back(registry, attempt, found)
    lost = [name for name in changes.changed_since(registry, attempt.sig, found) if name in at_risk]
    outcome.changed = next(iter(lost), "")
    if not attempt.start.forced:
        changes.note_made_by_evaluations(registry, attempt.sig, found)
    if not outcome.is_success:
        training_signs.withdraw_rows(registry, attempt)


def _settle_training(
    registry: Registry, attempt: Attempt, outcome: Outcome, found: changes.Found
) -> None:
    sig, start = attempt.sig, attempt.start
    changed = changes.changed_since(registry, sig, found)
    earlier = [one for one in read_attempts(registry, sig) if one.number < attempt.number]
    is_done = outcome.end == "completed"
    if not start.token:
        outcome.changed = next(iter(changed), "")
    if not _has_new_arguments(attempt, earlier):
        return
    if training_signs.has_trained(registry, attempt, found, changed):
        job = None if start.token or not is_done else jobs.read_job(registry, sig)
        if job and not have_completed(earlier, None):
            why = "its job had other excluded arguments, so the XP is not COMPLETED yet"
            console.say(f"XP {sig}: {why}. `--retry` takes it on from here.", "note: ")
        return
    was_done = next(one for one in reversed(earlier) if not one.start.evaluates).completes(None)
    if start.is_training and not (was_done and is_done):
        return
    _take_for_an_evaluation(registry, attempt, found, is_done)
    if was_done and is_done and start.token:
        outcome.trained_nothing = True
    else:
        attempt.amend(replace(start, evaluates=True))
        outcome.changed = ""
        if is_done and start.token:
            outcome.end, outcome.reason = "failed", _TRAINED_NOTHING
        elif is_done and not was_done:
            advice = "If that was all that was left to do, add --replace_done"
            console.say(f"this run does not complete XP {sig}: {_TRAINED_NOTHING}. {advice}.")


def _take_for_an_evaluation(
    registry: Registry, attempt: Attempt, found: changes.Found, is_done: bool
) -> None:
    """Give the rows and files of a run that trained nothing the standing of an evaluation's."""
    if not attempt.start.forced:
        changes.note_made_by_evaluations(registry, attempt.sig, found)
    training_signs.mark_as_an_evaluation(registry, attempt)
    if not is_done:
        training_signs.withdraw_rows(registry, attempt)


def _has_new_arguments(attempt: Attempt, earlier: Sequence[Attempt]) -> bool:
    """Return True if the XP was trained before, and never with these excluded arguments."""
    known = [one.start.excluded for one in earlier if one.has_trained]
    return bool(known) and attempt.start.excluded not in known
