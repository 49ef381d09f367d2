"""`xp --on REMOTE COMMAND`: what each command needs, to run there."""

import argparse
from collections.abc import Callable

from dora_like.programs.project import Project
from dora_like.remote.proxy import Command, Proxy

# Any other command only reads, or goes by the records, and runs in the code that was last sent.
_SEND_THE_CODE = {"run", "launch", "grid", "import"}
_SEND_IT_FOR_ARGUMENTS = {"info"}  # Only today's code can say which XP they are.
_WRITE_A_FILE = {"plot", "report"}  # Their `--output` arrives here.


def run(
    remote: str, argv: list[str], name: str, parse: Callable[[], argparse.Namespace],
    project: Project,
) -> int:  # fmt: skip
    """`parse` imports the command, so it is called only where the arguments matter here."""
    proxy, command = Proxy(remote, project), Command(argv, is_a_program=name == "run")
    if name == "doctor":
        from dora_like.cli.doctor_on import examine

        return examine(proxy, command, parse(), project)
    if name in _WRITE_A_FILE and (output := parse().output):
        from dora_like.cli.query_flags import output_path

        output_path(output)  # It refuses a folder or a device.
        command.output = output.rstrip("/")
    sends = name in _SEND_THE_CODE or (name in _SEND_IT_FOR_ARGUMENTS and parse().argv)
    return proxy.run(command, proxy.code() if sends else None).status
