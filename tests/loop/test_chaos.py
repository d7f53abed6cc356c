"""After any mix of faults, each step of the record is either as in an undisturbed run or listed as missing."""

import sys

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
def test_a_short_series_of_faults(tmp_path):
    from tests.loop.chaos import STOPS, series

    faults, steps = series(tmp_path, 25)
    assert {*STOPS, "full disk"} <= faults.keys() and steps["equal"] > steps["missing"]
