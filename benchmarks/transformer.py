"""`value_and_grad` against `optax.microbatch`, on a small transformer.

  python -m benchmarks.transformer
"""

from collections.abc import Callable
import random
import time
from typing import Any

from flax import nnx
import jax
import numpy as np
import optax

from benchmarks import pairs
import gradaccum
from gradaccum.measure import memory
from gradaccum.measure import tables

EXAMPLES, K, LENGTH, WIDTH, WORDS, ROUNDS = 32, 8, 64, 192, 1024, 40


class Block(nnx.Module):

  def __init__(self, rank: int, rngs: nnx.Rngs) -> None:
    self.norm1 = nnx.LayerNorm(WIDTH, rngs=rngs)
    self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
    self.norm2 = nnx.LayerNorm(WIDTH, rngs=rngs)
    self.up = nnx.LoRALinear(WIDTH, 4 * WIDTH, lora_rank=rank, rngs=rngs)
    self.down = nnx.LoRALinear(4 * WIDTH, WIDTH, lora_rank=rank, rngs=rngs)

  def __call__(self, x: jax.Array) -> jax.Array:
    x += self.attention(self.norm1(x), mask=nnx.make_causal_mask(x[..., 0]))
    return x + self.down(nnx.gelu(self.up(self.norm2(x))))


def create(rank: int = 4) -> nnx.Module:
  rngs = nnx.Rngs(0)
  return nnx.Sequential(
      nnx.Embed(WORDS, WIDTH, rngs=rngs), Block(rank, rngs), Block(rank, rngs),
      nnx.Linear(WIDTH, WORDS, rngs=rngs))


def loss_fn(model: Any, batch: Any) -> tuple:
  tokens, mask = batch
  losses = optax.softmax_cross_entropy_with_integer_labels(
      model(tokens[:, :-1]), tokens[:, 1:])
  return losses.sum(where=mask), mask.sum(), ()


def ours(model: Any, batch: Any) -> Any:
  (loss, _), grads = gradaccum.value_and_grad(loss_fn, K)(model, batch)
  return loss, grads


def theirs(model: Any, batch: Any) -> Any:
  gradient = jax.value_and_grad(lambda model, batch: loss_fn(model, batch)[0])
  sums = optax.microbatch(gradient, 1, EXAMPLES // K)(model, batch)
  return optax.tree.scale(1 / batch[1].sum(), sums)


def main() -> None:
  rng, model = np.random.default_rng(0), create()
  batch = (rng.integers(WORDS, size=(EXAMPLES, LENGTH + 1)),
           np.greater.outer(rng.integers(LENGTH, size=EXAMPLES), range(LENGTH)))
  functions: dict[str, Callable] = {
      'value_and_grad': ours, 'optax.microbatch': theirs}
  programs: dict[str, Any] = {
      name: jax.jit(f).lower(model, batch).compile()
      for name, f in functions.items()}
  rates: dict[str, list[float]] = {name: [] for name in programs}
  for i in range(ROUNDS):
    for name in random.Random(i).sample(list(programs), 2):
      start = time.perf_counter()
      jax.block_until_ready(programs[name](model, batch))
      rates[name].append(EXAMPLES / (time.perf_counter() - start))

  print(f'{pairs.machine()}\n{optax.tree.size(model):,} weights; {EXAMPLES} '
        f'examples of {LENGTH} tokens, k = {K}; {ROUNDS} pairs')
  print(tables.grid([
      ['', 'examples/s', 'against optax.microbatch', 'temporaries, bytes'],
      *([name, f'{np.median(rates[name]):,.0f}',
         pairs.ratio(rates[name], rates['optax.microbatch']),
         f'{program.memory_analysis().temp_size_in_bytes:,}']
        for name, program in programs.items())]))

  rows: list[list[object]] = [['trained', 'weights', 'gradients', 'peak']]
  for name, rank, wrt in (
      ('everything', 4, nnx.Param), ('LoRA, rank 16', 16, nnx.LoRAParam),
      ('LoRA, rank 4', 4, nnx.LoRAParam)):
    model = create(rank)
    sizes: Any = jax.jit(gradaccum.value_and_grad(loss_fn, K, wrt=wrt)).lower(
        model, batch).compile().memory_analysis()
    whole = memory.estimate(model, loss_fn, optax.adam(1), batch, K, wrt=wrt)
    rows.append([name, *map(
        tables.mib, (whole.params, sizes.output_size_in_bytes, whole.peak))])
  print(f'\n{tables.grid(rows)}')


if __name__ == '__main__':
  main()
