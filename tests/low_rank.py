"""Random inputs for `lora_linear`, and what must hold of it on any back end."""

import torch

from pelton_kernels.lora import LoraWeights, RowAdapters
from pelton_kernels.reference import ReferenceOps
from pelton_kernels.weights import Weight

RANKS = (16, 48, 0, 32)  # by place


def random_case(rows, inputs, parts, dtype, device):
    """`parts` has each output's. Every value that must not be read is NaN."""
    parts = torch.tensor(parts, dtype=torch.int8, device=device)
    shape = (len(RANKS), int(parts.max()) + 1, max(RANKS), inputs)
    down = torch.randn(shape, device=device) / inputs**0.5
    up = torch.randn(len(RANKS), max(RANKS), len(parts), device=device) / 4
    for lora_slot, rank in enumerate(RANKS):
        down[lora_slot, :, rank:] = up[lora_slot, rank:] = torch.nan
    ints = {"dtype": torch.int32, "device": device}
    lora_slots = torch.tensor([0, 3, -1, 1, 2, 0, 1], **ints)
    slots = torch.arange(rows, **ints) * 3 % len(lora_slots)
    slots[rows // 2 :] = 3  # as a prompt's rows
    x = torch.randn(rows, inputs, device=device).to(dtype)
    weight = Weight((torch.randn(len(parts), inputs, device=device) / inputs**0.5).to(dtype))
    factors = LoraWeights(down.to(dtype), up.to(dtype), parts, torch.tensor(RANKS, **ints))
    return x, weight, factors, RowAdapters(slots, lora_slots)


def assert_adds_low_rank(ops, x, weight, factors, rows):
    """Two roundings may differ from the reference's, and none depends on the other rows."""
    weight = ops.pack(weight)

    def adapted(which):
        own = RowAdapters(rows.slots[which].clone(), rows.lora_slots)
        return ops.lora_linear(x[which].clone(), weight, factors, own)

    product, found = ops.linear(x, weight), adapted(slice(None))
    ReferenceOps().add_lora(expected := product.clone(), x, factors, rows)
    step = 2**-7 if product.dtype == torch.bfloat16 else 1e-5
    assert ((found - expected).float().abs().amax(1) <= step * expected.float().abs().amax(1)).all()
    lora_slots = rows.lora_slots[rows.slots]
    untouched = (lora_slots < 0) | (factors.ranks[lora_slots] == 0)
    assert (found == product).all(1).equal(untouched)
    count = len(product)
    for which in (slice(0, 1), slice(count // 3, count), slice(count - 1, count)):
        assert adapted(which).equal(found[which])
