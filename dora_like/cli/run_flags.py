"""The flags of `xp run` that start several processes, and the checks that they make sense."""

import argparse
import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dora_like.cli.options import count
from dora_like.conf import ElasticConfig
from dora_like.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from dora_like.elastic.hosts import Host

_START_METHODS = ("spawn", "fork", "forkserver")
# These also apply to ranks that meet through the rendezvous file, so they ask for no agent.
_WITHOUT_AGENT = ("rdzv_timeout", "local_addr", "socket_ifname")
_RDZV_COUNTS = ("last_call_timeout", "keep_alive_interval", "keep_alive_max_attempt")
_NEED_HOSTS = ("include", "exclude", "num_nodes", "launcher", "launcher_args", "placement")


def key_values(text: str) -> dict[str, Any]:
    pairs = (pair.split("=", 1) for pair in text.split(",") if pair)
    return {key: int(value) if value.isdecimal() else value for key, value in pairs}


_ELASTIC: dict[str, tuple[Callable[[str], Any], str, str]] = {
    "nproc_per_node": (int, "N", "processes on each host; -1 is one a GPU"),
    "min_nodes": (int, "N", "the fewest hosts to run on"),
    "max_nodes": (int, "N", "the most hosts to run on"),
    "max_restarts": (int, "N", "how often a failed worker restarts the group"),
    "monitor_interval": (float, "SECONDS", "how often an agent looks at its workers"),
    "role": (str, "NAME", "the workers' ROLE_NAME"),
    "start_method": (str, "METHOD", ", ".join(_START_METHODS)),
    "rdzv_id": (str, "ID", "only agents with the same id meet"),
    "rdzv_backend": (str, "NAME", "torch's rendezvous backend (default: c10d)"),
    "rdzv_endpoint": (str, "HOST:PORT", "meet here, not through the rendezvous file"),
    "rdzv_conf": (key_values, "K=V,...", "options of the backend"),
    "rdzv_timeout": (float, "SECONDS", "how long to wait for the others"),
    "local_addr": (str, "ADDRESS", "where the others reach this host"),
    "socket_ifname": (str, "NAME", "the network interface to use"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several processes").add_argument
    add("-d", "--ddp", action="store_true", help="one process a GPU")
    add("--ddp_workers", type=count, metavar="N", help="this many processes in all")
    for name, (kind, metavar, summary) in _ELASTIC.items():
        add(f"--{name}", type=kind, metavar=metavar, help=summary)
    add = parser.add_argument_group("several hosts").add_argument
    add("-H", "--host", action="append", metavar="A:2,B", help="hosts, with their slots")
    add("--hostfile", metavar="FILE", help="one host a line")
    add("--include", metavar="A@B:0,2", help="only these hosts and devices")
    add("--exclude", metavar="A@B:0,2", help="all but these hosts and devices")
    add("--num_nodes", type=count, metavar="N", help="only the first N hosts")
    add("--placement", choices=("pack", "spread"), help="how --ddp_workers fill the hosts")
    add("--master_addr", metavar="ADDRESS", help="the first host's address (default: inferred)")
    add("--master_port", type=count, metavar="PORT", help="rank 0's port (default: a free one)")
    add("--launcher", choices=("torch", "openmpi", "slurm"), help="default: torch, over ssh")
    add("--launcher_args", metavar="'ARGS'", help="more arguments for ssh, mpirun or srun")
    add("--dry_run", action="store_true", help="show the commands, and run nothing")


def with_flags(config: ElasticConfig, args: argparse.Namespace) -> ElasticConfig:
    given = {name: value for name in _ELASTIC if (value := getattr(args, name)) is not None}
    given["rdzv_conf"] = {**config.rdzv_conf, **given.get("rdzv_conf", {})}
    config = replace(config, **given)
    workers = config.nproc_per_node
    for name, is_fine, wanted in (
        ("nproc_per_node", workers in (None, -1) or (workers or 0) > 0, "-1, or at least 1"),
        ("min_nodes", config.min_nodes is None or config.min_nodes > 0, "at least 1"),
        ("max_nodes", config.max_nodes is None or config.max_nodes > 0, "at least 1"),
        ("max_restarts", config.max_restarts >= 0, "at least 0"),
        ("monitor_interval", 0 < config.monitor_interval < math.inf, "over 0 seconds"),
        ("rdzv_timeout", 0 < config.rdzv_timeout < 1e9, "over 0 seconds"),
        ("start_method", config.start_method in _START_METHODS, " or ".join(_START_METHODS)),
        ("rdzv_backend", config.rdzv_endpoint or config.rdzv_backend in (None, "c10d"),
         "c10d, unless --rdzv_endpoint says where it is"),
        ("rdzv_endpoint", not (config.rdzv_endpoint or "").endswith(":0"),
         "a fixed port: on port 0, each host would run alone"),
    ):  # fmt: skip
        if not is_fine:
            where = f"--{name} " if name in given else f"dora.elastic.{name}="
            raise UsageError(f"{where}{getattr(config, name)} must be {wanted}.")
    _check_rdzv_conf(config.rdzv_conf)
    if (args.master_port or 0) > 65535:
        raise UsageError(f"--master_port {args.master_port} must be at most 65535.")
    return config


def _check_rdzv_conf(options: dict[str, Any]) -> None:
    """torch ignores an option that it does not know, and each backend has its own."""
    for key, value in options.items():
        if key in _RDZV_COUNTS:
            if not (str(value).isdecimal() and int(value)):
                raise UsageError(f"--rdzv_conf {key}={value} must be a whole number, at least 1.")
        elif not str(key).endswith("timeout") and (advice := did_you_mean(str(key), _RDZV_COUNTS)):
            raise UsageError(f"--rdzv_conf has no option {key}.{advice}")


def agent_flag(args: argparse.Namespace) -> str | None:
    """A flag that was typed and that needs torch's agent."""
    if args.ddp:
        return "--ddp"
    names = ["ddp_workers", "master_addr", "master_port", "host", "hostfile", "launcher", *_ELASTIC]
    typed = [n for n in names if getattr(args, n) is not None and n not in _WITHOUT_AGENT]
    return f"--{typed[0]}" if typed else None


def needs_agent(config: ElasticConfig) -> bool:
    """Whether a project's own settings make every `xp run` an elastic one."""
    counts = (config.nproc_per_node, config.min_nodes, config.max_nodes, config.max_restarts)
    return any(counts) or bool(config.rdzv_endpoint)


def host_plan(args: argparse.Namespace, config: ElasticConfig) -> "list[Host]":
    """Empty if no host is named."""
    allocation = os.environ.get("SLURM_JOB_NODELIST") if args.launcher else None
    if not (args.host or args.hostfile or allocation):
        for name in _NEED_HOSTS:
            if getattr(args, name) is not None:
                raise UsageError(f"--{name} needs hosts. Name them with --host or --hostfile.")
        return []
    from dora_like.elastic import hosts

    if args.host and args.hostfile:
        raise UsageError("--host and --hostfile contradict each other. Give one.")
    if args.placement and not args.ddp_workers:
        raise UsageError("--placement needs --ddp_workers, the number of processes to place.")
    if args.hostfile:
        listed = hosts.from_file(args.hostfile)
    elif args.host:
        listed = hosts.from_flag(",".join(args.host))
    else:
        listed = hosts.from_flag(allocation or "", "SLURM_JOB_NODELIST")
    plan = hosts.plan(
        listed, include=args.include, exclude=args.exclude, num_nodes=args.num_nodes,
        per_node=config.nproc_per_node, total=args.ddp_workers, placement=args.placement or "pack",
    )  # fmt: skip
    if config.local_addr and len(plan) > 1:
        raise UsageError(
            "--local_addr names one host, and there are several. "
            "Use --master_addr or --socket_ifname."
        )
    return plan


def sized(config: ElasticConfig, args: argparse.Namespace, agents: int) -> ElasticConfig:
    """With its numbers filled in. `agents` is how many this command starts, or 0 if unknown."""
    least = config.min_nodes or agents or config.max_nodes or 1
    most = config.max_nodes or max(agents, least)
    if agents and not least <= agents <= most:
        flag = f"--min_nodes {least}" if least > agents else f"--max_nodes {most}"
        raise UsageError(f"{flag} contradicts the {agents} hosts given. See --num_nodes.")
    if least > most:
        raise UsageError(f"--min_nodes {least} is more than --max_nodes {most}.")
    if least < agents and args.launcher in ("openmpi", "slurm"):
        raise UsageError(
            f"--min_nodes {least} contradicts --launcher {args.launcher}, which ends every host "
            "when one is lost. Use --launcher torch."
        )
    workers = config.nproc_per_node or (-1 if args.ddp else None)
    if args.ddp_workers and not (args.host or args.hostfile or args.launcher):
        if args.nproc_per_node not in (None, args.ddp_workers) or most > 1:
            other = "several nodes" if most > 1 else "--nproc_per_node"
            raise UsageError(f"--ddp_workers contradicts {other}. Give only --nproc_per_node.")
        workers = args.ddp_workers
    return replace(config, min_nodes=least, max_nodes=most, nproc_per_node=workers)
