import pytest

pytest_plugins = ["tests.fixtures"]


def pytest_collection_modifyitems(items):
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
