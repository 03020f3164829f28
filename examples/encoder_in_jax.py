"""Use a pretrained torch encoder inside a JAX model, and fine-tune both with `jax.grad`."""

import jax
import jax.numpy as jnp
import torch
from transformers import AutoModel, AutoTokenizer

import hitorch

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The soup needs salt.", "Bake the bread.", "The train is late.", "Board the bus."]
TOPICS = jnp.array([0, 0, 1, 1])

encoder = AutoModel.from_pretrained(NAME).eval()
batch = dict(AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt"))
state, encode = hitorch.extract_jax(encoder)
inputs = hitorch.to_jax(batch)
last_layer = {name: value for name, value in state.items() if ".layer.5." in name}


def loss_of(params, frozen):
    hidden = encode(frozen | params["encoder"], (), inputs).last_hidden_state
    mask = inputs["attention_mask"][..., None]
    logits = (hidden * mask).sum(1) / mask.sum(1) @ params["head"]
    return -jax.nn.log_softmax(logits)[jnp.arange(len(TOPICS)), TOPICS].mean(), hidden


@jax.jit
def step(params, frozen):
    (loss, hidden), grads = jax.value_and_grad(loss_of, has_aux=True)(params, frozen)
    return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads), loss, hidden


params = {"encoder": last_layer, "head": jnp.zeros((encoder.config.hidden_size, 2))}
params, first, hidden = step(params, state)
for _ in range(10):
    params, last, _ = step(params, state)

with torch.no_grad():
    difference = (hitorch.from_jax(hidden).cpu() - encoder(**batch).last_hidden_state).abs().max()
print(f"difference from torch: {difference:.1e}")
print(f"loss: {first:.3f} -> {last:.3f}")
