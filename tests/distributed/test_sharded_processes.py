"""Global batches, a sharded step and checkpoints across two real processes."""

from pathlib import Path

import jax
import pytest
import torch
from process_support import check_names, torchrun
from support import assert_same, ramp, rand

from hitorch import checkpoint
from hitorch.distributed import global_batch
from hitorch.sharding import sharding_of

WORKER = Path(__file__).with_name("sharded_worker.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reports")


@pytest.fixture(scope="module")
def failures(folder):
    return torchrun(WORKER, folder, devices=2)


@pytest.mark.parametrize("check", check_names(WORKER))
def test_two_processes(failures, check):
    assert not failures[check], failures[check]


def test_one_process_loads_what_two_saved(failures, folder):
    with pytest.warns(UserWarning, match="2 processes that saved .* held different values"):
        loaded = checkpoint.load(folder / "parts")
    assert_same(loaded["shared"], rand(4, 4096))
    assert loaded["own"][0] == 0


def test_a_global_batch_of_one_process():
    mesh = jax.make_mesh((2, 4), ("data", "model"))
    batch = global_batch({"y": torch.arange(4), "x": ramp(4, 4)}, mesh, {"x": jax.P(None, "model")})
    assert_same(batch, {"y": torch.arange(4), "x": ramp(4, 4)})
    assert sharding_of(batch["x"]) == jax.NamedSharding(mesh, jax.P(None, "model"))
    assert sharding_of(batch["y"]) == jax.NamedSharding(mesh, jax.P("data"))
    with pytest.raises(ValueError, match=r"does not fit batch\[0\]"):
        global_batch([ramp(4)], mesh, jax.P("batch"))
    with pytest.raises(ValueError, match="requires grad"):
        global_batch(ramp(4).requires_grad_(), mesh)
