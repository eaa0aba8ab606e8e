import pytest

from rollwatch.processors.wording import counted


@pytest.mark.parametrize(
    ("count", "text"),
    [(1, "1 token"), (1.0, "1 token"), (3.456, "3.46 tokens"), (999.7, "1,000 tokens"), (1234567, "1,234,567 tokens")],
)
def test_whole_counts_stay_exact_and_means_are_rounded(count, text):
    assert counted(count, "token") == text
