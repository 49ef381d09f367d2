"""Which XP a list of arguments is. The decision does no I/O; docs/identity.md explains it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from dora_like.identity.comparison import Difference, Request
from dora_like.identity.signature import delta_text, digest
from dora_like.registry.records import Record

_FORK_DIGITS = 4


@dataclass
class Candidate:
    """An XP that these arguments may mean. `was_theirs` if they have led to it before."""

    sig: str
    record: Record
    difference: Difference
    was_theirs: bool
    has_run: bool = False  # Known only where several agree.

    @property
    def is_in_doubt(self) -> bool:
        """Whether only the user can say that it is their XP, or that it is not."""
        found = self.difference
        if found.agrees or found.contradicted:
            return False
        return self.was_theirs or not (found.drifted or found.regrouped)

    def drift(self, request: Request) -> str:
        """What a choice is remembered under: those arguments, and those changes."""
        found = self.difference
        others = [found.regrouped, found.unproven, found.exchanged and found.exchange]
        changes = [sorted(found.drifted.items()), *filter(None, others)]
        return digest(json.dumps([request.arguments, *changes]))


@dataclass
class Decision:
    step: Literal["same", "drift", "keep", "accept", "twin", "fork", "new"]
    sig: str
    # The XP that was compared: the one found, or the one that a twin or a fork leaves behind.
    candidate: Candidate | None = None


def decide(
    request: Request,
    sig: str,
    candidates: Sequence[Candidate],
    *,
    on_drift: str | None,
    find_twin: Callable[[], str | None],
    is_taken: Callable[[str], bool],
) -> Decision:
    """`sig` is the hash of the delta. Of `candidates`, the grid's is first, then the newest."""
    drifted = [candidate for candidate in candidates if candidate.is_in_doubt]
    chosen = {each.record.choices.get(each.drift(request)): each for each in reversed(drifted)}
    if "keep" in chosen and on_drift in (None, "keep"):
        return Decision("keep", chosen["keep"].sig, chosen["keep"])
    agreeing = [candidate for candidate in candidates if candidate.difference.agrees]
    left = drifted[0] if drifted and "fork" not in chosen else None
    if agreeing and not any(request.arguments in each.record.arguments for each in agreeing):
        # That other arguments have registered today's config does not say that theirs is to go.
        left = left and next((c for c in drifted if request.arguments in c.record.arguments), None)
    elif agreeing:
        left = None
    best = max(agreeing, key=lambda candidate: candidate.has_run, default=None)
    if best and not left:
        return Decision("same", best.sig, best)
    if left and on_drift is None:
        return Decision("drift", left.sig, left)
    if left and on_drift in ("keep", "accept"):
        return Decision("keep" if on_drift == "keep" else "accept", left.sig, left)
    if twin := best.sig if best else find_twin():
        return Decision("twin", twin, left)
    if is_taken(sig):
        return Decision("fork", _free(request, sig, is_taken), left)
    return Decision("new", sig, left)


def longest(request: Request, sig: str) -> str:
    """A fork's digits come from its config, so that every registry gives it the same ones."""
    return sig + digest(delta_text(request.description.delta) + request.config)


def _free(request: Request, sig: str, is_taken: Callable[[str], bool]) -> str:
    digits = longest(request, sig)
    longer = (digits[:count] for count in range(len(sig), len(digits) + 1, _FORK_DIGITS))
    return next(each for each in longer if not is_taken(each))
