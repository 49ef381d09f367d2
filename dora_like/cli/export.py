"""`xp export`: XPs as a string that `xp import` and `dora import` read."""

import argparse
import base64
import json
import textwrap
import zlib

from dora_like.errors import XPError
from dora_like.identity.variants import code_of
from dora_like.programs.project import Project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sigs", nargs="+", metavar="SIG", help="a signature, or its start")


def run(args: argparse.Namespace, project: Project) -> None:
    for sig in args.sigs:
        if parent := project.main.extended_by(sig):
            raise XPError(f"XP {sig} extends {parent}, so its arguments alone do not describe it.")
        if code_of(project.xp(sig).delta):
            raise XPError(f"XP {sig} is a variant, so its arguments alone do not describe it.")
    print(encode([_public(project, sig) for sig in args.sigs]))


def _public(project: Project, sig: str) -> list[str]:
    argv = project.main.get_argv_from_sig(sig)
    try:
        return project.main.public_argv(argv, project.xp(sig).sig)
    except XPError as error:
        raise XPError(f"XP {sig} cannot be exported: {error}.") from None


def encode(argvs: list[list[str]]) -> str:
    return textwrap.fill(base64.b64encode(zlib.compress(json.dumps(argvs).encode())).decode())
