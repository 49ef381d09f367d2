"""The `xp` command. Each subcommand is a module with `configure(parser)` and `run(args, project)`,
and only the one that was typed is imported."""

import argparse
import atexit
import gc as collector  # In this package, `gc` is the command.
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

from dora_like import __version__, console, env
from dora_like.errors import UsageError, XPError, did_you_mean

if TYPE_CHECKING:
    from dora_like.programs.project import Project

COMMANDS = {
    "init": ("init", "write a small working project"),
    "run": ("run", "run one XP here, in the foreground"),
    "launch": ("launch", "submit one XP"),
    "grid": ("grid", "submit a grid and follow it"),
    "info": ("info", "show one XP, its logs or its metrics"),
    "ls": ("ls", "list, filter, rank and average XPs"),
    "top": ("top", "watch every grid and XP, live"),
    "diff": ("diff", "compare two XPs, or one with today's code, data and packages"),
    "plot": ("plot", "draw learning curves, here or in a file"),
    "report": ("report", "write one HTML page about a grid"),
    "tag": ("tag", "tag XPs, to find them and keep them from `xp gc`"),
    "note": ("note", "write a note on XPs"),
    "accept": ("accept", "declare the changes so far harmless to XPs"),
    "cancel": ("cancel", "cancel XPs or grids"),
    "rm": ("rm", "delete XPs or grids; asks first"),
    "gc": ("gc", "delete what no XP uses; asks first"),
    "pull": ("pull", "copy a remote's results, to read them offline"),
    "doctor": ("doctor", "check the project and the cluster"),
    "completion": ("completion", "print a completion script for your shell"),
    "export": ("export", "print XPs as a string to share"),
    "import": ("import_", "register the XPs of such a string"),
}
_ALWAYS_HERE = ("init", "completion", "pull")  # Whatever XP_ON says.
_LONG_FLAG = re.compile(r"--([\w-]+)(=.*)?", re.DOTALL)


class Parser(argparse.ArgumentParser):
    """It takes `_` or `-` in flags and no abbreviations, and gives one-line errors.

    Declare long flags with `_`. A positional named `argv` also gets all that follows `--`.
    """

    HIDDEN = argparse.SUPPRESS

    def __init__(self, **options: Any) -> None:
        options.setdefault("formatter_class", _Formatter)
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = self.parse_known_args(self._respelt(args), namespace)
        self._refuse(unknown)
        return parsed

    def parse_command(self, argv: list[str]) -> argparse.Namespace:
        """Flags and positionals may come in any order."""
        cut = argv.index("--") if "--" in argv else len(argv)
        takes_argv = any(action.dest == "argv" for action in self._actions)
        ours = self._respelt(argv[:cut]) + ([] if takes_argv else argv[cut:])
        if any(action.nargs == "..." for action in self._actions):
            args, unknown = self.parse_known_args(ours)
        else:
            args, unknown = self.parse_known_intermixed_args(ours)
        self._refuse(unknown, " A program's own flags follow `--`." if takes_argv else "")
        if takes_argv:
            args.argv, args.has_dashes = [*args.argv, *argv[cut + 1 :]], cut < len(argv)
        return args

    def _respelt(self, argv: list[str]) -> list[str]:
        def respell(word: str) -> str:
            match = _LONG_FLAG.fullmatch(word)
            flag = "--" + match[1].replace("-", "_") if match else ""
            return (
                flag + (match[2] or "") if match and flag in self._option_string_actions else word
            )

        return [respell(word) for word in argv]

    def _refuse(self, unknown: list[str], advice: str = "") -> None:
        if unknown:
            word = unknown[0].partition("=")[0]
            nearest = did_you_mean(word, self._option_string_actions)
            advice = nearest + advice or f" See `{self.prog} --help`."
            raise UsageError(f"`{self.prog}` does not take {word}.{advice}")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        # With a width given, argparse does not import shutil for every flag that is declared.
        super().__init__(prog, max_help_position=30, width=100)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        code = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return code
    except KeyboardInterrupt as interrupt:
        below_the_echo = "\n" if sys.stderr.isatty() else ""  # A terminal has printed ^C.
        console.say(below_the_echo + (str(interrupt) or "Interrupted."))
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        from dora_like.process.tracebacks import show_error

        show_error(error)
        return error.exit_code if isinstance(error, XPError) else 1


def top_parser() -> Parser:
    listing = "\n".join(f"  {name:<11}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = Parser(
        prog="xp",
        usage="xp [--on REMOTE] [-P PACKAGE] [--main_module MODULE] [-v] COMMAND ...",
        description=f"Run experiments, on Slurm or on this machine.\n\ncommands:\n{listing}",
        epilog="`xp COMMAND --help` describes a command. Every flag takes _ or -.",
    )
    parser.add_argument("--on", metavar="REMOTE", help="run the command there, over ssh")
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
    is_served = argv[:1] == ["--serve"] and len(argv) == 3
    if is_served:  # A laptop's `xp --on` has started us.
        from dora_like.remote.serve import serve

        argv = serve(*argv[1:])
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
    if remote := "" if is_served else _remote(before.on, name, rest):
        from dora_like.cli import on

        project = _project(before)
        return on.run(remote, argv, name, lambda: command_parser(name).parse_command(rest), project)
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
    return import_module(f"dora_like.cli.{COMMANDS[name][0]}").run(args, _project(before)) or 0


def _remote(asked: str | None, name: str, rest: list[str]) -> str:
    """Where the command runs. Empty for this machine."""
    if asked and name in _ALWAYS_HERE:
        raise UsageError(f"`xp {name}` runs on this machine, so it does not go with --on.")
    flags = rest[: rest.index("--")] if "--" in rest else rest
    if name in _ALWAYS_HERE or {"-h", "--help"} & set(flags):
        return ""
    return env.ON.get() if asked is None else asked


def _project(before: argparse.Namespace) -> "Project":
    from dora_like.programs.project import Project

    return Project(before.package, before.main_module)
