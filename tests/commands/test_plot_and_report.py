import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from bench.results import add_job, measure_report
from sweeps import HOSTILE, add, small_sweep

from dora_like.registry.attempts import Outcome

FLAGS = [
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
    "--disable-background-networking", "--disable-component-update", "--window-size=1280,1400",
]  # fmt: skip
WATCH = """<script>
const errors = [];
for (const kind of ["error", "unhandledrejection", "securitypolicyviolation"])
  addEventListener(kind, (event) => errors.push(event.message ?? event.reason ?? event.blockedURI));
</script>"""
# What a reader would do, and what the page shows after each step.
USE = """<script>(async () => {
const all = (selector) => [...document.querySelectorAll(selector)];
const pause = () => new Promise((done) => setTimeout(done, 300));
const seen = {};
async function look(name) {
  await pause();
  seen[name] = { sigs: all("tbody td:first-child").map((cell) => cell.textContent),
    curves: all("#curves .scatterlayer .trace").length, points: all("#parallel .point").length };
}
function set(id, value) {
  $(id).value = value;
  $(id).dispatchEvent(new Event("input", { bubbles: true }));
}
await look("opened");
seen.text = $("main").innerText;
seen.foreign = all("main img, main script, main a[href]").length;
all("th").find((th) => th.textContent === "valid.loss").click();
await look("reversed");
set("#value", "min");
await look("lowest");
set("#filter", "lr < 0.1 seed=1");
await look("filtered");
set("#filter", "no-such-text");
await look("empty");
set("#filter", "");
await pause();
const area = $("#parallel .nsewdrag"), box = area.getBoundingClientRect();
const mouse = (target, kind, x, y) => target.dispatchEvent(new MouseEvent(kind, { bubbles: true,
  buttons: 1, clientX: box.left + x * box.width, clientY: box.top + y * box.height }));
mouse(area, "mousedown", 0.8, 0.8);
for (const kind of ["mousemove", "mouseup"]) { mouse(document, kind, 0.99, 0.99); await pause(); }
await look("dragged");
document.body.textContent = JSON.stringify({ ...seen, errors, title: document.title });
})()</script>"""


def in_chromium(page, profile):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this test needs Chromium on PATH")
    flags = [*FLAGS, f"--user-data-dir={profile}", "--virtual-time-budget=20000", "--dump-dom"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    done = subprocess.run([chromium, *flags, page.as_uri()], capture_output=True, timeout=300)
    return html.unescape(re.search(r"<body>(.*)</body>", done.stdout.decode(), re.DOTALL)[1])


@pytest.mark.slow
def test_report_works_in_chromium_and_keeps_text_as_text(project):
    registry, sweep = small_sweep(project)
    hostile = add(registry, [2, 1], text=HOSTILE)
    ticket = add_job(registry, {hostile: [Outcome("failed", f"why {HOSTILE}")]})
    Path(ticket.log(f"L{ticket.token[:6]}_0", 0)).write_text(f"logged {HOSTILE}")
    page = Path(project.json("report", "g", hostile, "-o", "out/r.html")["path"])
    text = page.read_text().replace("<body>", f"<body>{WATCH}", 1)
    page.write_text(text + USE)
    seen = json.loads(in_chromium(page, project.scratch / "profile"))
    names = {sig: name for name, sig in {**sweep, "hostile": hostile}.items()}

    def rows(step):
        return " ".join(names[sig] for sig in seen[step]["sigs"])

    assert (seen["errors"], seen["foreign"], seen["title"]) == ([], 0, f"g {hostile}")
    assert rows("opened") == "base base1 overfit hostile diverged failed"
    assert (seen["opened"]["curves"], seen["opened"]["points"]) == (5, 4 * 4)
    assert rows("reversed").startswith("hostile overfit base1 base")
    assert rows("lowest").startswith("overfit base")
    assert (rows("filtered"), seen["filtered"]["curves"], rows("empty")) == ("diverged", 1, "")
    assert rows("dragged") == "overfit"
    for words in ("ValueError: bad shape", "33% in failed", "why =1+1|</script>", "logged =1+1"):
        assert words in seen["text"]


def test_report_replaces_only_a_plain_file(project):
    small_sweep(project)
    os.mkfifo(project.root / "pipe")
    assert "not a plain file" in project.xp("report", "-o", "pipe", code=2).stderr
    assert (project.root / "pipe").is_fifo()


@pytest.mark.slow
def test_report_thins_long_curves_and_keeps_their_spikes(tmp_path):
    assert measure_report(tmp_path, count=2, rows=10_000)["points"] <= 1500


def test_terminal_plot_draws_each_xp_that_has_the_metric(project):
    registry, sweep = small_sweep(project)
    add(registry, [0.3], text=HOSTILE)
    text = project.xp("plot", "--metric", "valid.loss", "--sort", "valid.loss", "--best").stdout
    assert "\x1b" not in text and sweep["failed"] not in text
    assert f"** {sweep['overfit']} lr=0.01" in text
    assert re.search(r"0\.95┤", text) and re.search(r" 0\.1┤ +\*+ +│", text)
    assert "valid.loss (log scale)" in project.xp("plot", sweep["base"], "--log").stdout
    assert project.json("plot", sweep["diverged"])[0]["values"] == [0.95, None]
    assert "Did you mean valid.loss?" in project.xp("plot", "-m", "valid.los", code=1).stderr


@pytest.mark.slow
def test_plot_writes_png_and_svg(project):
    registry, _ = small_sweep(project)
    add(registry, [0.3, -1], text="$x^$ <b>")
    project.xp("plot", "g", "-o", "curves.png")
    assert (project.root / "curves.png").read_bytes().startswith(b"\x89PNG")
    project.xp("plot", "--log", "-o", "curves.svg")
    words = "".join(ElementTree.parse(project.root / "curves.svg").getroot().itertext())
    assert "text=$x^$ <b>" in words and "valid.loss" in words and "mathdefault" not in words
    project.xp("plot", "-o", "curves.doc", code=2)


@pytest.mark.parametrize(
    ("library", "command"),
    [("plotext", ["plot"]), ("matplotlib", ["plot", "-o", "a.png"]), ("plotly", ["report"])],
)
def test_a_missing_extra_gets_one_line(project, library, command):
    small_sweep(project)
    hidden = project.write(f"hide/{library}.py", f"raise ModuleNotFoundError(name={library!r})")
    done = project.xp(*command, env={"PYTHONPATH": str(hidden.parent)}, code=1)
    assert done.stderr == f"error: this needs {library}. Install it, or dora_like's `plot` extra.\n"
