import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """Outputs are carved from freed blocks of NaN, so a value that no kernel wrote shows."""
    torch.manual_seed(0)
    blocks = [torch.full((2**size,), torch.nan, device="cuda") for size in (17, 17, 17, 17, 25)]
    del blocks
