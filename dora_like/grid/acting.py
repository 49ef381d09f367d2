"""What `xp grid` and `xp launch` do to their XPs: submit them, cancel them or clear them."""

from dataclasses import replace

from dora_like import console
from dora_like.conf import SubmitRules
from dora_like.console import plural
from dora_like.errors import XPError
from dora_like.grid.submission import Submission
from dora_like.shepherd.plan import Action, Verb, can_cancel


def planned(submission: Submission, rules: SubmitRules, cancel: bool, clear: bool) -> list[Action]:
    """What `carry_out` would do now."""
    if not (cancel or clear):
        return submission.plan(rules)
    submission.observe(with_dropped=False)
    actions = []
    for one, sheep in zip(submission.wanted, submission.flock, strict=True):
        if not cancel:
            verb = Verb.REPLACE if sheep.live_ids else Verb.SUBMIT
        else:
            verb = Verb.CANCEL if can_cancel(sheep) else Verb.KEEP
        reason = "its work is deleted first" if clear else sheep.status.lower()
        actions.append(Action(verb, sheep, reason, one))
    return actions + replace(submission, wanted=[]).plan(rules)


def carry_out(
    submission: Submission,
    rules: SubmitRules,
    cancel: bool,
    clear: bool,
    max_gpu_hours: float | None,
    yes: bool,
) -> None:
    limit = submission.main.dora.max_gpu_hours if max_gpu_hours is None else max_gpu_hours
    xps = [one.xp for one in submission.wanted]
    if clear and xps:
        if not cancel:  # No work is deleted for jobs that would then be refused.
            submission.check(planned(submission, rules, cancel, clear), limit, yes)
        which = f"XP {xps[0].sig}" if len(xps) == 1 else plural(len(xps), "XP")
        question = f"Delete the checkpoints and metrics of {which}, and "
        question += "cancel what is live?" if cancel else "start again?"
        if not (yes or console.confirm(question)):
            raise XPError("nothing was cleared.")
        submission.shepherd.clear(xps)
        console.say(f"Cleared {which}.")
    if cancel:
        xps += [action.sheep.xp for action in replace(submission, wanted=[]).plan(rules)]
        count = len(submission.shepherd.cancel(xps))
        if count or not clear:
            console.say(f"Cancelled {plural(count, 'XP')}." if count else "No job was live.")
        submission.observe(with_dropped=False)
    else:
        submission.apply(rules, limit, yes or clear)
