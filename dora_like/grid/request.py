"""What `xp grid` or `xp launch` is asked: to submit or cancel, perhaps after a clearing."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from dora_like import console
from dora_like.conf import SubmitRules
from dora_like.console import plural
from dora_like.grid.submission import Submission
from dora_like.identity import messages
from dora_like.runtime.xp import XP
from dora_like.search.jobs import halt
from dora_like.shepherd import restart
from dora_like.shepherd.cancel import cancel
from dora_like.shepherd.plan import Action, Verb, can_cancel
from dora_like.shepherd.restart import kept_from_clear, restart_of


@dataclass
class Request:
    submission: Submission
    rules: SubmitRules
    args: Any  # The flags that both commands have.

    def __post_init__(self) -> None:
        self._restart = restart_of(self.args)
        if self.args.yes or self.args.cancel:
            self.submission.may_end.update(self.submission.dropped)

    @cached_property
    def _kept(self) -> dict[str, str]:
        """Why `--clear` skips each XP that it does."""
        submission = self.submission
        if self._restart != "deleted":
            return {}
        sigs = [one.xp.sig for one in submission.wanted]
        return kept_from_clear(submission.registry, sigs, submission.name)

    @property
    def only_submits(self) -> bool:
        return not (self.args.cancel or self._restart)

    def plan(self) -> list[Action]:
        """What `carry_out` would do now."""
        submission = self.submission
        if self.only_submits:
            return submission.plan(self.rules)
        dropped, usual = self._plan_for_dropped(), {}
        if self._kept and not self.args.cancel:
            usual = {action.sheep.xp.sig: action for action in submission.plan(self.rules)}
        submission.observe(with_dropped=False)
        actions = []
        for one, sheep in zip(submission.wanted, submission.flock, strict=True):
            if self.args.cancel:
                verb = Verb.CANCEL if can_cancel(sheep) else Verb.KEEP
            else:
                verb = Verb.REPLACE if sheep.live_ids else Verb.SUBMIT
            reason = f"its work is {self._restart} first" if self._restart else sheep.status.lower()
            action = Action(verb, sheep, reason, one, restarts=bool(self._restart))
            if why := self._kept.get(one.xp.sig):
                action = usual.get(one.xp.sig, action)
                action.reason, action.restarts = f"it is not cleared: {why}", False
            actions.append(action)
        return actions + dropped

    def carry_out(self) -> None:
        if self._restart and self.submission.wanted:
            self._clear()
        if self.args.cancel:
            self._cancel()
        else:
            self.submission.submit(self.rules, None if self._restart else self._max_gpu_hours)

    @property
    def _max_gpu_hours(self) -> float | None:
        if self.args.yes:
            return None
        typed: float | None = self.args.max_gpu_hours
        return self.submission.main.dora.max_gpu_hours if typed is None else typed

    def _clear(self) -> None:
        submission, deletes = self.submission, self._restart == "deleted"
        registry, actions = submission.registry, self.plan()
        if not self.args.cancel:  # No work is deleted for jobs that would then be refused.
            submission.check(actions, self._max_gpu_hours)
        notes = {sig: [f"not cleared, since {why}"] for sig, why in self._kept.items()}
        for message in messages.summary(notes):
            console.say(message)
        flock = [action.sheep for action in actions if action.restarts]
        if not flock:
            return
        if deletes and not self.args.yes:
            then = "cancel what is live" if self.args.cancel else "start again"
            restart.confirm_clear(registry, flock, then, submission.name)
        elif not (self.args.yes or self.args.cancel):
            restart.confirm_rerun(registry, flock, submission.name)
        xps = [xp for xp in self._halted() if xp.sig not in self._kept]
        submission.shepherd.clear(xps, keep=not deletes)
        if deletes:
            console.say(f"Cleared {restart.named(flock)}.")

    def _cancel(self) -> None:
        dropped = [action.sheep.xp for action in self._plan_for_dropped()]
        result = cancel(self.submission.registry, self._halted() + dropped)
        result.check()
        if result.ended:
            console.say(f"Cancelled {plural(len(result.ended), 'XP')}.")
        elif not self._restart:
            console.say("No job was live.")
        self.submission.observe(with_dropped=False)

    def _plan_for_dropped(self) -> list[Action]:
        return replace(self.submission, wanted=[], record=None).plan(self.rules)

    def _halted(self) -> list[XP]:
        """The XPs to cancel, once no search can add to them."""
        submission = self.submission
        if submission.is_whole:
            halt(submission.registry, submission.name)
            submission.catch_up()
        return [one.xp for one in submission.wanted]
