"""The page is made to be sent, so its data holds no excluded argument and no secret."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dora_like.errors import XPError
from dora_like.identity.secrets import HIDDEN, Secrets
from dora_like.programs.command.running import RUNNING, announcement
from dora_like.report.filters import parse_filter, sign_of
from dora_like.report.for_others import ShownEntry, for_others
from dora_like.report.page.data import page_data
from dora_like.report.query import Found

_ALWAYS_EXCLUDED = ("dora.", "slurm.")  # Hydra's own file has them, in a folder of Dora's.


def public_data(
    found: Found, title: str, metric: str | None, x: str | None, is_excluded: Callable[[str], bool]
) -> dict[str, Any]:
    """Most comes from entries that hide things. The query, commands, logs and searches do not."""
    found = for_others(found, lambda key: key.startswith(_ALWAYS_EXCLUDED) or is_excluded(key))
    entries = {e.sig: e for e in found.matching if isinstance(e, ShownEntry)}
    secrets = Secrets({text for entry in entries.values() for text in entry.secrets.known})
    if found.order and found.order.kind == "excluded":  # The rows keep that order.
        found = found._replace(order=None)
    where = [_filter(found, text, secrets, is_excluded) for text in found.query.where]
    found = found._replace(query=found.query._replace(where=where))
    data = page_data(found, secrets.value("", title), metric, x)
    for xp in (*data["xps"], *data["leftOut"]):
        if "command" in xp:  # Its own check knows only the secrets of this shell.
            xp["command"] = entries[xp["sig"]].secrets.value("", xp["command"])
        if "log" in xp:
            xp["log"] = _log(entries[xp["sig"]], xp["log"])
    for search in data["searches"]:
        # A search that has stopped quotes the reason of a trial that failed.
        for entry in entries.values():
            if entry.sheep.reason and search["grid"] in entry.grids:
                search["line"] = entry.withheld.text(search["line"])
        search["line"] = secrets.text(search["line"])
    return data


def _filter(found: Found, text: str, secrets: Secrets, is_excluded: Callable[[str], bool]) -> str:
    word, sign = parse_filter(text)[0], sign_of(text) or ""
    key, wanted = found.keys.find(word), text.partition(sign)[2].strip()
    is_left_out = key.kind == "excluded" or (key.kind == "config" and is_excluded(key.name))
    shown = HIDDEN if is_left_out else secrets.value(key.name, wanted)
    return text if shown == wanted else f"{word}{sign}{shown}"


def _log(entry: ShownEntry, log: str) -> str:
    """An earlier release wrote a command's excluded keywords in its line, even short ones."""
    if RUNNING in log:
        ours = RUNNING + HIDDEN
        with suppress(XPError, ValueError):
            ours = announcement(entry.sheep.xp)
        log = re.sub(rf"(?m)^{RUNNING}.*", lambda _: ours, log)
    return entry.withheld.text(log)
