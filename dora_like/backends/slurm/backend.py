"""Slurm, as a backend. A job is known by its name, which holds its token, since ids get reused."""

import os
import pwd
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING

from dora_like import console
from dora_like.backends.protocol import (
    ArrayTooBig,
    DoesNotFit,
    NoNodesNow,
    Order,
    QueueFull,
    Seen,
    Shape,
    Unclear,
    Unreachable,
)
from dora_like.backends.slurm import commands, parse, site
from dora_like.conf import SlurmConfig
from dora_like.errors import XPError
from dora_like.registry.attempts import Start
from dora_like.registry.jobs import TOKEN, Job, Receipt
from dora_like.registry.processes import username
from dora_like.registry.states import LIVE, State

if TYPE_CHECKING:
    from dora_like.backends.slurm.fit import Nodes
    from dora_like.backends.slurm.script import Executor

# Jobs are listed by user, because `squeue -j` fails on an id that Slurm has forgotten.
_SQUEUE = ("squeue", "--all", "--array", "--states=all", "--noheader", "--format=%i|%T|%r|%j")
_WORD = re.compile(r"[0-9a-zA-Z]{16,}")
_IDS_PER_COMMAND = 5000
_CLOCK_SLACK = 24 * 3600  # sacct reads times in the local zone, which may not be the cluster's.


class SlurmBackend:
    name = "slurm"

    @cached_property
    def _settings(self) -> dict[str, str]:
        return site.settings()

    @cached_property
    def _nodes(self) -> list["Nodes"]:
        from dora_like.backends.slurm import fit

        sinfo = ("sinfo", "--noheader", "--all", "--exact", f"--format={fit.SINFO_FORMAT}")
        return fit.read_nodes(commands.patiently(lambda: commands.ask(*sinfo)))

    def cluster(self) -> str:
        return self._settings.get("clustername", "").lower()

    def largest_array(self) -> int:
        size = self._settings.get("maxarraysize", "") if site.is_configured() else ""
        return max(int(size), 1) if size.isdecimal() else 1001

    def fit(self, slurm: SlurmConfig) -> Shape:
        from dora_like.backends.slurm import fit

        if not site.is_configured():
            problem = "Slurm is not configured on this machine. Use `--backend local` to run here."
            raise DoesNotFit(problem, fit.guess_shape(slurm))
        if slurm.additional_parameters.get("clusters"):
            return fit.guess_shape(slurm)
        partition = slurm.partition or os.environ.get("SBATCH_PARTITION")
        return fit.fit(replace(slurm, partition=partition), self._nodes)

    def script(self, order: Order) -> str:
        return _executor(order).script()

    def check(self, order: Order) -> None:
        # An unclear answer to a question changes nothing, and `submit` will ask for real.
        with _refusals_explained(), suppress(Unclear):
            commands.patiently(_executor(order).check)

    def submit(self, order: Order) -> Receipt:
        with _refusals_explained():
            receipt = commands.patiently(lambda: self._send(order))
        for _ in range(order.ticket.slurm.get("dependents", 0)):
            try:
                receipt.ids += commands.patiently(_executor(order, receipt.ids).send).ids
            except XPError as error:
                console.warn(f"job {receipt.ids[0]} lacks some of its follow-up jobs: {error}")
                break
        return receipt

    def _send(self, order: Order) -> Receipt:
        """Some Slurms refuse to wait for a parent that they have just forgotten. The child checks
        the parent's records in any case."""
        try:
            return _executor(order).send()
        except commands.Refused as error:
            if "dependency problem" not in str(error):
                raise
        known = [
            job for job, seen in zip(order.after, self.queue(order.after), strict=True) if seen
        ]
        return _executor(replace(order, after=known)).send()

    def queue(self, jobs: Sequence[Job]) -> list[list[Seen]]:
        def ask(group: list[Job]) -> str:
            whose = _user_flag({job.user for job in group})
            return commands.ask(*_SQUEUE, *whose, *_cluster_flag(group))

        return _matched(jobs, ask)

    def past(self, jobs: Sequence[Job]) -> list[list[Seen]]:
        options = ["--allusers", "--allocations", "--duplicates", "--noheader", "--parsable2"]
        options.append("--format=JobID,State,ExitCode,JobName")

        def ask(group: list[Job]) -> str:
            bases = {job_id.partition("_")[0] for job in group for job_id in job.ids}
            if all(job.ids for job in group) and len(bases) <= _IDS_PER_COMMAND:
                which = [f"--jobs={','.join(sorted(bases))}"]
            else:
                since = time.localtime(max(min(job.created for job in group) - _CLOCK_SLACK, 0))
                which = [time.strftime("--starttime=%Y-%m-%dT%H:%M:%S", since)]
                which += _user_flag({job.user or username() for job in group})
            try:
                return commands.ask("sacct", *options, *which, *_cluster_flag(group))
            except Unreachable as error:
                if "storage is disabled" in str(error) or "cannot run" in str(error):
                    return ""
                raise

        def with_exit_status(seen: Seen) -> Seen:
            status, colon, number = seen.reason.partition(":")
            if not colon:
                return seen
            how = f"signal {number}" if number != "0" else f"exit status {status}"
            return seen._replace(reason=how if seen.state is State.FAILED else "")

        return [list(map(with_exit_status, found)) for found in _matched(jobs, ask)]

    def blind_to(self, job: Job) -> str:
        if job.cluster and not job.remote and job.cluster != self.cluster():
            return f"its job is on cluster {job.cluster}, and this is {self.cluster()}"
        if job.user not in ("", username()) and os.getuid() != 0:
            private = self._settings.get("privatedata", "").lower()
            return f"this cluster hides {job.user}'s jobs" if "jobs" in private else ""
        return ""

    def cancel(self, jobs: Sequence[Job], only_pending: bool = False) -> None:
        for group in _by_cluster(jobs):
            # Follow-ups go first, or each would start as the one before it is cancelled.
            ids = [job_id for job in group for job_id in reversed(job.ids)]
            flags = [*_cluster_flag(group), *(["--state=PENDING"] if only_pending else [])]
            for first in range(0, len(ids), _IDS_PER_COMMAND):
                _scancel(*flags, *_folded(ids[first : first + _IDS_PER_COMMAND]))

    def is_running(self, start: Start) -> bool | None:
        job = Job(start.token, None, self.name, start.user, start.host, start.cluster, 0, {})
        if start.cluster and start.cluster != self.cluster():
            return None
        for name, _, seen in parse.job_rows(commands.ask(*_SQUEUE, *_user_flag({start.user}))):
            if seen.job_id == start.job_id and start.token in name:
                if seen.state not in LIVE or seen.state is State.PENDING:
                    return False
                return True if start.token else None  # An allocation outlives a run inside it.
        return None if self.blind_to(job) else False


def _executor(order: Order, after_failure_of: list[str] | None = None) -> "Executor":
    from dora_like.backends.slurm.script import Executor

    return Executor(order, after_failure_of)


@contextmanager
def _refusals_explained() -> Iterator[None]:
    try:
        yield
    except commands.Refused as error:
        said = str(error)
        if "MaxSubmit" in said or "GrpSubmit" in said or "temporarily unavailable" in said:
            raise QueueFull(said) from None
        if "Invalid job array specification" in said:
            raise ArrayTooBig(said) from None
        kind = NoNodesNow if "not available" in said else XPError
        raise kind(f"Slurm refused the job. {said}") from None


def _matched(jobs: Sequence[Job], ask: Callable[[list[Job]], str]) -> list[list[Seen]]:
    """Each job's rows, oldest job first. Of a job's requeues, the last is kept."""
    ours: dict[tuple[str, str, int | None], dict[str, Seen]] = {}
    by_id: dict[tuple[str, str], dict[str, Seen]] = {}
    for group in _by_cluster(jobs):
        remote = group[0].remote
        for name, index, seen in parse.job_rows(_lines_about(group, ask(group))):
            for token in filter(TOKEN.fullmatch, _WORD.findall(name)):  # A site may add words.
                ours.setdefault((remote, token, index), {})[seen.job_id] = seen
            by_id.setdefault((remote, seen.job_id), {})[name] = seen

    def rows(job: Job) -> list[Seen]:
        if job.token:
            found = ours.get((job.remote, job.token, job.index), {}).values()
            return sorted(found, key=lambda seen: int(seen.job_id.partition("_")[0]))
        chain = (
            seen
            for job_id in job.ids
            for name, seen in by_id.get((job.remote, job_id), {}).items()
            if any(fnmatchcase(name, pattern) for pattern in job.names)
        )
        # Once a job of Dora's succeeds, its follow-ups stay in the queue and can never start.
        return list(takewhile(lambda seen: seen.reason != "DependencyNeverSatisfied", chain))

    return [rows(job) for job in jobs]


def _lines_about(jobs: list[Job], output: str) -> str:
    """Leave out other members of arrays unparsed: `xp info` asks about one of thousands."""
    members = {str(job.index) for job in jobs}
    members.update(job_id.partition("_")[2] for job in jobs for job_id in job.ids)
    return "\n".join(
        line
        for line in output.splitlines()
        if (member := line.partition("|")[0].partition("_")[2]) in members or not member.isdecimal()
    )


def _by_cluster(jobs: Iterable[Job]) -> list[list[Job]]:
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.remote, []).append(job)
    return list(groups.values())


def _user_flag(users: set[str]) -> list[str]:
    """Slurm passes over a name that this machine does not know, and its jobs would seem gone."""
    try:
        for user in users:
            if not user.isdecimal():
                pwd.getpwnam(user)
    except KeyError:
        return []
    return [f"--user={','.join(sorted(users))}"]


def _cluster_flag(group: list[Job]) -> list[str]:
    return [f"--clusters={group[0].remote}"] if group[0].remote else []


def _folded(ids: list[str]) -> list[str]:
    """`12_3 12_4` as `12_[3,4]`, which is one request to the controller."""
    members: dict[str, list[str]] = {}
    for job_id in dict.fromkeys(ids):
        base, _, index = job_id.partition("_")
        members.setdefault(base, []).append(index)
    return [
        f"{base}_[{','.join(sorted(found, key=int))}]" if all(found) else base
        for base, found in members.items()
    ]


def _scancel(*arguments: str) -> None:
    def call() -> None:
        try:
            commands.run("scancel", *arguments)
        except Unclear as error:
            raise Unreachable(str(error)) from None  # Cancelling twice is harmless.
        except commands.Refused as error:
            if not any(words in str(error) for words in ("already complet", "Invalid job id")):
                raise

    commands.patiently(call)
