"""A torchax program: build a model in shards, with its layers as one scan, and train it.

To simulate four devices on the CPU, set JAX_NUM_CPU_DEVICES=4.
"""

import jax
import optax
import torch
from jax.sharding import NamedSharding, PartitionSpec
from torch import nn

from hitorch import torchax
from hitorch.torchax import interop, mesh_util, train

WIDTH, DEPTH, STEPS = 16, 3, 5
LEARNING_RATE = 0.1


def waves(shape, phase=0.0):
    """Values that depend on no random generator, so that runs on any backend can be compared."""
    return torch.sin(0.37 * torch.arange(torch.Size(shape).numel()) + phase).reshape(shape)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + torch.tanh(self.linear(x))


def data():
    return waves((8, WIDTH), 5.0), waves((8, WIDTH), 6.0)


def main():
    devices = jax.sharding.Mesh(jax.devices(), ("fsdp",))
    sharder = mesh_util.SingleAxisSharder("fsdp", devices.size, replicate_unshardable=True)
    mesh, blocks = mesh_util.Mesh(devices, sharder), []
    for seed in range(DEPTH):
        torchax.default_env().manual_seed(seed)
        blocks.append(mesh.initialize_model_sharded(Block, ()))

    torchax.enable_globally()
    scanned = train.ScannedModule(blocks, jax.checkpoint_policies.nothing_saveable)
    model = interop.JittableModule(scanned)

    # As a checkpoint would be loaded: each weight goes to the shards that were made for it.
    weights = {
        name: (waves(made.shape) / WIDTH).to("jax").apply_jax(jax.device_put, made.jax().sharding)
        for name, made in model.params.items()
    }
    inputs, targets = (each.to("jax") for each in data())
    inputs.shard_(NamedSharding(devices, PartitionSpec("fsdp")))

    def model_fn(weights, buffers, args):
        return model.functional_call("forward", weights, buffers, *args)

    optimizer = optax.sgd(LEARNING_RATE, momentum=0.9)
    step = interop.jax_jit(train.make_train_step(model_fn, nn.functional.mse_loss, optimizer))
    opt_state, losses = interop.call_jax(optimizer.init, weights), []
    for _ in range(STEPS):
        loss, weights, opt_state = step(weights, model.buffers, opt_state, (inputs,), targets)
        losses.append(loss.item())
    return losses, {name: weight.jax().sharding.spec for name, weight in weights.items()}


if __name__ == "__main__":
    losses, specs = main()
    print("losses:", *(f"{loss:.6f}" for loss in losses))
    for name, spec in specs.items():
        print(f"{name}: {spec}")
