"""`xp plot --mean_over` and `--smooth`."""

from xml.etree import ElementTree

import pytest
from sweeps import HOSTILE, add, small_sweep

pytestmark = pytest.mark.slow


def test_a_mean_curve_has_the_groups_of_ls_and_never_hides_a_diverged_seed(project):
    _, sigs = small_sweep(project)
    args = ("--mean_over", "seed", "--sort", "valid.loss")
    sound, diverged = project.json("plot", *args)
    rows = project.json("ls", *args)
    for curve, row in zip((sound, diverged), rows, strict=False):
        assert curve["arguments"] == row["arguments"]
        assert curve["sigs"] == [sig for sig in row["sigs"] if sig != sigs["diverged"]]
    assert sound["values"] == pytest.approx([0.9, 0.55, 0.4]) and sound["count"] == [2, 2, 1]
    assert sound["std"] == [0, pytest.approx(0.005**0.5), None] and not sound["diverged"]
    assert diverged["values"] == [0.8, 0.1, 0.7]
    assert diverged["diverged"] == [sigs["diverged"]] == rows[1]["diverged"]["valid.loss"]

    drawn, table = project.xp("plot", *args), project.xp("ls", *args)
    assert "lr=0.01 (1 of 2, 1 diverged)" in drawn.stdout
    assert "mean ± s.d. over seed" in drawn.stdout
    assert "0.7 (1 of 2, 1 diverged)" in table.stdout and sigs["base1"] in table.stderr
    assert sigs["diverged"] in drawn.stderr and sigs["base1"] in drawn.stderr
    assert sigs["diverged"] in project.xp("ls", *args, "--csv").stderr
    [best] = project.json("plot", *args, "--top", "1")
    assert best == sound


def test_a_seed_that_was_always_nan_counts_as_diverged_for_the_best_value_too(project):
    registry, _ = small_sweep(project)
    sig = add(registry, [float("nan")], seed=2)
    rows = project.json("ls", "--mean_over", "seed", "--sort", "valid.loss", "--best")
    assert [row["diverged"]["valid.loss:min"] for row in rows if sig in row["sigs"]] == [[sig]]


def test_a_legend_has_the_machine_dependent_value_that_the_table_has(project):
    project.write(
        "myproj/train.py",
        """
        import argparse, os
        from dora_like import argparse_main, get_xp

        parser = argparse.ArgumentParser()
        parser.add_argument("--seed", type=int, default=0)
        parser.add_argument("--data", default=os.readlink("disk"))

        @argparse_main(parser)
        def main():
            get_xp().link.push_metrics({"loss": 1})
        """,
    )
    for seed, data in ((1, "a"), (2, "b"), (2, "c")):
        project.run("ln", "-sfn", data, "disk")
        project.xp("run", "--", f"--seed={seed}")
    assert project.json("ls", "--where", "seed=2", "-c", "data")[0]["columns"] == {"data": "c"}
    assert "seed=2 data=c" in project.xp("plot").stdout


def test_smoothing_changes_the_values_and_takes_only_a_weight(project):
    _, sigs = small_sweep(project)
    [curve] = project.json("plot", sigs["base"], "--smooth", "0.5")
    assert curve["values"] == pytest.approx([0.9, 0.95 / 1.5, 0.875 / 1.75])
    assert "smoothed with weight 0.6" in project.xp("plot", "g", "--smooth").stdout
    assert "from 0 to under 1" in project.xp("plot", "--smooth", "10", code=2).stderr


def test_a_file_has_bands_a_legend_that_explains_them_and_fonts_that_conferences_take(project):
    registry, _ = small_sweep(project)
    add(registry, [0.5, -1.0], text=HOSTILE)
    args = ("plot", "--mean_over", "seed", "--smooth", "0.3")
    project.xp(*args, "-o", "means.svg")
    drawing = ElementTree.parse(project.root / "means.svg").getroot()
    bands = [node for node in drawing.iter() if "PolyCollection" in node.get("id", "")]
    assert sum("fill-opacity: 0.2" in ElementTree.tostring(one, "unicode") for one in bands) == 1
    text = " ".join(drawing.itertext())
    for words in ("mean ± s.d. over seed; smoothed", "(1 of 2, 1 diverged)", "fewer runs", "<img"):
        assert words in text
    project.xp(*args, "--log", "-o", "means.pdf")
    pdf = (project.root / "means.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/CreationDate" not in pdf
