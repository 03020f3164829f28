"""Time the first call of a training step against depth, with and without `ScannedLayers`."""

import argparse
import time

import torch
from torch import nn

import hitorch
from hitorch.func import ScannedLayers


def first_call_seconds(stack, depth):
    layers = [nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(depth)]
    model = stack(layers).to("jax")
    x = torch.randn(2, 16, 64).to("jax")
    step = hitorch.jit(lambda x: model(x).square().mean().backward())
    start = time.perf_counter()
    step(x)
    torch.jax.synchronize()
    return time.perf_counter() - start


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--depths", type=int, nargs="+", default=[4, 12, 40])
depths = parser.parse_args().depths
first_call_seconds(ScannedLayers, 2)  # pays for what is done once in a process
for depth in depths:
    scanned = first_call_seconds(ScannedLayers, depth)
    unrolled = first_call_seconds(lambda layers: nn.Sequential(*layers), depth)
    print(f"{depth} layers: scanned {scanned:.1f} s, unrolled {unrolled:.1f} s")
