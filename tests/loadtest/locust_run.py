import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def locust_command(address, folder, *options):
    """What `make loadtest` runs, with no latency goals and with its reports in `folder`."""
    command = [sys.executable, "-m", "locust", f"--config={ROOT}/loadtest/headless.conf"]
    command += [f"--host={address}", f"--html={folder}/report.html"]
    command += [f"--summary={folder}/summary.json", "--goal-first-token=0", "--goal-per-token=0"]
    return [*command, *options]
