"""`xp info`: one XP. With a signature or a job id, it imports no user code."""

import argparse
import re
from contextlib import suppress

from dora_like import console
from dora_like.cli import options, variants
from dora_like.errors import UsageError
from dora_like.history.reader import History
from dora_like.programs.project import Project
from dora_like.registry.runs import EarlierRuns, number_of, starts_in
from dora_like.registry.store import NoSuchXP, Registry
from dora_like.report.details import describe, details
from dora_like.report.entries import read_any_xp
from dora_like.report.rows import print_json
from dora_like.runtime.xp import XP
from dora_like.shepherd.earlier import observe_run, with_freshness
from dora_like.shepherd.observe import Observer

_SIGNATURE_OR_RUN = re.compile(r"[0-9a-f]{4,40}|[0-9a-f]{1,40}@[0-9]+")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "argv",
        nargs="*",
        metavar="ARG",
        help="a signature, Hydra overrides, or after `--` the program's flags",
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "-f", "--from_sig", "--sig", metavar="SIG", help="a signature or its start, or SIG@1"
    )
    which.add_argument("-j", "--job_id", help="a job's id, such as 812_3")
    add("-C", "--cancel", action="store_true", help="cancel its job")
    add("-l", "--log", action="store_true", help="print its log")
    add("-t", "--tail", action="store_true", help="follow its log")
    add("--rank", type=int, metavar="N", help="whose log; by default the rank that failed, or 0")
    add("--stack", action="store_true", help="print where each rank of its running job is")
    add("-m", "--metrics", action="store_true", help="print every row of its metrics")
    options.add_json(parser)


def run(args: argparse.Namespace, project: Project) -> None:
    if args.json and (args.log or args.tail or args.stack):
        raise UsageError("--json does not go with --log, --tail or --stack. See its `log` field.")
    registry = project.registry_to_change() if args.cancel else project.registry
    xp = _find(args, project)
    if args.cancel:
        from dora_like.shepherd.cancel import cancel

        result = cancel(registry, [xp])
        result.check()
        console.say("Cancelled." if result.ended else "It has no live job.")
    if number_of(xp.sig) is None:
        [sheep] = Observer(project.registry).observe([xp], with_freshness=True)
    else:
        [sheep] = with_freshness(project.registry, [observe_run(project.registry, xp)])
    if args.log or args.tail:
        from dora_like.report import logs

        (logs.tail if args.tail else logs.show)(sheep, args.rank)
    elif args.stack:
        from dora_like.recovery.stack_report import describe_stacks

        print(describe_stacks(sheep))
    elif args.json:
        history = {"history": History(xp.history).rows()} if args.metrics else {}
        print_json({**details(sheep), **history})
    elif args.metrics:
        for row in History(xp.history).rows():
            print_json(row)
    else:
        print(describe(details(sheep)))


def _find(args: argparse.Namespace, project: Project) -> XP:
    if not (args.from_sig or args.job_id or args.has_dashes) and _names_an_xp(args.argv, project):
        args.from_sig = args.argv.pop()
    sig = args.from_sig
    if args.job_id:
        from dora_like.registry.by_tickets import sig_of_job

        sig = _run_of_job(project.registry, sig_of_job(project.registry, args.job_id), args.job_id)
    if sig is not None and number_of(sig) is not None and not (args.argv or args.cancel):
        return read_any_xp(project.registry, EarlierRuns(project.registry).find(sig))[0]
    if sig is not None and not args.argv:
        return project.xp(sig)
    if sig is not None:
        variants.enter_code_of(sig, project)
    main = project.main
    argv = main.schema.merge(main.get_argv_from_sig(sig) if sig else [], args.argv)
    return main.find(argv, main.extended_by(sig))[1]


def _names_an_xp(words: list[str], project: Project) -> bool:
    """A word that starts no signature here may be the program's own argument."""
    if len(words) == 1 and _SIGNATURE_OR_RUN.fullmatch(words[0]):
        with suppress(NoSuchXP):
            return "@" in words[0] or bool(project.registry.find(words[0]))
    return False


def _run_of_job(registry: Registry, sig: str, job_id: str) -> str:
    """Return the newest of the XP's runs that this job worked on, or else the XP."""
    for name in (sig, *reversed(EarlierRuns(registry).of(sig))):
        if any(start.job_id == job_id for start in starts_in(registry.folder(name))):
            return name
    return sig
