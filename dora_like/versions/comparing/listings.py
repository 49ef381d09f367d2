"""Comparing the names of the files in a folder that a run has listed, and has then read from."""

import os
from functools import cache, cached_property

from dora_like.registry import files, used
from dora_like.registry.store import Registry
from dora_like.versions import contents
from dora_like.versions.startup import fingerprints
from dora_like.versions.startup.own_files import OwnFiles, Writer


class Listings:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.differ = cache(self._differ)

    def _differ(self, root: str, name: str, then: str, now: str) -> bool:
        """Return True if a file has come or gone, and no run is known to have done that."""
        if then == now:
            return False
        kept = contents.cache_folder(self._registry)
        old, new = (fingerprints.kept_listing(kept, one) for one in (then, now))
        if not (old and new):
            return True
        names = (os.path.join(os.path.dirname(name), one) for one in old.files.keys() ^ new.files)
        return not all(self._written.includes(one, os.path.join(root, one)) for one in names)

    @cached_property
    def _written(self) -> OwnFiles:
        written = OwnFiles(Writer("", 0, ""))
        for name in files.list_folder(f"{self._registry.dir}/used"):
            record = used.read(self._registry, name.removesuffix(".json"))
            for line in record.own if record else ():
                written.learn(line)
        return written
