"""Which runs a job may learn from. Its code is its snapshot, whatever the checkout holds today."""

import os
from functools import cached_property

from dora_like.registry import files
from dora_like.registry.codes import read_place
from dora_like.registry.store import Registry
from dora_like.versions.comparing.staleness import Edit, RunVersion, Versions


class JobCode:
    """It looks at each file once, so make a new one for each decision."""

    def __init__(self, registry: Registry, root: files.PathLike, snapshot: str = "") -> None:
        self._registry, self._root = registry, root
        self._saved = snapshot and os.path.join(snapshot, read_place(snapshot))
        self.versions = Versions(registry, self._saved or root)

    @cached_property
    def _in_checkout(self) -> Versions:
        return Versions(self._registry, self._root)

    def differences(self, run: RunVersion) -> list[Edit]:
        """Return what would be different if this job did the run again."""
        if not self._saved or all(map(self._is_saved, run.changed)):
            return list(run.changed)
        # Data stays in the checkout, and a snapshot has no link to what has come since.
        there = self._in_checkout.of(run.sig, [run.began, *run.digests], run.xp)
        names = {edit.name for edit in there.changed}
        return [edit for edit in run.changed if self._is_saved(edit) or edit.name in names]

    def _is_saved(self, edit: Edit) -> bool:
        return edit.kind != "input" or os.path.isfile(os.path.join(self._saved, edit.name))
