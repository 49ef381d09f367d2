"""Which parts of the folders that a config names a run was seen to use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from . import fingerprints
from .places import Place, suffix_of

ANY_KIND = "*"
_MOST_ENTRIES = 20  # A run that enters more uses the whole folder.
_MOST_EARLY_USES = 5000
_TABLES = ".parquet .pq .arrow .feather .ipc .orc .csv .tsv .jsonl .gz"
_PICTURES = ".jpg .jpeg .png .bmp .webp .tif .tiff .exr"
_SOUNDS = ".wav .flac .mp3 .ogg .opus .m4a"
_FILMS = ".mp4 .avi .mkv .mov .webm"
# These packages open such files in native code, which raises no audit event.
_READ_UNSEEN = {
    "pyarrow polars duckdb": _TABLES,
    "opencv torchvision tensorflow nvidia-dali simpleitk rasterio": _PICTURES,
    "soundfile torchaudio torchcodec av": _SOUNDS,
    "opencv torchvision torchcodec av decord": _FILMS,
    "tables netcdf4": ".h5 .hdf5 .nc",
    "simpleitk": ".nii .gz .dcm .mha",
    "safetensors": ".safetensors",
    "tokenizers": ".json .txt",
    "sentencepiece": ".model",
    "lmdb": ".mdb",
    "duckdb": ".db .duckdb",
    "onnxruntime": ".onnx",
    "faiss": ".index .faiss",
    "tensorflow": ".tfrecord .tfrecords .pb .index",
    "xgboost lightgbm fasttext kenlm": ".bin .txt .svm .libsvm .model .arpa",
    "mujoco pybullet open3d": ".xml .urdf .stl .obj .ply .pcd",
}


def kinds_read_by(package: str) -> list[str]:
    """Return the suffixes of the files that this package may read unseen."""
    name = f"{package.lower().replace('_', '-')}-"
    return [
        kind
        for packages, kinds in _READ_UNSEEN.items()
        if name.startswith(tuple(f"{one}-" for one in packages.split()))
        for kind in kinds.split()
    ]


def line_of(folder: Place, cache: str) -> list[Any] | None:
    """Return the journal's line for a folder as it is now, unless it has no files."""
    found = fingerprints.of(folder.root, folder.name, cache, keeps_listing=True)
    if found in ("", fingerprints.EMPTY, fingerprints.MISSING):
        return None
    listing = fingerprints.kept_listing(cache, found)
    kinds = sorted({suffix_of(name).lower() for name in listing.files}) if listing else [ANY_KIND]
    return ["folder", folder.name, found, folder.root, kinds]


class NamedFolders:
    """It holds the uses that come before the folders are named, as at an import."""

    def __init__(self) -> None:
        self.roots: dict[str, str] | None = None  # The root from which each has its name.
        self._early: dict[tuple[str, bool], None] = {}
        self._entries: dict[str, set[str]] = {}

    def name(self, roots: dict[str, str] | None) -> list[tuple[str, bool]]:
        """Return the early uses, each as a name and whether a folder was listed."""
        self.roots, self._entries = roots, {}
        if len(self._early) >= _MOST_EARLY_USES:
            return [(folder, True) for folder in roots or ()]
        return list(self._early)

    def uses(self, name: str, is_listed: bool) -> Iterator[tuple[str, Place]]:
        """Yield what it means that a file was read, or a folder listed: each named folder that was
        thereby "entered" or "listed", and the "entry" of the innermost that now counts whole."""
        if self.roots is None:
            if len(self._early) < _MOST_EARLY_USES:
                self._early[name, is_listed] = None
            return
        path = f"{name}/" if is_listed else name
        holders = sorted((one for one in self.roots if path.startswith(f"{one}/")), reverse=True)
        for folder in holders:
            place = Place(folder, self.roots[folder])
            yield "listed" if folder == name else "entered", place
            entry, is_a_folder, _ = path[len(folder) + 1 :].partition("/")
            if is_a_folder and folder == holders[0]:
                entries = self._entries.setdefault(folder, set())
                if len(entries) >= _MOST_ENTRIES and entry not in entries:
                    yield "listed", place
                elif entry not in entries:
                    entries.add(entry)
                    yield "entry", Place(f"{folder}/{entry}", place.root)
