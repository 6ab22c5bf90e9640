"""Runs the docs' shell and Python blocks against a real server, each block by itself.

A line `<!-- not run: why -->` before a block leaves it out.
"""

import os
import re
import subprocess
import sys

import pytest

from tests.docs.pages import PAGES, ROOT
from tests.server import free_port, metric, wait_for

pytestmark = pytest.mark.slow

BLOCK = re.compile(r"^(<!-- not run.*\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


def blocks(page):
    text = (ROOT / page).read_text()
    for match in BLOCK.finditer(text):
        if not match[1] and match[2] in ("sh", "python"):
            line = text.count("\n", 0, match.start()) + 1
            # A load test fails if no request ends within its few seconds.
            marks = [pytest.mark.alone] if re.search("loadtest|locust", match[3]) else []
            yield pytest.param(match[2], match[3], id=f"{page}:{line}", marks=marks)


@pytest.fixture(scope="module")
def run(smollm_server, tmp_path_factory):
    """Runs a block in a copy of the repository, which lies where Go looks for it."""
    gopath = tmp_path_factory.mktemp("go")
    copy = gopath / "src/pelton"
    subprocess.run(["git", "checkout-index", "--all", f"--prefix={copy}/"], cwd=ROOT, check=True)
    (copy / ".venv").symlink_to(sys.prefix)
    addresses = {
        "50051": smollm_server.address,
        "50052": smollm_server.engine_address,
        "8000": smollm_server.url.removeprefix("http://"),
    }

    def run(language, code):
        code = re.sub(r"(?:127\.0\.0\.1|localhost):(\d+)", lambda m: addresses[m[1]], code)
        env = os.environ | {
            "FREE_PORT": str(free_port()),
            "GOPATH": str(gopath),
            "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}",
            "PELTON_ADDRESS": smollm_server.address,
            "VENV": sys.prefix,
        }
        if language == "sh":
            command = ["bash", "-c", f"source tests/docs/prelude.sh\n{code}"]
        else:
            command = [sys.executable, "-c", code]
        return subprocess.check_output(command, cwd=copy, env=env, text=True)

    return run


@pytest.mark.parametrize(("language", "code"), [block for page in PAGES for block in blocks(page)])
def test_a_block_runs(run, language, code):
    output = run(language, code)
    assert '{"error"' not in output  # curl exits with 0 whatever the status
    if "capital of France?" in code and re.search(r"temperature\W+0\b", code):
        assert "Paris" in output


@pytest.mark.parametrize("folder", ["clients/go", "clients/node"])
def test_a_client_streams_cancels_and_shows_an_error(run, smollm_server, folder):
    (block,) = (block for block in blocks("docs/using/api.md") if folder in block.values[1])
    output = run(*block.values)
    assert "Paris" in output
    assert re.search(r"\[FINISH_REASON_\w+ after \d+ tokens\]", output)
    assert re.search(r"first piece: cancell?ed", output, re.IGNORECASE)
    assert re.search(r"top_p 2: invalid_?argument: .*top_p", output, re.IGNORECASE)
    wait_for(lambda: metric(smollm_server.url, "pelton_requests_running") == 0, 30)
