import io
import sys

import pytest
from harness import wait_until
from rich.cells import cell_len

from dora_like import XP, DoraConfig, Sheep, State, console
from dora_like.report import table


def rendered(width):
    flock = [
        Sheep(
            XP(DoraConfig(), "0123abcd", [], []), None, state, reason, current_job_id="8123456_17"
        )
        for state, reason in [(State.RUNNING, ""), (State.PENDING, "QOSMaxGRESPerUser")]
    ]
    metrics = {"epoch": 3, "valid": {"loss": 0.125}}
    rows = [table.Row(i, "model=large " * 4, sheep, metrics) for i, sheep in enumerate(flock)]
    return table.render(rows, "", table.meta_columns(), [], width=width)


def test_a_narrow_table_keeps_its_metrics_and_still_says_why_a_job_is_pending():
    text = rendered(80)
    assert max(map(len, text.split("\n"))) <= 80
    assert "0.125" in text and "1 PENDING (QOSMaxGRESPerUser)" in text and "8123456" not in text
    assert "PENDING (QOSMaxGRESPerUser)  0123abcd  8123456_17" in rendered(200)


def test_a_step_speaks_up_only_after_a_long_silence(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    monkeypatch.setattr(console, "_LONGEST_SILENCE", 0)
    with console.Progress("Quick"):
        pass
    with console.Progress("Submitting", 20) as progress:
        progress.advance(10)
        wait_until(sys.stderr.getvalue)
    assert sys.stderr.getvalue().startswith("Submitting: 10 of 20\n")


def test_ungrouped_metrics_have_one_header_row():
    sheep = Sheep(XP(DoraConfig(), "0123abcd", [], []))
    text = table.render(
        [table.Row(0, "", sheep, {"epoch": 1, "loss": 2})], "", table.meta_columns(), []
    )
    assert text.startswith("index")


@pytest.mark.parametrize("width", [None, 70, 71])
def test_columns_line_up_with_chinese_text_in_them(width):
    sheep = Sheep(XP(DoraConfig(), "0123abcd", [], []))
    cells = [("名字=模型" * 9, "猫"), ("name=model", "cat"), ("cafe\u0301", "ねこ")]
    rows = [table.Row(0, name, sheep, {"类别": kind, "loss": 1}) for name, kind in cells]
    lines = table.render(rows, "", table.meta_columns(), [], width=width).split("\n")[:4]
    assert len({cell_len(line.rpartition("|")[0]) for line in lines}) == 1
    assert "\0" not in "".join(lines) and max(map(cell_len, lines)) <= (width or 200)
