"""`xp run`: one XP, in the foreground: in this process, under torch's agent, or on many hosts."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from dora_like import console
from dora_like.attempt import claim, foreground, purpose, questions
from dora_like.attempt.run_supervisor import RunSupervisor
from dora_like.cli import chosen, options, run_flags, variants
from dora_like.conf import DoraConfig, ElasticConfig
from dora_like.errors import UsageError, XPError
from dora_like.process import devices
from dora_like.process.ranks import get_distrib_spec, launch_id
from dora_like.programs.first_import import pose_as_program
from dora_like.programs.main import DecoratedMain
from dora_like.programs.project import Project
from dora_like.registry import labels
from dora_like.registry.states import State
from dora_like.registry.store import Registry
from dora_like.runtime.xp import XP
from dora_like.versions.recording import recorder
from dora_like.versions.snapshots import git

if TYPE_CHECKING:
    from dora_like.elastic.hosts import Host
    from dora_like.elastic.run_spec import RunSpec


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "argv",
        nargs="*",
        metavar="ARG",
        help="Hydra overrides; or after `--`, flags or a command",
    )
    add("-f", "--from_sig", "--sig", metavar="SIG", help="start from this XP's arguments")
    add("--script", metavar="FILE", help="run a plain Python script, not the project's `main`")
    add("--git_save", action="store_true", help="run from a snapshot of the code")
    add("--clear", action="store_true", help="delete the XP's work first; asks if it matters")
    add("--rerun", action="store_true", help="start from nothing, and keep the old work aside")
    add("-D", "--replace_done", action="store_true", help="train a completed or tagged XP on")
    add("-y", "--yes", action="store_true", help="answer yes to --clear and --rerun")
    add("--force", action="store_true", help="run even beside another attempt of the XP")
    options.add_on_drift(parser)
    run_flags.configure(parser)


def run(args: argparse.Namespace, project: Project) -> int:
    supervisor = RunSupervisor()  # From here on, we are its child.
    recorder.start()
    if args.from_sig:
        variants.enter_code_of(args.from_sig, project)
    args.saved, args.git_save = project.variant, args.git_save or bool(project.variant)
    main, root, argv = _program(args, project)
    if main.schema.bypasses(argv):
        main.schema.bypass(main.main, argv)
        return 0
    lookup = main.lookup(args.on_drift)
    xp = lookup.find(argv, main.extended_by(args.from_sig))
    restarts = args.clear or args.rerun
    lookup.check(restarts)
    if xp.sig in lookup.damaged:
        raise XPError(lookup.damaged[xp.sig])
    hosts, elastic = _arrange(args, main, xp)
    if restarts and xp.is_borrowed:
        raise XPError(f"only its own program can start XP {xp.sig} again. Nothing was changed.")
    if args.replace_done and not restarts:
        _refuse_if_stale(main.registry, xp)
    args.evaluates = not restarts and purpose.decide(main.registry, xp, args.replace_done)
    if not (restarts or args.evaluates):
        ranks = _planned_ranks(main.dora.elastic, hosts) if elastic else foreground.own_world_size()
        snapshot = Path.cwd() if args.saved else None
        questions.ask_before_a_run(lookup, xp, ranks, snapshot)
    if args.dry_run:
        console.say(f"XP {xp.sig} would run" + (" with these commands:" if hosts else " here."))
        return _launch(args, _run_spec(args, main, xp, root), hosts) if hosts else 0
    if get_distrib_spec().rank == 0:
        # The old work is set aside with its own config, before new values are recorded.
        takes_new_values = restarts and xp.sig in lookup.accepted
        if takes_new_values:
            _restart(args, main.registry, xp)
        lookup.commit()
        if restarts and not takes_new_values:
            _restart(args, main.registry, xp)
        if restarts:
            main.init_xp(xp)
        elif args.evaluates:
            console.say(f"xp: evaluating XP {xp.sig}. The training's files cannot be changed.")
    elif restarts:
        args.force = True  # Whoever holds the XP now, rank 0 is about to end it.
    imports_again = args.git_save or main.first_import.differs_for(xp.argv)
    if not (elastic or imports_again):
        recorder.locate(main.dora, root)
        pose_as_program(xp.argv)
        attempt = partial(
            foreground.run, main.registry, xp, partial(main.run_xp, xp), force=args.force,
            commit=git.describe(root, main.dora.dir), supervisor=supervisor,
            evaluates=args.evaluates, is_training=args.replace_done,
        )  # fmt: skip
        return foreground.exit_status(attempt, main.dora.shutdown_timeout)
    spec = replace(_run_spec(args, main, xp, root), elastic=elastic)
    if hosts:
        return _launch(args, spec, hosts)
    if spec.code or not elastic:  # This process has imported other code, or for other arguments.
        sys.stdout.flush()
        os.execv(sys.executable, spec.command())
    from dora_like.elastic.agent import serve

    return serve(spec)


def _refuse_if_stale(registry: Registry, xp: XP) -> None:
    from dora_like.shepherd import restart
    from dora_like.shepherd.observe import Observer

    restart.refuse_to_go_on(Observer(registry).observe([xp], with_freshness=True))


def _restart(args: argparse.Namespace, registry: Registry, xp: XP) -> None:
    """Ask first, unless only earlier runs by hand are at stake."""
    from dora_like.shepherd import restart
    from dora_like.shepherd.plan import Verb, clearing_of
    from dora_like.shepherd.submit import Shepherd

    shepherd, deletes = Shepherd(registry), clearing_of(args) is Verb.CLEAR
    sheep = shepherd.observe([xp])[xp.sig]
    is_tagged = xp.sig in labels.read(registry).tags
    is_a_jobs = sheep.job and (sheep.live_ids or sheep.status is State.COMPLETED or sheep.ran)
    if deletes and (is_a_jobs or is_tagged):
        restart.kept_from_clear(registry, [xp.sig])
        if not args.yes:
            restart.confirm_clear(registry, [sheep], "run it here")
    elif not args.yes:
        restart.confirm_rerun(registry, [sheep])
    restart.clear(registry, shepherd.observe, [xp], Verb.CLEAR if deletes else Verb.SET_ASIDE)


def _program(args: argparse.Namespace, project: Project) -> tuple[DecoratedMain, Path, list[str]]:
    if args.script and args.from_sig:
        raise UsageError("--script and --from_sig contradict each other. Give one.")
    if args.script:
        return _script(project, args.script, args.argv)
    earlier = project.xp(args.from_sig) if args.from_sig else None
    if earlier and earlier.argv and dict(earlier.delta).get("script") == earlier.argv[0]:
        path, *arguments = earlier.argv
        return _script(project, str(project.root / path), [*arguments, *args.argv])
    main, argv = chosen.program(args, project)
    return main, project.root, argv


def _script(project: Project, path: str, argv: list[str]) -> tuple[DecoratedMain, Path, list[str]]:
    from dora_like.programs.command import script

    if not os.path.isfile(path):
        raise UsageError(f"--script {path}: there is no such file.")
    project.start_here_if_none()
    root, script.main.dora = project.root, replace(project.dora, exclude=[])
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
    unique = launch_id() if several else None
    if hosts:
        unique = os.urandom(4).hex()
    main.dora.elastic = replace(config, rdzv_id=config.rdzv_id or unique)
    return hosts, True


def _planned_ranks(config: ElasticConfig, hosts: "list[Host]") -> int | None:
    """Return None if that depends on the GPUs of other hosts, or on how many of them join."""
    if config.min_nodes != config.max_nodes:
        return None
    each, nodes = max(config.nproc_per_node or 0, 0), config.max_nodes or 1
    if hosts:
        counts = [host.workers or each for host in hosts]
        return sum(counts) if all(counts) else None
    return (each or devices.count() or 1) * nodes


def _run_spec(args: argparse.Namespace, main: DecoratedMain, xp: XP, root: Path) -> "RunSpec":
    from dora_like.elastic.run_spec import RunSpec

    dora, code = replace(main.dora, git_save=args.git_save), ""
    version = args.saved.git if args.saved else git.describe(root, dora.dir)
    if args.saved:
        code = args.saved.snapshot
    elif args.git_save and not args.dry_run:
        from dora_like.versions.snapshots.create import snapshot

        code = snapshot(dora, root, [])
    usual = {**DoraConfig().to_json(), "dir": None}
    settings = {key: value for key, value in dora.to_json().items() if value != usual[key]}
    return RunSpec(
        main.target, xp.sig, xp.argv, xp.excluded, settings, str(root), os.getcwd(),
        {**version, "code": code}, code, args.force, console.verbose,
        master_addr=args.master_addr, master_port=args.master_port, evaluates=args.evaluates,
        is_training=args.replace_done,
    )  # fmt: skip


def _launch(args: argparse.Namespace, spec: "RunSpec", hosts: "list[Host]") -> int:
    from dora_like.elastic import launchers

    dora, launcher = spec.xp.dora, args.launcher or "torch"
    places = {host.name: [n, host.workers, host.devices] for n, host in enumerate(hosts)}

    def agent(some: "Sequence[Host]") -> list[str]:
        theirs = {host.name: places[host.name] for host in some}
        return replace(spec, launcher=launcher, hosts=theirs).command()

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
        on = f" on devices {','.join(map(str, host.devices))}" if host.devices else ""
        count = console.plural(host.workers, "worker") if host.workers else "one worker a GPU"
        print(f"# {host.name}: {count}{on}")
    print(f"# forwarded: {' '.join(variables)}")
    for command in commands:
        print(console.printable(shlex.join(command)))
    return 0
