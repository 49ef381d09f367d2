"""The lists of all installed packages, which earlier releases stored. See used.py for today's."""

from dataclasses import dataclass

from dora_like.registry import files


@dataclass
class _Packages:
    versions: dict[str, str]


def read(registry_dir: files.PathLike, digest: object) -> dict[str, str] | None:
    is_digest = isinstance(digest, str) and digest.isalnum()
    path = f"{registry_dir}/packages/{digest}.json"
    stored = files.read_if_sound(_Packages, path) if is_digest else None
    return stored.versions if stored else None
