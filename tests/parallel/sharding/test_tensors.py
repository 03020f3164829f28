"""Sharded tensors in eager code."""

import copy
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.devices import assert_same, count_compilations, ramp, rand, run_python
from support.meshes import KINDS, array_of, assert_sharded, make_mesh

import hitorch
from hitorch._tensor import meshes
from hitorch._tensor.tensors import tensor_from_array
from hitorch.sharding import shard, sharding_of


@pytest.fixture
def mesh():
    return make_mesh(a=2, b=2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("source", ["cpu", "jax", "jax:5"])
@pytest.mark.parametrize("spec", [P(), P("a", None), P("b", "a"), P(None, ("a", "b"))])
def test_shard_keeps_values_and_reports_what_was_asked(kind, source, spec):
    mesh, values = make_mesh(kind, a=2, b=2), ramp(4, 8, dtype=torch.int64) + 2**40
    x = shard(values.to(source), mesh, spec)
    assert (sharding_of(x), str(x.device)) == (NamedSharding(mesh, spec), "jax:0")
    assert_sharded(x, mesh, spec)
    assert_same(x, values)
    assert x.to("jax") is x


def test_unsharded_tensors_have_no_sharding():
    assert [sharding_of(ramp(2).to(each)) for each in ("cpu", "jax", "jax:1")] == [None] * 3


def test_both_kinds_of_mesh_at_once():
    pairs = [(each, shard(ramp(4), each, P("a"))) for each in (make_mesh(k, a=2) for k in KINDS)]
    for mesh, x in pairs:
        for result in (x + 1, x.cumsum(0), hitorch.jit(lambda x: x.cumsum(0))(x)):
            assert sharding_of(result).mesh == mesh


def test_shard_makes_a_copy(mesh):
    x = shard(ramp(4), mesh, P("a"))
    shard(x, mesh, P("a")).zero_()
    assert_same(x, ramp(4))


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        (P("c"), ValueError, "no axis 'c'"),
        (P(None, "a"), ValueError, "dimension 1 has size 3"),
        (P("a", None, None), ValueError, "3 entries"),
        (P(("a", "a")), ValueError, "twice"),
        (P(P.UNCONSTRAINED), ValueError, "axis name"),
        (("a",), TypeError, "PartitionSpec"),
    ],
)
def test_bad_specs(mesh, spec, error, message):
    with pytest.raises(error, match=message):
        shard(ramp(4, 3), mesh, spec)


def test_bad_arguments(mesh):
    with pytest.raises(TypeError, match="`mesh` must be"):
        shard(ramp(4), jax.devices(), P())
    with pytest.raises(TypeError, match="shard_module"):
        shard(torch.nn.ReLU(), mesh, P())
    with pytest.raises(ValueError, match="meta device"):
        shard(torch.empty(4, device="meta"), mesh, P())
    with pytest.raises(TypeError, match=r"must be a torch\.Tensor"):
        sharding_of(np.ones(2))


KEEP_THE_SHARDING = {
    "arithmetic": lambda x: 2 * x + x,
    "with an unsharded operand": lambda x: x + torch.ones(8, device=x.device),
    "cast": lambda x: x.double(),
    "clone": torch.clone,
    "deepcopy": copy.deepcopy,
    "zeros_like": torch.zeros_like,
    "ones_like": lambda x: torch.ones_like(x, dtype=torch.int64),
    "full_like": lambda x: torch.full_like(x, 3),
    "empty_like": lambda x: torch.empty_like(x).fill_(2),
    "new_zeros": lambda x: x.new_zeros(x.shape),
    "new_full": lambda x: x.new_full(x.shape, 5),
    "zero_": lambda x: x.zero_(),
    "copy_ from the CPU": lambda x: x.copy_(rand(4, 8, seed=1)),
    "copy_ of a row from the CPU": lambda x: (x[1].copy_(rand(8, seed=1)), x)[1],
    "copy_ with broadcasting": lambda x: x.copy_(rand(8, seed=1).to(x.device)),
    "assigning a slice": lambda x: (x[1:3, ::2].fill_(7), x)[1],
    "writing through a flat view": lambda x: (x.view(-1)[5:9].mul_(2), x)[1],
    "out=": lambda x: torch.mm(x, rand(8, 8).to(x.device), out=torch.empty_like(x)),
    "foreach": lambda x: torch._foreach_mul([x], 2.0)[0],
}


@pytest.mark.parametrize("name", KEEP_THE_SHARDING)
def test_operators_keep_the_sharding(mesh, name):
    result = KEEP_THE_SHARDING[name](shard(rand(4, 8), mesh, P("b", "a")))
    assert_same(result, KEEP_THE_SHARDING[name](rand(4, 8)))
    assert_sharded(result, mesh, P("b", "a"))


@pytest.mark.parametrize(
    "draw", [torch.randn_like, lambda x: x.uniform_(), lambda x: torch.dropout(x, 0.5, True)]
)
def test_random_numbers_do_not_depend_on_the_sharding(mesh, draw):
    expected = draw(ramp(4, 8).to("jax"))
    torch.manual_seed(0)
    result = draw(shard(ramp(4, 8), mesh, P("a", "b")))
    assert_same(result, expected, rtol=0, atol=0)
    assert_sharded(result, mesh, P("a", "b"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_set", [False, True])
def test_operators_that_explicit_axes_would_refuse(kind, is_set):
    def program(x):
        picked = x[torch.tensor([3, 0])]
        return x @ x.t(), x.t().reshape(-1), picked, x.sort(0).values, x[x > 0], x.sum().item()

    mesh = make_mesh(kind, a=2, b=2)
    with jax.set_mesh(mesh if is_set else None):
        results = program(shard(rand(4, 8), mesh, P("a", "b")))
        plain = torch.ones(3, 7, device="jax") * 3
    assert_same(results, program(rand(4, 8)))
    assert (sharding_of(plain), array_of(plain).devices()) == (None, {jax.devices()[0]})


def test_sharding_of_views(mesh):
    x = shard(ramp(4, 8), mesh, P("a", "b"))
    views = [x.t(), x.view(4, 2, 4), x[None], x[1], x[:, :3], x.view(-1), x.expand(3, 4, 8)]
    specs = [P("b", "a"), P("a", "b"), P(None, "a", "b"), P("b"), P("a"), P("a"), P(None, "a", "b")]
    assert [sharding_of(each).spec for each in views] == specs
    assert_sharded(x.t().contiguous(), mesh, P("b", "a"))
    assert_sharded(torch.zeros_like(x.t()), mesh, P("b", "a"))


def test_a_target_keeps_its_place_whatever_the_source(mesh):
    elsewhere = make_mesh(first=4, c=4)
    for source in (shard(ramp(4, 8), mesh, P(None, "b")), shard(ramp(4, 8), elsewhere, P("c"))):
        for dtype in (torch.float32, torch.float64):
            target = shard(torch.zeros(4, 8, dtype=dtype), mesh, P("a")).copy_(source)
            assert_sharded(target, mesh, P("a"))
            plain = torch.zeros(4, 8, dtype=dtype, device="jax").copy_(source)
            assert sharding_of(plain) is None
            assert_same([target, plain, source.to("jax:3", dtype)], [ramp(4, 8, dtype=dtype)] * 3)


def test_an_unsharded_accumulator_joins_the_mesh(mesh):
    total = torch.zeros((), device="jax")
    total += shard(ramp(4), mesh, P("a")).sum()
    assert_sharded(total, mesh, P())
    assert total.item() == 6


def test_meshes_on_other_devices_are_refused(mesh):
    x, y = shard(ramp(4), mesh, P("a")), shard(ramp(4), make_mesh(first=4, c=4), P("c"))
    with pytest.raises(RuntimeError, match=r"`self` is on \[0, 1, 2, 3\].*one mesh"):
        x + y
    with pytest.raises(RuntimeError, match="same device"):
        x + ramp(4).to("jax:1")
    assert_same(y + ramp(4).to("jax"), 2 * ramp(4))
    assert_same(x + shard(ramp(4), make_mesh(c=4), P("c")), 2 * ramp(4))


def test_failed_checks_raise_and_change_nothing(mesh):
    x = shard(ramp(4, 8), mesh, P("a"))
    with pytest.raises(IndexError):
        x[shard(torch.tensor([0, 9]), mesh, P("b"))] = 1.0
    assert_same(x, ramp(4, 8))


def test_repeating_compiles_nothing(mesh):
    x = shard(rand(4, 8), mesh, P("a"))
    x.add_(x @ x.t() @ x, alpha=0.1)
    with count_compilations() as compiled:
        x.add_(x @ x.t() @ x, alpha=0.2)
    assert not compiled


def test_empty_and_scalar_tensors(mesh):
    for values, spec in ((torch.zeros(0, 4), P(None, "a")), (torch.tensor(3.0), P())):
        x = shard(values, mesh, spec)
        assert_same([x, x + 1, x.sum(), x.mul_(2)][1:], [values + 1, values.sum(), values * 2])


def test_saving_and_printing(mesh):
    x, file = shard(ramp(4, 2), mesh, P("a")), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    assert_same(torch.load(file), ramp(4, 2))
    assert repr(x) == repr(ramp(4, 2).to("jax"))


@pytest.mark.parametrize("source", ["cpu", "jax", "jax:2"])
def test_shard_is_differentiable_twice(mesh, source):
    x = rand(4).to(source).requires_grad_()
    (first,) = torch.autograd.grad((shard(x, mesh, P("a")) ** 3).sum(), x, create_graph=True)
    first.sum().backward()
    assert first.device == x.grad.device == x.device
    assert_same((first, x.grad), (3 * rand(4) ** 2, 6 * rand(4)))


def test_shard_under_torch_func(mesh):
    def cube(x):
        return (shard(x, mesh, P("a")) ** 3).sum()

    x = rand(3, 4).to("jax")
    assert_same(torch.func.vmap(torch.func.grad(cube))(x), 3 * rand(3, 4) ** 2)
    assert_same(torch.func.jvp(cube, (x[0],), (x[0],))[1], 3 * (rand(3, 4)[0] ** 3).sum())


@pytest.mark.parametrize("spec", [P("a"), P(None, "b"), P()])
def test_gradients_follow_their_leaf(mesh, spec):
    def loss(w, x):
        return torch.nn.functional.linear(x, w).square().sum() + w[0].sum()

    expected = rand(4, 8).requires_grad_()
    loss(expected, rand(6, 8, seed=1)).backward()
    w, x = (
        torch.nn.Parameter(shard(rand(4, 8), mesh, spec)),
        shard(rand(6, 8, seed=1), mesh, P("a")),
    )
    (returned,) = torch.autograd.grad(loss(w, x), w)
    for _ in range(2):
        loss(w, x).backward()
    assert_same((returned, w.grad), (expected.grad, 2 * expected.grad), rtol=1e-5, atol=1e-4)
    assert_sharded(returned, mesh, spec)
    assert_sharded(w.grad, mesh, spec)


@pytest.mark.parametrize("kind", KINDS)
def test_arrays_cross_without_copies_and_survive_donation(kind):
    mesh = make_mesh(kind, a=2)
    given = jax.device_put(np.ones(4, np.float32), NamedSharding(mesh, P("a")))
    stored = meshes.into_storage(given)
    assert stored.sharding.mesh.axis_types == (AxisType.Auto,)
    x = tensor_from_array(stored)
    del stored
    increment = hitorch.jit(lambda x: x.add_(1))
    increment(x)
    taken = meshes.out_of_storage(array_of(x))
    assert taken.sharding == given.sharding
    parts = (each.addressable_shards[0].data for each in (taken, array_of(x)))
    assert len({each.unsafe_buffer_pointer() for each in parts}) == 1
    increment(x)
    assert (given.tolist(), taken.tolist(), x.tolist()) == ([1] * 4, [2] * 4, [3] * 4)


def test_copies_survive_donation(mesh):
    increment = hitorch.jit(lambda x: x.add_(1))
    plain = torch.zeros(4, device="jax")
    replicated = shard(plain, mesh, P())
    renamed = shard(replicated, make_mesh(c=4), P())
    back = torch.ones(4, device="jax").copy_(renamed)
    tensors = [plain, replicated, renamed, back]
    for each in tensors:
        increment(each)
    assert [each.tolist() for each in tensors] == [[1] * 4] * 4


def test_tracers_cross_with_explicit_axes():
    mesh = make_mesh(AxisType.Explicit, a=2)

    def flatten(x):
        stored = meshes.into_storage(x)
        with hitorch._ops.scope.lowering_scope():
            flat = stored.T.reshape(-1)
        return meshes.out_of_storage(flat) + jnp.ones(8)

    with jax.set_mesh(mesh):
        result = jax.jit(flatten)(jax.device_put(ramp(4, 2).numpy(), P("a")))
    assert result.tolist() == (ramp(4, 2).t().flatten() + 1).tolist()


@pytest.mark.parametrize(
    ("fn", "shape", "spec"),
    [
        (lambda x: torch.nn.functional.max_pool1d(x, 3), (1, 2, 3), P(None, None, "a")),
        (lambda x: torch.conv1d(x, x.new_ones(2, 2, 3), stride=3), (1, 2, 3), P(None, None, "a")),
        (lambda x: x[:, 2::3] + x[:, 1::3], (2, 3), P(None, "a")),
        (torch.fft.fft, (2, 2, 6), P(None, None, "a")),
        (torch.fft.rfftn, (3, 2, 4), P("a")),
    ],
)
def test_operators_that_the_partitioner_gets_wrong_as_usually_written(fn, shape, spec):
    x = rand(*shape)
    for run in (fn, hitorch.jit(fn)):
        assert_same(run(shard(x, make_mesh(a=3), spec)), fn(x))


@pytest.mark.full
@pytest.mark.cpu_platform
@pytest.mark.parametrize(
    ("setting", "flags"),
    [
        ("jax.config.update('jax_num_cpu_devices', 8)", ""),
        ("", "--xla_force_host_platform_device_count=8"),
    ],
)
def test_collectives_in_a_full_queue_do_not_deadlock(setting, flags):
    run_python(
        f"""
        import os, random, jax, torch, hitorch
        {setting}
        mesh, rows = jax.make_mesh((8,), ("data",)), jax.sharding.PartitionSpec("data")
        large = hitorch.sharding.shard(torch.randn(1024, 1024), mesh, rows)
        small = hitorch.sharding.shard(torch.ones(8), mesh, rows)
        random.seed(0)
        for work in random.choices([large.sin, small.sum, small.neg], [1, 2, 3], k=1500):
            work()
        assert small.sum().item() == 8 and "PJRT_NPROC" not in os.environ
        """,
        XLA_FLAGS=flags,
    )
