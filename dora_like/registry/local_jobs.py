"""What the local backend keeps beside a ticket."""

from dataclasses import dataclass, field

from dora_like.registry import files
from dora_like.registry.states import State


@dataclass
class QueueState:
    """Written by the ticket's runner alone. A member in neither field is still queued."""

    pid: int
    process_started: str
    running: list[int] = field(default_factory=list)
    ended: dict[str, State] = field(default_factory=dict)  # By index.
    machine: str = ""


@dataclass
class CancelRequest:
    indices: list[int]
    only_pending: bool


def read_progress(ticket_folder: str) -> QueueState | None:
    return files.read_as(QueueState, f"{ticket_folder}/local.json")


def write_progress(ticket_folder: str, progress: QueueState) -> None:
    files.write_record(f"{ticket_folder}/local.json", vars(progress))


def ask_to_cancel(ticket_folder: str, name: str, indices: list[int], only_pending: bool) -> str:
    """Returns the request's path. The runner removes it once it has acted."""
    path = f"{ticket_folder}/cancel/{name}.json"
    files.write_record(path, vars(CancelRequest(indices, only_pending)))
    return path


def cancel_requests(ticket_folder: str) -> list[tuple[str, list[int], bool]]:
    paths = [f"{ticket_folder}/cancel/{n}" for n in files.list_folder(f"{ticket_folder}/cancel")]
    found = [(path, files.read_if_sound(CancelRequest, path)) for path in paths]
    return [(path, asked.indices, asked.only_pending) for path, asked in found if asked]
