"""`xp import`: register the XPs of a string from `xp export` or `dora export`."""

import argparse
import base64
import json
import shlex
import sys
import zlib

from dora_like import console
from dora_like.cli import options
from dora_like.errors import XPError
from dora_like.programs.project import Project

# Bytes, before and after decompression. 10,000 XPs of 20 arguments each fit in both.
_LARGEST_STRING = 2 << 20
_LARGEST_JSON = 8 << 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The string is read from standard input."
    options.add_on_drift(parser)


def run(args: argparse.Namespace, project: Project) -> None:
    if sys.stdin.isatty():
        console.say("Paste the string, then press Ctrl-D.")
    argvs = decode(sys.stdin.buffer.read(_LARGEST_STRING + 1))
    main = project.main
    if len(argvs) > main.dora.max_grid_size:
        raise XPError(
            f"the string holds {len(argvs):,} XPs, over the limit of {main.dora.max_grid_size:,}. "
            "Import fewer at a time, or raise the dora setting max_grid_size."
        )
    lookup, xps = main.lookup(args.on_drift), []
    for argv in argvs:
        try:
            xps.append(lookup.find(lookup.own_argv(argv)))
        except XPError as error:
            raise XPError(f"nothing was imported: `{shlex.join(argv)}` fails: {error}") from None
    lookup.check()
    lookup.commit()
    for xp in xps:
        print(console.printable(f"Imported XP {xp.sig}: {main.get_name(xp)}"))


def decode(text: bytes) -> list[list[str]]:
    too_large = XPError("the string is too large. Export fewer XPs at a time.")
    if len(text) > _LARGEST_STRING:
        raise too_large
    if not text.strip():
        raise XPError("standard input is empty. Pipe in, or paste, the output of `xp export`.")
    inflater = zlib.decompressobj()
    try:
        packed = base64.b64decode(b"".join(text.split()), validate=True)
        content = inflater.decompress(packed, _LARGEST_JSON + 1)
        if len(content) > _LARGEST_JSON:
            raise too_large
        argvs = json.loads(content) if inflater.eof and not inflater.unused_data else None
    except (ValueError, zlib.error, RecursionError):
        argvs = None
    if not isinstance(argvs, list) or not all(map(_is_argv, argvs)):
        raise XPError("the string is damaged or cut short. Copy the whole output of `xp export`.")
    return argvs


def _is_argv(argv: object) -> bool:
    return isinstance(argv, list) and all(isinstance(a, str) and "\0" not in a for a in argv)
