"""Reading and writing Hydra's overrides, such as `optim.lr=0.1`, `+extra=[1,2]` and `~seed`."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from functools import cache, lru_cache
from typing import Any, NamedTuple

from hydra._internal.grammar.utils import escape_special_characters
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf, grammar_parser
from omegaconf.errors import GrammarParseError

from dora_like.errors import XPError

# Hydra's parser takes longer over one override than we may spend on an XP.
_SIMPLE = re.compile(
    r"(?P<prefix>\+{0,2})(?P<key>[a-zA-Z_]\w*(?:\.[a-zA-Z_]\w*)*)=(?:"
    r"(?P<int>-?(?:0|[1-9]\d*))"
    r"|(?P<float>-?(?:0|[1-9]\d*)(?:\.\d+)?(?:e[-+]?\d+)?)"
    r'|"(?P<str>[^"\\]*)")',
    re.ASCII,
)
_CONVERT = {"int": int, "float": float, "str": str}


class Override(NamedTuple):
    """`prefix` is "", "+", "++" or "~". `package` is what follows `@`. `value` is shared."""

    line: str
    prefix: str
    key: str
    package: str | None
    value: Any

    @property
    def target(self) -> str:
        return self.key if self.package is None else f"{self.key}@{self.package}"


_parser = cache(OverridesParser.create)


@lru_cache(maxsize=4096)
def parse(line: str) -> Override:
    if (match := _SIMPLE.fullmatch(line)) and (kind := match.lastgroup):
        return Override(line, match["prefix"], match["key"], None, _CONVERT[kind](match[kind]))
    if line.startswith("-"):
        raise XPError(f"{line} is a flag, and a Hydra program's arguments are written key=value.")
    try:
        parsed = _parser().parse_override(line)
    except HydraException:
        raise XPError(
            f"Hydra cannot parse the argument {line}\n"
            "Write key=value, with quotes around unusual text: \"key='a (b)'\"."
        ) from None
    if parsed.is_sweep_override():
        raise XPError(
            f"the argument {line} is a sweep, and an XP has one value for each key.\n"
            "Write a list as key=[a,b] and text as \"key='a,b'\". To sweep, use a grid."
        )
    prefix = line[: len(line) - len(line.lstrip("+~"))]
    return Override(line, prefix, parsed.key_or_group, parsed.package, parsed.value())


def last_wins(argv: Iterable[str]) -> list[str]:
    """Where the text before `=` repeats, only the last argument, in its place."""
    kept: dict[str, str] = {}
    for line in argv:
        left = line.partition("=")[0]
        kept.pop(left, None)
        kept[left] = line
    return list(kept.values())


def merge(argv: Sequence[str], later: Sequence[str]) -> list[str]:
    """Also drops the earlier arguments that would make Hydra refuse a later one."""
    refused = set()
    for line in later:
        left = line.partition("=")[0]
        if not left.startswith(("+", "~")):
            refused.add("~" + left)
        elif left.startswith("+") and not left.startswith("++") and "={" not in line:
            refused.update((left[1:], "+" + left))
    return last_wins([*(line for line in argv if line.partition("=")[0] not in refused), *later])


def without(argv: Sequence[str], is_excluded: Callable[[str], bool]) -> list[str]:
    """Return the arguments without the excluded ones, which may also be keys inside a dict."""

    def pruned(key: str, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        inner = {name: f"{key}.{name}" for name in value}
        return {k: pruned(inner[k], v) for k, v in value.items() if not is_excluded(inner[k])}

    kept = []
    for one in map(parse, last_wins(argv)):
        if is_excluded(one.key) or is_excluded(one.target):
            continue
        value = pruned(one.key, one.value)
        is_whole = value is one.value or value == one.value
        kept.append(one.line if is_whole else f"{one.prefix}{one.target}={literal(value)}")
    return kept


def choice(group: str, option: Any) -> str:
    """The argument that picks a group's option. Its text goes into the signature as it is."""
    if option is None:
        return f"~{group}"
    if isinstance(option, list | tuple):
        return f"{group}={[str(item) for item in option]}"
    if isinstance(option, Mapping):
        return f"{group}={literal(option)}"
    bare = f"{group}={option}"
    return bare if _reads_as(bare, str(option)) else f"{group}={literal(str(option))}"


def _reads_as(line: str, value: Any) -> bool:
    try:
        return bool(parse(line).value == value)
    except XPError:
        return False


def literal(value: Any) -> str:
    """Text that Hydra reads as this value. `${key}` is an interpolation, as it is in Dora."""
    if OmegaConf.is_config(value):
        return literal(OmegaConf.to_container(value))
    if isinstance(value, Enum):
        value = value.value if isinstance(value, str | int) else value.name  # As JSON has them.
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "tolist"):  # NumPy and torch.
        value = value.tolist()
    if value is None:
        return "null"
    if isinstance(value, int | float):
        return repr(value).lower()
    if isinstance(value, str):
        return QuotedString(_well_formed(value), Quote.double).with_quotes()
    if isinstance(value, list | tuple | range):
        return "[" + ", ".join(literal(item) for item in value) + "]"
    if isinstance(value, Mapping):
        items = (f"{_dict_key(key)}: {literal(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    raise XPError(
        f"Hydra cannot be given {value!r}, of type {type(value).__name__}. "
        "Use numbers, text, None, lists and dicts."
    )


def _well_formed(text: str) -> str:
    """A `${` that OmegaConf could not read as an interpolation is text."""
    try:
        if "${" in text:
            grammar_parser.parse(text)
    except GrammarParseError:
        return escape(text)
    return text


def _dict_key(key: Any) -> str:
    text = escape_special_characters(key) if isinstance(key, str) else literal(key)
    if not _reads_as(f"key={{{text}: 0}}", {key: 0}):
        raise XPError(f"Hydra cannot be given a dict with the key {key!r}. Put it in a YAML file.")
    return text


def escape(text: str) -> str:
    """What OmegaConf resolves to this very text."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text) if "${" in text else text
