"""Train a torch model with optax, in a step that `jax.jit` compiles."""

import jax
import optax
import torch
from torch import nn

import hitorch

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2)
)
points = torch.randn(256, 2)
inside = (points.norm(dim=1) < 1).long()

state, apply = hitorch.extract_jax(model, mutable=True)
params = {name: state.pop(name) for name, _ in model.named_parameters()}
cross_entropy = hitorch.to_jax(nn.functional.cross_entropy)
optimizer = optax.adam(0.03)


@jax.jit
def step(params, buffers, optimizer_state, key, x, y):
    def loss_of(params):
        logits, after = apply(params | buffers, (x,), key=key)
        return cross_entropy(logits, y), {name: after[name] for name in buffers}

    (loss, buffers), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
    updates, optimizer_state = optimizer.update(grads, optimizer_state)
    return optax.apply_updates(params, updates), buffers, optimizer_state, loss


buffers, optimizer_state = state, optimizer.init(params)
x, y = hitorch.to_jax((points, inside))
for key in jax.random.split(jax.random.key(0), 100):
    params, buffers, optimizer_state, loss = step(params, buffers, optimizer_state, key, x, y)

# The model is still on the CPU, and takes the result like any other state dict.
model.load_state_dict(hitorch.from_jax(params | buffers))
accuracy = (model.eval()(points).argmax(1) == inside).float().mean()
print(f"loss: {loss:.3f}, accuracy in torch: {accuracy:.3f}")
