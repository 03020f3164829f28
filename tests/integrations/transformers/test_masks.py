"""The masks that Hugging Face models give attention when they are compiled."""

import copy

import pytest
import torch
import transformers as hf
from support.devices import assert_same, run_python

import hitorch

IDS = torch.tensor([[3, 1, 4, 1, 5, 9]])


def test_only_positions_that_may_be_packed_get_a_mask():
    sizes = {"vocab_size": 10, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    cpu = hf.LlamaModel(hf.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.5))
    device = copy.deepcopy(cpu).to("jax")

    def run(model, ids, given, period):
        positions = torch.arange(6, device=ids.device)[None] % period if period else given
        masks = []
        attention = model.layers[0].self_attn
        hook = attention.register_forward_pre_hook(
            lambda _, __, inputs: masks.append(inputs["attention_mask"]), with_kwargs=True
        )
        with hook, torch.no_grad():
            states = model(ids, position_ids=positions, use_cache=False).last_hidden_state
        return states, masks[0] is None

    compiled, packed = hitorch.jit(run), torch.tensor([[0, 1, 0, 1, 2, 3]])
    for given, period in ((None, 0), (None, 4), (packed, 0)):
        placed = None if given is None else given.to("jax")
        assert_same(compiled(device, IDS.to("jax"), placed, period), run(cpu, IDS, given, period))


@pytest.mark.full
def test_looking_for_a_trace_neither_moves_nor_computes_a_tensor():
    run_python(
        """
        import jax, torch, hitorch
        from hitorch._compat.jax_runtime import backend_is_initialized
        from transformers.utils.import_utils import is_tracing

        assert not is_tracing(torch.ones(2)) and not backend_is_initialized()

        from hitorch.torchax import interop

        assert not is_tracing(torch.ones(2, device="jax") + 1)
        assert torch.jax.stats().launches == 0
        assert jax.jit(lambda x: is_tracing(interop.torch_view(x)))(jax.numpy.ones(2))
        """
    )
