"""Raw ops, odd bytes and NaN in places that ordinary programs seldom reach."""

import itertools
import math

import torch
import torch.nn.functional as F

from tests.helpers import check

aten = torch.ops.aten


def test_any_byte_but_zero_is_true():
    def uses(mask, raw):
        masks = mask, raw.view(torch.bool), mask.t()
        other = raw > 1
        results = [
            (m.sum(), ~m, m & other, m ^ other, m == other, m.float(), m.all()) for m in masks
        ]
        return results, [m[1:].view(torch.uint8) + 1 for m in masks]

    raw = torch.tensor([0, 1, 2, 255, 128, 4, 1, 2, 3], dtype=torch.uint8).view(3, 3)
    mask = raw.clone().view(torch.bool)
    check(uses, mask, raw)


def test_distances_and_their_gradients_at_nan_and_infinity():
    def distances(a, b):
        orders = (0, 0.5, 1, 1.5, 2, 3, math.inf)
        return [(torch.cdist(x, b, p), F.pdist(x, p)) for x, p in zip(a, orders, strict=True)]

    rows = [[math.nan, 1, 2], [2, 3, math.inf], [1, 1, 1], [1, 1, 1]]
    check(distances, [torch.tensor(rows)] * 7, torch.tensor([[1.0, 1, 1], [0, 3, 5]]), grad=True)


def test_by_products_of_embedding_bag():
    ops = aten._embedding_bag, aten._embedding_bag_forward_only
    forms = list(itertools.product(ops, range(3), (False, True)))

    def bags(table, ids, offsets):
        results = [
            op(table, ids, offsets, False, mode, False, None, last) for op, mode, last in forms
        ]
        return (
            results,
            ops[0](table, ids, offsets, padding_idx=2),
            ops[1](table.bfloat16(), ids, offsets),
        )

    check(bags, torch.randn(7, 3), torch.tensor([1, 2, 3, 2, 5, 6]), torch.tensor([0, 4, 4, 6]))


def test_softmax_backward_keeps_the_dtype_of_its_operands():
    def gradients(grad, y):
        ops = aten._softmax_backward_data, aten._log_softmax_backward_data
        return [
            op(grad.to(given), y.to(given), -1, asked)
            for op in ops
            for given, asked in [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)]
        ]

    check(gradients, torch.randn(3, 5), torch.rand(3, 5), atol=0.02, rtol=0.02)
