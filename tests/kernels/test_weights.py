"""What a weight in groups dequantizes to, on values that can be worked out by hand."""

import torch

from pelton_kernels.reference import ReferenceOps
from pelton_kernels.weights import Format, Weight


def in_bytes(*rows):
    return torch.tensor(rows, dtype=torch.uint8)


def test_nibbles_go_low_first_and_each_group_has_its_own_zero_and_scale():
    values, scales = in_bytes([0xF1] * 17), torch.tensor([[0.5, -2.0]])
    with_zeros = Weight(values, Format.INT4_GROUPS, scales, group=32, zeros=in_bytes([3, 15]))
    assert with_zeros.dequantized(torch.float32).tolist() == [[-1, 6] * 16 + [28, 0]]
    symmetric = Weight(values, Format.INT4_GROUPS, scales, group=32)
    assert symmetric.dequantized(torch.float32).tolist() == [[-3.5, 3.5] * 16 + [14, -14]]


def test_bytes_are_integers_around_128_or_floats():
    values, scales = in_bytes([0x00, 0x01, 0x7E, 0xB8]), torch.tensor([[3.0]])
    integers = Weight(values, Format.INT8_GROUPS, scales, group=32)
    assert integers.dequantized(torch.float32).tolist() == [[-384, -381, -6, 168]]
    floats = Weight(values, Format.FP8_GROUPS, scales, group=32)
    assert floats.dequantized(torch.float32).tolist() == [[0, 3 / 512, 1344, -3]]


def test_mxfp4_has_a_sign_bit_and_a_power_of_two():
    weight = Weight(in_bytes([0x71, 0xD9]), Format.MXFP4, in_bytes([125]), group=32)
    assert weight.dequantized(torch.bfloat16).tolist() == [[0.125, 1.5, -0.125, -0.75]]


def test_an_order_names_the_input_of_each_column_for_each_expert():
    order = torch.tensor([[2, 0, -1], [0, 1, 2]], dtype=torch.int32)
    values = in_bytes([129, 130, 131], [129, 130, 131])
    both = Weight(values, Format.INT8_GROUPS, torch.ones(2, 1), group=32, order=order)
    x = torch.tensor([[1.0, 10.0, 100.0]])
    assert [ReferenceOps().linear(x, both.expert(i, 2)).item() for i in (0, 1)] == [102, 321]
