"""`--dry_run`: the plan, with what it could cost. It submits and cancels nothing."""

from collections import Counter
from typing import Any

from dora_like import console
from dora_like.backends.protocol import DoesNotFit, Shape, Unreachable
from dora_like.console import narrowed, plural, printable, widened
from dora_like.errors import XPError
from dora_like.grid.view import full_names
from dora_like.identity.lookup import Drift
from dora_like.shepherd.cost import hours, most_gpu_hours, shares_of
from dora_like.shepherd.plan import CLEARS, SENDS, Action, Goal, Wanted, coming, wanted_of
from dora_like.shepherd.submit import Roster, Shepherd, check_commands


class Preview:
    def __init__(self, shepherd: Shepherd, roster: Roster, goal: Goal) -> None:
        self._shepherd, self._lookup = shepherd, roster.lookup
        seen, planned = shepherd.survey(roster, goal)
        self.flock = seen.flock
        try:
            shepherd.ask(roster, planned)
        except Drift as error:
            console.warn(str(error))
        # An XP has one line. The reason of the action that follows a clearing mentions it.
        actions = [action for action in planned if action.verb not in CLEARS]
        rows = {one.xp.sig: row for row, one in enumerate(roster.wanted)}
        self.actions = sorted(actions, key=lambda a: rows.get(a.sig, len(rows)))
        self._shapes: dict[tuple[int, object], Shape] = {}
        sent = list(map(wanted_of, coming(actions)))
        shares = [*shares_of(sent), *roster.later_shares(sent)]
        self._runs = dict.fromkeys((share.wanted.xp.sig for share in shares), 0.0)
        for share in shares:  # A search's first trial also bears those still to be proposed.
            self._runs[share.wanted.xp.sig] += share.runs
        self._unproposed = sum(share.xps for share in shares) - len(sent)
        self._warned: set[str] = set()
        try:
            check_commands(
                [a.wanted for a in actions if a.wanted and a.verb in SENDS], shepherd.code.root
            )
        except XPError as error:
            console.warn(str(error))

    def _shape(self, wanted: Wanted) -> Shape:
        """What does not fit is only a warning, since the grid may be meant for another site."""
        slurm = wanted.slurm
        if (key := (id(slurm), wanted.pack)) not in self._shapes:
            try:
                self._shapes[key] = self._shepherd.sender.shape(wanted)
            except (DoesNotFit, Unreachable) as error:
                guess = self._shepherd.sender.backend.guess(slurm)
                self._shapes[key] = getattr(error, "shape", guess)
                if str(error) not in self._warned:
                    self._warned.add(str(error))
                    console.warn(str(error))
        return self._shapes[key]

    def cost(self, action: Action) -> tuple[float, float]:
        share = self._runs.get(action.sig)
        if action.wanted is None or not share:
            return 0.0, 0.0
        once, most = most_gpu_hours(action.wanted.slurm, self._shape(action.wanted).minutes)
        return once * share, most * share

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
        names, base = full_names(self._lookup, [action.sheep.xp for action in self.actions])
        lines = [f"Base name: {printable(base)}"] if base else []
        names = [widened(printable(name)) for name in names]
        verb_width = max((len(action.verb.value) for action in self.actions), default=0)
        name_width = min(max(map(len, names), default=0), 60)
        for action, name in zip(self.actions, names, strict=True):
            verb, name = action.verb.value.ljust(verb_width), narrowed(name.ljust(name_width))
            lines.append(f"{verb}  {action.sig}  {name}  {printable(action.reason)}")
        counts = Counter(action.verb.value for action in self.actions)
        plan = ", ".join(f"{verb} {count:,}" for verb, count in counts.items()) or "nothing"
        once, most = (sum(cost[column] for cost in costs) for column in (0, 1))
        lines.append(f"Dry run. The plan: {plan}.")
        if later := self._unproposed:
            lines.append(f"Its jobs will then propose up to {plural(later, 'more trial')}.")
        if once:
            lines.append(
                f"It could use {hours(once)} GPU-hours if each XP ran to its time limit, "
                f"and {hours(most)} with every timeout and retry."
            )
        return "\n".join(lines)

    def scripts(self) -> str:
        sending = [action for action in self.actions if action.verb in SENDS]
        if not sending:
            return ""
        sender, parts = self._shepherd.sender, []
        for batch in sender.batches(sending):
            members = list(map(wanted_of, batch))
            parents = members[0].parents
            after = f", after {', '.join(parents)}" if parents else ""
            script = sender.backend.script(sender.request(members, self._shape(members[0])))
            parts.append(f"----- {plural(len(batch), 'XP')}{after} -----\n{script}")
        return "\n".join(parts)
