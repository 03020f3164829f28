"""PyTorch's own operator, module and optimizer databases, run on the device against the CPU."""

import os

os.environ["HITORCH_FALLBACK"] = "error"

import hitorch  # noqa: F401
