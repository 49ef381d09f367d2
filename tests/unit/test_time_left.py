import pytest

from dora_like.dashboard.progress import Run, time_left

HOUR = 3600


@pytest.mark.parametrize(
    "done, live, queued, hours",
    [
        ([Run(HOUR, 10)], [Run(HOUR / 2, 5)], 0, 0.5),
        ([Run(HOUR, 10)], [Run(HOUR / 2, 5)] * 2, 4, 2.5),
        ([Run(HOUR, 10)], [Run(HOUR, 2)], 0, 4),  # It is slower than the one that is done.
        ([Run(HOUR, 0)], [Run(HOUR / 4, 0)], 0, 0.75),  # With no metrics.
        ([Run(HOUR, 0)], [Run(2 * HOUR, 0)], 0, 0),
        ([Run(HOUR, 10)], [Run(HOUR / 2, 5)] * 8, 1, 1.5),  # One XP cannot be shared out.
        ([Run(HOUR / 5, 2), Run(HOUR, 10)], [Run(HOUR / 2, 5)], 0, 0.5),  # One stopped early.
    ],
)
def test_time_left(done, live, queued, hours):
    assert time_left(done, live, len(live), queued) == pytest.approx(hours * HOUR)


def test_time_left_is_unknown_once_an_xp_has_gone_further_than_any_that_is_done():
    assert time_left([Run(HOUR, 10)], [Run(HOUR / 2, 5), Run(2 * HOUR, 11)], 2, 0) is None
