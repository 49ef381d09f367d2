"""Which XPs would get other values from this environment, for a caller that imports no user code.

Only the program knows what it reads, so another process imports it.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module

from dora_like.conf import DoraConfig
from dora_like.errors import XPError
from dora_like.programs.first_import import watched
from dora_like.registry.jobs import Ticket, read_ticket
from dora_like.registry.store import Registry
from dora_like.versions.working.enter import enter_code

_TIMEOUT = 300  # Seconds for the import.


def changed(work: Sequence[tuple[Ticket, dict[str, list[str]]]]) -> dict[str, list[str]]:
    """Return the keys that differ, by signature. Each ticket comes with some XPs' arguments.

    Nothing differs if the program cannot be imported here, as when only its jobs have its packages.
    """
    by_program: dict[tuple[str, str], tuple[Ticket, dict[str, list[str]]]] = {}
    for ticket, argvs in work:
        by_program.setdefault((ticket.main, ticket.root), (ticket, {}))[1].update(argvs)
    found: dict[str, list[str]] = {}
    for ticket, argvs in by_program.values():
        question = json.dumps([ticket.dora_config().to_json(), ticket.token, argvs])
        try:
            done = subprocess.run(
                [sys.executable, "-m", __name__], input=question, capture_output=True, text=True,
                errors="replace", timeout=_TIMEOUT,
            )  # fmt: skip
        except subprocess.TimeoutExpired:
            raise XPError(
                f"importing {ticket.main} took too long. Use `xp grid --retry`."
            ) from None
        with suppress(ValueError):
            found |= json.loads(done.stdout)
    return found


def _answer() -> None:
    settings, token, argvs = json.load(sys.stdin)
    answer = os.dup(1)
    os.dup2(2, 1)  # The import may print.
    ticket = read_ticket(Registry(DoraConfig().update(settings)), token)
    assert ticket
    enter_code(replace(ticket, code=""))  # An import may write, which no snapshot must keep.
    module, _, name = ticket.main.partition(":")
    with watched(module, []):
        main = getattr(import_module(module), name)
    main.work_in(ticket.dora_config())
    found = {}
    for sig, argv in argvs.items():
        with suppress(XPError):  # Today's code refuses the arguments.
            found[sig] = main.changed_by_variables(sig, argv)
    with open(answer, "w") as file:
        json.dump({sig: keys for sig, keys in found.items() if keys}, file)


if __name__ == "__main__":
    _answer()
