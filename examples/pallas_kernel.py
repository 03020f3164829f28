"""Call a Pallas kernel from torch, with a second kernel as its gradient."""

import functools

import jax
import torch
from jax.experimental import pallas

import hitorch


def forward_kernel(x, gate, out):
    out[...] = x[...] * jax.nn.silu(gate[...])


def backward_kernel(x, gate, grad, for_x, for_gate):
    sigmoid = jax.nn.sigmoid(gate[...])
    for_x[...] = grad[...] * gate[...] * sigmoid
    for_gate[...] = grad[...] * x[...] * sigmoid * (1 + gate[...] * (1 - sigmoid))


launch = functools.partial(pallas.pallas_call, interpret=jax.default_backend() == "cpu")


@jax.custom_vjp
def swiglu(x, gate):
    return launch(forward_kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x, gate)


def swiglu_backward(inputs, grad):
    like = jax.ShapeDtypeStruct(grad.shape, grad.dtype)
    return launch(backward_kernel, (like, like))(*inputs, grad)


swiglu.defvjp(lambda x, gate: (swiglu(x, gate), (x, gate)), swiglu_backward)


def gradients(fn, x, gate):
    x, gate = x.requires_grad_(), gate.requires_grad_()
    return torch.stack(torch.autograd.grad(fn(x, gate).square().sum(), (x, gate)))


x, gate = torch.randn(2, 8, 128, generator=torch.Generator().manual_seed(0))
expected = gradients(lambda x, gate: x * torch.nn.functional.silu(gate), x.clone(), gate.clone())
for name, run in (("eager", gradients), ("compiled", hitorch.jit(gradients))):
    found = run(hitorch.from_jax(swiglu), x.to("jax"), gate.to("jax"))
    torch.testing.assert_close(found.cpu(), expected)
    print(f"The {name} gradients equal torch's.")
