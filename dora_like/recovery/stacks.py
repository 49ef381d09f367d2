"""Where an attempt's ranks are. Anyone asks with a file, and each rank's supervisor answers."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from dora_like.registry import files
from dora_like.registry.attempts import Attempt, Finding

LOOK_EVERY = 5  # Seconds between two looks of a rank for a question.
_QUESTION = "stacks-wanted-"
_COLLECTIVES = ("/torch/distributed/distributed_c10d.py", "/torch/autograd/__init__.py")
Occasion = Literal["silence", "timeout"]
Frame = tuple[str, int, str]  # File, line and function.


@dataclass
class Stack:
    rank: int
    host: str
    question: str
    frames: list[Frame] = field(default_factory=list)  # The main thread's, innermost first.
    text: str = ""  # Of all threads. A command has none.
    collectives: int | None = None  # How many it has begun, if torch could say.

    @property
    def waits_in(self) -> str:
        return next((name for path, _, name in self.frames if path.endswith(_COLLECTIVES)), "")

    @property
    def place(self) -> str:
        """The innermost frame that is the user's own."""
        own = [frame for frame in self.frames if not _is_a_librarys(frame[0])]
        path, line, name = (own or self.frames)[0]
        return f"{name} ({os.path.basename(path)}:{line})"


def _is_a_librarys(path: str) -> bool:
    ours = os.path.dirname(os.path.dirname(__file__))
    is_ours = path.startswith(ours) and not path.startswith(f"{ours}/demo")
    return is_ours or "-packages/" in path or path.startswith(("<", os.path.dirname(os.__file__)))


def questions(names: Sequence[str]) -> set[str]:
    """Among the names in an attempt's folder."""
    return {name.removeprefix(_QUESTION) for name in names if name.startswith(_QUESTION)}


def answer(attempt: Attempt, stack: Stack) -> None:
    files.write_record(f"{attempt.folder}/stack-{stack.rank}.json", vars(stack))


def collect(attempt: Attempt, question: str = "") -> list[Stack]:
    """From each rank that still runs, and answers in time."""
    question, found = question or os.urandom(4).hex(), dict[int, Stack]()
    files.write_whole(f"{attempt.folder}/{_QUESTION}{question}", b"")
    deadline, missing = time.monotonic() + LOOK_EVERY + 3, set(range(attempt.start.world_size))
    while missing and time.monotonic() < deadline:
        time.sleep(0.25)
        names = set(files.list_folder(attempt.folder))
        for rank in (rank for rank in missing if f"stack-{rank}.json" in names):
            stack = files.read_if_sound(Stack, f"{attempt.folder}/stack-{rank}.json")
            found |= {rank: stack} if stack and question in stack.question.split() else {}
        missing = {rank for rank in missing - found.keys() if f"rank-{rank}.json" not in names}
    return [found[rank] for rank in sorted(found)]


def blame(stacks: Sequence[Stack]) -> Finding | None:
    """The rank that has begun the fewest collectives, is in none, or is alone where it is."""
    known = [stack for stack in stacks if stack.frames]
    if not known:
        return None
    places = [stack.place for stack in known]
    company = {place: places.count(place) for place in set(places)}
    # One that holds the GIL cannot give its count, and so comes first.
    late = min(known, key=lambda s: (bool(s.waits_in), s.collectives or 0, company[s.place]))
    text = f"rank {late.rank} on {late.host} is in {late.place}"
    others = [stack for stack in known if stack is not late]
    if len(waits := {stack.waits_in for stack in others}) == 1 and all(waits):
        who = f"the other {len(others)} wait" if others[1:] else "the other waits"
        text += f"; {who} in {min(waits)}"
    elif company[late.place] > 1:
        text += f", as are {company[late.place] - 1} more"
    return Finding(late.rank, text)


def write_finding(attempt: Attempt, finding: Finding, after: Occasion) -> None:
    files.write_record(f"{attempt.folder}/{after}.json", vars(finding))


def read_finding(attempt: Attempt, after: Occasion) -> Finding | None:
    return files.read_if_sound(Finding, f"{attempt.folder}/{after}.json")
