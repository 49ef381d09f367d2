"""Data that lies outside the project, and that neither the config nor `inputs` names."""

from __future__ import annotations

import os
import sys

from .places import Place, Places, is_an_environment

_SYSTEM = (
    "/usr/", "/etc/", "/proc/", "/sys/", "/dev/", "/run/", "/var/run/", "/var/spool/", "/var/log/",
    "/var/lib/", "/bin/", "/sbin/", "/lib/", "/lib64/", "/System/", "/Library/",
)  # fmt: skip
_TEMPORARY = ("/tmp", "/var/tmp")
_MOST_REMEMBERED = 50_000
# They open the file that the program gives them. Other libraries mostly read files of their own.
LOADERS = (
    "numpy", "scipy", "pandas", "PIL", "imageio", "skimage", "sklearn", "joblib", "h5py", "nibabel",
    "pydicom", "librosa", "pycocotools", "torchvision", "webdataset", "fsspec", "smart_open",
)  # fmt: skip


class OutsideData:
    def __init__(self, places: Places) -> None:
        self.places = places
        self._real: dict[str, str] = {}
        roots = [root for name, root in places.tops.values() if not name]
        self._near = tuple(f"{os.path.dirname(root)}/" for root in roots[:1])
        self._wide = [f"{os.path.realpath(one)}/" for one in (*roots, os.path.expanduser("~"))]
        temporary = filter(None, (*_TEMPORARY, os.environ.get("TMPDIR")))
        self._temporary = tuple(f"{os.path.realpath(one)}/" for one in temporary)
        prefixes = {os.path.realpath(one) for one in (sys.prefix, sys.base_prefix)} - {"/"}
        self._system = (*_SYSTEM, *(f"{one}/" for one in prefixes))

    def of(self, path: str) -> Place | None:
        """Return the place of a file that is not the project's, if it may be data."""
        folder, name = os.path.split(path)
        if name.startswith(".") or name.endswith((".py", ".pyc", ".so", ".lock")):
            return None
        if (real := self._real.get(folder)) is None:
            if len(self._real) > _MOST_REMEMBERED:
                self._real = {}
            real = os.path.realpath(folder)
            real = self._real[folder] = real if self._may_hold_data(real) else ""
        return Place(f"{real}/{name}") if real else None

    def may_be_a_dataset(self, folder: str) -> bool:
        """Return True if one pattern may stand for the files at any depth in this folder."""
        is_wide = any(one.startswith(f"{folder}/") for one in self._wide)
        return not is_wide and self._may_hold_data(folder)

    def _may_hold_data(self, real: str) -> bool:
        inside = f"{real}/"
        if real == "/" or inside.startswith(self._system) or self.places.is_owned(real):
            return False
        near = next((one for one in self._near if inside.startswith(one)), "/")
        if inside.startswith(self._temporary) and near in ("/", *self._temporary):
            return False  # Unless the project lies there too, and this is beside it.
        parts = inside[len(near) :].split("/")
        if any(
            one.startswith(".") or "cache" in one.lower() or "-packages" in one for one in parts
        ):
            return False
        while len(real) > 1:
            if real in self.places.tops or is_an_environment(real):
                return False
            real = os.path.dirname(real)
        return True
