import pytest

from dora_like.dashboard.progress import TimedRun, time_left

HOUR = 3600


@pytest.mark.parametrize(
    "done, live, queued, hours",
    [
        ([TimedRun(HOUR, 10)], [TimedRun(HOUR / 2, 5)], 0, 0.5),
        ([TimedRun(HOUR, 10)], [TimedRun(HOUR / 2, 5)] * 2, 4, 2.5),
        (
            [TimedRun(HOUR, 10)],
            [TimedRun(HOUR, 2)],
            0,
            4,
        ),  # It is slower than the one that is done.
        ([TimedRun(HOUR, 0)], [TimedRun(HOUR / 4, 0)], 0, 0.75),  # With no metrics.
        ([TimedRun(HOUR, 0)], [TimedRun(2 * HOUR, 0)], 0, 0),
        ([TimedRun(HOUR, 10)], [TimedRun(HOUR / 2, 5)] * 8, 1, 1.5),  # One XP cannot be shared out.
        (
            [TimedRun(HOUR / 5, 2), TimedRun(HOUR, 10)],
            [TimedRun(HOUR / 2, 5)],
            0,
            0.5,
        ),  # One stopped early.
    ],
)
def test_time_left(done, live, queued, hours):
    assert time_left(done, live, len(live), queued) == pytest.approx(hours * HOUR)


def test_time_left_is_unknown_once_an_xp_has_gone_further_than_any_that_is_done():
    assert (
        time_left([TimedRun(HOUR, 10)], [TimedRun(HOUR / 2, 5), TimedRun(2 * HOUR, 11)], 2, 0)
        is None
    )
