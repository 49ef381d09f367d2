"""What users stored with any release opens whole, in another folder and with no Slurm."""

import json

import pytest
from harness import TESTS, states

from dora_like.registry.files import FORMAT

PATHS = ("folder", "log", "code")


@pytest.mark.slow
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_registry_opens_whole_and_its_xps_resume(project, version):
    project.run("tar", "-xzf", TESTS / f"fixtures/format-{version}.tar.gz", "--no-same-owner")
    recorded = json.loads((project.root / "expected.json").read_text())
    assert {row["sig"] for row in project.json("ls")} == {row["sig"] for row in recorded}
    for then in recorded:
        now = project.json("info", "--sig", then["sig"], "--metrics")
        attempts = zip(now["attempt_list"], then.pop("attempt_list"), strict=True)
        assert all(ours.items() >= theirs.items() for ours, theirs in attempts)
        assert [key for key in then if key not in PATHS and now[key] != then[key]] == []
        project.xp("info", "--sig", then["sig"], "--log")

    rows = project.finish()
    assert states(rows) == ["COMPLETED", "STOPPED", "FAILED", "COMPLETED"]
    assert [row["attempts"] for row in rows] == [1, 1, 1, 1]
    # From step 0 it would fail again, so this passes only by resuming from the stored checkpoint.
    project.xp("run", "--sig", rows[2]["sig"], "--", "--fail_at=0")
    assert project.info(rows[2]["sig"])["steps"] == 3
