"""Finding the XPs that some arguments would have led to before a key was added, renamed or
excluded."""

from collections.abc import Container, Iterator, Mapping

from dora_like.identity.schema import Description
from dora_like.identity.signature import delta_text
from dora_like.registry.declarations import Declarations
from dora_like.registry.records import Record


class Relatives:
    """A declared key's default may have been anything, so it may be in one delta and not in the
    other. The XPs are indexed by which of those keys their delta has."""

    def __init__(
        self, records: Mapping[str, Record], declared: Declarations, excluded: Container[str]
    ) -> None:
        self._declared = declared
        self._index: dict[tuple[str, ...], dict[str, list[str]]] = {}
        for sig, record in records.items():
            delta = declared.translated({k: v for k, v in record.delta if k not in excluded})
            keys = tuple(sorted(filter(declared.concern, delta)))
            self._index.setdefault(keys, {}).setdefault(delta_text(delta.items()), []).append(sig)

    def of(self, description: Description) -> Iterator[str]:
        today = {**description.resolved, **dict(description.delta)}
        rest = [pair for pair in description.delta if not self._declared.concern(pair[0])]
        # A key that interpolates an added one may be as new as it is.
        written = [pair for pair in rest if "${" not in str(description.config.get(pair[0]))]
        for keys, by_delta in self._index.items():
            if all(key in today for key in keys):
                ours = [(key, today[key]) for key in keys]
                for text in dict.fromkeys(delta_text(pairs + ours) for pairs in (rest, written)):
                    yield from by_delta.get(text, [])
