"""Random matrices in the formats that checkpoints store, for the tests of every back end."""

import torch

from pelton_kernels.weights import Format, Weight, to_fp8

# Each kind's format and group (None is a whole row), and whether it has zero points and an order.
KINDS = {
    "int4": (Format.INT4_GROUPS, 128, False, False),
    "int4 with zeros": (Format.INT4_GROUPS, 32, True, False),
    "int4 in rows": (Format.INT4_GROUPS, None, True, False),
    "int4 reordered": (Format.INT4_GROUPS, 64, True, True),
    "int8": (Format.INT8_GROUPS, None, False, False),
    "int8 reordered": (Format.INT8_GROUPS, 128, True, True),
    "fp8 in blocks": (Format.FP8_GROUPS, 128, False, False),
    "fp8 in rows": (Format.FP8_GROUPS, None, False, False),
    "mxfp4": (Format.MXFP4, 32, False, False),
    "nvfp4": (Format.NVFP4, 16, False, False),
}


def random_grouped(kind, outputs, inputs, dtype=torch.bfloat16, experts=1):
    """`outputs` is that of one expert. Products with it are about as large as their inputs."""
    format, group, has_zeros, reordered = KINDS[kind]
    group, rows = group or -(-inputs // 32) * 32, experts * outputs
    groups = (rows, -(-inputs // group))
    values = torch.randint(256, (rows, inputs // format.codes_per_byte), dtype=torch.uint8)
    scales, zeros, order = (0.5 + torch.rand(groups)) / inputs**0.5, None, None
    if format is Format.MXFP4:
        scales = (127 + (scales / 3).log2().round()).to(torch.uint8)
    elif format is Format.NVFP4:  # scales from 0 to the largest, and a power of two for each row
        scales = torch.randint(127, groups, dtype=torch.uint8)
        exponents = torch.randint(-10, -7, (rows, 1)) - inputs.bit_length() // 2
        return Weight(values, format, scales, group=group, row_scales=2.0**exponents)
    elif format is Format.FP8_GROUPS:
        sizes = torch.randn(values.shape) * 2.0 ** torch.randint(-9, 9, values.shape)
        values, scales = to_fp8(sizes).view(torch.uint8), scales / 64
    else:
        scales = (scales / format.middle).to(dtype)
    if has_zeros:
        zeros = torch.randint(2 * format.middle, groups, dtype=torch.uint8)
    if reordered:
        order = torch.rand(experts, inputs).argsort().int()
        order[:, 5] = -1
    return Weight(values, format, scales, None, group, zeros, order)
