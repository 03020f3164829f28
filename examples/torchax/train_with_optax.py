"""A torchax program: train a classifier with optax. Only its imports name hitorch."""

import optax
import torch
from torch import nn

from hitorch import torchax
from hitorch.torchax import interop, train

STEPS = 20
LEARNING_RATE = 0.02


def model_and_data():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 3))
    inputs = torch.randn(64, 8)
    return model, inputs, inputs[:, :3].argmax(1)


def main():
    model, inputs, labels = model_and_data()
    torchax.enable_globally()
    model = interop.JittableModule(model.to("jax"))
    inputs, labels = inputs.to("jax"), labels.to("jax")

    def model_fn(weights, buffers, args):
        return model.functional_call("forward", weights, buffers, *args)

    optimizer = optax.adam(LEARNING_RATE)
    step = train.make_train_step(model_fn, nn.functional.cross_entropy, optimizer)
    step = interop.jax_jit(step, {"donate_argnums": (0, 2)})

    weights, losses = model.params, []
    opt_state = interop.call_jax(optimizer.init, weights)
    for _ in range(STEPS):
        loss, weights, opt_state = step(weights, model.buffers, opt_state, (inputs,), labels)
        losses.append(loss.item())

    model.params = weights
    accuracy = (model(inputs).argmax(1) == labels).float().mean().item()
    return losses, accuracy


if __name__ == "__main__":
    losses, accuracy = main()
    print("losses:", *(f"{loss:.6f}" for loss in losses))
    print(f"accuracy: {accuracy:.6f}")
