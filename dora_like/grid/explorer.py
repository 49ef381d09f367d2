"""A grid's function, and how its table shows the metrics."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any

from dora_like.errors import XPError
from dora_like.registry.rows import Summary
from dora_like.report import table

if TYPE_CHECKING:
    from dora_like.grid.launcher import Launcher
    from dora_like.shepherd.sheep import Sheep


class Explorer:
    """Decorates `explorer(launcher)`. By default, the table shows each metric's last value."""

    def __init__(self, explore: Callable[["Launcher"], Any]) -> None:
        self.explore = explore

    def __call__(self, launcher: "Launcher") -> None:
        result = self.explore(launcher)
        if isinstance(result, Iterator | AsyncIterator | Coroutine):
            if isinstance(result, Coroutine):
                result.close()  # Or Python would warn of it too.
            raise XPError(
                "the grid's `explorer` returned before it had listed its XPs. Write it as a plain "
                "function that calls `launcher(...)`: with no `yield`, `async` or lazy `map`."
            )

    def get_grid_meta(self) -> list[Any]:
        """treetable nodes, out of `index`, `name`, `state`, `sig` and `sid`."""
        return table.meta_columns()

    def get_grid_metrics(self) -> list[Any]:
        """treetable nodes over what `process_sheep` returns. With none, every metric is shown."""
        return []

    def get_colors(self) -> list[str]:
        """ANSI codes that the rows take in turn. With none, a row's colour shows its state."""
        return []

    def process_history(self, history: list[dict[str, Any]]) -> dict[str, Any]:
        return {"epoch": len(history), **Summary().plus(history).merged}

    def process_sheep(self, sheep: "Sheep", history: list[dict[str, Any]]) -> dict[str, Any]:
        return self.process_history(history)

    def reads_histories(self) -> bool:
        """Whether a subclass needs every row. If not, a summary is read, which is far quicker."""
        names = ("process_history", "process_sheep")
        return any(getattr(type(self), name) is not getattr(Explorer, name) for name in names)
