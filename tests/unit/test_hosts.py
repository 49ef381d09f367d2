import pytest
from hypothesis import given
from hypothesis import strategies as st

from dora_like.elastic import hosts
from dora_like.errors import UsageError


def read(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    return [(host.name, host.workers) for host in hosts.from_file(str(tmp_path / "hosts"))]


def planned(listed, **flags):
    return [(h.name, h.workers, h.devices) for h in hosts.plan(hosts.from_flag(listed), **flags)]


@given(
    listed=st.dictionaries(
        st.from_regex(r"[a-z0-9][a-z0-9.-]{0,8}", fullmatch=True),
        st.none() | st.integers(1, 64),
        min_size=1,
    ),
    between=st.sampled_from([":", " slots=", "\tslots = ", " ", "\u00a0SLOTS="]),
    tail=st.sampled_from(["", "  ", " # slots=3", "#é", " max_slots=64"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\n# gone:2\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_hostfile_reads_the_same_however_it_was_saved(
    tmp_path, listed, between, tail, newline, encoding
):
    lines = [name + (f"{between}{slots}" if slots else "") + tail for name, slots in listed.items()]
    assert read(tmp_path, newline.join(lines).encode(encoding)) == list(listed.items())


@given(st.text("ab019[]-,:/@ =#\n", max_size=14))
def test_any_text_gives_hosts_or_a_message(text):
    try:
        names = [host.name for host in hosts.from_flag(text)]
    except UsageError as error:
        assert "--host" in str(error)
    else:
        assert names and all(name[0].isalnum() and "[" not in name for name in names)


def test_ranges_keep_their_padding_and_hosts_their_order():
    assert [name for name, *_ in planned("z,gpu[08-10,3]:2,a")] == [
        "z",
        "gpu3",
        "gpu08",
        "gpu09",
        "gpu10",
        "a",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a1\n\na[1-2]", r"line 3: a1 is listed twice \(also at .*line 1\)"),
        (b"a\nb slots=two", "line 2: cannot read 'b slots=two'"),
        (b"a:0", "at least one slot"),
        (b"-oOption", "line 1: cannot read"),
        (b"a[5-1]", "line 1: cannot expand"),
        (b"a[1-99999999999]", "over 100,000 hosts"),
        (b"# nothing", "lists no host"),
    ],
)
def test_bad_hostfile_gets_a_message_that_names_the_line(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"include": "c@b:2,0"}, [("b", 2, [0, 2]), ("c", None, None)]),
        ({"exclude": "a:0,1@b:1@c"}, [("b", 3, [0, 2, 3])]),
        ({"exclude": "a", "num_nodes": 1}, [("b", 4, None)]),
        ({"per_node": 1, "num_nodes": 2}, [("a", 1, None), ("b", 1, None)]),
        ({"total": 3}, [("a", 2, None), ("b", 1, None)]),
        ({"total": 8, "placement": "spread"}, [("a", 2, None), ("b", 3, None), ("c", 3, None)]),
    ],
)
def test_plan_filters_and_places(flags, expected):
    assert planned("a:2,b:4,c", **flags) == expected


@given(st.lists(st.integers(1, 8), min_size=1, max_size=6), st.integers(1, 48))
def test_placement_uses_exactly_the_workers_asked_for_within_the_slots(slots, total):
    listed = ",".join(f"h{n}:{count}" for n, count in enumerate(slots))
    total = min(total, sum(slots))
    pack, spread = (
        [w for _, w, _ in planned(listed, total=total, placement=p)] for p in ("pack", "spread")
    )
    assert sum(pack) == sum(spread) == total
    assert pack[:-1] == slots[: len(pack) - 1] and pack[-1] <= slots[len(pack) - 1]
    assert all(
        min(have, max(spread) - 1) <= got <= have for got, have in zip(spread, slots, strict=False)
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"include": "gpu3"}, "--include: gpu3 is not a listed host. Did you mean gpu"),
        ({"include": "gpu1:2"}, "gpu1 has no device 2"),
        ({"exclude": "gpu2:0"}, "--exclude needs the slots of gpu2"),
        ({"exclude": "gpu[1-2]"}, "leaves no host"),
        ({"include": "gpu1", "exclude": "gpu2"}, "contradict"),
        ({"num_nodes": 3}, "--num_nodes 3 is more than the 2"),
        ({"per_node": 3}, "--nproc_per_node 3 is more than the 2 slots of gpu1"),
        ({"total": 3, "num_nodes": 1}, "--ddp_workers 3 is more than the 2 slots"),
    ],
)
def test_impossible_plan_gets_a_message_that_names_the_flag(flags, message):
    with pytest.raises(UsageError, match=message):
        planned("gpu1:2,gpu2", **flags)
