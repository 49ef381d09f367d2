"""`xp run`: one XP, in the foreground: in this process, under torch's agent, or on many hosts."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dora_like import console
from dora_like.backends import git
from dora_like.cli import options, run_flags
from dora_like.conf import DoraConfig
from dora_like.distrib.spec import get_distrib_spec, launch_id
from dora_like.entry.main import DecoratedMain
from dora_like.entry.project import Project
from dora_like.entry.project.search import NoProject
from dora_like.errors import UsageError, XPError
from dora_like.registry.xp import XP
from dora_like.worker import claim, foreground

if TYPE_CHECKING:
    from dora_like.distrib.hosts import Host
    from dora_like.worker.order import Order


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("argv", nargs="*", metavar="ARG", help="Hydra overrides, or after `--` the program's flags")
    add("-f", "--from_sig", "--sig", metavar="SIG", help="start from this XP's arguments")
    add("--script", metavar="FILE", help="run a plain Python script, not the project's `main`")
    add("--git_save", action="store_true", help="run from a snapshot of the code")
    add("--clear", action="store_true", help="delete the XP's work first")
    add("--force", action="store_true", help="run even beside another attempt of the XP")
    options.add_on_drift(parser)
    run_flags.configure(parser)


def run(args: argparse.Namespace, project: Project) -> int:
    main, root, argv = _program(args, project)
    if main.schema.bypasses(argv):
        main.schema.bypass(main.main, argv)
        return 0
    lookup = main.lookup(args.on_drift)
    xp = lookup.find(argv)
    lookup.check()
    if xp.sig in lookup.damaged:
        raise XPError(lookup.damaged[xp.sig])
    hosts, elastic = _arrange(args, main, xp)
    if args.dry_run:
        console.say(f"XP {xp.sig} would run" + (" with these commands:" if hosts else " here."))
        return _launch(args, _order(args, main, xp, root), hosts) if hosts else 0
    if get_distrib_spec().rank == 0:
        lookup.commit()
        if args.clear:
            from dora_like.shepherd.shepherd import Shepherd

            Shepherd(main.registry).clear([xp])
            main.init_xp(xp)
    elif args.clear:
        args.force = True  # Whoever holds the XP now, rank 0 is about to end it.
    if not (elastic or args.git_save):
        sys.argv[1:] = xp.argv
        commit = git.describe(root, main.dora.dir)
        return foreground.exit_status(
            lambda: foreground.run(
                main.registry, xp, lambda: main.run_xp(xp), force=args.force, commit=commit
            ),
            main.dora.shutdown_timeout,
        )
    order = replace(_order(args, main, xp, root), elastic=elastic)
    if hosts:
        return _launch(args, order, hosts)
    if order.code:  # This process has imported the checkout's modules.
        sys.stdout.flush()
        os.execv(sys.executable, order.command())
    from dora_like.worker.elastic import serve

    return serve(order)


def _program(args: argparse.Namespace, project: Project) -> tuple[DecoratedMain, Path, list[str]]:
    if args.script and args.from_sig:
        raise UsageError("--script and --from_sig contradict each other. Give one.")
    if args.script:
        return _script(project, args.script, args.argv)
    if not args.from_sig:
        return project.main, project.root, args.argv
    earlier = project.xp(args.from_sig)
    if earlier.argv and dict(earlier.delta).get("script") == earlier.argv[0]:
        path, *arguments = earlier.argv
        return _script(project, str(project.root / path), [*arguments, *args.argv])
    main = project.main
    return main, project.root, main.schema.merge(main.get_argv_from_sig(args.from_sig), args.argv)


def _script(project: Project, path: str, argv: list[str]) -> tuple[DecoratedMain, Path, list[str]]:
    from dora_like.entry import script

    if not os.path.isfile(path):
        raise UsageError(f"--script {path}: there is no such file.")
    try:
        root, script.main.dora = project.root, replace(project.dora, exclude=[])
    except NoProject:
        root = Path.cwd()
    script.schema.root = str(root)
    return script.main, root, [os.path.relpath(path, root), *argv]


def _arrange(args: argparse.Namespace, main: DecoratedMain, xp: XP) -> tuple["list[Host]", bool]:
    """Settle `main.dora.elastic`. Returns the host plan, and whether an agent runs the workers."""
    config = main.dora.elastic = run_flags.with_flags(main.dora.elastic, args)
    hosts, flag = run_flags.host_plan(args, config), run_flags.agent_flag(args)
    is_child = claim.inherited(main.registry, xp.sig)
    spec = get_distrib_spec() if is_child else foreground.own_spec()
    several = spec.world_size > 1
    if not flag and (several or is_child or not run_flags.needs_agent(config)):
        return [], False
    if several and (hosts or spec.source == "env"):
        raise UsageError(
            f"{flag} starts processes, and this is one of {spec.world_size} that another launcher "
            "has started already. Leave out one or the other."
        )
    # Under a hand-written srun or mpirun, each task becomes an agent.
    config = run_flags.sized(config, args, spec.world_size if several else len(hosts))
    unique = os.urandom(4).hex() if hosts else launch_id() if several else None
    main.dora.elastic = replace(config, rdzv_id=config.rdzv_id or unique)
    return hosts, True


def _order(args: argparse.Namespace, main: DecoratedMain, xp: XP, root: Path) -> "Order":
    from dora_like.worker.order import Order

    dora, code = replace(main.dora, git_save=args.git_save), ""
    if args.git_save and not args.dry_run:
        from dora_like.shepherd.snapshots import snapshot

        code = snapshot(dora, root, [])
    usual = {**DoraConfig().to_json(), "dir": None}
    settings = {key: value for key, value in dora.to_json().items() if value != usual[key]}
    return Order(
        main.target, xp.sig, xp.argv, xp.excluded, settings, str(root), os.getcwd(),
        git.describe(root, dora.dir), code, args.force, console.verbose,
        master_addr=args.master_addr, master_port=args.master_port,
    )  # fmt: skip


def _launch(args: argparse.Namespace, order: "Order", hosts: "list[Host]") -> int:
    from dora_like.distrib import launchers

    dora, launcher = order.xp.dora, args.launcher or "torch"
    places = {host.name: [n, host.workers, host.devices] for n, host in enumerate(hosts)}

    def agent(some: "Sequence[Host]") -> list[str]:
        theirs = {host.name: places[host.name] for host in some}
        return replace(order, launcher=launcher, hosts=theirs).command()

    try:
        extra = shlex.split(args.launcher_args or "")
    except ValueError as error:
        raise UsageError(f"--launcher_args cannot be split into words: {error}.") from None
    variables = launchers.forwarded(dora.forward_env)
    commands = launchers.commands(launcher, hosts, agent, variables, extra)
    if not args.dry_run:
        least = dora.elastic.min_nodes or 1
        return launchers.supervise(commands, hosts, variables, least, dora.shutdown_timeout)
    for host in hosts:
        devices = f" on devices {','.join(map(str, host.devices))}" if host.devices else ""
        count = console.plural(host.workers, "worker") if host.workers else "one worker a GPU"
        print(f"# {host.name}: {count}{devices}")
    print(f"# forwarded: {' '.join(variables)}")
    for command in commands:
        print(console.printable(shlex.join(command)))
    return 0
