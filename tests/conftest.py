import os

os.environ["HITORCH_FALLBACK"] = "error"

import jax
import pytest
import torch

import hitorch  # noqa: F401

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
