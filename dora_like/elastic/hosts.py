"""The host plan: which hosts run how many workers, on which devices. Every launcher reads it."""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from dora_like.errors import UsageError, did_you_mean

# A name never starts with `-`, so that ssh cannot take it for an option.
_NAMES = r"(?P<names>\w(?:[\w.-]|\[[\d,/-]+\])*)"
_ENTRY = re.compile(
    _NAMES
    + r"(?:(?:\s*:\s*|\s+slots\s*=\s*|\s+)(?P<slots>\d{1,5}))?(?:\s+max[_-]slots\s*=\s*\d+)?",
    re.ASCII | re.IGNORECASE,
)
_FILTER = re.compile(_NAMES + r"(?::(?P<devices>\d{1,5}(?:,\d{1,5})*))?", re.ASCII)
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
_MOST_HOSTS = 100_000


@dataclass
class Host:
    name: str
    workers: int | None = None  # None: one a GPU, as the host will count them.
    devices: list[int] | None = None  # None: all that it has.
    origin: str = ""  # The line or flag that named it.


def from_flag(text: str, flag: str = "--host") -> list[Host]:
    return _parse([(flag, entry.strip()) for entry in _COMMA_OUTSIDE_BRACKETS.split(text)], flag)


def from_file(path: str) -> list[Host]:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the hostfile {path}: {error.strerror}.") from None
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = re.split(r"\r\n|\r|\n", content.decode("utf-16" if wide else "utf-8-sig", "replace"))
    # Files that were joined with `cat` have a BOM inside, and old DOS editors end with Ctrl-Z.
    entries = (" ".join(re.sub("#.*|[\ufeff\x1a]", "", line).split()) for line in lines)
    return _parse([(f"{path}, line {n}", entry) for n, entry in enumerate(entries, 1)], path)


def _parse(entries: Sequence[tuple[str, str]], source: str) -> list[Host]:
    hosts: dict[str, Host] = {}
    for origin, entry in entries:
        if not entry:
            continue
        match = _ENTRY.fullmatch(entry)
        slots = int(match["slots"]) if match and match["slots"] else None
        if not match or slots == 0:
            raise UsageError(
                f"{origin}: cannot read {entry[:80]!r}. Write HOST, HOST:8 or HOST slots=8, "
                "with at least one slot. A range looks like gpu[01-05,9]."
            )
        for name in _expand(match["names"], origin):
            if twin := hosts.get(name.lower()):
                earlier = f" (also at {twin.origin})" if twin.origin != origin else ""
                raise UsageError(
                    f"{origin}: {name} is listed twice{earlier}. List it once, as {name}:SLOTS."
                )
            hosts[name.lower()] = Host(name, slots, origin=origin)
    if not hosts:
        raise UsageError(f"{source} lists no host.")
    return list(hosts.values())


def _expand(names: str, origin: str) -> list[str]:
    if "[" not in names:
        return [names]
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    try:
        spans = [
            abs(int(last) - int(first))
            for first, last in re.findall(r"(\d+)-(\d+)(?=[^\[]*\])", names)
        ]
        if max(spans, default=0) < _MOST_HOSTS:
            nodes = NodeSet(names, resolver=RESOLVER_NOGROUP)
            if len(nodes) <= _MOST_HOSTS:
                return list(nodes)
        problem = f"it has over {_MOST_HOSTS:,} hosts"
    except NodeSetException as error:
        problem = str(error)
    raise UsageError(f"{origin}: cannot expand the range {names}: {problem}.")


def _filter(text: str, flag: str, hosts: Sequence[Host]) -> dict[str, list[int] | None]:
    """The hosts that `a@b:0,2` names, each with its devices or None for all."""
    known, named = {host.name: host for host in hosts}, {}
    for entry in text.split("@"):
        if not (match := _FILTER.fullmatch(entry.strip())):
            raise UsageError(f"{flag}: cannot read {entry!r}. Write HOST@HOST:0,2.")
        devices = sorted(set(map(int, match["devices"].split(",")))) if match["devices"] else None
        for name in _expand(match["names"], flag):
            if name not in known:
                raise UsageError(f"{flag}: {name} is not a listed host.{did_you_mean(name, known)}")
            if name in named:
                raise UsageError(f"{flag}: {name} is named twice.")
            slots = known[name].workers
            if devices and slots and devices[-1] >= slots:
                raise UsageError(
                    f"{flag}: {name} has no device {devices[-1]}: {known[name].origin} gives it "
                    f"{slots}, numbered from 0."
                )
            named[name] = devices
    return named


def _included(hosts: Sequence[Host], text: str) -> Iterator[Host]:
    named = _filter(text, "--include", hosts)
    for host in hosts:
        if devices := named.get(host.name):
            yield replace(host, workers=len(devices), devices=devices)
        elif host.name in named:
            yield host


def _not_excluded(hosts: Sequence[Host], text: str) -> Iterator[Host]:
    named = _filter(text, "--exclude", hosts)
    for host in hosts:
        if host.name not in named:
            yield host
        elif devices := named[host.name]:
            left = [i for i in range(_slots(host, "--exclude")) if i not in devices]
            if left:
                yield replace(host, workers=len(left), devices=left)


def _slots(host: Host, flag: str) -> int:
    if host.workers is None:
        raise UsageError(
            f"{flag} needs the slots of {host.name}: write {host.name}:8 in {host.origin}."
        )
    return host.workers


def plan(
    hosts: Sequence[Host],
    *,
    include: str | None = None,
    exclude: str | None = None,
    num_nodes: int | None = None,
    per_node: int | None = None,
    total: int | None = None,
    placement: str = "pack",
) -> list[Host]:
    """`per_node` workers on each host, or `total` over all of them. By default one a slot."""
    if include and exclude:
        raise UsageError("--include and --exclude contradict each other. Give one.")
    if include is not None:  # An empty one, from an unset variable, must not mean every host.
        hosts = list(_included(hosts, include))
    if exclude and not (hosts := list(_not_excluded(hosts, exclude))):
        raise UsageError("--exclude leaves no host.")
    if num_nodes and num_nodes > len(hosts):
        raise UsageError(f"--num_nodes {num_nodes} is more than the {len(hosts)} that are listed.")
    hosts = hosts[:num_nodes]
    if per_node and per_node > 0:
        for host in hosts:
            if host.workers and host.workers < per_node:
                raise UsageError(
                    f"--nproc_per_node {per_node} is more than the {host.workers} slots of "
                    f"{host.name} ({host.origin})."
                )
        hosts = [replace(host, workers=per_node) for host in hosts]
    return _place(hosts, total, placement) if total else list(hosts)


def _place(hosts: Sequence[Host], total: int, placement: str) -> list[Host]:
    if placement == "pack":
        order = (host.name for host in hosts for _ in range(_slots(host, "--ddp_workers")))
    else:
        order = (
            host.name for turn in range(total) for host in hosts if turn < (host.workers or total)
        )
    taken = list(islice(order, total))
    if len(taken) < total:
        raise UsageError(f"--ddp_workers {total} is more than the {len(taken)} slots of the hosts.")
    return [replace(host, workers=taken.count(host.name)) for host in hosts if host.name in taken]
