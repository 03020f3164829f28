"""Train a small transformer language model with an ordinary PyTorch loop, compiled by hitorch."""

import argparse
import copy
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

import hitorch

TEXT = """\
The lighthouse keeper climbed the stairs each evening and lit the lamp. From the top she could see
the harbour, the long grey wall, and the boats coming home before the dark. When the wind rose she
wrote it in her book, and when the wind fell she wrote that too. In winter the sea threw stones at
the door. In summer the children rowed out with bread and news from the town, and she gave them
shells and told them the names of the stars. Nobody had ever been lost on the rocks while the lamp
was hers. She did not think of this as luck. She thought of it as oil, and glass, and stairs.
"""
ALPHABET = sorted(set(TEXT))
CONTEXT, BATCH = 32, 16


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.to_qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = (
            self.to_qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, width=64, heads=4, depth=2):
        super().__init__()
        self.letters = nn.Embedding(len(ALPHABET), width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(ALPHABET)))

    def forward(self, ids):
        return self.head(self.blocks(self.letters(ids) + self.positions.weight))


def make_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def step(batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        return loss

    return step


def train(step, batches, device):
    """Returns the loss and the duration of each step."""
    losses, seconds = [], []
    for done, batch in enumerate(batches, 1):
        started = time.perf_counter()
        losses.append(step(batch.to(device)).item())
        seconds.append(time.perf_counter() - started)
        if sys.stdout.isatty() or done % max(len(batches) // 5, 1) == 0:
            bar = ("#" * (30 * done // len(batches))).ljust(30, ".")
            end = "\r" if sys.stdout.isatty() and done < len(batches) else "\n"
            print(f"{device} [{bar}] {done:4}/{len(batches)}  loss {losses[-1]:.3f}", end=end)
    return losses, seconds


@torch.no_grad()
def sample(model, length=160):
    predict = hitorch.jit(lambda ids: model(ids)[0, -1].argmax())
    ids = [ALPHABET.index(letter) for letter in TEXT[:CONTEXT]]
    for _ in range(length):
        ids.append(predict(torch.tensor([ids[-CONTEXT:]], device="jax")).item())
    return "".join(ALPHABET[each] for each in ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = max(parser.parse_args().steps, 5)

    torch.manual_seed(0)
    windows = torch.tensor([ALPHABET.index(letter) for letter in TEXT]).unfold(0, CONTEXT + 1, 1)
    batches = [windows[torch.randint(len(windows), (BATCH,))] for _ in range(steps)]
    reference = LanguageModel()
    model = copy.deepcopy(reference).to("jax")

    losses, seconds = train(hitorch.jit(make_step(model)), batches, "jax")
    cpu_losses, cpu_seconds = train(make_step(reference), batches, "cpu")

    print(f"\n{sample(model)}\n")
    drift = max(abs(a - b) for a, b in zip(losses[:20], cpu_losses, strict=False))
    print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
    print(f"largest difference from the CPU's loss in the first 20 steps: {drift:.1e}")
    print(
        f"median step: hitorch {statistics.median(seconds) * 1e3:.1f} ms "
        f"(after {sum(seconds[:2]):.1f} s of compiling), "
        f"CPU PyTorch {statistics.median(cpu_seconds) * 1e3:.1f} ms"
    )


if __name__ == "__main__":
    main()
