"""Checks of an encoder's ops that every back end must pass, against the reference ops."""

import numpy as np
import torch

from pelton_kernels.encoder import HeadNorms, LayerNorm
from pelton_kernels.reference import ReferenceOps
from pelton_kernels.types import Norm, Pointwise
from pelton_kernels.weights import Weight

REFERENCE = ReferenceOps()


class Checks:
    def __init__(self, ops, dtype, device, assert_close):
        self.ops, self.assert_close = ops, assert_close
        self._kind = {"dtype": dtype, "device": device}

    def randn(self, *shape):
        return torch.randn(shape, **self._kind)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self._kind["device"])

    def layer_norm(self, width):
        x, pending = 3 + self.randn(2, 19, width)
        norm = LayerNorm(*self.randn(2, width), 1e-5)
        for added, keeps_sum in ((None, True), (pending, True), (pending, False)):
            own, theirs = x.clone(), x.clone()
            normed = self.ops.add_layer_norm(own, added, norm, keeps_sum)
            self.assert_close(normed, REFERENCE.add_layer_norm(theirs, added, norm, keeps_sum))
            assert own.equal(theirs)
        assert self.ops.add_layer_norm(x[9:10], pending[9:10], norm, False).equal(normed[9:10])

    def pointwise(self, rows, outputs, inputs):
        x, bias = self.randn(rows, inputs), self.randn(outputs)
        weight = self.ops.pack(Weight(3 * self.randn(outputs, inputs) / inputs**0.5, bias=bias))
        product = self.ops.linear(x, weight)
        for function in Pointwise:
            fused = self.ops.pointwise_gemm(x, weight, function)
            self.assert_close(fused, REFERENCE.pointwise(product.clone(), function))
            assert fused.equal(self.ops.pointwise(product.clone(), function))
            assert fused[-1:].equal(self.ops.pointwise_gemm(x[-1:], weight, function))

    def extremes(self):
        x = torch.tensor([[0, 1e-3, -1e-3, 30, -30, 3e4, -3e4, torch.nan]], **self._kind)
        for function in Pointwise:
            found = self.ops.pointwise(x.clone(), function)
            torch.testing.assert_close(
                found, REFERENCE.pointwise(x.clone(), function), equal_nan=True
            )

    def rotation(self, heads, size):
        qkv, angles = self.randn(21, 3, heads, size), 7 * self.randn(21, size // 2).float()
        cos_sin = torch.stack([angles.cos(), angles.sin()], -1)
        for norms in (None, HeadNorms(*(Norm(self.randn(size), 1e-6) for _ in "qkv"))):
            own, theirs = qkv.clone(), qkv.clone()
            self.ops.rotate_heads(own, cos_sin, norms)
            REFERENCE.rotate_heads(theirs, cos_sin, norms)
            self.assert_close(own, theirs)

    def means(self, width):
        x, ends = self.randn(300, width), self.ints([[0, 1, 40, 0], [0, 39, 299, 0]])
        means = self.ops.mean_rows(x, *ends)
        torch.testing.assert_close(means, REFERENCE.mean_rows(x, *ends))
        assert self.ops.mean_rows(x[40:], *self.ints([[0], [259]])).equal(means[2:3])
        assert self.ops.take_rows(x, ends[1]).equal(x[[0, 39, 299, 0]])

    def attention(self, size):
        """Past the last item are a row of NaN and a plan's padding."""

        def attend(ops, qkv, lengths):
            items = ops.plan_items(np.array(lengths, np.int32), 2, size)
            return ops.encoder_attention(qkv, self.ints([*items, 0, 0]), 0.2)[: sum(lengths)]

        lengths = [1, 33, 2, 300, 32]
        qkv = self.randn(sum(lengths) + 1, 3, 2, size)
        qkv[-1] = torch.nan
        together = attend(self.ops, qkv, lengths)
        expected = attend(REFERENCE, qkv.float(), lengths)
        rounding = 2**-7 if qkv.dtype == torch.bfloat16 else 1e-5  # of the weights, and the result
        assert ((together - expected).abs().amax(1) <= rounding * expected.abs().amax(1)).all()
        for own, found in zip(qkv[:-1].split(lengths), together.split(lengths), strict=True):
            assert attend(self.ops, own, [len(own)]).equal(found)
