"""`xp info --stack`."""

from ClusterShell.RangeSet import RangeSet

from dora_like.console import printable
from dora_like.errors import XPError
from dora_like.recovery import stacks
from dora_like.registry.attempts import read_attempts
from dora_like.registry.states import State
from dora_like.registry.store import Registry
from dora_like.shepherd.sheep import Sheep


def describe_stacks(sheep: Sheep) -> str:
    """Ranks with the same stack are shown once."""
    attempts = read_attempts(Registry(sheep.xp.dora), sheep.xp.sig)
    last = attempts[-1] if attempts else None
    if sheep.status is not State.RUNNING or not last or last.outcome or not last.start.token:
        raise XPError(f"XP {sheep.xp.sig} is not running in a job, so it has no stacks.")
    found, groups = stacks.collect(last), dict[str, list[stacks.Stack]]()
    for stack in found:
        frames = (
            f'  File "{path}", line {line}, in {name}' for path, line, name in stack.frames[::-1]
        )
        text = "\n".join(map(printable, frames)) or "  No Python stack, as for any command."
        groups.setdefault(text, []).append(stack)
    parts = [f"{_heading(some)}:\n{text}" for text, some in groups.items()]
    if silent := set(range(last.start.world_size)) - {stack.rank for stack in found}:
        parts.append(f"{_ranks(silent)}: ended, or did not answer.")
    return "\n\n".join(parts)


def _heading(some: list[stacks.Stack]) -> str:
    hosts = ", ".join(dict.fromkeys(stack.host for stack in some))
    counts = sorted({stack.collectives for stack in some if stack.collectives is not None})
    begun = f", after {' or '.join(map(str, counts))} collectives" if counts else ""
    return f"{_ranks({stack.rank for stack in some})} on {printable(hosts)}{begun}"


def _ranks(ranks: set[int]) -> str:
    return f"{'Ranks' if len(ranks) > 1 else 'Rank'} {RangeSet(','.join(map(str, ranks)))}"
