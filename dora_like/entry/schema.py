"""What an entry point must know about its program's arguments."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from dora_like.conf import DoraConfig, SlurmConfig
from dora_like.registry.meaning import Meaning
from dora_like.registry.xp import XP


class Schema(ABC):
    """Turns arguments into configs. It knows nothing of the registry, and keeps no state that a
    failed call could spoil. A bad argument raises XPError."""

    dora: DoraConfig

    @abstractmethod
    def describe(self, argv: Sequence[str]) -> Meaning:
        """What these arguments mean today."""

    @abstractmethod
    def build(self, argv: Sequence[str], values: Mapping[str, Any]) -> Any:
        """A fresh config object, in which `values` (keys and values as in `Meaning.config`)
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
