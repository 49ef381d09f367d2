"""`xp ls --latex`, compiled by pdflatex."""

import math
import os
import shutil
import string

import pytest
from sweeps import HOSTILE, add, small_sweep

from dora_like.registry import labels
from dora_like.report.latex import as_latex
from dora_like.report.listing import Listing
from dora_like.report.means import Mean, mean_of

TYPESET = "[a] *b 100% #1 x & {c} \\input{nothing} <d> | -- $e$"


def cells(table):
    rows = [line.removesuffix("\\\\") for line in table if line.endswith("\\\\")]
    return [[cell.strip() for cell in row.split(" & ")] for row in rows]


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") or os.environ.get("CI")), reason="needs LaTeX")
@pytest.mark.full
def test_tables_compile_with_any_text_and_any_number(project):
    registry, sigs = small_sweep(project)
    means = project.xp("ls", "g", "--mean_over", "seed", "--latex")
    assert cells(means.stdout.splitlines()) == [
        ["lr", "count", "valid.loss"],
        ["$0.1$", "$2$", r"$0.500 \pm 0.141$"],
        ["$0.01$", "$2$", r"$0.700$\rlap{$^{\dagger}$}"],
        ["$5$", "$1$", r"--\rlap{$^{\ddagger}$}"],
        [r"\multicolumn{3}{l}{\footnotesize $^{\dagger}$ Over 1 of 2 runs: 1 diverged.}"],
        [r"\multicolumn{3}{l}{\footnotesize $^{\ddagger}$ Over 0 of 1 run: 1 unfinished.}"],
    ]
    assert f"1 diverged XP ({sigs['diverged']})" in means.stderr

    texts = [TYPESET, HOSTILE, string.punctuation, "*", "模型 😀 \udc80", "x" * 9000]
    texts += ["".join(map(chr, range(start, start + 100))) for start in range(0, 1000, 100)]
    losses = [math.inf, -math.inf, 1.7e308, -5e-324, 0.0, 10**400]
    for number, text in enumerate(texts):
        sig = add(registry, [losses[number % len(losses)]], text=text, **{"a_b%": [number, "_"]})
    labels.tag(registry, [sig], ["#1"])
    labels.note(registry, [sig], "50% & more")
    project.write("means.tex", means.stdout)
    project.write("all.tex", project.xp("ls", "--latex").stdout)
    project.write("odd.tex", project.xp("ls", "--mean_over", "seed,lr", "--latex").stdout)
    project.write("grids.tex", project.xp("ls", "--grids", "--latex").stdout)
    project.write(
        "paper.tex",
        r"""
        \documentclass{article} \usepackage{booktabs} \pdfpagewidth=400cm \pagestyle{empty}
        \begin{document}
        \input{means} \newpage \input{all} \newpage \input{odd} \newpage \input{grids}
        \end{document}
        """,
    )
    fonts = {"TEXMFVAR": str(project.scratch / "texmf")}
    project.run("pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex", env=fonts)
    assert "Missing character" not in (project.root / "paper.log").read_text(errors="replace")
    page = " ".join(project.run("pdftotext", "-layout", "paper.pdf", "-").stdout.split())
    for text in (TYPESET, "0.500 ± 0.141", "1 diverged", "50% & more", "[U+6A21][U+578B]"):
        assert text in page


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([0.123456, 1.5, 0.02, None], ["$0.1235$", "$1.5000$", "$0.0200$", "--"]),
        ([1234.56, 98765.4, 3], ["$1235$", "$98765$", "$3$"]),
        ([12.345, 15.0, 0.00123], ["$12.35$", "$15.00$", "$0.0012$"]),
        ([-0.5, math.nan, 3.2e12], ["$-0.5000$", "NaN", r"$3.20 \times 10^{12}$"]),
        (
            [Mean(76.1234, 0.2345, 2, 2), Mean(75.0, 1.5, 2, 2)],
            [r"$76.12 \pm 0.23$", r"$75.00 \pm 1.50$"],
        ),
        ([mean_of([0.51] * 10)], [r"$0.5100 \pm 0.0000$"]),
        ([0.99913, 0.99912, 0.99914], ["$0.99913$", "$0.99912$", "$0.99914$"]),
        (
            [2e-5, 3e-5, 2.9999999],
            [r"$2.00 \times 10^{-5}$", r"$3.00 \times 10^{-5}$", "$3.00000$"],
        ),
        ([3.5, 4.5, 340312.66], ["$3.500$", "$4.500$", "$340313$"]),
        (
            [mean_of([123456789] * 2), mean_of([123111111] * 2), mean_of([])],
            [r"$123456789 \pm 0$", r"$123111111 \pm 0$", "--"],
        ),
        ([Mean(0.98761, 0.00012, 2, 2)], [r"$0.98761 \pm 0.00012$"]),
        ([Mean(2.5e-8, 3e-10, 2, 2)], [r"$(2.50 \pm 0.03) \times 10^{-8}$"]),
        (
            [Mean(5.0, 1.0, 2, 2), Mean(6.0, 2.0, 2, 2), Mean(7.0, 0.0003, 2, 2)],
            [r"$5.00 \pm 1.00$", r"$6.00 \pm 2.00$", r"$7.0000 \pm 0.0003$"],
        ),
    ],
)
def test_a_column_gets_the_digits_that_its_values_need(column, expected):
    listing = Listing(["lr", "count", "x"], [[1e-5, 2, one] for one in column], list, exact=2)
    assert cells(as_latex(listing))[1:] == [["$10^{-5}$", "$2$", text] for text in expected]
