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
    start = time.process_time()
    step(x)
    torch.jax.synchronize()
    return time.process_time() - start


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--depths", type=int, nargs="+", default=[4, 12, 40])
parser.add_argument("--most-unrolled", type=int, default=12, help="more layers take minutes")
options = parser.parse_args()
first_call_seconds(ScannedLayers, 2)  # pays for what is done once in a process
for depth in options.depths:
    print(f"{depth} layers: scanned {first_call_seconds(ScannedLayers, depth):.1f} CPU seconds")
    if depth <= options.most_unrolled:
        unrolled = first_call_seconds(lambda layers: nn.Sequential(*layers), depth)
        print(f"{depth} layers: unrolled {unrolled:.1f} CPU seconds")
