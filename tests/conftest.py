import os

os.environ["HITORCH_FALLBACK"] = "error"

import pytest
import torch

import hitorch  # noqa: F401


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
