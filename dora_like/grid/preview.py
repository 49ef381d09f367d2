"""`--dry_run`: the plan, with what it could cost. It submits and cancels nothing."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from dora_like import console
from dora_like.backends.protocol import DoesNotFit, Shape, Unreachable
from dora_like.conf import SlurmConfig
from dora_like.console import plural, printable
from dora_like.grid.submission import Submission, hours
from dora_like.registry.names import names_of
from dora_like.shepherd.plan import SENDS, Action, Verb, most_gpu_hours


class Preview:
    def __init__(self, submission: Submission, actions: Sequence[Action]) -> None:
        self._submission = submission
        rows = {one.xp.sig: row for row, one in enumerate(submission.wanted)}
        self.actions = sorted(actions, key=lambda a: rows.get(a.sheep.xp.sig, len(rows)))
        self._shapes: dict[int, Shape] = {}
        self._warned: set[str] = set()

    def _shape(self, slurm: SlurmConfig) -> Shape:
        """What does not fit is only a warning, since the grid may be meant for another site."""
        if id(slurm) not in self._shapes:
            try:
                self._shapes[id(slurm)] = self._submission.sender.shape(slurm)
            except (DoesNotFit, Unreachable) as error:
                from dora_like.backends.slurm.fit import guess_shape

                self._shapes[id(slurm)] = getattr(error, "shape", None) or guess_shape(slurm)
                if str(error) not in self._warned:
                    self._warned.add(str(error))
                    console.warn(str(error))
        return self._shapes[id(slurm)]

    def cost(self, action: Action) -> tuple[float, float]:
        if action.wanted is None or action.verb not in (*SENDS, Verb.HOLD):
            return 0.0, 0.0
        return most_gpu_hours(action.wanted.slurm, self._shape(action.wanted.slurm).minutes)

    def fields(self, action: Action) -> dict[str, Any]:
        """What a row's JSON gains."""
        most = self.cost(action)[1]
        return {
            "action": action.verb.value,
            "action_reason": action.reason,
            "max_gpu_hours": None if most == float("inf") else most,
        }

    def text(self) -> str:
        costs = [self.cost(action) for action in self.actions]
        names, base = names_of(action.sheep.xp.delta for action in self.actions)
        lines = [f"Base name: {printable(base)}"] if base else []
        verb_width = max((len(action.verb.value) for action in self.actions), default=0)
        name_width = min(max(map(len, names), default=0), 60)
        for action, name in zip(self.actions, names, strict=True):
            verb, name = action.verb.value.ljust(verb_width), printable(name).ljust(name_width)
            lines.append(f"{verb}  {action.sheep.xp.sig}  {name}  {printable(action.reason)}")
        counts = Counter(action.verb.value for action in self.actions)
        plan = ", ".join(f"{verb} {count:,}" for verb, count in counts.items()) or "nothing"
        once, most = (sum(cost[column] for cost in costs) for column in (0, 1))
        lines.append(f"Dry run. The plan: {plan}.")
        if once:
            lines.append(
                f"It could use {hours(once)} GPU-hours if each XP ran to its time limit, "
                f"and {hours(most)} at most, with every requeue."
            )
        return "\n".join(lines)

    def scripts(self) -> str:
        sending = [action for action in self.actions if action.verb in SENDS]
        if not sending:
            return ""
        sender, parts = self._submission.sender, []
        for batch in sender.batches(sending):
            assert batch[0].wanted
            parents = batch[0].wanted.parents
            after = f", after {', '.join(parents)}" if parents else ""
            script = sender.backend.script(sender.order(batch, self._shape(batch[0].wanted.slurm)))
            parts.append(f"----- {plural(len(batch), 'XP')}{after} -----\n{script}")
        return "\n".join(parts)
