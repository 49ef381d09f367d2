"""What a list of overrides means: its config, and Dora's delta. docs/hydra.md gives the rules."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from dora_like.errors import XPError
from dora_like.identity.comparison import same
from dora_like.identity.outside import as_recorded
from dora_like.identity.schema import Description
from dora_like.identity.signature import signature
from dora_like.programs.hydra.compose import Composer, searchpath_of
from dora_like.programs.hydra.overrides import Override, last_wins, parse
from dora_like.programs.hydra.tree import Branch, Variables, differences, name_of, plain

Pairs = list[tuple[str, Any]]
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)(\w[\w.-]*)(?![\w.-]*\s*:)")


class Reading:
    """The arguments, sorted by what they act on, and the config that they give."""

    def __init__(
        self, composer: Composer, argv: Sequence[str], variables: Variables = Variables.NONE
    ) -> None:
        self._composer, self._variables = composer, variables
        self.argv = last_wins(argv)
        overrides = [parse(line) for line in self.argv]
        self._searchpath = searchpath_of(overrides)
        self._choices: list[Override] = []  # They change the defaults list.
        self._values: list[Override] = []
        self._plain_choices: list[Override] = []  # Dora's `group=option`, whatever follows the `=`.
        for override in overrides:
            is_group = composer.is_group(override.key, self._searchpath)
            is_plain = is_group and override.line.startswith(override.key + "=")
            # Dora does not see a group that only `hydra.searchpath` has.
            if is_plain and composer.repository.group_exists(override.key):
                self._plain_choices.append(override)
            if is_group and not isinstance(override.value, dict):
                self._choices.append(override)
            elif override.key != "hydra.searchpath":
                self._values.append(override)
        self._chosen = composer.composed(self._lines(self._choices), False, variables)
        tree, self._links = self._chosen.patched(self._values), self._chosen.links
        if tree is None:
            whole = composer.compose_anew(self.argv, False, variables)
            tree, self._links = whole.tree, whole.links
        self.tree: Branch = tree

    def _lines(self, overrides: list[Override]) -> tuple[str, ...]:
        return (*self._searchpath, *(override.line for override in overrides))

    def _pairs(self) -> Pairs:
        """The choices, then what differs from the config that they give alone."""
        try:
            choices, baseline = self._plain_choices, self._alone(self._plain_choices)
        except XPError:  # They name a group that only another kind of choice brings in.
            choices, baseline = self._choices, self._chosen.tree
        return [*map(_as_pair, choices), *differences(baseline, self.tree)]

    def _names_variables(self) -> bool:
        return self._chosen.names_variables or any("env:" in line for line in self.argv)

    def _doras_signature(self, is_excluded: Callable[[str], bool]) -> str:
        """Dora hashes the values of variables, which the delta that we record must not hold."""
        if not self._names_variables():
            return ""
        pairs = Reading(self._composer, self.argv, Variables.ALL)._pairs()
        return signature(pair for pair in pairs if not is_excluded(pair[0].lstrip("+~")))

    def _alone(self, choices: list[Override]) -> Branch:
        if choices == self._choices:
            return self._chosen.tree
        return self._composer.composed(self._lines(choices), True, self._variables).tree

    def slurm_changes(self) -> str:
        """Return, as JSON, the keys of `slurm:` that the arguments name, and the values of those
        that they name or change. The text is empty if there are none."""
        before, after = (tree.children.get("slurm") for tree in (self._alone([]), self.tree))
        paths = (one.key.split(".") for one in self._values if one.key.startswith("slurm."))
        named = {path[1] for path in paths}
        if before is after and not named:
            return ""
        old, new = (found.value if found and found.target else {} for found in (before, after))
        keys = named | {key for key in {*old, *new} if old.get(key, ...) != new.get(key, ...)}
        changes = {key: new.get(key) for key in sorted(keys)}
        return sys.intern(json.dumps([sorted(named), changes])) if keys else ""

    def description(self, is_excluded: Callable[[str], bool]) -> Description:
        pairs = self._pairs()
        delta = [pair for pair in pairs if not is_excluded(pair[0].lstrip("+~"))]
        config, resolved = map(dict, self.tree.flat)
        dropped = set(filter(is_excluded, config))
        for key, value in pairs:
            # A pattern matches a pair's key, and not what is inside its value.
            if isinstance(value, dict):
                inside = [leaf for leaf, _ in _leaves(key, value)]
                (dropped.update if is_excluded(key) else dropped.difference_update)(inside)
        dropped.intersection_update(config)
        dropped -= self._reaching(dropped, delta)
        for key in dropped:
            del config[key], resolved[key]
        named, arguments = self._named(config, is_excluded)
        links = [key for key in self._links if "${" in str(config.get(key))]
        drawing = (
            _drawing_on(frozenset(dropped), tuple((key, str(config[key])) for key in links))
            if links
            else ()
        )
        outside = self._with_no_argument(drawing)
        supplied, unaffected = self._supplied(links, drawing)
        resolved |= supplied
        return Description(
            argv=self.argv,
            delta=delta,
            config=config,
            resolved=resolved,
            named=named,
            arguments=[[key, arguments[key]] for key in sorted(arguments)],
            excluded=dict(pair for pair in pairs if is_excluded(pair[0].lstrip("+~"))),
            computed=frozenset(key for key in self._chosen.computed - named if key in config),
            sig=self._doras_signature(is_excluded),
            groups=self._groups(is_excluded),
            outside=dict(sorted((outside | unaffected).items())),
            from_variables=frozenset(supplied),
        )

    def _with_no_argument(self, keys: Iterable[str]) -> dict[str, Any]:
        """Return what these keys resolve to with the groups alone, unless they are overridden."""
        (raw, resolved), (plain_raw, plain_resolved) = self.tree.flat, self._chosen.tree.flat
        return {k: (plain_resolved if plain_raw.get(k) == raw[k] else resolved)[k] for k in keys}

    def _supplied(
        self, links: list[str], drawing: Sequence[str]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the values that variables have a part in, as they are and with no argument."""
        masked = self.tree.flat[1]
        if not self._names_variables() or not (
            drawing or any("env:" in f"{self.tree.flat[0][key]}{masked[key]}" for key in links)
        ):
            return {}, {}
        read = Reading(self._composer, self.argv, Variables.COUNTED)
        raw, resolved = read.tree.flat
        # A value that needs an unset variable is left as its text.
        keys = [key for key in links if resolved[key] not in (masked[key], raw[key])]
        values = as_recorded({key: resolved[key] for key in keys})
        unaffected = as_recorded(read._with_no_argument(values))
        return {key: values[key] for key in unaffected}, unaffected

    def _groups(self, is_excluded: Callable[[str], bool]) -> dict[str, Any]:
        """Not those that are excluded, by name or as a whole section such as `slurm.*`."""
        return {
            group: option
            for group, option in self._chosen.groups.items()
            if not (is_excluded(group) or is_excluded(f"{group.replace('/', '.')}.*"))
        }

    def _reaching(self, dropped: set[str], delta: Pairs) -> set[str]:
        """The excluded keys whose arguments change another key, through an interpolation."""
        given = {override.key for override in (*self._choices, *self._values)}
        if all(key in given for key, _ in delta):
            return set()
        reaching, resolved = set(), self.tree.flat[1]
        for override in self._values:
            own = {key for key in dropped if _overlaps(key, override.key)}
            if not own:
                continue
            others = [line for line in self.argv if line != override.line]
            try:
                without = Reading(self._composer, others, self._variables).tree.flat[1]
            except XPError:  # Another argument needs this one.
                continue
            changed = {k for k in resolved if k not in without or not same(without[k], resolved[k])}
            if changed - dropped:
                reaching |= own & changed
        return reaching

    def _named(
        self, config: dict[str, Any], is_excluded: Callable[[str], bool]
    ) -> tuple[frozenset[str], dict[str, Any]]:
        """The keys of `config` that the arguments set, and the arguments that count."""
        named = set()
        arguments: dict[str, Any] = {
            choice.prefix + choice.target: plain(choice.value)
            for choice in self._choices
            if not is_excluded(choice.target)
        }
        for override in self._values:
            if override.prefix == "~" and not is_excluded(override.key):
                arguments["~" + override.key] = None
                continue
            for key, value in _leaves(override.key, override.value):
                leaf = key
                while leaf and leaf not in config:  # `weights.0=1` sets a part of one leaf.
                    leaf = leaf.rpartition(".")[0]
                if leaf:
                    arguments[key] = plain(value)
                if leaf == key:  # The rest of a list is still a default, and can drift.
                    named.add(leaf)
        for line in self._searchpath:
            arguments["hydra.searchpath"] = parse(line).value
        return frozenset(named), arguments


@lru_cache(maxsize=256)
def _drawing_on(keys: frozenset[str], links: tuple[tuple[str, str], ...]) -> list[str]:
    """Return those of the links, each a key and its text, that interpolate one of these keys."""

    def targets(link: str, text: str) -> Iterator[str]:
        for dots, path in _REFERENCE.findall(text):
            # Inside a list, the first dot is the list itself.
            up = len(dots) - text.startswith("[")
            parents = link.split(".")[: -up or None] if dots else []
            yield ".".join([*parents, path.rstrip(".")])

    return [
        link
        for link, text in links
        if any(_overlaps(target, key) for target in targets(link, text) for key in keys)
    ]


def _overlaps(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or other.startswith(f"{one}.")


def _as_pair(choice: Override) -> tuple[str, Any]:
    left, equals, option = choice.line.partition("=")
    return left, option if equals else True


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(f"{key}.{name_of(name)}", item)
    else:
        yield key, value
