"""Running an XP in this very process, as one of however many ranks its launcher started."""

import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from dora_like import distrib, env
from dora_like.backends import git
from dora_like.distrib import devices, stop
from dora_like.distrib.spec import DistribSpec, export, get_distrib_spec, launch_id
from dora_like.errors import XPError
from dora_like.registry import files, processes
from dora_like.registry.attempts import Attempt, Outcome, Report, Start, read_attempts
from dora_like.registry.store import Registry
from dora_like.registry.xp import XP
from dora_like.worker import claim
from dora_like.worker.endings import Terminated, signals_obeyed
from dora_like.worker.tee import output_copied_to
from dora_like.worker.tracebacks import one_line, show_error

_CULPRIT_WAIT = 3  # Seconds for the rank that really failed to report.
_OUTCOME_WAIT = 20  # Seconds for rank 0 to write the outcome.
_OF_ONE_ATTEMPT = (
    env.ATTEMPT.name, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK",
    "NODE_RANK", "GROUP_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_USE_AGENT_STORE",
)  # fmt: skip


def run(
    registry: Registry,
    xp: XP,
    program: Callable[[], Any],
    *,
    force: bool = False,
    commit: dict[str, Any] | None = None,
) -> Any:
    """Claim the XP, call `program`, and record how that ended. What it raises goes to the caller.

    `commit` describes the code, if that is not the checkout here.
    """
    if claim.inherited(registry, xp.sig):
        return program()
    with _environment_kept():
        spec = own_spec()
        devices.restrict(registry.dora.devices)
        if spec.rank:
            attempt = _attempt_of_rank_0(registry, xp, spec, force)
            try:
                return run_rank(registry, attempt, spec.rank, program)
            except Terminated:
                if stop.was_heeded():  # Our exit would get rank 0 killed before it has concluded.
                    _wait(lambda: Attempt.read(attempt.folder).outcome, _OUTCOME_WAIT)
                raise
        gpus = count_gpus(spec)
        start = new_start(
            registry, xp, commit, world_size=spec.world_size, gpus=gpus, launch=launch_id(),
            forced=force,
        )  # fmt: skip
        attempt = claim.take(registry, xp.sig, start)
        try:
            claim.link_latest(registry, xp.sig)
            return run_rank(registry, attempt, 0, program)
        finally:
            if os.getpid() == start.pid:
                _conclude(registry, xp.sig, attempt)


def own_spec() -> DistribSpec:
    """Ranks that are inherited from another XP's attempt are dropped: they are not ours."""
    spec = get_distrib_spec()
    if spec.world_size > 1 and env.ATTEMPT.get():
        with suppress(files.DamagedFile):
            outer = Attempt.read(env.ATTEMPT.get()).start
            new_torchrun = outer.token and "TORCHELASTIC_ERROR_FILE" in os.environ
            if outer.world_size == spec.world_size and not new_torchrun:
                for name in _OF_ONE_ATTEMPT:
                    os.environ.pop(name, None)
                export(DistribSpec())
    return get_distrib_spec()


@contextmanager
def _environment_kept() -> Iterator[None]:
    before = {name: os.environ[name] for name in _OF_ONE_ATTEMPT if name in os.environ}
    try:
        yield
    finally:
        for name in _OF_ONE_ATTEMPT:
            os.environ.pop(name, None)
        os.environ.update(before)


def count_gpus(spec: DistribSpec) -> int:
    """One a rank, where there are any. Asking torch would cost seconds."""
    listed = devices.allotted()
    has_gpus = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd")))
    return spec.world_size if (has_gpus if listed is None else listed) else 0


def new_start(registry: Registry, xp: XP, commit: dict[str, Any] | None, **fields: Any) -> Start:
    if os.environ.get("SLURM_JOB_ID"):
        from dora_like.backends.slurm import inside

        fields.update(backend="slurm", job_id=inside.job_id(), restart=inside.restart_count())
        fields.update(cluster=os.environ.get("SLURM_CLUSTER_NAME", ""))
    commit = git.describe(".", registry.dir) if commit is None else commit
    return claim.start_here(xp.argv, xp.excluded, log=new_log(xp), git=commit, **fields)


def new_log(xp: XP) -> str:
    name = f"run-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}_{{rank}}_log.out"
    return os.path.relpath(xp.submitit / name, xp.dora.dir)


def refuse_if_held(registry: Registry, sig: str, launch: str) -> None:
    """For a process that waits for the first of its launch, which srun may have let die alone."""
    for attempt in claim.unfinished(read_attempts(registry, sig)):
        if attempt.start.launch != launch and claim.is_alive(registry, attempt):
            raise claim.Busy(f"XP {sig} is held by another attempt. See `xp info --sig {sig}`.")


def _attempt_of_rank_0(registry: Registry, xp: XP, spec: DistribSpec, force: bool) -> Attempt:
    launch, timeout = launch_id(), registry.dora.elastic.rdzv_timeout
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(XPError):
            found = claim.wait_for(registry, xp.sig, launch, timeout=min(timeout, 2))
            if claim.is_alive(registry, found) is not False:
                return found
            time.sleep(0.2)  # A killed run, which torchrun gave the same id.
        if not force:
            refuse_if_held(registry, xp.sig, launch)
        if spec.source != "env":  # srun leaves the other ranks running.
            for ended in read_attempts(registry, xp.sig)[-1:]:
                if ended.start.launch == launch and ended.outcome and ended.outcome.reason:
                    raise XPError(f"XP {xp.sig} has ended already: {ended.outcome.reason}")
    raise XPError(f"rank 0 did not claim XP {xp.sig} within {timeout:g} s. See its output.")


def run_rank(registry: Registry, attempt: Attempt, rank: int, program: Callable[[], Any]) -> Any:
    """Call `program` with its output logged, and report how it ended."""
    log = registry.dir / attempt.start.log.replace("{rank}", str(rank))
    report, pid = Report(rank, processes.hostname(), "ok"), os.getpid()

    def may_save() -> bool:
        """A launcher also sends SIGTERM when another rank has failed."""
        return stop.is_listened_to() and not attempt.is_marked_failed()

    def all_have_saved() -> bool:
        """A launcher kills every rank once one has left with an error."""
        return len(attempt.reports()) == attempt.start.world_size or attempt.is_marked_failed()

    try:
        with output_copied_to(log), signals_obeyed(may_save) as asked:
            try:
                result = program()
                if not stop.was_heeded():
                    return result
            except SystemExit as leaving:
                if leaving.code not in (None, 0) or not (asked or stop.was_heeded()):
                    raise
            finally:
                report.time = time.time()
            stopped = Terminated(asked[0] if asked else None)
            if os.getpid() == pid:
                attempt.report(replace(report, result="interrupted", signal=stopped.signal))
                _wait(all_have_saved, registry.dora.elastic.rdzv_timeout)
            raise stopped
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt | Terminated):
            report.result, report.signal = "interrupted", getattr(error, "signal", "SIGINT")
        elif not isinstance(error, SystemExit):
            report.result, report.error = "error", one_line(error)
            with suppress(OSError), open(log, "a", errors="backslashreplace") as file:
                traceback.print_exception(error, file=file)  # The caller shows it.
        elif error.code not in (None, 0):
            status = f"exit status {error.code}" if isinstance(error.code, int) else one_line(error)
            report.result, report.error = "error", status
        raise
    finally:
        if os.getpid() == pid:  # A process that the program forked has no say.
            attempt.report(report)
            if report.result == "error":
                attempt.mark_failed()


def _wait(condition: Callable[[], object], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.2)


def _conclude(registry: Registry, sig: str, attempt: Attempt) -> None:
    try:
        _await_reports(attempt, registry.dora.elastic.rdzv_timeout)
    finally:
        claim.release(registry, sig, attempt, judge(attempt.reports(), attempt.start.world_size))


def _await_reports(attempt: Attempt, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    with suppress(Terminated), signals_obeyed():  # The launcher's answer to a failed rank.
        while len(reports := attempt.reports()) < attempt.start.world_size:
            if not reports or any(report.result != "ok" for report in reports):
                deadline = min(deadline, time.monotonic() + _CULPRIT_WAIT)
            if time.monotonic() > deadline:
                return
            time.sleep(0.1)


def judge(reports: Sequence[Report], world_size: int) -> Outcome:
    if [report.result for report in reports].count("ok") == world_size:
        return Outcome("completed")
    from dora_like.worker import verdict

    blamed = verdict.culprit(reports)
    signals = {report.signal for report in reports} - {""}
    silent = verdict.Evidence(world_size, reports, 1).silent
    if blamed and not (verdict.is_echo(blamed.error) and (signals or silent)):
        where = f"rank {blamed.rank} on {blamed.host}: " if world_size > 1 else ""
        return Outcome("failed", where + blamed.error, blamed.rank)
    if "SIGINT" in signals:
        return Outcome("cancelled", "interrupted with Ctrl-C")
    if silent:
        echo = f" (rank {blamed.rank}: {blamed.error})" if blamed else ""
        return Outcome("failed", f"rank {silent[0]} was killed, or never started{echo}", silent[0])
    return Outcome("cancelled", f"ended by {min(signals, default='a signal')}")


def exit_status(program: Callable[[], Any], shutdown_timeout: float) -> int:
    """Call `program` as the last thing that this process does."""
    try:
        program()
    except SystemExit as leaving:
        if not isinstance(leaving.code, int | None):
            raise
        if leaving.code:
            return leaving.code
    except Exception as error:
        show_error(error)
        return 1
    if not distrib.shutdown(shutdown_timeout):
        os._exit(0)
    return 0
