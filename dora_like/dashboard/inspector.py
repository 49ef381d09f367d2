"""The lower part of the screen: the selected XP's diagnosis, and its curves, log and details."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.widgets import Static

from dora_like.console import printable
from dora_like.dashboard import panes
from dora_like.dashboard.background import Background
from dora_like.dashboard.overview import RED
from dora_like.dashboard.widgets import Lines
from dora_like.report.entries import Entry

TABS = ("curves", "log", "details")
_WIDE = 120  # Columns, from which the curves stay beside the other tabs.
_TICK = 2.0  # Seconds between two looks at a live XP's files.
_SHARE_OF_A_CORE = 0.005  # For drawing curves again as they grow.
_LONGEST_PAUSE = 60.0


class Page(NamedTuple):
    tab: str
    sig: str = ""  # Of the XP that was selected.
    lines: Sequence[Text] = ()
    source: tuple[object, ...] = ()  # While this is the same, so are the lines.


class Inspector(Vertical):
    def __init__(self) -> None:
        super().__init__()
        self.tab, self.is_log_scale = TABS[0], False
        self._entry: Entry | None = None
        self._pinned: Sequence[Entry] = ()
        self._metric = ""
        self._diagnosis, self._tabs = Static(id="diagnosis"), Static(id="tabs")
        self._panes = {tab: Lines(tab, follows=tab == "log") for tab in TABS}
        self._panes["curves"].can_focus = False  # It has nothing to scroll.
        self._drawing = Background[Page](self, self._put, partial(self._put_error, "curves"))
        self._reading = Background[Page](
            self, self._put, lambda why: self._put_error(self.tab, why)
        )
        self._pages = {tab: Page(tab) for tab in TABS}
        self._redraw_at = 0.0

    @property
    def _sig(self) -> str:
        return self._entry.sig if self._entry else ""

    def compose(self) -> ComposeResult:
        yield self._tabs
        yield self._diagnosis
        yield Horizontal(*self._panes.values())

    def on_mount(self) -> None:
        self.set_interval(_TICK, self._follow)

    def on_resize(self) -> None:
        self.choose(self.tab)

    def on_lines_resized(self) -> None:
        self._fill()

    def on_descendant_focus(self) -> None:
        self._show_head()

    on_descendant_blur = on_descendant_focus

    def choose(self, tab: str) -> None:
        is_wide = self.size.width >= _WIDE
        self.tab = "log" if is_wide and tab == "curves" else tab
        for name, pane in self._panes.items():
            pane.display = name == self.tab or (is_wide and name == "curves")
        self._show_head()

    def show(self, entry: Entry | None, pinned: Sequence[Entry], metric: str) -> None:
        self._entry, self._pinned, self._metric = entry, pinned, metric
        for tab, page in self._pages.items():
            # On a slow disk, the last XP's text would pass for this one's. Curves have a legend.
            if page.sig != self._sig and (tab != "curves" or entry is None):
                self._put(Page(tab, self._sig))
        self._show_head()
        self._fill()

    def _show_head(self) -> None:
        scale = ", log scale" * self.is_log_scale
        about = f" of {printable(self._metric)}{scale}" if self._metric else ""
        tabs = Text()
        for number, tab in enumerate(TABS, 1):
            label = f" {number} {tab}{about * (tab == 'curves')} "
            pane = self._panes[tab]
            style = "reverse" if pane.has_focus else "bold underline" if pane.display else ""
            tabs.append("─", "dim").append(label, style)
        tabs.append("─" * self.size.width, "dim").truncate(self.size.width)
        diagnosis = panes.diagnosis(self._entry) if self._entry else Text()
        if self._tabs.content != tabs:
            self._tabs.update(tabs, layout=False)
        if self._diagnosis.content != diagnosis:
            wraps = self._diagnosis.size.height != 1 or diagnosis.cell_len > self.size.width
            self._diagnosis.update(diagnosis, layout=wraps)

    def _follow(self) -> None:
        shown = filter(None, [self._entry, *self._pinned])
        if any(entry.sheep.may_change for entry in shown):
            self._fill()

    def _fill(self) -> None:
        entry, curves, pane = self._entry, self._panes["curves"], self._panes[self.tab]
        if entry is None:
            return
        if curves.display and curves.size.width:
            is_pinned = any(one.sig == entry.sig for one in self._pinned)
            entries = self._pinned if is_pinned else [entry, *self._pinned]
            sigs, colored = tuple(one.sig for one in entries), not self.app.no_color
            looks = self._metric, self.is_log_scale, *curves.size, colored
            chart = panes.Chart(sigs, is_pinned, *looks)
            self._drawing.ask(partial(self._draw, self._pages["curves"], self._sig, chart, entries))
        if pane is not curves and pane.size.width:
            self._reading.ask(partial(_read, self._pages[self.tab], entry, pane.size.width))

    def _draw(self, shown: Page, sig: str, chart: panes.Chart, entries: Sequence[Entry]) -> Page:
        source, began = (chart, panes.metrics_changed_at(entries)), time.thread_time()
        may_wait = any(one.sheep.may_change for one in entries) and time.time() < self._redraw_at
        if source == shown.source or (may_wait and chart in shown.source):
            return shown._replace(sig=sig)
        lines = panes.chart_lines(chart, entries)
        pause = (time.thread_time() - began) / _SHARE_OF_A_CORE
        self._redraw_at = time.time() + min(pause, _LONGEST_PAUSE)
        return Page("curves", sig, lines, source)

    def _put(self, page: Page) -> None:
        if page.sig == self._sig:  # Or the cursor has moved on.
            self._pages[page.tab] = page
            self._panes[page.tab].show(page.sig, page.lines)

    def _put_error(self, tab: str, words: str) -> None:
        lines = Text(printable(words), RED).wrap(self.app.console, self._panes[tab].size.width)
        self._put(Page(tab, self._sig, list(lines)))


def _read(shown: Page, entry: Entry, width: int) -> Page:
    is_log = shown.tab == "log"
    changes = panes.log_changed_at(entry) if is_log else (entry.tags, entry.note)
    source = entry, width, changes
    if source == shown.source:
        return shown
    lines = panes.log_lines(entry, width) if is_log else panes.detail_lines(entry, width)
    return Page(shown.tab, entry.sig, lines, source)
