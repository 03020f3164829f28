"""A torchax program: export a network with a dynamic batch to StableHLO, and run it from JAX."""

import jax
import numpy as np
import torch
from torch import nn

from hitorch.torchax import export


def model_and_images():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)]
    return nn.Sequential(*layers).eval(), torch.randn(5, 1, 6, 6)


def main():
    model, images = model_and_images()
    batch = torch.export.Dim("batch")
    program = torch.export.export(model, (images[:2],), dynamic_shapes=({0: batch},))

    weights, function = export.exported_program_to_jax(program)
    (from_jax,) = jax.jit(function)(weights, (images.numpy(),))

    weights, exported = export.exported_program_to_stablehlo(program)
    (from_stablehlo,) = exported.call(weights, ([images.numpy()],))
    return np.asarray(from_jax), np.asarray(from_stablehlo), exported.mlir_module()


if __name__ == "__main__":
    from_jax, from_stablehlo, text = main()
    print("from JAX:", *(f"{value:.6f}" for value in from_jax.ravel()))
    print("from StableHLO:", *(f"{value:.6f}" for value in from_stablehlo.ravel()))
    print("convolutions:", text.count("stablehlo.convolution"))
