import re
import signal

import pytest

pytest_plugins = ["tests.fixtures"]


def pytest_configure():
    """A shell starts its background jobs with SIGINT ignored, which the tests' children inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    help = "fail a test that would be skipped for want of a package or a program"
    parser.addoption("--all-installed", action="store_true", help=help)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    is_missing = report.skipped and re.search(
        "could not import|not installed", str(report.longrepr)
    )
    if is_missing and item.config.getoption("--all-installed"):
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    _skip_gpu_tests_without_one(items)
    if hasattr(config, "workerinput"):
        _group_for_workers(items)


def _group_for_workers(items):
    """A worker takes a whole file, or all that need the images. The long groups start first."""

    def group(item):
        return "images" if "images" in item.fixturenames else item.nodeid.partition("::")[0]

    slow = {group(item) for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (group(item) != "images", group(item) not in slow))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
        if group(item) == "images":  # the first to need them builds them, on a share of the cores
            item.add_marker(pytest.mark.timeout(1500))


def _skip_gpu_tests_without_one(items):
    gpu_tests = [item for item in items if item.get_closest_marker("gpu")]
    if not gpu_tests:
        return
    import torch  # slow, so only when it is needed

    if not torch.cuda.is_available():
        for item in gpu_tests:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random checkpoint whose context lets a stream run for as long as a test needs."""
    from tests.checkpoints import save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=32768)


@pytest.fixture
def hopper():
    """Skips a GPU test where the portable kernels run."""
    from tests.kernels.cuda.inputs import cuda_ops

    if not cuda_ops().card.hopper:
        pytest.skip("needs the Hopper kernels")
