"""Judges for random operators, and for selections among equal values."""

import dataclasses
import itertools
import math
from unittest import mock

import torch

from conformance.comparison import TOLERANCE, Wrong, require_close, tensors_in, to_cpu
from conformance.judges import judge

DRAWS = 128
FALSE_ALARM = 1e-6

_seeds = itertools.count()


def _seed_afresh(_):
    seed = next(_seeds)
    torch.default_generator.manual_seed(seed)
    torch.jax.manual_seed(seed)


def _as_row(result):
    parts = [each.detach().resolve_conj() for each in tensors_in(to_cpu(result))]
    parts = [torch.view_as_real(each) if each.is_complex() else each for each in parts]
    row = torch.cat([each.double().flatten() for each in parts] or [torch.zeros(0)])
    return row.nan_to_num(nan=-1e301, posinf=1e300, neginf=-1e300)


def _draws(trial, device, count):
    """One row for each element. `op_db` sets one seed before every call, which this overrides."""
    with mock.patch.object(torch, "manual_seed", _seed_afresh):
        return torch.stack([_as_row(trial.run(trial.sample, device)) for _ in range(count)], 1)


def _share_up_to(population, values, tolerance):
    bounds = values + tolerance * (1 + values.abs())
    return torch.searchsorted(population.sort().values, bounds, right=True) / population.shape[1]


def require_same_distribution(actual, expected, tolerance=0.0):
    """A two-sample Kolmogorov-Smirnov test on each row. Values within `tolerance` are equal."""
    gap = max(
        (_share_up_to(one, one, 0) - _share_up_to(other, one, tolerance)).max()
        for one, other in ((actual, expected), (expected, actual))
    )
    limit = math.sqrt(math.log(2 * len(actual) / FALSE_ALARM) / actual.shape[1])
    if gap > limit:
        raise Wrong(f"the distributions differ by {gap:.3f}, where chance explains {limit:.3f}")


def _summaries(ranks):
    """Location, spread and dependence over all elements, which show what no single row does."""
    return torch.stack([ranks.mean(0), ranks.square().mean(0), (ranks * ranks.roll(1, 0)).mean(0)])


@judge(
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal"),
    *("rand_like", "randint", "randint_like", "randn", "randn_like", "uniform"),
    *(f"nn.functional.{name}" for name in ("alpha_dropout", "feature_alpha_dropout", "rrelu")),
    *(f"nn.functional.dropout{rank}" for rank in ("", "2d", "3d")),
)
def same_distribution(trial):
    if not _as_row(trial.expected).numel():
        return
    tolerance = max(TOLERANCE.get(each.dtype, 0) for each in tensors_in(trial.expected))
    few = torch.cat([_draws(trial, "cpu", 8), _draws(trial, "jax", 8)], 1)
    if torch.allclose(few, few[:, :1], rtol=tolerance, atol=tolerance):
        return  # nothing is random here, as in dropout with p = 0
    actual, expected = _draws(trial, "jax", DRAWS), _draws(trial, "cpu", DRAWS)
    require_same_distribution(actual, expected, tolerance)
    both = torch.cat([actual, expected], 1)
    ranks = _share_up_to(both, both, tolerance)
    summaries = _summaries(ranks - ranks.mean(1, keepdim=True)).split(DRAWS, 1)
    require_same_distribution(*(each.contiguous() for each in summaries), tolerance=1e-4)


def _argument(sample, position, name, default):
    return (
        sample.args[position] if len(sample.args) > position else sample.kwargs.get(name, default)
    )


def _require_chosen(trial, dim, is_ordered=True):
    """The CPU's values, and distinct positions that hold them."""
    if trial.mode == "gradients":
        return require_close(trial.actual, trial.expected, loose=True)
    source = torch.atleast_1d(trial.sample.input)
    values, positions, expected = (
        each if each.dim() == source.dim() else each.unsqueeze(dim)
        for each in (*trial.actual, trial.expected[0])
    )
    if not is_ordered:
        require_close(values.sort(dim).values, expected.sort(dim).values)
    else:
        require_close(values, expected)
    require_close(source.gather(dim, positions), values)
    if (positions.sort(dim).values.diff(dim=dim) == 0).any():
        raise Wrong("a position is chosen twice")


@judge("topk")
def any_of_the_largest(trial):
    is_ordered = _argument(trial.sample, 3, "sorted", True)
    _require_chosen(trial, _argument(trial.sample, 1, "dim", -1), is_ordered)


@judge("kthvalue")
def any_position_of_the_rank(trial):
    _require_chosen(trial, _argument(trial.sample, 1, "dim", -1))


@judge("mode")
def any_position_of_the_mode(trial):
    _require_chosen(trial, _argument(trial.sample, 0, "dim", -1))


@judge("sort", "argsort")
def any_order_of_equal_values(trial):
    sample = trial.sample
    if trial.mode == "gradients" or sample.kwargs.get("stable"):
        return require_close(trial.actual, trial.expected, loose=trial.mode == "gradients")
    dim = _argument(sample, 0, "dim", -1)
    if torch.is_tensor(trial.actual):
        actual, expected = (
            (sample.input.gather(dim, order), order) for order in (trial.actual, trial.expected)
        )
        trial = dataclasses.replace(trial, actual=actual, expected=expected)
    _require_chosen(trial, dim)
