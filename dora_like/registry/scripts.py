"""The files that an XP's command names, as each of its attempts found them. We cannot see a
command's defaults, so this is all that shows that they may have changed."""

from collections.abc import Mapping
from dataclasses import dataclass

from dora_like.registry import files
from dora_like.registry.store import Registry


@dataclass
class _Scripts:
    digests: dict[str, list[str]]


def read(registry: Registry, sig: str) -> dict[str, list[str]]:
    """By file, each version in turn."""
    found = files.read_if_sound(_Scripts, registry.own_file(sig, "scripts.json"))
    return found.digests if found else {}


def note(registry: Registry, sig: str, now: Mapping[str, str]) -> list[str]:
    """Returns the files that have changed since the last attempt."""
    seen = read(registry, sig)
    new = [name for name, digest in now.items() if seen.get(name, [])[-1:] != [digest]]
    if new:
        digests = seen | {name: [*seen.get(name, []), now[name]] for name in new}
        files.write_record(registry.own_file(sig, "scripts.json"), {"digests": digests})
    return [name for name in new if name in seen]
