"""Factorizations whose vectors are unique only up to sign, phase or order.

Their samples reduce the results to what is unique before taking gradients, so those are compared
as they are.
"""

import functools
from unittest import mock

import torch

from conformance.comparison import Wrong, require_close, to_cpu
from conformance.judges import judge


def _close(actual, expected):
    require_close(actual, expected, loose=True)


def _by_reconstruction(*entries):
    def register(fn):
        @judge(*entries)
        @functools.wraps(fn)
        def values_or_gradients(trial):
            if trial.mode == "gradients":
                return _close(trial.actual, trial.expected)
            return fn(trial)

        return fn

    return register


def _require_orthonormal(columns):
    gram = columns.mH @ columns
    _close(gram, torch.eye(gram.shape[-1], dtype=gram.dtype).expand_as(gram))


def _product(u, s, v):
    rank = s.shape[-1]
    return (u[..., :rank] * s[..., None, :]) @ v[..., :rank].mH


def _judge_svd(actual, expected):
    u, s, v = actual
    _close(s, expected[1])
    _require_orthonormal(u)
    _require_orthonormal(v)
    _close(_product(u, s, v), _product(*expected))


@_by_reconstruction("svd")
def svd(trial):
    _judge_svd(trial.actual, trial.expected)


@_by_reconstruction("linalg.svd")
def linalg_svd(trial):
    _judge_svd(*((u, s, vh.mH) for u, s, vh in (trial.actual, trial.expected)))


@judge("svd_lowrank", "pca_lowrank")
def randomized_svd(trial):
    """The answer depends on a random projection, so the device is given the CPU's."""
    draw = torch.randn

    def draw_on_cpu(*shape, device=None, **options):
        return draw(*shape, **options).to(device)

    with mock.patch("torch.randn", draw_on_cpu):
        actual = to_cpu(trial.run(trial.sample, "jax"))
    (_close if trial.mode == "gradients" else _judge_svd)(actual, trial.expected)


@_by_reconstruction("linalg.eigh")
def eigh(trial):
    (values, vectors), (cpu_values, cpu_vectors) = trial.actual, trial.expected
    _close(values, cpu_values)
    _require_orthonormal(vectors)
    _close(_product(vectors, values, vectors), _product(cpu_vectors, cpu_values, cpu_vectors))


def _require_same_values_in_any_order(actual, expected):
    if expected.numel() == 0:
        return
    size = expected.shape[-1]
    for found, wanted in zip(actual.reshape(-1, size), expected.reshape(-1, size), strict=True):
        unused = found.tolist()
        nearest = [
            unused.pop(min(range(len(unused)), key=lambda n: abs(unused[n] - value)))
            for value in wanted.tolist()
        ]
        _close(torch.tensor(nearest, dtype=wanted.dtype), wanted)


@_by_reconstruction("linalg.eigvals")
def eigvals(trial):
    _require_same_values_in_any_order(trial.actual, trial.expected)


@_by_reconstruction("linalg.eig")
def eig(trial):
    values, vectors = trial.actual
    _require_same_values_in_any_order(values, trial.expected[0])
    _close(vectors.norm(dim=-2), torch.ones_like(values.real))
    _close(trial.sample.input.to(vectors.dtype) @ vectors, vectors * values[..., None, :])


@judge("matrix_exp")
def matrix_exp(trial):
    """On one sample the CPU is three tolerances from the exact answer, which is right too."""
    try:
        require_close(trial.actual, trial.expected, loose=trial.mode == "gradients")
    except Wrong:
        if trial.mode == "gradients":
            raise
        matrices = trial.sample.input
        exact = torch.matrix_exp(matrices.to(torch.promote_types(matrices.dtype, torch.float64)))
        require_close(trial.actual, exact.to(matrices.dtype))
