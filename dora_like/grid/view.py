"""A grid's Sheep as a table or as JSON. It reads only the metrics added since it last looked."""

import marshal
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from dora_like import console
from dora_like.errors import did_you_mean
from dora_like.grid.explorer import Explorer
from dora_like.grid.patterns import checked_index
from dora_like.registry import files
from dora_like.registry.history import History
from dora_like.registry.names import names_of
from dora_like.registry.rows import Summary
from dora_like.registry.rungs import StopRule
from dora_like.report import table
from dora_like.report.rows import row_json, sorted_rows
from dora_like.shepherd.sheep import Sheep
from dora_like.worker.tracebacks import one_line, show_error


class View:
    def __init__(
        self,
        explorer: Explorer,
        stop_rules: Mapping[str, StopRule] | None = None,
        trim: int | None = None,
        trim_last: bool = False,
        sort: str | None = None,
        reverse: bool = False,
        best: bool = False,
    ) -> None:
        self._explorer, self._stop_rules, self._best = explorer, stop_rules or {}, best
        self._trim, self._trim_last, self._sort, self._reverse = trim, trim_last, sort, reverse
        self._readers: dict[str, History] = {}
        self._shown_traceback = False

    def _reader(self, sheep: Sheep) -> History:
        xp = sheep.xp
        if xp.sig not in self._readers:
            self._readers[xp.sig] = History(
                f"{xp.dora.dir}/{xp.dora.xps}/{xp.sig}/{xp.dora.history}"
            )
        return self._readers[xp.sig]

    def _summaries(self, flock: Sequence[Sheep]) -> list[Summary]:
        summaries = files.overlapped(lambda sheep: self._reader(sheep).summary(), flock)
        if self._trim is not None:
            rows = summaries[checked_index(self._trim, len(flock))].rows
        elif self._trim_last:
            rows = min((summary.rows for summary in summaries if summary.rows), default=0)
        else:
            return summaries
        return [Summary().plus(history[:rows]) for history in self._histories(flock)]

    def _histories(self, flock: Sequence[Sheep]) -> list[list[dict[str, Any]]]:
        return files.overlapped(lambda sheep: self._reader(sheep).rows(), flock)

    def _order(self, flock: Sequence[Sheep], summaries: Sequence[Summary]) -> list[int]:
        values = [summary.last for summary in summaries]
        if self._best:
            for last, summary in zip(values, summaries, strict=True):
                last.update(summary.max if self._reverse else summary.min)
        is_to_come = any(s.may_change for s in flock) and all(self._sort not in v for v in values)
        return sorted_rows(values, None if is_to_come else self._sort, self._reverse)

    def json(self, flock: Sequence[Sheep]) -> list[dict[str, Any]]:
        summaries = self._summaries(flock)
        for problem in self._problems(flock, summaries):
            console.warn(problem)
        return [row_json(flock[row], summaries[row]) for row in self._order(flock, summaries)]

    def text(self, flock: Sequence[Sheep], fit_height: bool = False) -> str:
        summaries, explorer = self._summaries(flock), self._explorer
        names, base = names_of(sheep.xp.delta for sheep in flock)
        problems = self._problems(flock, summaries)
        if explorer.reads_histories():
            metrics = [
                self._processed(sheep, history[: summary.rows], problems)
                for sheep, history, summary in zip(
                    flock, self._histories(flock), summaries, strict=True
                )
            ]
        else:
            metrics = [{"epoch": one.rows, **one.merged} if one.rows else {} for one in summaries]
        rows = [table.Row(n, names[n], flock[n], metrics[n]) for n in self._order(flock, summaries)]
        # Not shutil's, which believes a COLUMNS that was exported in another window.
        size = os.get_terminal_size(sys.stdout.fileno()) if sys.stdout.isatty() else None
        return table.render(
            rows,
            base,
            explorer.get_grid_meta(),
            explorer.get_grid_metrics(),
            problems,
            colors=explorer.get_colors() if console.is_fancy(sys.stdout) else None,
            width=size.columns if size and size.columns else None,  # Some terminals say 0.
            height=size.lines - 2 if size and size.lines and fit_height else None,
        )

    def _processed(
        self, sheep: Sheep, history: list[dict[str, Any]], problems: list[str]
    ) -> dict[str, Any]:
        try:
            # A quick deep copy: the next refresh gets the same rows, and an Explorer may edit them.
            history = marshal.loads(marshal.dumps(history))
            return dict(self._explorer.process_sheep(sheep, history))
        except Exception as error:
            if history:  # Many an Explorer does not expect an XP that has not started.
                problems.append(f"the Explorer failed on {sheep.xp.sig}: {one_line(error)}")
                if not self._shown_traceback:
                    show_error(error)
                self._shown_traceback = True
            return {}

    def _problems(self, flock: Sequence[Sheep], summaries: Sequence[Summary]) -> list[str]:
        problems = [problem for sheep in flock if (problem := self._reader(sheep).problem)]
        for sheep, summary in zip(flock, summaries, strict=True):
            rule = self._stop_rules.get(sheep.xp.sig)
            if rule and summary.rows >= rule.grace and rule.metric not in summary.last:
                advice = did_you_mean(rule.metric, summary.last)
                problems.append(
                    f"early stopping has not seen {rule.metric}, so stops nothing.{advice}"
                )
        return list(dict.fromkeys(problems))
