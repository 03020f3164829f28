"""Choosing the device, mixing it with the CPU, and `torch.jax`."""

import gc
import threading

import jax
import pytest
import torch
from support.devices import assert_matches_cpu, assert_same, ramp, run_python
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hitorch
from hitorch._runtime.caches import LruCache
from hitorch._tensor.tensors import buffer_of


def in_threads(work, count):
    results = [None] * count
    threads = [
        threading.Thread(target=lambda n=n: results.__setitem__(n, work(n))) for n in range(count)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


def test_every_way_to_name_the_device_in_any_thread():
    def work(_):
        tensors = [torch.ones(2).to("jax"), torch.ones(2, device="jax:0")]
        with torch.device("jax"):
            net = nn.Linear(2, 2)
        torch.set_default_device("jax")
        try:
            net(torch.tensor([1.0, 2.0])).sum().backward()
            tensors += [torch.arange(2), net.weight.grad]
        finally:
            torch.set_default_device(None)
        return [str(each.device) for each in tensors]

    assert in_threads(work, 1) == [["jax:0"] * 4] == [work(0)]


def test_values_are_jax_arrays_on_the_default_platform():
    array = buffer_of(ramp(2, 3).to("jax") + 1).read()
    assert isinstance(array, jax.Array)
    assert (array.shape, array.devices()) == ((2, 3), {jax.devices()[0]})


def test_threads_that_write_to_separate_rows_lose_nothing():
    table = torch.zeros(4, 8, device="jax")
    in_threads(lambda n: [table[n].add_(1) for _ in range(200)], 4)
    assert_same(table, torch.full((4, 8), 200.0))


def test_cpu_scalars_and_indices_are_allowed():
    def program(device):
        x = ramp(3, 2).to(device)
        x[torch.tensor([0])] = torch.tensor(9.0)
        return torch.tensor(2.0) - x, x[torch.tensor([2, 0])], x[torch.tensor([True, False, True])]

    assert_matches_cpu(program)


@pytest.mark.parametrize(
    "mix",
    [
        lambda here, there: there + here,
        lambda here, there: here.add_(there),
        lambda here, there: here[0, 0].add_(there[0, 0]),
        lambda here, there: there @ here,
        lambda here, there: torch.cat([there, here]),
        lambda here, there: torch.neg(there, out=here),
        lambda here, there: torch.equal(here, there),
    ],
)
def test_mixed_devices_are_refused(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(ramp(2, 2), ramp(2, 2).to("jax"))


def test_copies_are_independent_of_their_source():
    host = ramp(256)
    there = host.to("jax")
    back = there.cpu()
    host.zero_()
    back.zero_()
    assert_same(there, ramp(256))


def test_small_part_of_a_large_tensor_comes_back_alone():
    x = ramp(1024, 512).to("jax")
    assert_same((x[700, ::100].cpu(), x[3, 5].item()), (ramp(1024, 512)[700, ::100], 1541.0))


@pytest.mark.several_devices
def test_torch_jax():
    assert (torch.jax.is_available(), torch.jax.device_count()) == (True, 8)
    with torch.jax.device(0):
        assert torch.jax.current_device() == 0
    for wrong in (lambda: torch.jax.device(8), lambda: torch.ones(1, device="jax:8")):
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            wrong()
    x = torch.ones(512, 512, device="jax")
    result = x @ x
    torch.jax.synchronize()
    assert buffer_of(result).read().is_ready()


@pytest.mark.full
def test_an_array_that_failed_does_not_fail_later_waits():
    # In a process of its own, as the failure stays in JAX's `effects_barrier`.
    run_python(
        """
        import jax, pytest, torch, hitorch

        x = jax.numpy.ones((1024, 1024))
        # As its input is not ready, this returns before it fails.
        failed = jax.jit(lambda x: jax.pure_callback(lambda x: 1 / 0, x, x @ x @ x))(x @ x @ x)
        torch.jax.synchronize()
        with pytest.raises(jax.errors.JaxRuntimeError, match="division by zero"):
            failed.block_until_ready()
        """
    )


def test_memory_figures():
    gc.collect()
    torch.jax.reset_peak_memory_stats()
    before = torch.jax.memory_allocated()
    x = torch.zeros(1000, device="jax")
    view = x[:10]
    del x
    assert torch.jax.memory_allocated() == torch.accelerator.memory_allocated() == before + 4000
    del view
    assert torch.jax.memory_allocated() == before
    assert torch.jax.max_memory_allocated() == before + 4000


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("device", ["cpu", "jax"])
@pytest.mark.cpu_platform
def test_data_loader_workers(device):
    (torch.ones(3, device="jax") * 2).sum().item()
    dataset = TensorDataset(ramp(6, 2).to(device))
    loader = DataLoader(dataset, 2, num_workers=2, pin_memory=device == "cpu", timeout=120)
    batches = [batch for (batch,) in loader]
    assert {each.device.type for each in batches} == {device}
    assert_same(torch.cat([each.to("jax") for each in batches]), ramp(6, 2))


def test_cache_forgets_what_was_least_recently_used():
    cache = LruCache(2)
    for n in range(5):
        cache.add(n, n)
        assert cache.find(0) == 0
    assert list(cache) == [4, 0]


def test_sparse_tensors_are_refused():
    for make in (
        lambda: ramp(2, 2).to_sparse().to("jax").sin(),
        lambda: ramp(2).to("jax").to_sparse(),
    ):
        with pytest.raises(hitorch.UnsupportedOperator, match="dense tensors only"):
            make()
