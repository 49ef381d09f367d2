import io
import itertools
import sys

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


def test_only_a_long_step_shows_progress(monkeypatch):
    def shown(seconds_an_item):
        monkeypatch.setattr(sys, "stderr", io.StringIO())
        monkeypatch.setattr(console.time, "monotonic", itertools.count(0, seconds_an_item).__next__)
        with console.Progress("Submitting", 20) as progress:
            for _ in range(20):
                progress.advance()
        return sys.stderr.getvalue()

    assert shown(0.01) == ""
    assert shown(1).startswith("Submitting: 10 of 20\n")
