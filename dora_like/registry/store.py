"""Where things are in a registry, and how a signature finds its folder."""

import os
import re
from contextlib import AbstractContextManager
from pathlib import Path

from dora_like import hooks
from dora_like.conf import DoraConfig
from dora_like.errors import XPError, did_you_mean
from dora_like.registry import disk
from dora_like.registry.files import list_folder

SIGNATURE = re.compile(r"[0-9a-f]{8,40}")
_PREFIX = re.compile(r"[0-9a-f]{1,40}")
EARLIER_RUN = re.compile(r"([\w.-]+)@([0-9]{1,9})")  # An XP or a grid, and the run's number.


class Registry:
    """Paths that are built once for each XP are strings: `Path` costs more than a local read."""

    remote = ""  # If this is a pulled copy of a remote's registry: the name of that remote.

    def __init__(self, dora: DoraConfig) -> None:
        self.dora = dora
        self.dir: Path = dora.dir
        self.xps = os.path.join(dora.dir, dora.xps)
        self.tickets = os.path.join(dora.dir, "tickets")
        self.cache = os.path.join(dora.dir, "cache")
        self.blamed_nodes = os.path.join(dora.dir, "nodes")

    def folder(self, sig: str) -> str:
        """Return the folder of an XP, or of an earlier run that is named SIG@N."""
        if "@" in sig and (run := EARLIER_RUN.fullmatch(sig)):
            # The XP's folder may be a link to a larger disk, and its runs stay on that disk.
            parent, name = os.path.split(os.path.realpath(f"{self.xps}/{run[1]}"))
            return f"{parent}/.{name}.earlier{int(run[2])}"
        return f"{self.xps}/{sig}"

    def own_file(self, sig: str, name: str) -> str:
        """One of our files about an XP, apart from those that its program writes."""
        return f"{self.folder(sig)}/.xp/{name}"

    def refresh(self, sig: str) -> None:
        """Forget what this host has seen of an XP's folder. `--clear` puts another in its place,
        and the program looks for its own files there with `exists`."""
        for folder in (self.dir, self.xps, self.folder(sig)):
            disk.refresh(folder)

    def sigs(self) -> list[str]:
        return sorted(name for name in list_folder(self.xps) if SIGNATURE.fullmatch(name))

    def find(self, prefix: str) -> str:
        """The registered signature that is, or alone starts with, `prefix`."""
        if run := EARLIER_RUN.fullmatch(prefix):
            raise XPError(
                f"{prefix} names an earlier run, which can only be read or deleted.\n"
                f"`xp info`, `ls`, `diff`, `plot`, `report` and `rm` take it. Here, give {run[1]}."
            )
        if not _PREFIX.fullmatch(prefix):
            raise XPError(f"{prefix!r} is not a signature: those are hex digits, like 97d170e1.")
        if SIGNATURE.fullmatch(prefix) and disk.refresh(self.folder(prefix)):
            return prefix
        known = self.sigs()
        matches = [sig for sig in known if sig.startswith(prefix)]
        if not matches:
            advice = did_you_mean(prefix, known) or " `xp ls` lists them."
            raise NoSuchXP(f"no XP in {self.dir} has the signature {prefix}.{advice}")
        if len(matches) > 1:
            some = ", ".join(matches[:5]) + (", ..." if len(matches) > 5 else "")
            raise XPError(f"{prefix} starts {len(matches)} signatures ({some}). Give more digits.")
        return matches[0]

    def avoided_nodes(self) -> dict[str, str]:
        """Return the nodes that jobs should keep away from, each with its latest failure."""
        if not list_folder(self.blamed_nodes):
            return {}
        avoided: dict[str, str] = hooks.load("recovery", "nodes").avoided(self)
        return avoided

    def lock(self, to_delete: bool = False) -> AbstractContextManager[None]:
        """Held to register XPs, submit, cancel or delete. A thread may take it again."""
        from dora_like.registry.lock import locked

        return locked(self.dir, to_delete)


class NoSuchXP(XPError):
    """A well-formed signature that this registry does not hold."""
