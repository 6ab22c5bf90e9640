import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_scoring_benchmark_compares_two_checkouts(tiny_folder):
    pytest.importorskip("lm_eval")
    command = [sys.executable, "-m", "benchmarks.scoring", f"--model={tiny_folder}"]
    command += ["--questions=1", "--context-words=20", f"--against={Path(__file__).parents[2]}"]
    assert "The scores differ by at most 0.\n" in subprocess.check_output(command, text=True)
