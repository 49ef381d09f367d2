import pytest
from hypothesis import given
from hypothesis import strategies as st

from dora_like import State
from dora_like.backends.slurm import parse
from dora_like.registry.states import LIVE


@pytest.mark.parametrize(
    "text, ids",
    [
        ("123", ["123"]),
        ("123+0", ["123"]),
        ("123_4", ["123_4"]),
        ("123_[4-6%2]", ["123_4", "123_5", "123_6"]),
        ("123_[1,3-15:4]", ["123_1", "123_3", "123_7", "123_11", "123_15"]),
        ("123.batch", []),
    ],
)
def test_every_form_of_job_id(text, ids):
    rows = parse.job_rows(f"Maintenance on 12|25\n{text}|PENDING|Priority|a|b\n")
    assert [(row.seen.job_id, row.name) for row in rows] == [(one, "a|b") for one in ids]


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 30), st.integers(1, 5)), min_size=1))
def test_ranges_expand_to_their_members(ranges):
    text = ",".join(f"{first}-{first + size}:{step}" for first, size, step in ranges)
    expected = [i for first, size, step in ranges for i in range(first, first + size + 1, step)]
    assert list(parse.indices(text)) == expected


@pytest.mark.parametrize(
    "text, state",
    [
        ("CANCELLED by 1000", State.CANCELLED),
        ("CANCELLED+", State.CANCELLED),
        ("OUT_OF_ME+", State.OUT_OF_MEMORY),
        ("NODE_FAIL", State.FAILED),
        ("DEADLINE", State.FAILED),
        ("REQUEUE_HOLD", State.PENDING),
        ("SUSPENDED", State.SUSPENDED),
        ("COMPLETING", State.RUNNING),
    ],
)
def test_slurms_states(text, state):
    assert parse.job_state(text, "None")[0] is state


@given(st.text("ABCXYZ_", min_size=1))
def test_a_state_that_we_have_never_heard_of_is_alive(name):
    assert parse.job_state(name, "")[0] in LIVE


@given(st.text(), st.text())
def test_a_banner_never_gives_a_wrong_job_id(before, after):
    receipt = parse.receipt(f"{before}\n2026\nSubmitted batch job 812 on cluster c2\n{after}")
    assert (receipt.ids, receipt.remote) == (["812"], "c2")


def test_a_bare_id_counts_only_if_it_is_the_only_number():
    assert parse.receipt("quota: 95%\n812;c2\n").ids == ["812"]
    assert parse.receipt("2026\n812\n") is None


@pytest.mark.parametrize(
    "gres, gpus",
    [
        ("(null)", {}),
        ("gpu:2", {"": 2}),
        ("gpu:a100:4(S:0-1),mps:400", {"a100": 4}),
        ("gpu:1g.5gb:7(S:0,2),gpu:2080:2,shard:gpu:8", {"1g.5gb": 7, "2080": 2}),
    ],
)
def test_gpus_in_sinfo(gres, gpus):
    assert parse.gpus(gres) == gpus


def test_time_limits():
    limits = ["2-00:00:00", "4:00:00", "30:00", "infinite"]
    assert list(map(parse.minutes, limits)) == [2880, 240, 30, None]
