"""What the cache of ended XPs holds of each, and which XPs it may hold.

A row holds what its XP used, and never whether that is stale, which is judged on every read.
"""

from typing import TYPE_CHECKING, Any

from dora_like.history.summary import Summary
from dora_like.registry import jobs
from dora_like.registry.jobs import SentBy
from dora_like.registry.states import ENDED, SUCCEEDED, State
from dora_like.registry.store import Registry
from dora_like.runtime.xp import EXTENDS, XP, Origin
from dora_like.shepherd.sheep import Sheep

if TYPE_CHECKING:
    from dora_like.versions.comparing.staleness import Versions

_CACHED = (
    "reason", "hint", "current_job_id", "log_pattern", "rank", "attempts", "last_attempt",
    "gpu_hours", "failed_gpu_hours",
)  # fmt: skip


def is_settled(registry: Registry, sheep: Sheep) -> bool:
    """Return True if nothing but a change to the XP's own files can change its row."""
    job = sheep.job
    if sheep.status not in ENDED or sheep.in_foreground or not sheep.attempts:
        return False
    if any(key == EXTENDS for key, _ in sheep.xp.delta):
        return False
    if sheep.freshness.own and sheep.freshness.own.has_sources:
        return False
    if job is None:
        return True
    if job.sent_by is SentBy.DORA or job.parents or sheep.orphans:
        return False
    if sheep.status in SUCCEEDED:
        return True
    final = jobs.read_final(registry, sheep.xp.sig)  # Without one, Slurm may have more to say.
    return bool(final and final.token.startswith(job.token) and final.state == sheep.status)


def row_of(sheep: Sheep, summary: Summary, stamp: int | None) -> list[Any]:
    xp, fields = sheep.xp, [getattr(sheep, name) for name in _CACHED]
    used = sheep.freshness.key
    return [stamp, xp.argv, xp.delta, xp.origin, sheep.status, fields, vars(summary), used]


def restored(
    registry: Registry, sig: str, row: Any, stamp: int | None, versions: "Versions"
) -> tuple[Sheep, Summary] | None:
    """Return what the row holds, unless it is damaged or the XP has changed since."""
    from dora_like.shepherd.ancestry import own_freshness

    try:
        made_at, argv, delta, origin, state, fields, totals, used = row
        if made_at != stamp:
            return None
        sheep, summary = Sheep(XP(registry.dora, sig, argv, delta)), Summary(**totals)
        vars(sheep).update(zip(_CACHED, fields, strict=True), status=State(state))
        sheep.xp.origin = Origin(*origin)
        vars(sheep)["freshness"] = own_freshness(versions, sig, used, sheep.xp)
        return sheep, summary
    except (TypeError, ValueError, AttributeError):
        return None
