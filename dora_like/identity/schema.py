"""What an entry point must know about its program's arguments."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from dora_like.conf import DoraConfig, SlurmConfig
from dora_like.runtime.xp import XP


@dataclass
class Description:
    """Every value is JSON data. Keys are dotted, and a list is one value. None of it is changed
    after it is built, so descriptions may share parts."""

    argv: list[str]
    # What the signature hashes, in the order of the XP's name.
    delta: list[tuple[str, Any]]
    # Every non-excluded leaf, in the config's order, with interpolations unresolved.
    config: dict[str, Any]
    # The same keys, resolved, except for secret and per-job variables, the clock and the run.
    resolved: dict[str, Any]
    # The keys of `config` whose value the arguments give.
    named: frozenset[str]
    # The non-excluded arguments, in a form that ignores their order and spelling.
    arguments: list[Any]
    # Excluded keys whose value the arguments change.
    excluded: dict[str, Any]
    # The keys of `config` whose default comes from code, and so may differ between machines.
    computed: frozenset[str] = field(default_factory=frozenset)
    # If set, it stands for the hash of `delta`, which leaves out values from the environment.
    sig: str = ""
    # If `delta` holds the path of an XP: what earlier releases hashed it to, with that path.
    former_sig: str = ""
    # The option of each Hydra group.
    groups: dict[str, Any] = field(default_factory=dict)
    # For objects that their value in `config` does not tell apart: what was typed, and a digest.
    objects: dict[str, list[str]] = field(default_factory=dict)
    # The keys of `config` whose value holds a secret. It is hidden there, unless the key is named.
    secret: frozenset[str] = frozenset()
    # The keys that interpolate a variable or an excluded key. Each has the value that it would have
    # with no argument but the groups, so that XPs differ in it only by what comes from outside.
    outside: dict[str, Any] = field(default_factory=dict)
    # Those of them in whose value a variable has a part.
    from_variables: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False)
class SlurmChanges:
    """What some arguments say about their job. Arguments that say the same share one of these."""

    named: Mapping[str, Any] = field(default_factory=dict)  # As in `slurm.gpus=2`.
    implied: Mapping[str, Any] = field(default_factory=dict)  # By a group or an interpolation.


NO_SLURM_CHANGES = SlurmChanges()


class Schema(ABC):
    """Turns arguments into configs. It knows nothing of the registry, and keeps no state that a
    failed call could spoil. A bad argument raises XPError."""

    dora: DoraConfig
    program = ""  # Its name, where that is not the name of a function.
    # It returns True if other arguments may give the program other defaults, by way of its import.
    has_varying_defaults: Callable[[], bool] = staticmethod(lambda: False)

    @abstractmethod
    def describe(self, argv: Sequence[str]) -> Description:
        """What these arguments mean today."""

    @abstractmethod
    def build(self, argv: Sequence[str], values: Mapping[str, Any]) -> Any:
        """A fresh config object, in which `values` (keys and values as in `Description.config`)
        replace today's."""

    @abstractmethod
    def to_argv(self, values: Mapping[str, Any]) -> list[str]:
        """The arguments that give the program these Python values, as a launcher binds them."""

    @abstractmethod
    def merge(self, argv: Sequence[str], later: Sequence[str]) -> list[str]:
        """`argv` then `later`, such that `later` wins wherever both set a key."""

    @abstractmethod
    def reproduce(self, argv: Sequence[str], values: Mapping[str, Any]) -> list[str]:
        """`argv`, extended so that it alone gives what `build(argv, values)` gives."""

    @abstractmethod
    def slurm(self, argv: Sequence[str] = ()) -> SlurmConfig:
        """The project's Slurm config, read now, with what `argv` says about it."""

    @abstractmethod
    def call(self, function: Callable[..., Any], xp: XP, values: Mapping[str, Any]) -> Any:
        """Run the program on `build(xp.argv, values)`. `xp` is entered and its folder exists."""

    def slurm_changes(self, argv: Sequence[str]) -> SlurmChanges:
        """Return the Slurm settings in which these arguments depart from the project's."""
        return NO_SLURM_CHANGES

    def all_values(self, xp: XP) -> Iterable[tuple[str, Any]]:
        """Return what the program gets under each key, excluded or not. Some may be paths."""
        return ()

    def layers(self, xp: XP) -> list[tuple[str, str]]:
        """Return the files that are merged into its config, each with the key that it is under."""
        return []

    def prepare(self, xp: XP) -> None:  # noqa: B027
        """Make what the program needs before it is observed and called. The XP is claimed."""

    def without_excluded(self, argv: Sequence[str]) -> list[str]:
        """Return these valid arguments without any that is excluded, even at its default value."""
        return list(argv)

    def renamed(self, argv: Sequence[str], names: Mapping[str, str]) -> list[str]:
        """`argv`, with the new name of each key in place of its old one."""
        for old, new in names.items():
            spelt = rf"^([-+~]*){re.escape(old).replace('_', '[-_]')}(?=$|[=.])"
            argv = [re.sub(spelt, rf"\g<1>{self.spelling(new)}", word) for word in argv]
        return list(argv)

    def spelling(self, key: str) -> str:
        """Of a key in an argument."""
        return key

    def choose(self, options: Mapping[str, Any]) -> list[str]:
        """The arguments that pick these options of `Description.groups`."""
        return []

    def still_accepted(self, argv: Sequence[str]) -> list[str]:
        """Without the arguments that are refused today, if `build` can make up for them."""
        return list(argv)

    def refresh(self) -> None:  # noqa: B027
        """Forget what was read from files that have changed since."""

    def files(self) -> list[str]:
        """Files other than Python modules that the project's settings were read from."""
        return []

    def declares_defaults(self, module: ModuleType, source: str) -> bool:
        """Whether an edit to this module of the project may change a `computed` default."""
        return False

    def bypasses(self, argv: Sequence[str]) -> bool:
        """Whether these arguments ask for something that is no XP, such as `--help`."""
        return False

    def bypass(self, function: Callable[..., Any], argv: Sequence[str]) -> Any:
        """Do what they ask."""
        raise NotImplementedError
