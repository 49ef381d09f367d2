import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dora_like.conf import DoraConfig
from dora_like.errors import UsageError
from dora_like.identity.unrecorded import guess_delta
from dora_like.report.curves import Curve, curves_of, mean_curve, smoothed, thinned
from dora_like.report.filters import parse_filter

VALUES = st.floats(-1e9, 1e9) | st.just(math.nan)


@given(st.lists(VALUES, min_size=1, max_size=200), st.integers(8, 40))
def test_thinning_keeps_the_ends_the_extremes_and_a_gap(values, points):
    steps, kept = thinned(Curve(list(range(len(values))), values), points)
    assert len(steps) <= points and list(steps) == sorted(set(steps))
    assert (steps[0], steps[-1]) == (0, len(values) - 1)
    assert repr(list(kept)) == repr([values[step] for step in steps])
    numbers = [value for value in values if not math.isnan(value)]
    assert not numbers or (min(numbers) in kept and max(numbers) in kept)
    assert any(map(math.isnan, kept)) == any(map(math.isnan, values))


def test_curves_pass_over_what_is_missing_and_break_at_what_is_not_finite():
    rows = [{"a": {"x": 1}, "b": "text"}, {}, {"a": 5}, {"a": {"x": math.inf}, "c": [1]}]
    assert repr(curves_of(rows)) == repr(
        {"a.x": Curve([1, 4], [1, math.nan]), "a": Curve([3], [5])}
    )


@given(
    st.text("ab.1e-<>=!~, ()'\n"), st.none() | st.booleans() | VALUES | st.text() | st.lists(VALUES)
)
def test_any_filter_is_refused_or_gives_a_verdict(text, value):
    try:
        key, test = parse_filter(text)
    except UsageError:
        return
    assert key in text and test(value) in (True, False)


@pytest.mark.parametrize(
    ("text", "value"),
    [("k=true", True), ("k=null", None), ("k=[1,2]", [1, 2]), ("k=1e-3", 0.001), ("k=a,b", "a,b")],
)
def test_equality_reads_the_text_as_the_value_is_typed(text, value):
    assert parse_filter(text)[1](value) and not parse_filter(text)[1]("other")


@pytest.mark.parametrize(
    ("argv", "delta"),
    [
        (["+a.b=1e-3", "dset=x", "show=true"], {"a.b": 0.001, "dset": "x"}),
        (["--fast", "--n-gram", "-1", "2", "--init=1234e567"],
         {"fast": True, "n_gram": [-1, 2], "init": "1234e567"}),
    ],
)  # fmt: skip
def test_doras_arguments_are_read_without_the_program(argv, delta):
    assert dict(guess_delta(argv, DoraConfig(exclude=["show"]))) == delta


def test_a_mean_curve_interpolates_and_counts_each_curve_only_within_its_steps():
    band = mean_curve([Curve([0, 10, 20], [0, 10, 40]), Curve([15, 5, 5], [35, 0, 15])])
    assert (band.steps, band.means) == ([0, 5, 10, 15, 20], [0, 10, 17.5, 30, 40])
    assert band.counts == [1, 2, 2, 2, 1] and band.stds[1] == pytest.approx(50**0.5)


@given(st.lists(st.lists(VALUES, min_size=1, max_size=30), min_size=1, max_size=4))
def test_a_mean_is_nan_wherever_a_seed_is_or_has_ended_so(seeds):
    band = mean_curve([Curve(range(len(values)), values) for values in seeds])
    for step, mean in zip(band.steps, band.means, strict=True):
        latest = [values[min(step, len(values) - 1)] for values in seeds]
        assert math.isnan(mean) == any(map(math.isnan, latest))


def test_smoothing_keeps_a_constant_and_a_gap():
    values = smoothed(Curve([1, 2, 3], [4, math.nan, 4]), 0.9).values
    assert values == pytest.approx([4, math.nan, 4], nan_ok=True)
