"""Train a small Llama with one unchanged AdamW loop under four kinds of parallelism.

Each run is compared with the same loop on one device. Without accelerators, the CPU stands in for
eight devices.
"""

import argparse

import jax
import torch
from jax.sharding import PartitionSpec as P
from transformers import LlamaConfig, LlamaForCausalLM

import hitorch
from hitorch.sharding import init_sharded, shard

CONFIG = LlamaConfig(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=8,
    use_cache=False,
)


def tensor_parallel(other_axis=None):
    """Megatron's scheme: the first matrix of a block is split by outputs, the second by inputs."""
    by_outputs, by_inputs = P("model", other_axis), P(other_axis, "model")
    rules = {f"{name}_proj.weight": by_outputs for name in ("q", "k", "v", "gate", "up")}
    rules |= {"o_proj.weight": by_inputs, "down_proj.weight": by_inputs}
    # Splitting the embedding's width would make XLA split activations so too, and not by batch.
    by_tokens = P(("model", other_axis) if other_axis else "model")
    return rules | {"embed_tokens.weight": by_tokens, "lm_head.weight": by_outputs, "*": P()}


# The sizes of the mesh's axes, and the rules.
STRATEGIES = {
    "data": ({"data": 8}, {"*": P()}),
    "fsdp": ({"data": 8}, None),
    "tensor": ({"data": 1, "model": 8}, tensor_parallel()),
    "2d": ({"data": 4, "model": 2}, tensor_parallel("data")),
}


def train(model, batches, compiled):
    """The loop, which knows nothing of devices. Returns its losses and the optimizer."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    def step(ids):
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    run = hitorch.jit(step) if compiled else step
    return [run(ids).item() for ids in batches], optimizer


def make_model():
    torch.manual_seed(0)
    return LlamaForCausalLM(CONFIG)


def make_batches(steps):
    """Counting from a random start, which a model can learn."""
    starts = torch.randint(16, (steps, 8, 1), generator=torch.Generator().manual_seed(0))
    return list(starts + torch.arange(16))


def share_of_one_device(model, optimizer):
    """The largest part of the weights and moments that any device holds."""
    moments = [each for state in optimizer.state.values() for each in state.values() if each.dim()]
    held = dict.fromkeys(jax.devices(), 0)
    tensors = [*model.parameters(), *moments]
    for tensor in tensors:
        for part in hitorch.to_jax(tensor.detach()).addressable_shards:
            held[part.device] += part.data.nbytes
    return max(held.values()) / sum(each.nbytes for each in tensors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--eager", action="store_true", help="leave out hitorch.jit")
    options = parser.parse_args()

    jax.config.update("jax_num_cpu_devices", 8)
    batches = make_batches(options.steps)
    with torch.device("jax"):
        model = make_model()
    expected, _ = train(model, [ids.to("jax") for ids in batches], not options.eager)
    print(f"one device: loss {expected[0]:.4f} -> {expected[-1]:.4f}")

    for name, (axes, rules) in STRATEGIES.items():
        mesh = jax.make_mesh(tuple(axes.values()), tuple(axes))
        model = init_sharded(make_model, mesh, rules)
        sharded = [shard(ids, mesh, P("data")) for ids in batches]
        losses, optimizer = train(model, sharded, not options.eager)
        difference = max(abs(a - b) for a, b in zip(losses, expected, strict=True))
        share = share_of_one_device(model, optimizer)
        print(f"{name}: losses differ by {difference:.1e}, a device holds {share:.1%} of the state")


if __name__ == "__main__":
    main()
