"""What op_db's well-conditioned samples leave out."""

import jax
import numpy as np
import pytest
import torch
from support.devices import (
    assert_matches_cpu,
    assert_raises_like_cpu,
    assert_same,
    rand,
    run_python,
)
from torch import linalg

import hitorch
from hitorch._compat import jax_runtime
from hitorch._ops.checks import collect_checks
from hitorch._ops.grouped_matmul import grouped_mm
from hitorch._ops.scope import lowering_scope

NAN, INF = float("nan"), float("inf")
SINGULAR = torch.tensor([[1.0, 2, 4], [2, 4, 8], [1, 0, 1]])
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def matches_cpu(fn, *tensors, **tolerance):
    assert_matches_cpu(lambda device: fn(*(x.to(device) for x in tensors)), **tolerance or CLOSE)


def spoiled(value, size=3):
    matrix = torch.eye(size) + 0.25
    matrix[1, 0] = value
    return matrix


def test_info_says_where_each_matrix_fails():
    diagonals = torch.tensor([[1.0, 2, 3], [1, -1, 1], [1, 1, 0], [NAN, 1, 1]])
    batch = torch.diag_embed(diagonals)
    matches_cpu(lambda a: linalg.cholesky_ex(a).info, batch)
    matches_cpu(lambda a: linalg.cholesky_ex(a + 0.1, upper=True).L[0], batch)
    for fn in (linalg.inv_ex, linalg.lu_factor_ex, linalg.ldl_factor_ex):
        matches_cpu(lambda a, fn=fn: fn(a).info, batch[:3])


@pytest.mark.parametrize(
    ("fn", "matrix"),
    [
        (linalg.cholesky, -torch.eye(3)),
        (lambda a: linalg.cholesky_ex(a, check_errors=True), -torch.eye(3)),
        (linalg.inv, SINGULAR),
        (lambda a: linalg.inv_ex(a, check_errors=True), SINGULAR),
        (lambda a: linalg.solve(a, a), SINGULAR),
        (linalg.lu_factor, SINGULAR),
        (lambda a: linalg.lu_factor_ex(a, check_errors=True), SINGULAR),
        (lambda a: linalg.lu_factor(a, pivot=False), torch.eye(3)),
        (lambda a: linalg.lu_solve(a, a[0].int() + 7, a), torch.eye(3)),
        (lambda a: linalg.ldl_factor_ex(a, check_errors=True), torch.zeros(3, 3)),
        (torch.cholesky_inverse, torch.zeros(3, 3)),
        (lambda a: linalg.lstsq(a, a, driver="gels"), torch.tensor([1.0, 0, 1]).diag()),
        (linalg.svd, spoiled(NAN)),
        (linalg.eigh, spoiled(NAN)),
        (linalg.eig, spoiled(INF)),
        (linalg.cholesky, torch.eye(3).bfloat16()),
        (linalg.inv, torch.eye(3).long()),
        (linalg.lu_factor, torch.eye(3).half()),
        (linalg.qr, torch.eye(300).bfloat16()),
        (lambda a: linalg.solve(a, a.double()), torch.eye(3)),
    ],
)
def test_errors(fn, matrix):
    assert_raises_like_cpu(lambda device: fn(matrix.to(device)))


def test_the_message_names_the_failing_matrix():
    with pytest.raises(linalg.LinAlgError, match=r"Batch element 1.*order 1"):
        linalg.cholesky(torch.stack([torch.eye(2), -torch.eye(2)]).to("jax"))


def test_the_unused_triangle_is_not_read():
    junk = torch.eye(3) + 0.25 + torch.full((2, 3, 3), NAN).triu(1)
    matches_cpu(linalg.cholesky, junk)
    matches_cpu(linalg.eigvalsh, junk)
    matches_cpu(lambda a, b: linalg.solve_triangular(a, b, upper=False), junk, rand(3, 2))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("fn", [linalg.det, lambda a: linalg.slogdet(a)[1], linalg.inv])
def test_gradients_do_not_depend_on_strides(fn, transposed):
    def gradient(a):
        a = (a.mT if transposed else a).requires_grad_()
        return torch.autograd.grad(fn(a).sum(), a)

    matches_cpu(gradient, rand(3, 3, dtype=torch.float64))


def test_determinants_of_singular_matrices():
    matches_cpu(lambda a: (linalg.det(a), *linalg.slogdet(a)), SINGULAR)


@pytest.mark.parametrize(
    ("dtype", "hermitian"),
    [(torch.float64, False), (torch.complex128, False), (torch.complex128, True)],
)
def test_ldl_pivots_indefinite_matrices_like_lapack(dtype, hermitian):
    a = rand(6, 7, 7, dtype=dtype)
    a = a + (a.mH if hermitian else a.mT)
    a[:3].diagonal(dim1=1, dim2=2).zero_()
    factors, pivots = linalg.ldl_factor(a, hermitian=hermitian)
    assert (pivots < 0).any()
    matches_cpu(lambda a: tuple(linalg.ldl_factor(a, hermitian=hermitian)), a)
    b = rand(6, 7, 2, dtype=dtype)
    matches_cpu(lambda *args: linalg.ldl_solve(*args, hermitian=hermitian), factors, pivots, b)


@pytest.mark.parametrize("driver", ["gelsd", "gelss"])
def test_lstsq_of_deficient_rank_has_no_residuals(driver):
    a = rand(5, 2, dtype=torch.float64) @ rand(2, 3, dtype=torch.float64)
    b = rand(5, 2, seed=1, dtype=torch.float64)
    matches_cpu(lambda a, b: tuple(linalg.lstsq(a, b, 1e-9, driver=driver)), a, b)


@pytest.mark.parametrize("driver", [None, "gels", "gelsd"])
@pytest.mark.parametrize(("a", "b"), [((5, 3), (5,)), ((2, 5, 3), (2, 5)), ((1, 5, 3), (2, 5, 4))])
def test_lstsq_shapes(a, b, driver):
    matches_cpu(lambda a, b: tuple(linalg.lstsq(a, b, driver=driver)), rand(*a), rand(*b, seed=1))


def test_lstsq_without_columns():
    matches_cpu(lambda a, b: tuple(linalg.lstsq(a, b, driver="gelsd")), rand(3, 0), rand(3, 2))


def test_matrix_exp_of_large_and_non_finite_norms():
    rotation = torch.tensor([[0, 1], [-1, 0]], dtype=torch.float64)
    matches_cpu(linalg.matrix_exp, rotation * torch.tensor([0, 1e-3, 1e6, NAN])[:, None, None])


def test_distances_of_equal_rows_have_zero_gradient():
    def gradients(x):
        x.requires_grad_()
        distances = [torch.cdist(x, x, p).sum() + torch.pdist(x, p).sum() for p in (0.5, 2, 3)]
        return [torch.autograd.grad(each, x) for each in distances]

    matches_cpu(gradients, rand(2, 3).repeat(2, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("a", "b"),
    [((16, 8), (3, 8, 24)), ((3, 24, 8), (8, 16)), ((8, 16), (16, 24)), ((3, 8, 16), (3, 16, 8))],
)
def test_grouped_mm(a, b, dtype):
    def with_gradients(a, b, ends):
        a, b = a.requires_grad_(), b.requires_grad_()
        result = torch._grouped_mm(a, b, None if a.ndim == b.ndim == 3 else ends)
        return result, torch.autograd.grad(result, (a, b), result.detach())

    ends = torch.tensor([8, 8, 16], dtype=torch.int32)
    tolerance = {"rtol": 2e-2, "atol": 2e-2} if dtype == torch.bfloat16 else {}
    matches_cpu(with_gradients, rand(*a).to(dtype), rand(*b, seed=1).to(dtype), ends, **tolerance)


@pytest.mark.parametrize("ends", [[0, 0, 0, 23], [1, 2, 3, 23], [7, 7, 22, 23], [23, 23, 23, 23]])
def test_grouped_mm_keeps_uneven_groups_apart(ends):
    a, b, experts = rand(23, 4), rand(23, 8, seed=1), rand(4, 4, 8)
    a[2, 0] = b[8, 1] = experts[1, 0, 0] = NAN
    ends = torch.tensor(ends, dtype=torch.int32)
    matches_cpu(torch._grouped_mm, a, experts, ends)
    matches_cpu(lambda a, b, ends: torch._grouped_mm(a.T, b, ends), a, b, ends)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("b", [(2, 8, 8), (8, 8)])
def test_grouped_mm_lowers_for_accelerators(platform, b):
    def program(a, b, ends):
        with collect_checks():
            return grouped_mm(a, b, ends, None, None, out=None)

    with lowering_scope():
        arguments = np.ones((8, 8), np.float32), np.ones(b, np.float32), np.int32([3, 8])
        lowered = jax.jit(program).trace(*arguments).lower(lowering_platforms=(platform,))
    assert "while" not in lowered.as_text()


def test_grouped_mm_refuses_decreasing_offsets():
    a, b, ends = rand(4, 4), rand(2, 4, 4), torch.tensor([3, 1], dtype=torch.int32)
    with pytest.raises(RuntimeError, match="decrease"):
        torch._grouped_mm(a.to("jax"), b.to("jax"), ends.to("jax"))


def test_transforms_over_more_axes_than_xla_takes():
    x = rand(2, 3, 2, 3, 4)
    matches_cpu(lambda x: torch.fft.fftn(x, norm="ortho"), x)
    assert_same(torch.fft.irfftn(torch.fft.rfftn(x.to("jax"))), x)


def test_eigenvalues_fall_back_on_a_tpu(monkeypatch):
    monkeypatch.setattr(jax_runtime, "default_platform", lambda: "tpu")
    monkeypatch.setenv("HITORCH_FALLBACK", "warn")
    matrix = rand(13, 13)
    with pytest.warns(hitorch.FallbackWarning, match="eig"):
        values = torch.linalg.eig(matrix.to("jax")).eigenvalues
    assert_same(values, torch.linalg.eig(matrix).eigenvalues)


@pytest.mark.full
@pytest.mark.cpu_platform
def test_batched_factorizations_that_run_together_leave_threads_free():
    run_python(
        """
        import faulthandler, os, torch, hitorch
        from torch import linalg

        def factor(a):
            solved = linalg.solve_triangular(a, a + 1, upper=True)
            spectra = linalg.eigvalsh(a), linalg.svdvals(a)
            return solved, linalg.cholesky(a), linalg.inv(a), linalg.qr(a).R, *spectra

        halves = torch.randn(2 * os.cpu_count(), 32, 48, 48)
        batches = list(halves + halves.mT + 40 * torch.eye(48))
        compiled = hitorch.jit(lambda batches: list(map(factor, batches)), fullgraph=True)
        moved = [each.to("jax") for each in batches]
        compiled(moved)
        faulthandler.dump_traceback_later(300, exit=True)
        for _ in range(10):
            last = [each.cpu() for each in compiled(moved)[-1]]
        torch.testing.assert_close(last, list(factor(batches[-1])), rtol=1e-3, atol=1e-3)
        """,
        OPENBLAS_NUM_THREADS="1",
    )
