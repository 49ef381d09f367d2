import os
import re
from xml.etree import ElementTree

import pytest
from bench.results import add_history, measure_report
from sweeps import HOSTILE, add, small_sweep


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


def test_a_plot_says_which_xps_are_over_rows_among_others_over_steps(project):
    registry, sweep = small_sweep(project)
    stepped = add(registry, lr=7)
    add_history(registry, stepped, ['{"valid": {"loss": 0.5}, "xp.step": 100}'])
    note = f"Curves of 1 stepless XP ({sweep['base']}) are over row numbers"
    assert note in project.xp("plot", stepped, sweep["base"]).stderr
    assert "row numbers" not in project.xp("plot", "g").stderr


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
