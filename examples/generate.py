"""Generate text with a pretrained Hugging Face model, compiled, and compare it with the CPU."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hitorch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--prompt", default="The best way to learn a new language is")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    def generate(label):
        inputs = tokenizer(options.prompt, return_tensors="pt").to(model.device)
        started = time.perf_counter()
        tokens = model.generate(
            **inputs,
            max_new_tokens=options.tokens,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
        )[0].tolist()
        print(f"{label:<16}{time.perf_counter() - started:6.2f} s")
        return tokens

    generate("cpu, first call")
    expected = generate("cpu, warm")
    hitorch.compile_generate(model.to("jax"))
    generate("jax, first call")
    tokens = generate("jax, warm")

    print(f"\n{tokenizer.decode(tokens).strip()}\n")
    print(f"compilations: {model.generate.cache_info().compiles}")
    if tokens != expected:
        raise SystemExit(f"The CPU chose other tokens:\n{tokenizer.decode(expected)}")
    print("The tokens equal the CPU's.")


if __name__ == "__main__":
    main()
