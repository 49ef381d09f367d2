"""Boxes that ask, over the dashboard. Users' text stays text in them.

All their keys act `in_order`. Or the second Enter of a burst would close the dashboard as well.
"""

from dataclasses import replace
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from dora_like.console import printable
from dora_like.dashboard.keys import in_order


def keys_text(*pairs: tuple[str, str]) -> Text:
    return Text("  ").join(Text.assemble((key, "bold"), f" {does}") for key, does in pairs)


def _plain(text: str) -> Text:
    return Text("\n".join(map(printable, text.split("\n"))))


class Confirm(ModalScreen[bool]):
    """Only `y` agrees: an Enter may be left over from something else."""

    BINDINGS: ClassVar[list[BindingType]] = in_order(
        {"y": "dismiss(True)", "n,q,escape,enter": "dismiss(False)"}
    )

    def __init__(self, question: str) -> None:
        super().__init__()
        self._question = question

    def compose(self) -> ComposeResult:
        with VerticalScroll():
            yield Static(_plain(f"{self._question}\n"))
            yield Static(keys_text(("y", "yes"), ("n", "no")))


class _Field(Input):
    BINDINGS: ClassVar[list[BindingType]] = [
        replace(binding, priority=True) for binding in Binding.make_bindings(Input.BINDINGS)
    ]


class Prompt(ModalScreen[str | None]):
    BINDINGS: ClassVar[list[BindingType]] = in_order({"enter": "apply", "escape": "dismiss(None)"})

    def __init__(self, question: str, value: str = "") -> None:
        super().__init__()
        self._question = question
        self._field = _Field(value, compact=True, select_on_focus=False)
        self._field.cursor_blink = False

    def compose(self) -> ComposeResult:
        with VerticalScroll():
            yield Static(_plain(self._question))
            yield self._field
            yield Static(keys_text(("enter", "apply"), ("esc", "go back")))

    def on_mount(self) -> None:
        self.set_focus(self._field)
        self._field.select_all()

    def type_in(self, text: str) -> None:
        self._field.replace(" ".join(text.splitlines()), *self._field.selection)

    def action_apply(self) -> None:
        self.dismiss(self._field.value.strip())


class Notice(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = in_order({"escape,enter,q,question_mark": "dismiss"})

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text

    def compose(self) -> ComposeResult:
        with VerticalScroll():
            yield Static(_plain(f"{self._text}\n"))
            yield Static(keys_text(("esc", "go back")))
