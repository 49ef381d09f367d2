"""The checks of `make chaos` can fail."""

import pytest
from chaos import check_evidence


def run(name, start, *kinds):
    common = {"sig": "a", "run": name, "rank": 0, "ranks": 1, "host": "node1", "steps": 1}
    return [{**common, "kind": kind, "time": start + n, "step": 0} for n, kind in enumerate(kinds)]


WHOLE = run("1.0", 0, "start", "step", "end")
AGAIN = run("1.1", 100, "start", "end")


@pytest.mark.parametrize(
    "events, crashes, problem",
    [
        (run("1.0", 0, "start", "step") + AGAIN, [], None),
        (run("2.0", 1.5, "start") + WHOLE, [], "overlap"),
        (run("1.0", 0, "overlap", "step", "end"), [], "overlap"),
        (run("1.0", 0, "start", "step"), [], "lost"),
        (AGAIN, [], "lost"),
        (WHOLE + AGAIN, [("node1", 50, 51), ("node2", 3, 4)], "ran again"),
        (WHOLE + AGAIN, [("node1", 3, 4)], None),
    ],
)
def test_overlaps_lost_work_and_second_runs_are_found(events, crashes, problem):
    problems, _ = check_evidence(["a"], events, crashes)
    assert problem in problems[0] if problem else problems == []
