"""The variables that a command's shell scripts may take from the environment."""

import re
from collections.abc import Iterable

# The shell gives these their values itself.
_OF_THE_SHELL = re.compile(
    r"(BASH|ZSH)\w*|OPT(ARG|IND)|FUNCNAME|PIPESTATUS|S?RANDOM|PS\d|SECONDS|LINENO|PPID|EUID|IFS|REPLY"
)
_EXPANDED = re.compile(r"(?<!\\)\$(?:\{([A-Za-z_]\w*)(?::?[-=+?]([^}]*))?|([A-Za-z_]\w*))")
# Each ends where the variable has its value, so `A=${A:-1}` expands it first.
_ASSIGNED = re.compile(
    r"""(?mx) (?: ^ | (?<=[;&|()\s]) ) (?P<name>[A-Za-z_]\w*)=
    (?= (?P<value> (?: "[^"]*" | '[^']*' | \$\([^)]*\)+ | \$\{[^}]*\} | [^\s;&|] )* ) )"""
)
_ALWAYS_ASSIGNED = re.compile(r"(?m)^(?:export[ \t]+)?(\w+)=")
_BOUND = re.compile(r"\b(?:for|read|unset|getopts[ \t]+\S+)((?:[ \t]+(?!in\b)[-\w]+)+)")


def from_the_environment(scripts: Iterable[str]) -> dict[str, str]:
    """Return each with the default of its first use, which may be empty.

    One that a script has set by then is left out. A default shows that it may come from outside,
    if it is only set in a branch or by another script.
    """
    uses: list[tuple[str, str | None]] = []
    own: set[str] = set()
    for text in scripts:
        settings = [(found.end("value"), found["name"]) for found in _ASSIGNED.finditer(text)]
        settings += [(one.end(), name) for one in _BOUND.finditer(text) for name in one[1].split()]
        set_at = {name: end for end, name in sorted(settings, reverse=True)}
        always_set = set(_ALWAYS_ASSIGNED.findall(text))
        first: dict[str, str | None] = {}
        for found in _EXPANDED.finditer(text):
            name, has_a_default = found[1] or found[3], found[2] is not None
            may_be_unset = has_a_default and name not in always_set
            if may_be_unset or found.start() < set_at.get(name, len(text)):
                first.setdefault(name, found[2])
        uses += first.items()
        own |= set_at.keys() - first.keys()
    return {
        name: re.sub(r"""["']|\$(PWD\b|\(pwd\))/""", "", default or "")
        for name, default in reversed(uses)
        if (default is not None or name not in own) and not _OF_THE_SHELL.fullmatch(name)
    }
