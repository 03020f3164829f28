"""Export an image classifier with a dynamic batch to one file, and run that file through XLA."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import hitorch

LARGEST_BATCH = 256


def classifier():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 10),
    )


def main():
    torch.manual_seed(0)
    model = classifier().eval()
    batch = torch.export.Dim("batch", max=LARGEST_BATCH)
    program = torch.export.export(model, (torch.randn(4, 3, 32, 32),), dynamic_shapes=[{0: batch}])

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "classifier.hitorch")
        hitorch.export.save(program, path, platforms=["cpu", "cuda", "tpu"])
        print(f"wrote {path.stat().st_size} bytes")
        loaded = hitorch.export.load(path)
    print(loaded)

    for size in (1, 7, 64):
        images = torch.randn(size, 3, 32, 32)
        difference = (loaded(images.to("jax")).cpu() - model(images)).abs().max().item()
        print(f"batch of {size}: largest difference {difference:.1e} from the CPU")
    try:
        loaded(torch.zeros(LARGEST_BATCH + 1, 3, 32, 32).to("jax"))
    except ValueError as error:
        print(f"batch of {LARGEST_BATCH + 1}: refused. {error}")


if __name__ == "__main__":
    main()
