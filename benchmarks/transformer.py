"""`value_and_grad` against `optax.microbatch`, on small transformers.

  python -m benchmarks.transformer
"""

from collections.abc import Callable
import functools
import random
import time
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import pairs
import gradaccum
from gradaccum.measure import memory
from gradaccum.measure import tables

EXAMPLES, K, LENGTH, WIDTH, WORDS, ROUNDS = 32, 8, 64, 192, 1024, 12
DEPTH = 12


class Block(nnx.Module):

  def __init__(self, rank: int, **options: Any) -> None:
    self.norm1 = nnx.LayerNorm(WIDTH, **options)
    self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, **options)
    self.norm2 = nnx.LayerNorm(WIDTH, **options)
    options |= {'lora_rank': rank, 'lora_dtype': options['dtype']}
    self.up = nnx.LoRALinear(WIDTH, 4 * WIDTH, **options)
    self.down = nnx.LoRALinear(4 * WIDTH, WIDTH, **options)

  def __call__(self, x: jax.Array) -> jax.Array:
    x += self.attention(self.norm1(x), mask=nnx.make_causal_mask(x[..., 0]))
    return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class Stack(nnx.Module):
  """Layers stacked under a scan, as large models have them."""

  def __init__(self, blocks: list[Block]) -> None:
    self.blocks = jax.tree.map(lambda *xs: jnp.stack(xs), *blocks)

  def __call__(self, x: jax.Array) -> jax.Array:
    layer = nnx.remat(Block.__call__)
    return nnx.scan(layer, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(
        self.blocks, x)


def create(rank: int = 4, depth: int = 2, stacked: bool = False,
           dtype: Any = None) -> nnx.Module:
  options: dict[str, Any] = {'dtype': dtype, 'rngs': nnx.Rngs(0)}
  blocks = [Block(rank, **options) for _ in range(depth)]
  layers: list[Any] = [Stack(blocks)] if stacked else list(blocks)
  return nnx.Sequential(nnx.Embed(WORDS, WIDTH, **options), *layers,
                        nnx.Linear(WIDTH, WORDS, **options))


def loss_fn(model: Any, batch: Any) -> tuple:
  tokens, mask = batch
  losses = optax.softmax_cross_entropy_with_integer_labels(
      model(tokens[:, :-1]).astype(jnp.float32), tokens[:, 1:])
  return losses.sum(where=mask), mask.sum(), ()


def make_batch(examples: int) -> tuple:
  rng = np.random.default_rng(0)
  lengths = rng.integers(1, LENGTH, size=examples)
  return (rng.integers(WORDS, size=(examples, LENGTH + 1)),
          np.greater.outer(lengths, range(LENGTH)))


def ours(model: Any, batch: Any, **options: Any) -> Any:
  return gradaccum.value_and_grad(loss_fn, K, **options)(model, batch)[1]


def theirs(model: Any, batch: Any) -> Any:
  graphdef, weights = nnx.graphdef(model), nnx.state(model)

  def summed_loss(weights: Any, batch: Any) -> Any:
    return loss_fn(nnx.merge(graphdef, weights, copy=True), batch)[0]

  gradient = optax.microbatch(jax.grad(summed_loss), 1, len(batch[0]) // K)
  return optax.tree.scale(1 / batch[1].sum(), gradient(weights, batch))


def compile_update(gradient: Callable, model: Any, batch: Any,
                   wrt: Any = nnx.Param) -> tuple[Any, Any]:
  """Returns a donated AdamW update, and a state of its own to start from."""
  parts: Any = nnx.split(model, wrt, ...)
  graphdef, weights, frozen = parts
  tx = optax.adamw(1e-4)

  def update(state: Any, batch: Any) -> Any:
    weights, frozen, moments = state
    grads = gradient(nnx.merge(graphdef, weights, frozen), batch)
    change, moments = tx.update(grads, moments, weights)
    return optax.apply_updates(weights, change), frozen, moments

  state = jax.tree.map(jnp.array, (weights, frozen, tx.init(weights)))
  return jax.jit(update, donate_argnums=0).lower(state, batch).compile(), state


def alone(model: Any, batch: Any) -> Any:
  """One micro-batch's gradient, with no accumulation."""
  return nnx.grad(lambda model: loss_fn(model, batch)[0])(model)


def peak(program: Any) -> int:
  sizes = program.memory_analysis()
  return (sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
          + sizes.output_size_in_bytes - sizes.alias_size_in_bytes)


def compare(title: str, model: Any, examples: int) -> None:
  batch, programs, states = make_batch(examples), {}, {}
  gradients: dict[str, Callable] = {
      'optax.microbatch': theirs, 'value_and_grad': ours,
      'in_place=True': functools.partial(ours, in_place=True)}
  for name, gradient in gradients.items():
    programs[name], states[name] = compile_update(gradient, model, batch)

  rates: dict[str, list[float]] = {name: [] for name in programs}
  for i in range(ROUNDS):
    for name in random.Random(i).sample(list(programs), len(programs)):
      start = time.perf_counter()
      states[name] = jax.block_until_ready(programs[name](states[name], batch))
      rates[name].append(examples / (time.perf_counter() - start))

  base = peak(compile_update(alone, model, make_batch(examples // K))[0])
  copy = memory.nbytes(nnx.state(model, nnx.Param))
  print(f'\n{title}: {optax.tree.size(model):,} weights, {examples} examples')
  print(tables.grid([
      ['', 'examples/s', 'speed ratio', 'peak', 'copies over one micro-batch'],
      *([name, f'{np.median(rates[name]):,.1f}',
         pairs.ratio(rates[name], rates['optax.microbatch']),
         tables.mib(peak(program)),
         f'{(peak(program) - base) / copy:.2f}']
        for name, program in programs.items())]))


def adapters() -> None:
  rows: list[list[object]] = [['trained', 'weights', 'peak']]
  for name, rank, wrt in (
      ('everything', 4, nnx.Param), ('LoRA, rank 16', 16, nnx.LoRAParam),
      ('LoRA, rank 4', 4, nnx.LoRAParam)):
    program, (weights, _, _) = compile_update(
        functools.partial(ours, wrt=wrt), create(rank), make_batch(EXAMPLES),
        wrt)
    size = sum(x.nbytes for x in jax.tree.leaves(weights))
    rows.append([name, tables.mib(size), tables.mib(peak(program))])
  print(f'\n{tables.grid(rows)}')


def main() -> None:
  print(f'{pairs.machine()}\nDonated AdamW updates; {LENGTH} tokens per '
        f'example; k = {K}; {ROUNDS} rounds')
  compare('2 layers', create(), EXAMPLES)
  compare(f'{DEPTH} stacked layers', create(depth=DEPTH, stacked=True), K)
  compare('6 layers in bfloat16', create(depth=6, dtype=jnp.bfloat16), K)
  adapters()


if __name__ == '__main__':
  main()
