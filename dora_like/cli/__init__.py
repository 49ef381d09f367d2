"""The `xp` command. Each subcommand is a module with `configure(parser)` and `run(args, project)`,
and only the one that was typed is imported."""

import atexit
import gc as collector  # In this package, `gc` is the command.
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from dora_like import __version__, console
from dora_like.cli.parser import Parser
from dora_like.errors import UsageError, XPError, did_you_mean

COMMANDS = {
    "init": ("init", "write a small working project"),
    "run": ("run", "run one XP here, in the foreground"),
    "launch": ("launch", "submit one XP"),
    "grid": ("grid", "submit a grid and follow it"),
    "info": ("info", "show one XP, its logs or its metrics"),
    "ls": ("ls", "list, filter, rank and average XPs"),
    "diff": ("diff", "compare two XPs: config, metrics and code"),
    "plot": ("plot", "draw learning curves, here or in a file"),
    "report": ("report", "write one HTML page about a grid"),
    "cancel": ("cancel", "cancel XPs or grids"),
    "rm": ("rm", "delete XPs or grids; asks first"),
    "gc": ("gc", "delete what no XP uses; asks first"),
    "doctor": ("doctor", "check the project and the cluster"),
    "completion": ("completion", "print a completion script for your shell"),
    "export": ("export", "print XPs as a string to share"),
    "import": ("import_", "register the XPs of such a string"),
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        code = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        console.say("\nInterrupted.")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        from dora_like.worker.tracebacks import show_error

        show_error(error)
        return error.exit_code if isinstance(error, XPError) else 1


def top_parser() -> Parser:
    listing = "\n".join(f"  {name:<11}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = Parser(
        prog="xp",
        usage="xp [-P PACKAGE] [--main_module MODULE] [-v] COMMAND ...",
        description=f"Run experiments, on Slurm or on this machine.\n\ncommands:\n{listing}",
        epilog="`xp COMMAND --help` describes a command. Every flag takes _ or -.",
    )
    parser.add_argument("-P", "--package", default="", help="the project's package")
    parser.add_argument("--main_module", default="", help="the module that holds `main`")
    parser.add_argument("-v", "--verbose", action="store_true", help="show more, and tracebacks")
    parser.add_argument("--version", action="version", version=f"xp {__version__}")
    return parser


def command_parser(name: str) -> Parser:
    module, summary = COMMANDS[name]
    parser = Parser(prog=f"xp {name}", description=summary[0].upper() + summary[1:] + ".")
    parser.add_argument("-v", "--verbose", action="store_true", help="show more, and tracebacks")
    import_module(f"dora_like.cli.{module}").configure(parser)
    return parser


def _dispatch(argv: list[str]) -> int:
    top = top_parser()
    top.add_argument("rest", nargs="...", help=Parser.HIDDEN)
    before = top.parse_args(argv)
    console.verbose = before.verbose
    if not before.rest:
        top.print_help(sys.stderr)
        return UsageError.exit_code
    name, *rest = argv[-len(before.rest) :]
    if name not in COMMANDS:
        advice = did_you_mean(name, COMMANDS) or " `xp --help` lists them."
        raise UsageError(f"there is no command {name!r}.{advice}")
    usual_threshold = collector.get_threshold()
    # Nearly all that a command builds lives to its end, and once torch is loaded, searching it
    # for garbage costs a third of the time.
    collector.set_threshold(100_000)
    args = command_parser(name).parse_command(rest)
    if name == "run":  # From here on, the process is the user's program.
        collector.freeze()
        collector.set_threshold(*usual_threshold)
    else:
        atexit.register(collector.freeze)
    console.verbose = args.verbose = args.verbose or before.verbose
    if getattr(args, "json", False):
        console.reserve_stdout()
    from dora_like.entry.project import Project

    project = Project(before.package, before.main_module)
    return import_module(f"dora_like.cli.{COMMANDS[name][0]}").run(args, project) or 0
