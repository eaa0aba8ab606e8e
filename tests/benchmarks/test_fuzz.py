"""The fuzzer must be able to fail."""

import os
import signal

import pytest

from benchmarks.fuzz import Case, is_clean, is_superlinear
from benchmarks.fuzz_targets import Target


@pytest.mark.parametrize(
    ("seconds_at", "expected"),
    [
        (lambda size: size * 1e-6, False),
        (lambda size: size**2 * 1e-10, True),
        (lambda size: min(size, 2**16) * size * 1e-10 / 4, False),
        (lambda size: size * (1e-5 if size >= 2**16 else 1e-8), False),
    ],
    ids=["linear", "quadratic", "quadratic up to a limit", "slower past a limit"],
)
def test_only_lasting_growth_is_super_linear(seconds_at, expected):
    assert is_superlinear(seconds_at) == expected


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda: None, " 0 findings"),
        (lambda: {}["key"], "KeyError at"),
        (lambda: bytes(2**31), "MemoryError at"),
        (lambda: os.kill(os.getpid(), signal.SIGPROF), "over 10 s"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "died of SIGKILL"),
    ],
)
def test_a_planted_fault_is_found(tmp_path, capfd, fault, said):
    target = Target(lambda data: data == b"step 1" or fault(), [b"step 1"])
    assert is_clean("planted", target, tmp_path, seconds=0.5, first_seed=1) == (said == " 0 findings")
    assert said in capfd.readouterr().out


@pytest.mark.parametrize(
    ("serial_at", "expected"),
    [(0, b"{k=1,k=1,k=1,k=1,k=1,}"), (1, b"{k=1,kaaaaaa=1,kaaaaab=1,}"), (3, b"{k=1,k=1000000,k=1000001,}")],
)
def test_a_piece_is_repeated_alike_or_with_new_names_or_numbers(serial_at, expected):
    assert Case(b"{", b"k=1,", b"}", grows=True, serial_at=serial_at).at(20) == expected
