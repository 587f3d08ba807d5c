"""The lint stands in for Temporal's sandbox, so it has to refuse a clock in workflow code."""

import subprocess
import sys
from pathlib import Path

import pytest

CLOCKS = """
import datetime as dt
from datetime import UTC, date, datetime

datetime.now(UTC), datetime.utcnow(), datetime.today(), date.today(), dt.datetime.now()
"""


@pytest.mark.parametrize(
    ("path", "refusals"),
    [
        ("retinue/workflows/subteams.py", 5),
        ("retinue/workflows/policy/retry.py", 5),
        ("retinue/teams/expressions/library.py", 5),
        ("retinue/audit/sweeper.py", 0),
    ],
)
def test_only_code_that_runs_in_a_workflow_may_not_read_the_clock(path, refusals):
    command = [sys.executable, "-m", "ruff", "check", "--output-format=concise", "--stdin-filename", path]
    checked = subprocess.run(
        command, input=CLOCKS, capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    assert (checked.stdout.count("TID251"), checked.stderr) == (refusals, "")
