import subprocess
import sys

TESTS = """
import pytest

def test_package():
    pytest.importorskip("no_such_package")

@pytest.mark.skipif(True, reason="prometheus is not installed")
def test_program():
    pass

def test_hardware():
    pytest.skip("needs a CUDA device")
"""


def test_with_everything_installed_a_missing_package_fails_its_test(tmp_path, pytestconfig):
    (tmp_path / "test_it.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "tests.conftest"]
    for flags, summary in ([], "3 skipped"), (["--all-installed"], "1 failed, 1 skipped, 1 error"):
        done = subprocess.run(
            [*command, tmp_path, *flags], cwd=pytestconfig.rootpath, capture_output=True, text=True
        )
        assert summary in done.stdout
