"""The MLP and the Llama written by hand in JAX, with Optax: the ceiling for a PyTorch front end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.workloads import LEARNING_RATE, WEIGHT_DECAY, Kind

to_numpy = np.asarray


def start(on_gpu):
    jax.config.update("jax_default_matmul_precision", "highest")
    jnp.ones(8).sum().block_until_ready()


def device_peak():
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"]


def _mlp(weights, x):
    for layer in ("0", "2"):
        x = jax.nn.relu(x @ weights[f"{layer}.weight"] + weights[f"{layer}.bias"])
    return x @ weights["4.weight"] + weights["4.bias"]


def _llama(config, weights, tokens):
    def linear(name, x):
        return x @ weights[f"inner.{name}.weight"]

    def norm(name, x):
        scale = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.rms_norm_eps)
        return weights[f"inner.{name}.weight"] * (x * scale)

    def rotate(x):
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    (batch, length), size = tokens.shape, config.head_dim
    frequencies = config.rope_parameters["rope_theta"] ** -(np.arange(0, size, 2) / size)
    angles = np.arange(length)[:, None, None] * frequencies
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    x = weights["inner.model.embed_tokens.weight"][tokens.reshape(-1)]
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        h = norm(f"{layer}.input_layernorm", x)
        q, k, v = (
            linear(f"{layer}.self_attn.{name}_proj", h).reshape(batch, length, -1, size)
            for name in "qkv"
        )
        mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += linear(f"{layer}.self_attn.o_proj", mixed.reshape(x.shape))
        h = norm(f"{layer}.post_attention_layernorm", x)
        h = jax.nn.silu(linear(f"{layer}.mlp.gate_proj", h)) * linear(f"{layer}.mlp.up_proj", h)
        x += linear(f"{layer}.mlp.down_proj", h)
    return linear("lm_head", norm("model.norm", x)).reshape(batch, length, -1)


def prepare(workload, compiled, on_gpu):
    model, inputs = workload.build()
    # JAX's libraries keep a linear layer's matrix as [inputs, outputs].
    weights = {
        name: jnp.array((each if "embed" in name else each.t()).detach().contiguous().numpy())
        for name, each in model.named_parameters()
    }
    inputs = [jnp.array(each.numpy()) for each in inputs]
    forward = functools.partial(_llama, model.inner.config) if hasattr(model, "inner") else _mlp
    # The options that hitorch sets, without which this would be no ceiling.
    options = {"xla_cpu_prefer_vector_width": 512}
    if workload.kind is Kind.FORWARD:
        jitted = jax.jit(forward, compiler_options=options)
        return lambda: jitted(weights, *inputs).block_until_ready()

    optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)

    def loss(weights, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(forward(weights, x), y).mean()

    options["xla_cpu_copy_insertion_use_region_analysis"] = True

    @functools.partial(jax.jit, donate_argnums=(0, 1), compiler_options=options)
    def step(weights, moments, x, y):
        value, gradients = jax.value_and_grad(loss)(weights, x, y)
        updates, moments = optimizer.update(gradients, moments, weights)
        return optax.apply_updates(weights, updates), moments, value

    state = [weights, optimizer.init(weights)]

    def run():
        *state[:], value = step(*state, *inputs)
        return value.block_until_ready()

    return run
