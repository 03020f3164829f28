"""Report the memory that each of 64 devices needs for one AdamW step of a 7B Llama under FSDP.

XLA's compiler answers. No weight, gradient or activation is allocated, so a laptop will do.
"""

import argparse

import jax
import torch
from jax.sharding import PartitionSpec as P
from transformers import LlamaConfig, LlamaForCausalLM

import hitorch
from hitorch.sharding import shard, shard_module

# By default, XLA's CPU compiler gathers all weights at the start and reduces all gradients at the
# end, with no regard for memory. The last option only saves time, as the code never runs.
CPU_OPTIONS = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-all-reduce-combiner",
    "xla_backend_optimization_level": 0,
}


def model_without_values(mesh, layers):
    # The other defaults are the sizes of Llama 2 7B.
    config = LlamaConfig(num_hidden_layers=layers, use_cache=False)
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    model.gradient_checkpointing_enable()
    # An empty tensor takes no memory until something reads or writes it.
    return shard_module(model.to_empty(device="jax"), mesh)


def optimizer_without_values(model):
    """AdamW as every step but the first finds it, with its state in place."""
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model.parameters():
        moments = {name: torch.empty_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.tensor(1.0), **moments}
    return optimizer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=64)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--length", type=int, default=2048, help="tokens for each device")
    options = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", options.devices)
    mesh = jax.make_mesh((options.devices,), ("data",))
    model = model_without_values(mesh, options.layers)
    optimizer = optimizer_without_values(model)

    # With checks, the old state would be kept until the step is known to have passed them.
    @hitorch.jit(check_bounds=False, compiler_options=CPU_OPTIONS)
    def step(ids):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    batch = torch.empty(options.devices, options.length, dtype=torch.int64, device="jax")
    memory = step.lower(shard(batch, mesh, P("data"))).memory_analysis()

    state, temporaries = memory.argument_size_in_bytes, memory.temp_size_in_bytes
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    print(f"{model.num_parameters():,} parameters on {options.devices} devices. On each:")
    print(f"  weights and moments: {state / 2**30:.2f} GiB")
    print(f"  temporaries: {temporaries / 2**30:.2f} GiB")
    print(f"  total: {(state + temporaries + results) / 2**30:.2f} GiB")
    print(f"Allocated for this report: {sum(each.nbytes for each in jax.live_arrays())} bytes")


if __name__ == "__main__":
    main()
