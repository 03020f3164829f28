"""`jax:N`: several devices, moves between them, and the current device."""

import copy
import gc
import io
import pickle
import threading

import jax
import numpy as np
import pytest
import torch
from support.devices import assert_same, count_compilations, ramp, rand, run_python
from torch import nn
from torch.utils.checkpoint import checkpoint

import hitorch
from hitorch._tensor.tensors import buffer_of, tensor_from_array

pytestmark = pytest.mark.several_devices


def assert_on(tensor, index):
    assert tensor.device == torch.device("jax", index)
    assert buffer_of(tensor).read().devices() == {jax.local_devices()[index]}


PROGRAMS = {
    "factories": lambda d: [
        torch.ones(2, device=d),
        torch.arange(3, device=d),
        torch.eye(2, device=d),
    ],
    "literal": lambda d: [torch.tensor([1, 2**40], device=d)],
    "likes": lambda d: [torch.zeros_like(x := ramp(2).to(d)), x.new_ones(3), x.clone(), x.double()],
    "new": lambda d: [(x := ramp(2).to(d)).new_tensor([3]), x.new([4, 5]), x.new(2).zero_()],
    "views": lambda d: [(x := ramp(2, 3).to(d)).t()[1].add_(1), x],
    "decomposition": lambda d: [torch.logit(ramp(3).to(d) / 4), torch.tril_indices(2, 2, device=d)],
    "masks": lambda d: [(x := ramp(4).to(d))[x > 1], x.unique()],
    "out=": lambda d: [torch.arange(3, out=torch.empty(0, device=d))],
    "resize": lambda d: [ramp(2).to(d).resize_(4)[:2]],
    "copies": lambda d: [copy.deepcopy(x := ramp(2).to(d)), pickle.loads(pickle.dumps(x))],
    "compiled": lambda d: hitorch.jit(lambda x: [x + 1, torch.ones(2, device=d)])(
        ramp(4).to(d)[1:]
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_stay_on_their_device(name):
    results = PROGRAMS[name]("jax:3")
    assert_same(results, PROGRAMS[name]("cpu"))
    for each in results:
        assert_on(each, 3)


def test_moves():
    x = ramp(2, 3, dtype=torch.int64).to("jax:1") + 2**40
    expected = ramp(2, 3, dtype=torch.int64) + 2**40
    assert x.to("jax:1") is x
    for index in (0, 2):
        device = torch.device("jax", index)
        moved = [x.to(device), x.t().to(device).t(), torch.zeros_like(x, device=device).copy_(x)]
        assert_same(moved, [expected] * 3)
        assert_same(x[:, 1].to(device, torch.float64), expected[:, 1].double())
        for each in moved:
            assert_on(each, index)
    target = torch.zeros(2, 3, device="jax:2")
    target[1] = ramp(3).to("jax:1")
    assert_on(target, 2)
    assert target.tolist() == [[0, 0, 0], [0, 1, 2]]


@pytest.mark.parametrize("make", [torch.zeros_like, torch.empty_like, torch.rand_like])
def test_likes_go_to_the_device_that_is_asked_for(make):
    for device in ("cpu", "meta", "jax:2"):
        assert make(ramp(2).to("jax"), device=device).device == torch.device(device)


@pytest.mark.parametrize(
    "mix",
    [
        torch.add,
        torch.Tensor.add_,
        torch.equal,
        lambda x, y: torch.cat([x, y]),
        lambda x, y: torch.neg(x, out=y),
        hitorch.jit(lambda x, y: x * y),
    ],
)
def test_mixing_is_refused(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(ramp(2).to("jax:0"), ramp(2).to("jax:1"))


@pytest.mark.parametrize("how", ["eager", "compiled step", "compiled forward"])
@hitorch.engine("stepwise")
def test_a_model_across_two_devices_trains(how):
    def train(first, second, how):
        torch.manual_seed(0)
        lower, upper = nn.Linear(3, 4).to(first), nn.Linear(4, 2).to(second)
        optimizer = torch.optim.SGD([*lower.parameters(), *upper.parameters()], 0.1, 0.9)

        def forward(x):
            hidden = lower(x).tanh()
            return upper(hidden.to(second)).square().sum() + hidden.sum().to(second)

        def step(x):
            optimizer.zero_grad()
            loss = run_forward(x)
            loss.backward()
            optimizer.step()
            return loss.detach()

        run_forward = hitorch.jit(forward) if how == "compiled forward" else forward
        run = hitorch.jit(step) if how == "compiled step" else step
        x = rand(5, 3).to(first)
        losses = [run(x), run(x)]
        with count_compilations() as compiled:
            losses.append(run(x))
        assert not compiled
        return [losses[-1], upper.weight, upper.weight.grad, lower.weight, lower.weight.grad]

    results = train("jax:2", "jax:1", how)
    assert_same(results, train("cpu", "cpu", "eager"))
    for each, index in zip(results, (1, 1, 1, 2, 2), strict=True):
        assert_on(each, index)


def test_autocast_and_recomputation_on_another_device():
    def gradient(device):
        torch.manual_seed(0)
        net = nn.Linear(2, 2).to(device)
        with torch.autocast("jax", torch.bfloat16):
            block = nn.Sequential(net, nn.Dropout())
            checkpoint(block, rand(4, 2).to(device), use_reentrant=False).sum().backward()
        return net.weight.grad

    assert_same(gradient("jax:1"), gradient("jax:0"))


def test_saving_and_loading():
    file = io.BytesIO()
    torch.save(ramp(3).to("jax:2"), file)
    for location, index in ((None, 2), ("jax:1", 1), ({"jax:2": "jax:0"}, 0)):
        file.seek(0)
        loaded = torch.load(file, map_location=location)
        assert_on(loaded, index)
        assert_same(loaded, ramp(3))


def test_an_array_gives_its_index():
    for index in (0, 4):
        assert_on(tensor_from_array(jax.device_put(np.ones(2), jax.devices()[index])), index)
        assert_on(hitorch.device_put(ramp(2), jax.devices()[index]), index)


def test_generators_and_memory_know_their_device():
    generator = torch.Generator(device="jax:1")
    assert generator.device == copy.deepcopy(generator).device == torch.device("jax:1")
    gc.collect()
    before = [torch.jax.memory_allocated(n) for n in range(2)]
    x = torch.rand(100, device="jax:1", generator=generator)
    assert_on(x, 1)
    assert [torch.jax.memory_allocated(n) - before[n] for n in range(2)] == [0, 400]


def test_current_device():
    def made():
        tensors = [
            torch.ones(2, device="jax"),
            ramp(2).to("jax"),
            torch.tensor([1.0], device="jax"),
        ]
        tensors += [torch.arange(2, device="jax"), nn.Linear(1, 1).to("jax").weight, fresh()]
        return {each.device.index for each in (*tensors, on_first.to("jax"))}

    fresh, on_first = hitorch.jit(lambda: torch.ones(2, device="jax")), ramp(2).to("jax")
    in_thread = []
    assert made() == {0}
    with torch.jax.device("jax:2"):
        with torch.jax.device(-1):
            assert torch.jax.current_device() == torch.accelerator.current_device_index() == 2
        assert made() == {2}
        assert ramp(2).to("jax:0").device.index == (on_first + 1).device.index == 0
        thread = threading.Thread(target=lambda: in_thread.append(torch.jax.current_device()))
        thread.start()
        thread.join()
        x = rand(2).requires_grad_()
        (x.to("jax") * 2).sum().backward()
        assert x.grad.tolist() == [2, 2]
    assert (made(), in_thread) == ({0}, [0])


@pytest.mark.full
def test_choosing_a_device_does_not_start_jax():
    run_python(
        """
        import torch, hitorch
        torch.jax.set_device(1)
        assert not torch.jax.is_initialized()
        assert torch.ones(1).to("jax").device.index == 1
        """,
        JAX_NUM_CPU_DEVICES="2",
    )
