"""What `xp doctor` asks Slurm. Each function returns what it found, or raises XPError."""

from dora_like.backends.protocol import Check
from dora_like.backends.slurm import commands, fit
from dora_like.backends.slurm.sizing import table
from dora_like.console import plural
from dora_like.errors import XPError
from dora_like.process.machine import username

_WITHOUT_SINFO = "A job's shape is found by asking `sbatch --test-only`."
_SITE_LIMITS = ("MaxArraySize", "MaxJobCount")
_USER_LIMITS = ("MaxJobs", "MaxSubmitJobs", "MaxWall", "MaxTRES", "GrpTRES")
_QOS_LIMITS = ("MaxJobsPU", "MaxSubmitJobsPU", "MaxWall", "MaxTRESPU")


def controller() -> str:
    commands.ask("squeue", "--noheader", f"--user={username()}", "--format=%i")
    version = commands.ask("squeue", "--version").strip().rpartition("\n")[2]
    return f"{version} answers, as cluster {commands.settings().get('clustername', '?')}"


def partitions() -> str:
    try:
        sinfo = commands.ask("sinfo", "--noheader", "--exact", f"--format={fit.SINFO_FORMAT}")
    except XPError as error:
        raise XPError(f"{error}\n{_WITHOUT_SINFO}") from None
    lines = []
    for nodes in fit.read_nodes(sinfo):
        gpus = " and ".join(f"{count} {kind or 'GPUs'}" for kind, count in nodes.gpus.items())
        limit = f"up to {nodes.minutes:,} min" if nodes.minutes else "no time limit"
        lines.append(
            f"{nodes.partition}{' (default)' * nodes.is_default}: {plural(nodes.count, 'node')} of "
            f"{gpus or 'no GPU'}, {nodes.cpus} CPUs, {nodes.megabytes / 1024:.0f} GB; {limit}"
        )
    if not lines:
        raise XPError(f"sinfo shows you no partition.\n{_WITHOUT_SINFO}")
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
    accounts = table("association", ("Account", "QOS", *_USER_LIMITS), f"user={username()}")
    if not accounts:
        return f"{lines[0]}\nsacctmgr does not show your own limits"
    ours = {name for row in accounts for name in row.pop("QOS", "").split(",")}
    found = [("account", row.pop("Account", ""), row) for row in accounts]
    for row in table("qos", ("Name", *_QOS_LIMITS)):
        found += [("QOS", name, row)] if (name := row.pop("Name", "")) in ours else []
    for kind, name, row in found:
        values = ", ".join(f"{key}={value}" for key, value in row.items() if value)
        lines.append(f"{kind} {name}: {values or 'no limits'}")
    return "\n".join(dict.fromkeys(lines))


CHECKS = [
    Check("slurm", controller, is_vital=True),
    Check("partitions", partitions),
    Check("accounting", accounting),
    Check("limits", limits),
]
