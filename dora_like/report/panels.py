"""What a plot shows: for each metric, the curve of each XP or the mean of each set of seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dora_like import console
from dora_like.report import curves
from dora_like.report.curves import Band, Curve
from dora_like.report.entries import Entry
from dora_like.report.formats import cell
from dora_like.report.keys import Key
from dora_like.report.marks import is_not_finite, is_unfinished, legend_of
from dora_like.report.means import Group, coverage, left_out, name_some

_POINTS = 2000


class Line(NamedTuple):
    curve: Curve
    raw: Curve | None = None  # Before smoothing.
    band: Band | None = None


@dataclass
class Series:
    """One name in the legend."""

    label: str
    is_unfinished: bool = False  # It is one XP, which has not completed.
    is_stale: bool = False
    lines: dict[str, Line] = field(default_factory=dict)  # By metric.
    json: list[dict[str, Any]] = field(default_factory=list)
    diverged: dict[str, list[str]] = field(default_factory=dict)  # By metric.
    shorter: set[str] = field(default_factory=set)  # XPs that are in only a part of a mean.


@dataclass
class Panels:
    metrics: list[str]
    x: str | None = None
    log: bool = False
    smooth: float = 0.0
    over: Sequence[str] = ()
    series: list[Series] = field(default_factory=list)
    seeds: list[Entry] = field(default_factory=list)  # Of all the means, whether they count or not.
    over_rows: set[str] = field(default_factory=set)  # The XPs that have a curve with no steps.
    over_steps: set[str] = field(default_factory=set)

    def add_xps(self, entries: Sequence[Entry]) -> None:
        labelled = list(zip(entries, curves.labels_of(entries), strict=True))
        self.series += console.tracked("Reading metrics", lambda pair: self._xp(*pair), labelled)

    def add_means(self, groups: Sequence[Group], arguments: Sequence[Key]) -> None:
        with console.Progress("Reading metrics", sum(len(one.entries) for one in groups)) as bar:
            for group in groups:
                self.series.append(self._mean(group, arguments))
                self.seeds += group.entries
                bar.advance(len(group.entries))

    def _curves(self, entry: Entry) -> dict[str, Curve]:
        found, over_rows = curves.along_or_over_rows(entry, self.x)
        drawn = {metric: curve for metric, curve in found.items() if metric in self.metrics}
        for metric in drawn:
            (self.over_rows if metric in over_rows else self.over_steps).add(entry.sig)
        return drawn

    @property
    def axis(self) -> str:
        """Name what the curves are drawn over."""
        kinds = ["step"] * bool(self.over_steps) + ["row"] * bool(self.over_rows)
        return self.x or " or ".join(kinds)

    def _smoothed(self, curve: Curve) -> Curve:
        return curves.smoothed(curve, self.smooth) if self.smooth else curve

    def _xp(self, entry: Entry, label: str) -> Series:
        series = Series(legend_of(label, entry.sheep), is_unfinished(entry.sheep))
        series.is_stale = entry.sheep.is_stale
        for metric, whole in self._curves(entry).items():
            steps, values = curve = curves.thinned(self._smoothed(whole), _POINTS)
            series.lines[metric] = Line(
                curve, curves.thinned(whole, _POINTS) if self.smooth else None
            )
            series.json.append(
                {"sig": entry.sig, "metric": metric, "steps": steps, "values": values,
                 "state": entry.sheep.status.value, "unfinished": series.is_unfinished,
                 "stale": entry.sheep.is_stale}
            )  # fmt: skip
        return series

    def _mean(self, group: Group, arguments: Sequence[Key]) -> Series:
        """A group with no sound, completed XP has no line, and keeps its place in the legend."""
        series, unfinished = Series(""), [e.sig for e in group.entries if is_unfinished(e.sheep)]
        members = {e.sig: self._curves(e) for e in group.entries if not is_unfinished(e.sheep)}
        chosen = group.named(arguments)
        series.is_stale, counts = group.is_stale, set()
        for metric in self.metrics:
            if not any(metric in entry.last for entry in group.entries):
                continue
            diverged = [e.sig for e in group.entries if is_not_finite(e.ending(metric))]
            sound = {sig: of for sig, of in members.items() if sig not in diverged}
            own = {
                sig: of[metric] for sig, of in sound.items() if metric in of and of[metric].steps
            }
            counts.add(len(own))
            band = curves.mean_curve(list(map(self._smoothed, own.values())), _POINTS)
            if own:
                series.lines[metric] = Line(Curve(band.steps, band.means), band=band)
            series.diverged[metric] = diverged
            for sig, curve in own.items():
                is_whole = (min(curve.steps), max(curve.steps)) == (band.steps[0], band.steps[-1])
                series.shorter.update([] if is_whole else [sig])
            series.json.append(
                {"arguments": chosen, "sigs": list(own), "metric": metric, "steps": band.steps,
                 "values": band.means, "std": band.stds, "count": band.counts, "diverged": diverged,
                 "unfinished": unfinished, "size": len(group.entries), "stale": group.is_stale}
            )  # fmt: skip
        parts = [f"{key}={cell(value, True)}" for key, value in chosen.items() if value is not None]
        lost = {sig for sigs in series.diverged.values() for sig in sigs}
        size = coverage(min(counts), len(group.entries), len(lost))
        series.label = f"{' '.join(parts) or 'mean'} ({'stale, ' * group.is_stale}{size})"
        if any(other.label == series.label for other in self.series):  # As 1 and "1" would be.
            series.label += f" {group.entries[0].sig}"
        return series

    def notes(self) -> list[str]:
        """What a reader of the plot must know."""
        diverged = {
            cell(metric): [sig for one in self.series for sig in one.diverged.get(metric, ())]
            for metric in self.metrics
        }
        shorter = sorted(sig for one in self.series for sig in one.shorter)
        notes = left_out(self.seeds, diverged)
        if shorter:
            notes.append(
                f"Part of a mean lacks {name_some(shorter, 'shorter')}. A file draws that dotted."
            )
        if self.over_rows and self.over_steps:
            notes.append(
                f"Curves of {name_some(sorted(self.over_rows), 'stepless')} are over row numbers, "
                "and the rest over steps. --x METRIC gives them all one axis."
            )
        return notes

    def caption(self) -> list[str]:
        """How the lines were made."""
        means = f"mean ± s.d. over {', '.join(self.over)}" if self.over else ""
        smoothing = f"smoothed with weight {self.smooth:g}" if self.smooth else ""
        return list(filter(None, [means, smoothing]))
