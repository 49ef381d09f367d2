"""The keys, and what the screen says of them."""

from textual.binding import Binding, BindingType


def in_order(actions: dict[str, str]) -> list[BindingType]:
    """Over ssh, keys arrive in bursts. Only those with priority act before the next is looked at,
    so that the letters after `/` go to the filter."""
    return [Binding(key, action, priority=True) for key, action in actions.items()]


BINDINGS = in_order(
    {
        "tab": "app.focus_next",
        "shift+tab": "app.focus_previous",
        "slash": "filter",
        "s": "sort",
        "escape": "reset",
        "1": "tab('curves')",
        "2": "tab('log')",
        "3": "tab('details')",
        "z": "zoom",
        "p": "pin",
        "P": "unpin",
        "m": "metric(1)",
        "M": "metric(-1)",
        "L": "scale",
        "u": "update",
        "c": "cancel(False)",
        "C": "cancel(True)",
        "r": "retry(False)",
        "R": "retry(True)",
        "t": "tag(False)",
        "T": "tag(True)",
        "question_mark": "help",
        "q": "app.quit",
    }
)

ALWAYS = [
    ("tab", "pane"), ("/", "filter"), ("s", "sort"), ("p", "pin"), ("c", "cancel"), ("r", "retry"),
    ("t", "tag"), ("?", "help"), ("q", "quit"),
]  # fmt: skip
IF_ROOM = [("m", "metric"), ("z", "zoom"), ("L", "log scale"), ("C R T", "on all listed")]

HELP = """\
tab          go to the grids, the XPs, or the log or details
↑ ↓ j k      move; also PgUp, PgDn, Home, End and the wheel
← → h l      show other columns
/            filter, as `xp ls --where` does
s            sort, as `xp ls --sort` does; * marks unfinished values
esc          clear the filter and the order
1 2 3        curves, log, details
z            give them the whole screen, or take it back
m M          the next metric, or the one before
L            log scale
p P          pin this XP's curve, or unpin it; unpin all
c r t        cancel, retry or tag this XP; each asks first
C R T        the same, for every XP in the list
u            read every XP in the next round
q            quit; the jobs go on"""
FILTER = """\
Show the XPs that pass every filter, as in `xp ls --where`:
  lr<1e-3 state=failed,timeout 'reason~out of memory' tags=paper"""
SORT = """\
Sort by a metric or an argument. A minus in front reverses the order:
  valid.loss    valid.loss:min    -gpu_hours"""
TAG = "Part the names with commas. A minus in front removes one: paper, -old"
