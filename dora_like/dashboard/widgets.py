"""A table and a page of text that draw only the lines on the screen. Textual's DataTable takes
seconds to fill with 10,000 rows."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.cells import cell_len
from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import BindingType
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from dora_like.console import printable
from dora_like.dashboard.background import in_words
from dora_like.dashboard.keys import in_order

_WIDEST_CELL = 28
_MARGIN = 3
_WHEEL = 3  # Lines.
_FAR = 10**9


class _Scrolling(Widget, can_focus=True):
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = in_order(
        {
            "up,k": "move(-1)",
            "down,j": "move(1)",
            "pageup": "page(-1)",
            "pagedown": "page(1)",
            "home,g": f"move(-{_FAR})",
            "end,G": f"move({_FAR})",
        }
    )

    def action_move(self, lines: int) -> None:
        raise NotImplementedError

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(self.size.height - 1, 1))

    def on_mouse_scroll_down(self) -> None:
        self.action_move(_WHEEL)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-_WHEEL)

    def _strip(self, text: Text, style: str = "") -> Strip:
        under = self.rich_style + Style.parse(str(text.style)) + Style.parse(style)
        strip = Strip(text.render(self.app.console)).apply_style(under)
        return strip.adjust_cell_length(self.size.width, under)


class Lines(_Scrolling):
    """One that `follows` stays at its end, and keeps still while the user looks further up."""

    class Resized(Message):
        pass

    def __init__(self, id: str, follows: bool = False) -> None:
        super().__init__(id=id)
        self._follows, self._subject = follows, ""
        self._lines: Sequence[Text] = ()
        self._newest: Sequence[Text] = ()
        self._skipped = 0  # From the end if it follows, or else from the start.

    def show(self, subject: str, lines: Sequence[Text]) -> None:
        if subject != self._subject:
            self._subject, self._skipped = subject, 0
        self._newest = lines
        self.action_move(0)

    def on_resize(self) -> None:
        self.post_message(self.Resized())

    on_show = on_resize

    def action_move(self, lines: int) -> None:
        before = self._skipped, self._lines
        self._skipped += -lines if self._follows else lines
        if self._skipped <= 0 or not self._follows:
            self._lines = self._newest
        self._skipped = max(min(self._skipped, len(self._lines) - self.size.height), 0)
        if (self._skipped, self._lines) != before:
            self.refresh()

    def render_line(self, y: int) -> Strip:
        spare = max(len(self._lines) - self.size.height, 0)
        number = y + (max(spare - self._skipped, 0) if self._follows else self._skipped)
        return self._strip(self._lines[number] if number < len(self._lines) else Text())


class Table(_Scrolling):
    """A row's cells are made when it is first seen. The cursor stays with its row's key."""

    BINDINGS: ClassVar[list[BindingType]] = in_order(
        {
            "left,h": "shift(-1)",
            "right,l": "shift(1)",
        }
    )

    class Moved(Message):
        pass

    def __init__(self, id: str, fixed: int) -> None:
        """The first `fixed` columns do not scroll."""
        super().__init__(id=id)
        self._fixed, self._shifted = fixed, 0
        self._labels: Sequence[str] = ()
        self._keys: Sequence[str] = ()
        self._make_row: Callable[[int], list[Text]] = lambda _: []
        self._rows: dict[int, list[Text]] = {}
        self._widths: list[int] = []
        self._to_the_right: set[int] = set()
        self._empty, self._top, self.cursor = "", 0, 0

    @property
    def key(self) -> str | None:
        return self._keys[self.cursor] if self._keys else None

    @property
    def keys_in_sight(self) -> Sequence[str]:
        return self._keys[self._top : self._top + self._room]

    @property
    def _room(self) -> int:
        return max(self.size.height - 1, 1)

    def show(
        self, labels: Sequence[str], keys: Sequence[str], make_row: Callable[[int], list[Text]],
        empty: str = "", from_the_top: bool = False,
    ) -> None:  # fmt: skip
        if labels != self._labels or from_the_top:
            self._widths = [min(cell_len(label), _WIDEST_CELL) for label in labels]
            self._shifted, self._to_the_right = 0, set()
        key, cursor = self.key, self.cursor
        self._labels, self._keys, self._make_row, self._empty = labels, keys, make_row, empty
        self._rows = {}
        self.cursor = 0 if from_the_top else keys.index(key) if key in keys else cursor
        self._top += self.cursor - cursor
        self._settle()

    def go_to(self, number: int) -> None:
        self.cursor = number
        self._settle()

    def action_move(self, lines: int) -> None:
        self.go_to(self.cursor + lines)
        self.post_message(self.Moved())

    def action_shift(self, columns: int) -> None:
        self._shifted = max(min(self._shifted + columns, len(self._labels) - self._fixed - 1), 0)
        self.refresh()

    def on_click(self, event: events.Click) -> None:
        if event.y:
            self.action_move(self._top + event.y - 1 - self.cursor)

    def on_resize(self) -> None:
        self._settle()

    def _settle(self) -> None:
        """Bring the cursor into sight, and make the rows around it."""
        self.cursor = max(min(self.cursor, len(self._keys) - 1), 0)
        top = min(self._top, self.cursor, len(self._keys) - self._room)
        self._top = max(top, self.cursor - self._room + 1, 0)
        for number in range(self._top, min(self._top + self._room, len(self._keys))):
            if number not in self._rows:
                self._add_row(number)
        self.refresh()

    def _add_row(self, number: int) -> None:
        try:
            cells = self._make_row(number)
        except Exception as error:  # It spoils its own row.
            cells = [Text(), Text(self._keys[number]), Text(printable(in_words(error)))]
        self._rows[number] = cells[: len(self._labels)]
        for column, cell in enumerate(self._rows[number]):
            self._widths[column] = max(self._widths[column], min(cell.cell_len, _WIDEST_CELL))
            if cell.justify == "right":
                self._to_the_right.add(column)

    def render_line(self, y: int) -> Strip:
        number = self._top + y - 1
        if y == 0:
            header = self._joined([Text(label) for label in self._labels], with_arrows=True)
            return self._strip(header, "bold underline" if self.has_focus else "bold")
        if number not in self._rows:
            return self._strip(Text(f" {self._empty}" if y == 1 else ""), "dim")
        line = self._joined(self._rows[number])
        if number != self.cursor:
            has_more = y == self._room and number + 1 < len(self._keys)
            return self._strip(Text.assemble("↓", line[1:]) if has_more else line)
        if not self.has_focus:
            return self._strip(Text.assemble("▸", line[1:]))
        margin = _MARGIN if not self._labels[0] else 1  # A column of marks keeps its colours.
        rest = Text(line.plain[margin:], "reverse")
        rest.pad_right(self.size.width)
        return self._strip(Text.assemble("▸", line[1:margin], rest))

    def _joined(self, cells: Sequence[Text], with_arrows: bool = False) -> Text:
        """A number that is cut short would mislead, so only whole columns are shown."""
        line, room = Text("←" if with_arrows and self._shifted else " "), self.size.width - 2
        for column, cell in enumerate(cells):
            width = self._widths[column]
            if self._fixed <= column < self._fixed + self._shifted or not width:
                continue
            if width > room:
                line.rstrip()
                line.truncate(self.size.width - 1, pad=True)
                return line.append("→" * with_arrows)
            cell = cell.copy()
            cell.truncate(width, overflow="ellipsis")
            cell.align("right" if column in self._to_the_right else "left", width)
            gap = " " if width == 1 else "  "
            line.append_text(cell).append(gap)
            room -= width + len(gap)
        return line
