"""The units, as systemd's own tools judge them."""

import subprocess
import sys
from importlib.resources import files

import pytest

from tests.support.processes import program
from tests.support.servers import install, passes, rewrite

WIDEST = ("--run-as", "daemon", "--source", "journald:trainer", "--writable", "/srv/my data 100%")


def verify(unit):
    # Without this option, a misspelt key is only a warning.
    command = [program("systemd-analyze"), "verify", "--recursive-errors=no", unit]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize("options", [(), WIDEST, ("--user",)], ids=["default", "widest", "user"])
def test_an_installed_unit_is_valid(tmp_path, options):
    folder = tmp_path / 'a "b" $c %d'
    install("unit", folder, *options)
    assert verify(folder / "rollwatch.service") == (0, "")


@pytest.mark.parametrize(
    ("name", "executable"),
    [("rollwatch.service", "/usr/local/bin/rollwatch"), ("rollwatch-user.service", "%h/.local/bin/rollwatch")],
)
def test_a_shipped_unit_is_valid_until_a_key_is_misspelt(tmp_path, name, executable):
    unit = tmp_path / name
    unit.write_text(files("rollwatch.systemd").joinpath(name).read_text())
    rewrite(unit, {executable: sys.executable})  # the program must exist
    assert verify(unit) == (0, "")
    rewrite(unit, {"WatchdogSec": "WatchdogSecs"})
    assert verify(unit)[0] == 1


@pytest.mark.parametrize("options", [(), WIDEST], ids=["default", "widest"])
def test_the_system_unit_has_an_exposure_of_at_most_2_5(tmp_path, options):
    install("unit", tmp_path, *options)
    unit = tmp_path / "rollwatch.service"
    assert "Overall exposure" in passes(
        program("systemd-analyze"), "security", "--offline=true", "--threshold=25", unit
    )
