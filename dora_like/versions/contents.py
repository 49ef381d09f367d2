"""The fingerprints of files, and the stored text of the small source and config files.

The same function fingerprints a file when an attempt uses it and when we look at it today.
"""

import os
import re
from contextlib import suppress

from dora_like.identity.secrets import Secrets, found_in, is_secret
from dora_like.registry import files, used
from dora_like.registry.store import Registry
from dora_like.versions.snapshots.private import is_private_file
from dora_like.versions.startup import fingerprints
from dora_like.versions.startup.fingerprints import MISSING
from dora_like.versions.startup.installed import Site

__all__ = ["MISSING", "InstalledPackages", "fingerprint", "has_text", "keep_text", "text"]

_CONFIGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".sh")
_LARGEST_SOURCE = 1 << 20
_LARGEST_CONFIG = 1 << 16  # A larger one is data.
_OF_A_TEXT = re.compile(r"[0-9a-f]{24}")
_SETTING = re.compile(r"""(?m)^[\s-]*(?:export )?["']?([\w.-]+)["']? *[:=] *["']?([^\s"',#]+)""")
_STRING_OR_COMMENT = re.compile(
    r"""(?s)\#[^\n]*|'''.*?'''|\"\"\".*?\"\"\"|'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*\""""
)


def fingerprint(
    registry: Registry, root: files.PathLike, name: str, keeps_listing: bool = False
) -> str:
    """Return today's fingerprint of an entry of `Used.files`: a file, a folder or a pattern.

    It is MISSING if nothing is there, and empty if it cannot be read.
    """
    return fingerprints.of(os.fspath(root), name, cache_folder(registry), keeps_listing)


def cache_folder(registry: Registry) -> str:
    return f"{registry.cache}/fingerprints"


def text(registry: Registry, fingerprint: str) -> bytes | None:
    """Return the content that had this fingerprint, if it was stored."""
    if not _OF_A_TEXT.fullmatch(fingerprint):
        return None
    with suppress(files.Unreadable):
        content = files.read_bytes(_text_path(registry, fingerprint))
        if content is not None and fingerprints.of_bytes(content) == fingerprint:
            return content
    return None


def has_text(name: str) -> bool:
    """Return True if files of this kind have their text stored."""
    return name.endswith((".py", *_CONFIGS))


def keep_text(registry: Registry, path: str, fingerprint: str) -> None:
    """Store a small source or config file, if it still has this fingerprint and has no secret."""
    if not (has_text(path) and _OF_A_TEXT.fullmatch(fingerprint)):
        return
    if used.renew(stored := _text_path(registry, fingerprint)):
        return
    is_python = path.endswith(".py")
    with suppress(OSError, files.Unreadable, files.CannotWrite):
        if os.path.getsize(path) > (_LARGEST_SOURCE if is_python else _LARGEST_CONFIG):
            return
        content = files.read_bytes(path)
        if content is None or fingerprints.of_bytes(content) != fingerprint:
            return
        is_private = is_private_file(os.path.realpath(path))
        if not (is_private or holds_a_secret(content.decode(errors="replace"), is_python)):
            files.write_whole(stored, content)


def holds_a_secret(source: str, is_python: bool) -> bool:
    return "PRIVATE KEY-----" in source or bool(secrets_in(source, is_python))


def secrets_in(source: str, is_python: bool) -> set[str]:
    known = {secret for secret in Secrets.of_the_environment().known if secret in source}
    found = set(found_in("", source))
    if not is_python:
        return known | found | {pair[1] for pair in _SETTING.findall(source) if is_secret(*pair)}
    # In `login(token=args.token)`, what follows the name is code and not a value.
    literals = "\n".join(_STRING_OR_COMMENT.findall(source)) if found else ""
    return known | {secret for secret in found if secret in literals}


def _text_path(registry: Registry, fingerprint: str) -> str:
    return f"{registry.dir}/used/texts/{fingerprint}"


class InstalledPackages:
    """Looks up today's version of packages in the places where attempts found them."""

    def __init__(self, root: files.PathLike) -> None:
        self._root = root
        self._sites: dict[str, Site | None] = {}

    def version(self, place: str, package: str) -> str | None:
        """Return "" if it has been removed, and None if the place cannot be seen from here."""
        if place not in self._sites:
            try:
                self._sites[place] = Site(os.path.join(self._root, place))
            except OSError:
                self._sites[place] = None
        site = self._sites[place]
        return site.version(package.partition("@")[0]) if site else None
