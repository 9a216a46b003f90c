"""The script that measures speed still runs, and refuses a wrong answer. No time is checked."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.benchmarks import timing


def test_a_job_is_tabled_and_ranked():
    script = Path(__file__).parents[1] / "scripts" / "benchmark.py"
    words = sys.executable, script, "--quick", "--memory", "--only", "policies: A dict"
    printed = subprocess.run(words, check=True, capture_output=True, text=True).stdout
    assert re.search(r"\| A dict \| [*\d.]+ \([\d.,]+ ms, [\d.]+ MB\) \|", printed)
    assert "policies: A dict, Garnet, 1e5 outcomes" in printed.split("From the worst")[1]


def test_a_peer_that_disagrees_ends_the_run(monkeypatch):
    wrong = timing.Job("row", "column", lambda: (lambda: 1.0, lambda: 1.001), is_same=True)
    monkeypatch.setattr(timing, "TABLES", [lambda: [wrong]])
    with pytest.raises(SystemExit, match="row, column: the peer's answer is not ours"):
        timing.run("", False, False)
