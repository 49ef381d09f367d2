"""Rewrites the parts of the manual that come from the code: `python tests/reference_pages.py`."""

import argparse
from pathlib import Path

from dora_like import cli, env

DOCS = Path(__file__).resolve().parent.parent / "docs"
MARK = "<!-- The rest of this page is written by tests/reference_pages.py. -->"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in line) + " |" for line in lines
    )


def environment():
    def row(variable):
        default = "" if variable.default in ("", []) else f"`{variable.default}`"
        alias = f" Dora's `{variable.alias}` works too." if variable.alias else ""
        return [f"`{variable.name}`", variable.parse.__name__, default, variable.help + alias]

    public = [row(variable) for variable in env.ALL if not variable.internal]
    internal = [[f"`{variable.name}`", variable.help] for variable in env.ALL if variable.internal]
    return [
        table(["variable", "type", "default", "meaning"], public),
        "## Set by `xp`",
        "These are for its own processes. Do not set them.",
        table(["variable", "meaning"], internal),
    ]


def flag(action):
    value = "|".join(action.choices) if action.choices else action.metavar or action.dest.upper()
    words = [", ".join(action.option_strings), "" if action.nargs == 0 else value]
    return [f"`{' '.join(filter(None, words))}`", action.help % vars(action)]


def commands():
    for name in cli.COMMANDS:
        parser = cli.command_parser(name)
        shown = [a for a in parser._actions if a.dest not in ("help", "verbose")]
        rows = [flag(action) for action in shown if action.help not in (None, argparse.SUPPRESS)]
        yield from [f"## xp {name}", parser.description]
        yield from [table(["argument", "meaning"], rows)] if rows else []


def pages():
    for name, parts in {"environment.md": environment(), "commands.md": commands()}.items():
        head = (DOCS / name).read_text().partition(MARK)[0]
        yield DOCS / name, head + "\n\n".join([MARK, *parts]) + "\n"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
