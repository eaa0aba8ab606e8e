import re

import pytest

from rollwatch.daemon.formats.console.custom import UserRegex


@pytest.mark.filterwarnings("ignore:Possible nested set")
@pytest.mark.parametrize(
    ("pattern", "line"),
    [
        (r"(?<=r=)(?P<a>\S+)(?! skipped)(?=.*ok)", "xr=0.5 ok"),
        (r"(?P<b>['\"])(?P<a>.*?)(?P=b) \2", "'it' it"),
        (r"(?P<b><)?(?P<a>\d++)(?(b)>|$)", "<12 34"),
        (r"(?xi) STEP \  (?P<a>\d{1,3}) (?#a [note) [ ] {2} x  # a [comment", "step 12  x"),
        (r"x{e}(?P<a>\d{,2}){}", "x{e}12{}"),
        (r"{'loss': (?P<a>[^,}]+)}", "{'loss': 0.5}"),
        (r"(?P<a>[[:digit:]]+)", "12 dig]"),
        (r"(?P<a>[][\[|]+)\N{BULLET}", "a[|]•"),
        (r"\d{4}-\d{2}-\d{2} [0-9a-f]{40}(?P<a>.{1,60000})", "2026-01-01 " + "a" * 44),
    ],
)
def test_a_pattern_means_what_it_does_to_python(pattern, line):
    expected = {name: text for name, text in re.search(pattern, line).groupdict().items() if text is not None}
    assert UserRegex(pattern).search(line) == expected


@pytest.mark.parametrize(
    ("pattern", "slow_line"),
    [
        (r"^.*step (?P<a>\d+).*loss=\S+.*reward=\d", "reward=? " + "step 1 gives loss=0.5, so " * 1500 + "reward=?"),
        (r"(?:(x|xx)+\1)+$|step (?P<a>\d+)", "x" * 90 + "!"),
    ],
    ids=["polynomial", "exponential"],
)
def test_slow_lines_run_out_of_time_and_the_next_is_still_read(pattern, slow_line):
    regex = UserRegex(pattern)
    for _ in range(3):
        with pytest.raises(TimeoutError):
            regex.search(slow_line)
    assert regex.search("step 7 loss=1 reward=1") == {"a": "7"}


@pytest.mark.parametrize(
    "pattern",
    [
        "(",
        "[z-\n]",
        "a{99999999999999999999}",
        "(?au)a",
        "(" * 5000 + ")" * 5000,
        "((a{999}){999}){999}",
        "(" * 30 + "a" + ")+" * 30,
    ],
    ids=range(7),
)
def test_a_pattern_that_cannot_compile_gets_one_line(pattern):
    with pytest.raises(ValueError, match=r"\A`pattern` is not a regular expression: .+\Z"):
        UserRegex(pattern)
