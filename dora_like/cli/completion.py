"""`xp completion`: a script that completes commands, flags, grids and signatures."""

import argparse
import re
from contextlib import suppress

from dora_like import cli
from dora_like.errors import UsageError, XPError
from dora_like.programs.project import Project
from dora_like.registry import grids

_KINDS = {
    "grids": "NAME",
    "sigs": "SIG",
    "targets": "GRID|SIG",
    "remotes": "REMOTE",
}  # With the metavar that asks for it.
_ASK = "xp completion --list {} 2>/dev/null"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'Add this line to ~/.bashrc:  eval "$(xp completion bash)"'
    parser.add_argument("shell", nargs="?", choices=("bash", "zsh"), help="your shell")
    parser.add_argument("--list", choices=tuple(_KINDS), help=argparse.SUPPRESS)


def run(args: argparse.Namespace, project: Project) -> None:
    if args.list:
        # The shell expands these words, so only plain ones may reach it.
        print("\n".join(w for w in _words(args.list, project) if re.fullmatch(r"[\w.-]+", w)))
    elif args.shell:
        print(_script(args.shell))
    else:
        raise UsageError('name your shell, as in: eval "$(xp completion bash)".')


def _words(kind: str, project: Project) -> list[str]:
    words: list[str] = []
    with suppress(XPError):
        if kind == "grids":
            from dora_like.grid.explorer import list_grids

            words += list_grids(project, project.dora.grid_package)
        elif kind == "remotes":
            from dora_like.remote import settings

            words += settings.names(project.typed_in)
        else:
            words += grids.names(project.registry) if kind == "targets" else []
            words += project.registry.sigs()
    return words


def _script(shell: str) -> str:
    import shtab

    top = cli.top_parser()
    vars(top._option_string_actions["--on"])["complete"] = dict.fromkeys(
        ("bash", "zsh"), "_xp_remotes"
    )
    commands = top.add_subparsers()
    for name, (_, summary) in cli.COMMANDS.items():
        ours = cli.command_parser(name)
        command = commands.add_parser(name, help=summary, parents=[ours], add_help=False)
        for action in command._actions:
            kind = next((k for k, metavar in _KINDS.items() if metavar == action.metavar), None)
            if kind and (kind != "grids" or name == "grid"):
                vars(action)["complete"] = {"bash": f"_xp_{kind}", "zsh": f"_xp_{kind}"}
            elif action.metavar in ("FILE", "DIR"):
                vars(action)["complete"] = shtab.FILE
            if action.nargs == "?" and not action.option_strings:
                action.nargs = None  # Or shtab would offer it for every later word too.
    body = 'compgen -W "$({})" -- "$1"' if shell == "bash" else "compadd -- $({})"
    helpers = [f"_xp_{kind}() {{ {body.format(_ASK.format(kind))}; }}" for kind in _KINDS]
    script = shtab.complete(top, shell, preamble="\n".join(helpers))
    # With shtab's `(*)`, zsh completes only the first of several words.
    return re.sub(r'(?m)^  "\(\*\)::?', '  "*:', script) if shell == "zsh" else str(script)
