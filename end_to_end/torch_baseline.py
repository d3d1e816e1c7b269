"""The same architecture in plain PyTorch, as the bar for speed. Prints its tokens per second.

Float32 weights, fused AdamW, gradient clipping, scaled_dot_product_attention, no recomputation, one document a row.
"""

import argparse
import statistics
import time

import torch
from torch import nn
from torch.nn import functional


class MLP(nn.Module):
  def __init__(self, emb: int, width: int) -> None:
    super().__init__()
    self.gate, self.up = nn.Linear(emb, width, bias=False), nn.Linear(emb, width, bias=False)
    self.down = nn.Linear(width, emb, bias=False)

  def forward(self, x: torch.Tensor) -> torch.Tensor:
    return self.down(functional.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
  def __init__(self, emb: int, width: int, count: int, per_token: int) -> None:
    super().__init__()
    self.router, self.per_token = nn.Linear(emb, count, bias=False), per_token
    self.experts = nn.ModuleList(MLP(emb, width) for _ in range(count))

  def forward(self, x: torch.Tensor) -> torch.Tensor:
    tokens = x.flatten(0, 1)
    logits, chosen = self.router(tokens).topk(self.per_token)
    order = chosen.flatten().argsort()
    sizes = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
    groups = tokens[order // self.per_token].split(sizes)
    results = torch.cat([expert(rows) for expert, rows in zip(self.experts, groups)])
    weighted = results * logits.softmax(-1).flatten()[order, None]
    return torch.zeros_like(tokens).index_add(0, order // self.per_token, weighted).view_as(x)


class Block(nn.Module):
  def __init__(self, size: argparse.Namespace) -> None:
    super().__init__()
    emb, inner = size.emb, size.heads * size.head_dim
    self.heads = size.heads
    self.norms = nn.ModuleList(nn.RMSNorm(emb, 1e-5) for _ in range(2))
    self.qkv, self.out = nn.Linear(emb, 3 * inner, bias=False), nn.Linear(inner, emb, bias=False)
    self.mlp = Experts(emb, size.mlp, size.experts, size.per_token) if size.experts > 1 else MLP(emb, size.mlp)
    angles = torch.arange(size.length)[:, None] * 1e4 ** -(torch.arange(0, size.head_dim, 2) / size.head_dim)
    self.cos, self.sin = angles.cos(), angles.sin()

  def rotate(self, x: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * self.cos - second * self.sin, second * self.cos + first * self.sin], -1)

  def forward(self, x: torch.Tensor) -> torch.Tensor:
    q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
    context = functional.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
    x = x + self.out(context.transpose(1, 2).flatten(2))
    return x + self.mlp(self.norms[1](x))


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  for name in (
    "emb",
    "mlp",
    "heads",
    "head_dim",
    "layers",
    "length",
    "vocab",
    "batch",
    "experts",
    "per_token",
    "steps",
  ):
    parser.add_argument(f"--{name}", type=int, required=True)
  size = parser.parse_args()
  blocks = (Block(size) for _ in range(size.layers))
  ends = (nn.RMSNorm(size.emb, 1e-5), nn.Linear(size.emb, size.vocab, bias=False))
  model = nn.Sequential(nn.Embedding(size.vocab, size.emb), *blocks, *ends)
  optimizer = torch.optim.AdamW(model.parameters(), 3e-5, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
  seconds = []
  for _ in range(size.steps):
    start = time.perf_counter()
    tokens = torch.randint(size.vocab, (size.batch, size.length + 1))
    functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    seconds.append(time.perf_counter() - start)
  print(size.batch * size.length / statistics.median(seconds[size.steps // 4 :]))


if __name__ == "__main__":
  main()
