"""Options as people type them."""

import pytest

from infer.jobs.core.option_kinds import duration


@pytest.mark.parametrize(
    ("typed", "seconds"), [("3h50m", 13800), ("3:50:00", 13800), ("1-00:00:30", 86430), ("1.5s", 1.5)]
)
def test_a_length_of_time_is_read_as_typed(typed, seconds):
    assert duration(bare_seconds=False).convert(typed) == seconds


@pytest.mark.parametrize("typed", ["90", "3:50", "", "soon", "0s", "-5m"])
def test_an_ambiguous_length_of_time_is_refused(typed):
    with pytest.raises(ValueError, match="3h50m"):
        duration(bare_seconds=False).convert(typed)
