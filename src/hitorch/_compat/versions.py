"""The oldest releases that hitorch runs on, and what differs between releases."""

import re

import jax
import torch

# 2.11 completed the hooks for a device written in Python.
OLDEST_TORCH = "2.11"
OLDEST_JAX = "0.10.2"

# A number too large for this dtype becomes NaN in torch 2.11, and its largest value in 2.13.
FLOAT8_E4M3FN_SATURATES = torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).item() == 448
# The angle of -0.0 is 0 in torch 2.13, and pi in 2.16.
ANGLE_READS_SIGN_BIT = torch.tensor(-0.0, device="cpu").angle().item() > 0


def release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version.split("+")[0])[:3])


def require_supported_versions() -> None:
    for name, found, oldest in (
        ("torch", str(torch.__version__), OLDEST_TORCH),
        ("jax", jax.__version__, OLDEST_JAX),
    ):
        if release(found) < release(oldest):
            raise ImportError(
                f"hitorch needs {name} {oldest} or newer, but {name} {found} is installed. "
                f"Upgrade it with: pip install --upgrade '{name}>={oldest}'"
            )
