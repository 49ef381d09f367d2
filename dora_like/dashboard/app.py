"""The screen of `xp top`, and what its keys do. All slow work goes to the background."""

import gc
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Static

from dora_like.console import plural, printable
from dora_like.dashboard import actions, keys, rounds
from dora_like.dashboard.background import Background, in_words
from dora_like.dashboard.dialogs import Confirm, Notice, Prompt, keys_text
from dora_like.dashboard.inspector import Inspector
from dora_like.dashboard.overview import AMBER, GRID_LABELS, RED, Overview, Wish, arrange, grid_row
from dora_like.dashboard.panes import PIN_STYLES
from dora_like.dashboard.rounds import Reading, Rounds
from dora_like.dashboard.widgets import Table
from dora_like.registry.store import Registry
from dora_like.report.entries import Entry

_TICK = 0.5  # Seconds between two looks at the clock.
_COLLECT_EVERY = 900.0


def _typed(event: events.Event) -> str | None:
    if isinstance(event, events.Key) and event.is_printable and not event.is_forwarded:
        return event.character
    return event.text if isinstance(event, events.Paste) else None


class Dashboard(App[None]):
    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", priority=True)]

    def __init__(self, registry: Registry, wish: Wish) -> None:
        super().__init__()
        self.theme = "ansi-dark"  # It has no colours of its own for text and background.
        self.board = Board(registry, wish)

    def on_mount(self) -> None:
        self.set_interval(_COLLECT_EVERY, lambda: gc.collect())

    async def on_event(self, event: events.Event) -> None:
        """Textual would queue a prompt's letters, and the Enter after them would overtake them."""
        text = _typed(event)
        if text and isinstance(self.screen, Prompt):
            self.screen.type_in(text)
        else:
            await super().on_event(event)

    def get_default_screen(self) -> Screen[None]:
        return self.board


class Board(Screen[None]):
    BINDINGS = keys.BINDINGS
    AUTO_FOCUS = "#xps"

    def __init__(self, registry: Registry, wish: Wish) -> None:
        super().__init__()
        self._registry, self._wish, self._rounds = registry, wish, Rounds(registry)
        self._reading, self._overview = Reading(), Overview(wish)
        self._pins: list[str] = []
        self._changed: set[str] = set()
        self._said = self._trouble = ""  # For the user's last deed, and for the last round.
        self._grids, self._xps = Table("grids", fixed=1), Table("xps", fixed=3)
        self._inspector = Inspector()
        self._texts = {name: Static(id=name) for name in ("title", "searches", "message", "keys")}
        self._reader = Background[Reading](self, self._take, self._show_trouble)
        self._arranger = Background[Overview](self, self._show, self._show_trouble)
        self._proposer = Background[actions.Proposal](self, self._confirm, self._say)

    def compose(self) -> ComposeResult:
        yield from (self._texts["title"], self._grids, self._texts["searches"], self._xps)
        yield from (self._inspector, self._texts["message"], self._texts["keys"])

    def on_mount(self) -> None:
        self.begin_capture_print()
        try:
            self._reading = rounds.preview(self._registry, self.app.size.height // 2)
            self._show(arrange(self._reading, Wish()))
        except Exception as error:  # The first round will most likely say the same.
            self._show_trouble(in_words(error))
        self.call_after_refresh(self._tick)
        self.set_interval(_TICK, self._tick)

    def on_resize(self) -> None:
        pairs = [*keys.ALWAYS]
        for pair in keys.IF_ROOM:
            if len(keys_text(*pairs, pair)) <= self.size.width:
                pairs.insert(-2, pair)
        self._write("keys", keys_text(*pairs))
        self._show_grids()

    def on_print(self, event: events.Print) -> None:
        """What a command would have printed, such as a warning."""
        if event.text.strip():
            self._show_trouble(" ".join(event.text.split()))

    def on_table_moved(self) -> None:
        if (grid := self._grids.key) is not None and grid != self._wish.grid:
            self._want(grid=grid)
        self._say("")
        self._inspect()

    # From the registry to the screen.

    def _tick(self) -> None:
        if self._rounds.is_due and not self._reader.is_busy:
            self._read()

    def _read(self) -> None:
        self._trouble, watched = "", {*self._xps.keys_in_sight, *self._pins}
        self._reader.ask(partial(self._rounds.read, watched, set(self._changed)))

    def _take(self, reading: Reading) -> None:
        if not self._reader.is_busy:
            self._changed.clear()
        if reading is not self._reading:
            self._reading = reading
            self._pins = [sig for sig in self._pins if sig in reading.entries]
            self._want(grid=self._wish.grid if self._wish.grid in reading.grids else "")
        self._show_texts()

    def _want(self, **changes: str) -> None:
        wish = self._wish = self._wish._replace(**changes)
        registry, reading = self._registry, self._reading

        def work() -> Overview:
            rounds.relabel(registry, reading)
            return arrange(reading, wish)

        self._arranger.ask(work)
        self._show_texts()

    def _show(self, overview: Overview) -> None:
        before, self._overview = self._overview, overview
        replaces_untouched_preview = not before.is_whole and self._xps.cursor == 0
        self._show_xps(replaces_untouched_preview or not overview.wish.lists_like(before.wish))
        self._show_grids()
        self._inspect()
        self._show_texts()

    def _show_xps(self, from_the_top: bool = False) -> None:
        overview = self._overview
        make_row = partial(overview.row, pins=dict(zip(self._pins, PIN_STYLES, strict=False)))
        empty = ""
        if overview.is_whole and not overview.problem:
            empty = "No XP matches." if overview.wish.where else "No XP is here yet."
        self._xps.show(overview.labels(), overview.sigs, make_row, empty, from_the_top)

    def _show_grids(self) -> None:
        standings = self._reading.grids
        names = list(standings)
        self._grids.styles.height = 1 + min(len(names) or 2, max(self.size.height // 7, 1))
        self._grids.show(GRID_LABELS, names, lambda n: grid_row(names[n], standings[names[n]]))
        if self._wish.grid in names and self._grids.key != self._wish.grid:
            self._grids.go_to(names.index(self._wish.grid))

    def _inspect(self) -> None:
        known = self._reading.entries
        pinned = [known[sig] for sig in self._pins if sig in known]
        self._inspector.show(next(iter(self._chosen()), None), pinned, self._overview.metric)

    def _show_texts(self) -> None:
        reading, overview, wish = self._reading, self._overview, self._overview.wish
        folder = printable("/".join(self._registry.dir.parts[-2:]))
        if overview.is_whole:
            clock = time.strftime("%H:%M:%S", time.localtime(reading.whole_at))
            parts = [plural(len(overview.entries), "XP"), wish.grid and f"of {wish.grid}"]
            parts += [wish.where and f"where {wish.where}", wish.sort and f"by {wish.sort}"]
            listed = f"{clock}  {printable(' '.join(filter(None, parts)))}"
            listed += "  arranging…" * (wish != self._wish)
        else:
            listed = f"reading {plural(reading.registered, 'XP')}…"
        self._write("title", Text.assemble(("xp top", "bold"), f"  {folder}  {listed}"))
        lines = standing.searches if (standing := reading.grids.get(wish.grid)) else ()
        notes = [Text(f" {printable(line)}") for line in lines]
        notes += [Text(f" † {overview.why_stale}", AMBER)] if overview.why_stale else []
        self._write("searches", Text("\n").join(notes))
        trouble = overview.problem or self._trouble or next(iter(reading.problems), "")
        messages = Text(printable(self._said), "bold"), Text(printable(trouble), RED)
        self._write("message", Text("\n").join(filter(None, messages)))

    def _write(self, name: str, text: Text) -> None:
        widget = self._texts[name]
        widget.display = bool(text)
        if widget.content != text:
            widget.update(text, layout=name != "title")

    def _show_trouble(self, words: str) -> None:
        self._trouble = words
        self._show_texts()

    def _say(self, words: str) -> None:
        if words != self._said:
            self._said = words
            self._show_texts()

    # Keys that change what is shown.

    async def _ask(self, question: str, value: str, then: Callable[[str], None]) -> None:
        def answered(line: str | None) -> None:
            if line is not None:
                then(line)

        self._say("")
        await self.app.push_screen(Prompt(question, value), answered)

    async def action_filter(self) -> None:
        await self._ask(keys.FILTER, self._wish.where, lambda line: self._want(where=line))

    async def action_sort(self) -> None:
        await self._ask(keys.SORT, self._wish.sort, lambda line: self._want(sort=line))

    def action_reset(self) -> None:
        self._say("")
        self._want(where="", sort="")

    def action_tab(self, tab: str) -> None:
        self._inspector.choose(tab)

    def action_zoom(self) -> None:
        self.toggle_class("zoomed")
        name = self._inspector.tab if self.has_class("zoomed") else "xps"
        self.set_focus(self.query_one(f"#{name}"))

    def action_metric(self, step: int) -> None:
        if names := list(self._overview.metrics):
            now = self._wish.metric if self._wish.metric in names else self._overview.metric
            self._want(metric=names[(names.index(now) + step) % len(names)])

    def action_scale(self) -> None:
        self._inspector.is_log_scale ^= True
        self._inspect()

    def action_pin(self) -> None:
        if (sig := self._xps.key) in self._pins:
            self._pins.remove(sig)
        elif len(self._pins) == len(PIN_STYLES):
            self._say(f"Up to {len(PIN_STYLES)} XPs can be pinned. P unpins them all.")
        elif sig:
            self._pins.append(sig)
        self._show_xps()
        self._inspect()

    def action_unpin(self) -> None:
        self._pins.clear()
        self._say("")
        self._show_xps()
        self._inspect()

    def action_update(self) -> None:
        self._rounds.wants_whole = True
        self._say(f"The next round reads every XP, within {rounds.PAUSE:g} s.")

    async def action_help(self) -> None:
        await self.app.push_screen(Notice(keys.HELP))

    # Keys that change the registry.

    def _chosen(self, all_listed: bool = False) -> Sequence[Entry]:
        listed, cursor = self._overview.entries, self._xps.cursor
        return listed if all_listed else listed[cursor : cursor + 1]

    @property
    def is_settled(self) -> bool:
        """Whether the list is the one that the user has asked for."""
        shown = self._overview.wish
        is_current = shown.lists_like(self._wish) and shown.grid == self._grids.key
        return self._overview.is_whole and is_current

    def _may_act(self) -> bool:
        if not self.is_settled:
            self._say("The list was not ready. Press the key again.")
            return False
        return bool(self._overview.entries)

    def action_cancel(self, all_listed: bool) -> None:
        if not self._may_act():
            return
        chosen, is_whole_grid = self._chosen(all_listed), all_listed and not self._wish.where
        searching = self._reading.grids[self._wish.grid].searching if is_whole_grid else ()
        self._proposer.ask(
            partial(actions.cancelling, self._registry, chosen, not all_listed, searching)
        )

    def action_retry(self, all_listed: bool) -> None:
        if not self._may_act():
            return
        self._proposer.ask(partial(actions.retrying, self._registry, self._chosen(all_listed)))

    async def action_tag(self, all_listed: bool) -> None:
        if not self._may_act():
            return
        chosen = self._chosen(all_listed)
        question = f"Tag {plural(len(chosen), 'XP')}.\n{actions.named(chosen)}\n{keys.TAG}"
        tag = partial(actions.tag, self._registry, [entry.sig for entry in chosen])
        await self._ask(question, "", lambda line: self._carry_out(partial(tag, line), self._want))

    def _confirm(self, proposal: actions.Proposal) -> None:
        def look_again() -> None:
            self._changed.update(proposal.sigs)
            self._read()

        if self.is_active:  # Or a key that is meant for another box could answer this one.
            agree = partial(self._carry_out, proposal.carry_out, look_again)
            self.app.push_screen(Confirm(proposal.question), lambda yes: agree() if yes else None)

    def _carry_out(self, deed: Callable[[], str], then: Callable[[], None]) -> None:
        """In a worker, so that quitting waits for it."""

        def work() -> None:
            try:
                words = deed()
            except Exception as error:
                words = in_words(error)
            self.call_later(self._say, words)
            self.call_later(then)

        self._say("Working…")
        self.app.run_worker(work, thread=True)
