"""The line that says why XPs are stale."""

from dora_like.conf import DoraConfig
from dora_like.runtime.xp import XP
from dora_like.shepherd.sheep import Freshness, Sheep
from dora_like.shepherd.stale import each_cause, why_stale
from dora_like.versions.comparing.staleness import Edit


def sheep(number, **causes):
    return Sheep(XP(DoraConfig(), f"{number:08x}", [], []), freshness=Freshness(**causes))


def test_many_causes_make_one_short_line_with_the_commonest_first():
    shared = tuple(Edit("code", "model.py", name) for name in ("A.forward", "B", "c", "d"))
    flock = [sheep(n, changed=(Edit("input", f"data/{n}.csv"), *shared)) for n in range(500)]
    flock += [sheep(500), sheep(501, rerun=("aa", "bb", "cc"), stale_parents=("00000001",))]
    assert why_stale(flock) == (
        "501 XPs are stale: model.py (A.forward, B and 2 more), data/0.csv, data/1.csv and 498 more"
        " changed; parents aa, bb and 1 more were run again"
    )
    assert each_cause(flock[0].freshness)[1] == "model.py (A.forward, B, c, d) changed"
    assert why_stale(flock[500:501]) == ""


def test_a_long_or_hostile_path_keeps_its_end_and_stays_text():
    line = why_stale([sheep(0, changed=(Edit("input", "/deep" * 40 + "/\x1b[2J\nset.csv"),))])
    assert line.isprintable() and len(line) < 100 and line.endswith("set.csv changed")
