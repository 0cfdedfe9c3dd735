"""Factorizations and solves: values, gradients, padding, errors, and their portable forms."""

import pytest
import torch
from torch import linalg

import dynaxla
from dynaxla.devices import transfer
from tests.helpers import assert_same, check, fails_on_oldest_torch, on_xla


def matrix(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype)


def positive(a):
    return a @ a.mH + torch.eye(a.shape[-1])


def portable(a, b):
    factor = linalg.cholesky(positive(a))
    return [
        linalg.cholesky_ex(positive(a), upper=True),
        torch.cholesky_solve(b, factor),
        linalg.solve_triangular(a, b.mT, upper=True, left=False, unitriangular=True),
        linalg.solve(a, b),
        linalg.inv(a),
        linalg.det(a),
        linalg.slogdet(a.mT),
        linalg.lu(b),
    ]


def orthogonal(a, b):
    values, vectors = linalg.eigh(positive(a))
    u, singular, vh = linalg.svd(b, full_matrices=False)
    return [values, vectors.abs(), singular, u @ vh, linalg.pinv(b), linalg.qr(b)]


def plain(results):
    return [list(result) if isinstance(result, tuple) else result for result in results]


def test_values_and_gradients():
    def function(a, b):
        # Their gradients use the saved factors, which for a contiguous matrix may be transposed.
        return plain([linalg.solve(a, b), linalg.det(a), linalg.slogdet(a.mT)])

    check(function, matrix(2, 4, 4), matrix(2, 4, 3), grad=True)


def test_orthogonal_factorizations():
    check(lambda a, b: plain(orthogonal(a, b)), matrix(2, 4, 4), matrix(2, 4, 3))


def test_padded_batches_and_matrices_share_an_executable(monkeypatch):
    def poisoned(shape, **placed):
        return torch.full(shape, torch.nan, **placed)

    def function(a, b):
        return plain([*portable(a, b), linalg.qr(b)])

    monkeypatch.setattr(transfer, "allocate_padded", poisoned)
    fast = on_xla(function, dynamic=True, buckets=[8])
    for batch, n, columns in [(2, 5, 3), (3, 7, 4)]:
        a, b = (matrix(batch, n, k, dtype=torch.complex128) for k in (n, columns))
        assert_same(fast(a, b), function(a, b))
    assert dynaxla.stats().xla_compiles == 1


@pytest.mark.slow
def test_bundles_use_the_portable_forms():
    class Solves(torch.nn.Module):
        def forward(self, a, b):
            indefinite = torch.diag_embed(torch.tensor([[1.0, 1, -1, 1], [1, 1, 1, 1]]))
            return plain(portable(a, b)), linalg.cholesky_ex(indefinite + a / 100).info

    a, b = matrix(2, 4, 4), matrix(2, 4, 3)
    torch.testing.assert_close(dynaxla.export(Solves(), (a, b))(a, b), Solves()(a, b))


def test_info_names_the_first_failure():
    def infos(a):
        return linalg.cholesky_ex(a).info, linalg.inv_ex(a).info, linalg.det(a)

    diagonals = [[1, 2, 3], [1, 0, 0], [1, 1, -1], [1, torch.nan, 1]]
    check(infos, torch.diag_embed(torch.tensor(diagonals)))


@fails_on_oldest_torch("drops linalg's error checks while tracing, under aot_eager too")
def test_errors_are_eagers():
    def function(a, b, c):
        return linalg.cholesky(a), linalg.inv(b), linalg.svdvals(c)

    fast, good = on_xla(function), torch.eye(3).repeat(2, 1, 1)
    for position, (fault, message) in enumerate(
        [(-1, "minor of order 2"), (0, "diagonal element 2 is zero"), (torch.nan, "non-finite")]
    ):
        args = [good.clone() for _ in range(3)]
        args[position][1, 1, 1] = fault
        with pytest.raises(linalg.LinAlgError, match=rf"Batch element 1.*{message}"):
            fast(*args)
    infinite = good.clone()
    infinite[1, 1, 0] = torch.inf
    assert_same(fast(good, good.clone(), infinite), function(good, good, infinite))


def test_verify_accepts_other_signs():
    a = positive(matrix(12, 12))
    values, vectors = on_xla(lambda a: tuple(linalg.eigh(a)), verify=True)(a)
    torch.testing.assert_close(vectors * values @ vectors.mT, a)
