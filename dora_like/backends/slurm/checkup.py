"""What `xp doctor` asks Slurm. Each function returns what it found, or raises XPError."""

from dora_like.backends.slurm import commands, fit, site
from dora_like.console import plural
from dora_like.errors import XPError
from dora_like.registry.processes import username

_SITE_LIMITS = ("MaxArraySize", "MaxJobCount")
_USER_LIMITS = ("MaxJobs", "MaxSubmitJobs", "MaxWall", "MaxTRES", "GrpTRES")
_QOS_LIMITS = ("MaxJobsPU", "MaxSubmitJobsPU", "MaxWall", "MaxTRESPU")


def controller() -> str:
    commands.ask("squeue", "--noheader", f"--user={username()}", "--format=%i")
    version = commands.ask("sinfo", "--version").strip().rpartition("\n")[2]
    return f"{version} answers, as cluster {site.settings().get('clustername', '?')}"


def partitions() -> str:
    sinfo = commands.ask("sinfo", "--noheader", "--exact", f"--format={fit.SINFO_FORMAT}")
    lines = []
    for nodes in fit.read_nodes(sinfo):
        gpus = " and ".join(f"{count} {kind or 'GPUs'}" for kind, count in nodes.gpus.items())
        limit = f"up to {nodes.minutes:,} min" if nodes.minutes else "no time limit"
        lines.append(
            f"{nodes.partition}{' (default)' * nodes.is_default}: {plural(nodes.count, 'node')} of "
            f"{gpus or 'no GPU'}, {nodes.cpus} CPUs, {nodes.megabytes / 1024:.0f} GB; {limit}"
        )
    if not lines:
        raise XPError("sinfo shows you no partition. Ask your administrators for access.")
    return "\n".join(lines)


def accounting() -> str:
    try:
        commands.ask("sacct", "--noheader", "--allocations", "--format=JobID", "--starttime=now")
    except XPError as error:
        raise XPError(f"{error}\nA job that dies with no outcome will show as LOST.") from None
    return "sacct answers"


def limits() -> str:
    config = commands.ask("scontrol", "show", "config")
    pairs = (line.replace(" ", "").partition("=") for line in config.splitlines())
    lines = [", ".join(f"{key}={value}" for key, _, value in pairs if key in _SITE_LIMITS)]
    try:
        accounts = _rows("association", ("Account", "QOS", *_USER_LIMITS), f"user={username()}")
        ours = {name for row in accounts for name in row.pop("QOS", "").split(",")}
        found = [("account", row.pop("Account", ""), row) for row in accounts]
        for row in _rows("qos", ("Name", *_QOS_LIMITS)):
            found += [("QOS", name, row)] if (name := row.pop("Name", "")) in ours else []
    except XPError:
        return f"{lines[0]}\nsacctmgr does not show your own limits"
    for kind, name, row in found:
        values = ", ".join(f"{key}={value}" for key, value in row.items() if value)
        lines.append(f"{kind} {name}: {values or 'no limits'}")
    return "\n".join(dict.fromkeys(lines))


def _rows(entity: str, fields: tuple[str, ...], *conditions: str) -> list[dict[str, str]]:
    show = ("show", entity, *conditions, f"format={','.join(fields)}")
    lines = commands.ask("sacctmgr", "--noheader", "--parsable2", *show).splitlines()
    rows = (line.split("|") for line in lines)
    return [dict(zip(fields, row, strict=True)) for row in rows if len(row) == len(fields)]
