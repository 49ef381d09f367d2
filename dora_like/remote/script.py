"""The shell scripts that run on a remote, and the marks by which it reports.

A mark is `\\x1e TOKEN EVENT DETAIL \\x1f`, amid the output. Its token is new for each session, so
nothing else prints one. What comes before the mark `begin` is the login's, and not the command's.
"""

import base64
import json
import os
from shlex import quote
from typing import Any

from dora_like import env
from dora_like.hooks import SENT_FOLDER
from dora_like.remote.settings import Remote

PROTOCOL = 1  # Of a request, and of the marks that answer it.
MARK_END = b"\x1f"


def mark_start(token: str) -> bytes:
    return f"\x1e{token} ".encode()


def mark(token: str, event: str, detail: str = "") -> bytes:
    return mark_start(token) + f"{event} {detail}".encode() + MARK_END


def for_any_shell(script: str) -> str:
    """sshd hands a command to the user's shell, and csh and fish each quote in their own way."""
    packed = base64.b64encode(os.fsencode(script)).decode()
    return f"exec sh -c 'eval \"$(echo {packed} | base64 -d)\"'"


def enter(remote: Remote, make: bool = False) -> str:
    """Goes to `dir`. Only a leading `~` is not text."""
    folder = remote.dir.removeprefix("~/") if remote.dir != "~" else "."
    folder = quote(folder if folder.startswith("/") else f"./{folder}")
    return f"cd && mkdir -p {folder} && cd -P {folder}" if make else f"cd && cd -P {folder}"


def run(remote: Remote, request: dict[str, Any], sender: str, tree: str) -> str:
    """Serves a request in a login shell: in `tree`, or with none in the code that is there."""

    def say(event: str, detail: str = "") -> str:
        return f"printf '\\036{request['token']} {event} %s\\037' \"{detail}\""

    on_interrupt = f"trap {quote(say('interrupted') + '; exit 130')} INT"
    # The outer script, in `sh`, finds the code. It hands the lines of `inside` to a login shell.
    inside = [on_interrupt, 'cd "$xp_home"']
    for number, line in enumerate(remote.setup):
        inside.append(f"{{ {line}\n}} </dev/null || {{ {say('setup', str(number))}; exit 1; }}")
    if request["probes"]:
        inside.append(say("python", "$(python3 -V 2>&1) at $(command -v python3)"))
    inside += [
        f"command -v xp >/dev/null || {{ {say('no_xp')}; exit 1; }}",
        say("found_xp"),
        f'exec xp --serve {quote(json.dumps(request))} "$xp_home"',
    ]
    last, own = f"{SENT_FOLDER}/last", f"{SENT_FOLDER}/last-{sender}"
    lines = [say("hello"), on_interrupt, f"{enter(remote)} || {{ {say('missing')}; exit 1; }}"]
    if tree:
        lines += [
            f"[ -d {SENT_FOLDER}/{tree} ] || {{ {say('missing')}; exit 1; }}",
            f'[ "$(readlink {own})" = {tree} ] || ln -sfn {tree} {own}',
            f'[ "$(readlink {last})" = {tree} ] || ln -sfn {tree} {last}',
            f"code=$PWD/{SENT_FOLDER}/{tree}",
        ]
    else:
        lines.append(
            f'code=$({{ cd -P ./{own} || cd -P ./{last} || true; }} 2>/dev/null && echo "$PWD")'
        )
    lines += [
        f'export xp_home="$PWD" {env.CODE.name}="$code"',
        "case $SHELL in */bash | */zsh | */ksh) shell=$SHELL ;; *) shell=bash ;; esac",
        f'"$shell" -l -c {quote(chr(10).join(inside))}',
    ]
    return "\n".join(lines)
