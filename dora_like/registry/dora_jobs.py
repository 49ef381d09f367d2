"""The jobs that Dora sent, read from its files. Nothing here writes, or loads a pickle."""

import json
import os
import pwd
import re
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from dora_like.conf import SlurmConfig
from dora_like.registry import disk, files
from dora_like.registry.jobs import Job, SentBy
from dora_like.registry.states import State
from dora_like.registry.store import Registry

_JOB_ID = re.compile(r"[0-9]+(_[0-9]+)?")
_JOB_NAME = re.compile(rb"^#SBATCH --job-name=(\S+)$", re.MULTILINE)
_LOG_TAIL = 1 << 16
_STARTED = b"Starting with JobEnvironment"
_SUCCEEDED = b") - Job completed successfully"
# What submitit and Slurm write when a job ends badly. The first that matches wins.
_ENDINGS = (
    (rb"DUE TO TIME LIMIT|Job not requeued because: timed-out", State.TIMEOUT),
    (rb"oom[-_]kill event", State.OUT_OF_MEMORY),
    (rb"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+ \*\*\*", State.CANCELLED),
    (rb"Submitted job triggered an exception|srun: error: .*: (Exited with|Killed)", State.FAILED),
)


def read_dora_job(registry: Registry, sig: str) -> Job | None:
    """The last job that Dora sent for this XP. Ids after the first are its follow-up jobs."""
    folder, shep = registry.folder(sig), registry.dora.shep
    path, names = f"{folder}/{shep.json_job_file}", files.list_folder(folder)
    ids, slurm = _parse(files.read_bytes(path) if shep.json_job_file in names else None)
    if not ids:
        path = f"{folder}/{shep.job_file}"
        if shep.job_file not in names:
            return None
        ids = _ids_from_links(registry, sig)
        if not ids:
            raise files.DamagedFile(
                f"Dora sent a job for {sig}, but neither {shep.json_job_file} nor {shep.by_id}/ "
                f"gives its id. Once you know that it has ended, delete {path}."
            )
    status = os.stat(path)
    logs = _log_folder(registry, sig, ids[0])
    return Job(
        token="", index=None, backend="slurm", user=_user_name(status.st_uid), host="", cluster="",
        created=status.st_mtime, slurm=slurm, ids=ids, names=_names(registry, sig, logs, ids[0]),
        log=f"{logs}/{_last_started(registry, logs, ids)}_{{rank}}_log.out",
        registry=_sent_from(registry, ids[0]), sent_by=SentBy.DORA,
    )  # fmt: skip


def dora_end_state(registry: Registry, job: Job) -> State | None:
    """How a job that Slurm has forgotten ended, or None if its logs do not say."""
    tails: list[bytes] = []
    while (tail := _tail(registry.dir / job.log.replace("{rank}", str(len(tails))))) is not None:
        tails.append(tail)
    if tails and all(_SUCCEEDED in tail for tail in tails):
        return State.COMPLETED
    errors = _tail(registry.dir / job.log.replace("{rank}", "0").replace("_log.out", "_log.err"))
    text = b"\n".join([*tails, errors or b""])
    return next((state for mark, state in _ENDINGS if re.search(mark, text)), None)


def _tail(path: files.PathLike) -> bytes | None:
    """The end of a log, since the last start: a requeued job appends to it."""
    tail = disk.tail(path, _LOG_TAIL)
    return tail and tail.rpartition(_STARTED)[2]


def _parse(content: bytes | None) -> tuple[list[str], dict[str, Any]]:
    """The ids and the Slurm config, or none: a program may keep a job.json of its own."""
    try:
        record = json.loads(content or b"")
        ids = [record["job_id"], *(record.get("dependent_job_ids") or [])]
        if not all(map(_JOB_ID.fullmatch, ids)) or "array_job_ids" not in record:
            return [], {}
        return ids, _asked(record.get("slurm_config") or {})
    except (ValueError, KeyError, TypeError, AttributeError):
        return [], {}


def _asked(slurm: dict[str, Any]) -> dict[str, Any]:
    """The fields that we have too. Dora spells an unset one as null, false or empty text."""
    return {
        key: slurm[key] if slurm[key] or default else default
        for key, default in vars(SlurmConfig()).items()
        if key in slurm
    }


def _ids_from_links(registry: Registry, sig: str) -> list[str]:
    by_id = f"{registry.dir}/{registry.dora.shep.by_id}"
    try:
        links = _links_by_sig(by_id, os.stat(by_id).st_mtime_ns).get(sig, [])
        # Ids wrap around, so the newest link is not always the highest.
        dated = [(os.lstat(f"{by_id}/{name}").st_mtime_ns, len(name), name) for name in links]
    except OSError:
        return []
    return [max(dated)[-1]] if dated else []


@lru_cache(maxsize=4)
def _links_by_sig(by_id: str, _modified: int) -> dict[str, list[str]]:
    links: dict[str, list[str]] = {}
    for name in filter(_JOB_ID.fullmatch, files.list_folder(by_id)):
        links.setdefault(_link_name(f"{by_id}/{name}"), []).append(name)
    return links


def _sent_from(registry: Registry, job_id: str) -> str:
    """The registry that the job writes in, by Dora's link to the XP's folder."""
    with suppress(OSError):
        target = os.readlink(f"{registry.dir}/{registry.dora.shep.by_id}/{job_id}").rstrip("/")
        return os.path.dirname(os.path.dirname(target)) if os.path.isabs(target) else ""
    return ""


def _link_name(link: str) -> str:
    """The last part of a link's target. Dora's links are absolute, and registries get moved."""
    try:
        return os.path.basename(os.readlink(link).rstrip("/"))
    except OSError:
        return ""


def _log_folder(registry: Registry, sig: str, job_id: str) -> str:
    """Relative to the registry."""
    shep = registry.dora.shep
    if "_" in job_id:
        folder = registry.folder(sig)
        latest = _link_name(f"{folder}/{shep.latest_submitit}")
        if "_array_" in latest:
            return f"{shep.arrays}/{latest}"
        for name in files.list_folder(folder):
            script = f"{registry.dir}/{shep.arrays}/{name}/{_script_name(job_id)}"
            if "_array_" in name and os.path.exists(script):
                return f"{shep.arrays}/{name}"
    return f"{registry.dora.xps}/{sig}/{shep.submitit_folder}"


def _script_name(job_id: str) -> str:
    return f"{job_id.partition('_')[0]}_submission.sh"


def _names(registry: Registry, sig: str, logs: str, job_id: str) -> list[str]:
    """The job's name. Without its script the package is not known, so it starts with `*`."""
    if "_array_" in os.path.basename(logs):
        return [os.path.basename(logs)]
    name = _JOB_NAME.search(
        files.read_bytes(f"{registry.dir}/{logs}/{_script_name(job_id)}") or b""
    )
    if name:
        return [name[1].decode(errors="replace").strip("'")]
    return ["*_array_*" if "_" in job_id else f"*_{sig}"]


def _last_started(registry: Registry, logs: str, ids: list[str]) -> str:
    started = (i for i in ids[:0:-1] if disk.exists(f"{registry.dir}/{logs}/{i}_0_log.out"))
    return next(started, ids[0])


@cache
def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
