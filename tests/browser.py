"""The report page in Debian's Chromium, and a sweep with all that has misled it."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from bench.results import add_history, add_job, add_xp, new_registry
from playwright.sync_api import sync_playwright
from sweeps import HOSTILE, INF, NAN

from dora_like.registry import grids
from dora_like.registry.attempts import Outcome
from dora_like.registry.causes import Cause

PATIENCE_MS = 240_000
# The first opens a page for a third of the CPU time.
BROWSERS = ["chromium-headless-shell", "chromium", "chromium-browser"]
FLAGS = ["--disable-gpu", "--disable-software-rasterizer"]
BIG = 2**53 + 1
FIRST_END = 1772323200  # 2026-03-01 00:00 UTC. The others end a minute apart.
LONG = "/datasets/speech/english/{}/manifests/train.jsonl"
DEFAULTS = {
    "lr": 0.1, "seed": 0, "text": "", "epochs": 3, "optim.name": "adam", "amp": False,
    "layers": [1, 2], "data": LONG.format("clean"), "init": None, "steps": 7,
}  # fmt: skip
RESET = "new Promise((done) => { onhashchange = () => done(); location.hash = 'reset'; })"
WATCH = "addEventListener('securitypolicyviolation', (event) => reportError(event.blockedURI))"


def odd_sweep(project):
    """Returns the registry, and the signatures of the grid `g` by nickname."""
    registry, sigs, outcomes = new_registry(project.root), {}, {}

    def add(name, losses, reason="", cause=Cause.OTHER, **values):
        sig = sigs[name] = add_xp(registry, {**values, "epochs": 4}, DEFAULTS)
        rows = [
            {"valid": {"loss": x, "acc": 1 / (1 + x)}, "grad": NAN, "foo": -x, "phase": name}
            | {"tokens": BIG + step, "__proto__": 1.0625, "<b>m</b>": step, "rate": 0.1}
            for step, x in enumerate(losses)
        ]
        if rows:
            add_history(registry, sig, list(map(json.dumps, rows)))
        outcome = Outcome("failed", reason, cause=cause) if reason else Outcome("completed")
        outcome.ended = FIRST_END + 60 * len(outcomes)
        outcomes[sig] = [outcome]

    add("base", [0.9, 0.5, 0.45, 0.4])
    add("base1", [0.8, 0.7, 0.6], seed=1)
    add("big", [0.7, 0.6, 0.55, 0.53125], seed=BIG)
    add("overfit", [0.8, 0.1, 0.6, 0.7], lr=0.01)
    add("slow", [0.95, 0.9, 0.85, 0.8], lr=0.01, seed=1)
    add("diverged", [0.95, 2.0, NAN], lr=1.0)
    add("exploded", [0.95, 1.5, INF], lr=1.0, seed=1)
    add("lucky", [0.6, 0.3], "RuntimeError: CUDA out of memory", Cause.GPU_MEMORY, amp=True)
    add("three", [], "exit status 3", lr=1e-5, text="two words", layers=[1, 2, 3])
    add("killed", [], "exit status 137", Cause.EXIT_137, data=LONG.format("noisy"), init="a,b")
    add("hostile", [2, 1], f"why {HOSTILE}", text=HOSTILE)
    outcomes[sigs["slow"]].insert(0, Outcome("preempted", requeued=True, ended=FIRST_END - 7200))
    ticket = add_job(registry, outcomes, gpus=2)
    Path(ticket.log(f"L{ticket.token[:6]}_10", 0)).write_text(f"logged {HOSTILE}")
    grids.write_grid(registry, "g", grids.Grid(list(sigs.values())))
    project.xp("tag", sigs["base"], "paper", "table <i>2</i>")
    project.xp("tag", sigs["slow"], "paper-old")
    project.xp("note", sigs["big"], "Looks </script> fine")
    return registry, sigs


class Report:
    """A page that is open. `names` gives XPs nicknames."""

    def __init__(self, page, sigs):
        self.page, self.sigs = page, sigs
        self.names = {sig: name for name, sig in sigs.items()}

    def named(self, sigs):
        return " ".join(self.names.get(sig, sig) for sig in sigs)

    def text(self, selector):
        return self.page.inner_text(selector)

    def table(self, selector="#xps"):
        """Its rows, each by heading."""
        cells = "(table) => [...table.rows].map((row) => [...row.cells].map((c) => c.textContent))"
        head, *rows = self.page.eval_on_selector(selector, cells)
        return [dict(zip(head, row, strict=True)) for row in rows]

    def rows(self):
        return self.named(row["sig"] for row in self.table())

    def traces(self, selector, name=None):
        traces = self.page.eval_on_selector(selector, "(chart) => chart.data")
        return [trace for trace in traces if name in (None, trace.get("name"))]

    def lines(self, selector, name=None):
        """The XPs that a chart draws."""
        labels = [text for trace in self.traces(selector, name) for text in trace.get("text", ())]
        return {self.names[label[:8]] for label in labels if label}

    def filter(self, text):
        """Enter applies it at once, and keeps it if it can be read."""
        self.page.fill("#filter", text)
        self.page.press("#filter", "Enter")

    def stop_drawing(self):
        """Charts take most of a change's time."""
        self.page.evaluate("() => { Plotly.react = () => {} }")

    def reset(self):
        self.page.evaluate(RESET)

    def unfilter(self):
        for _ in range(self.page.locator("#filters button").count()):
            self.page.locator("#filters button").first.press("Enter")
        self.filter("")


@contextmanager
def chromium():
    """Yields a function that opens a page. None may raise an error, or fetch anything."""
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this test needs Chromium on PATH")
    errors, fetched = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS, timeout=PATIENCE_MS)

        def opened(file, sigs=None, **device):
            context = browser.new_context(**{"viewport": {"width": 1280, "height": 900}, **device})
            context.set_default_timeout(PATIENCE_MS)
            context.add_init_script(WATCH)
            page = context.new_page()
            page.on("pageerror", lambda error: errors.append(error.stack or error.message))
            page.on("request", lambda request: fetched.append(request))
            page.goto(Path(file).as_uri())
            assert not errors
            return Report(page, sigs or {})

        yield opened
        browser.close()
    assert not errors
    assert [request.url for request in fetched if not request.is_navigation_request()] == []
