"""`xp report`'s page: one file that holds its data, its script and plotly, and fetches nothing."""

import json
import re
from collections.abc import Callable
from importlib import resources

from dora_like.report.extras import require
from dora_like.report.page.public import public_data
from dora_like.report.query import Found

# They share one scope, and run in this order.
_SCRIPTS = (
    "dom", "values", "view", "filter", "table", "charts", "parallel", "means", "summary", "main",
)  # fmt: skip


def render(
    found: Found, title: str, metric: str | None, x: str | None, is_excluded: Callable[[str], bool]
) -> str:
    plotly = require("plotly.offline", "plot").get_plotlyjs()
    data = json.dumps(
        public_data(found, title, metric, x, is_excluded), separators=(",", ":"), allow_nan=False
    )
    parts = {
        "PLOTLY": plotly,
        "DATA": data.replace("<", "\\u003c"),  # So that no text can end its <script>.
        "STYLE": _read("page.css"),
        "SCRIPT": "\n".join(_read(f"script/{name}.js") for name in _SCRIPTS),
    }
    return re.sub(r"@([A-Z]+)@", lambda match: parts[match[1]], _read("page.html"))


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
