"""`gradaccum.MultiSteps` against Optax's: memory and speed, under AdamW.

  python -m benchmarks.multisteps [--rounds=12]
"""

import argparse
from collections.abc import Callable
import dataclasses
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
from gradaccum.mnist import data
from gradaccum.mnist import models

K, EXAMPLES = 8, 32  # The latter are a micro-batch's images, or its tokens.
WIDTH, DEPTH, WORDS = 512, 4, 1024
ADAMW = optax.adamw(1e-4)


class Block(nnx.Module):

  def __init__(self, **options: Any) -> None:
    self.norm1 = nnx.LayerNorm(WIDTH, **options)
    self.attention = nnx.MultiHeadAttention(
        8, WIDTH, decode=False, keep_rngs=False, **options)
    self.norm2 = nnx.LayerNorm(WIDTH, **options)
    self.up = nnx.Linear(WIDTH, 4 * WIDTH, **options)
    self.down = nnx.Linear(4 * WIDTH, WIDTH, **options)

  def __call__(self, x: jax.Array) -> jax.Array:
    x += self.attention(self.norm1(x), mask=nnx.make_causal_mask(x[..., 0]))
    return x + self.down(nnx.gelu(self.up(self.norm2(x))))


def transformer(dtype: Any = None) -> nnx.Module:
  options: dict[str, Any] = {'dtype': dtype, 'rngs': nnx.Rngs(0)}
  return nnx.Sequential(nnx.Embed(WORDS, WIDTH, **options),
                        *(Block(**options) for _ in range(DEPTH)),
                        nnx.Linear(WIDTH, WORDS, **options))


@dataclasses.dataclass
class Job:
  """A model, one micro-batch for it, and the inner optimizer."""

  model: nnx.Module
  batch: tuple
  inner: optax.GradientTransformation = ADAMW

  def optimizers(self) -> dict[str, Any]:
    return {'alone': self.inner, 'Optax': optax.MultiSteps(self.inner, K),
            'ours': gradaccum.MultiSteps(self.inner, K)}

  def step(self, tx: Any, donate: bool = True) -> tuple[Callable, tuple]:
    """Returns a jitted micro-step, and a state of its own to start from."""
    parts: Any = nnx.split(self.model, nnx.Param, ...)
    graphdef, weights, rest = parts

    def mean_loss(weights: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
      logits = nnx.merge(graphdef, weights, rest, copy=True)(x)
      return optax.softmax_cross_entropy_with_integer_labels(
          logits.astype(jnp.float32), labels).mean()

    def step(state: tuple, batch: tuple) -> tuple:
      weights, opt_state = state
      grads = jax.grad(mean_loss)(weights, *batch)
      change, opt_state = tx.update(grads, opt_state, weights)
      return optax.apply_updates(weights, change), opt_state

    state = jax.tree.map(jnp.array, (weights, tx.init(weights)))
    return jax.jit(step, donate_argnums=0 if donate else ()), state


def peaks(job: Job, donate: bool) -> list[str]:
  """Returns each optimizer's peak, in copies of the weights."""
  copy = memory.nbytes(nnx.state(job.model, nnx.Param))
  sizes = [memory.peak_of(*job.step(tx, donate), job.batch)
           for tx in job.optimizers().values()]
  return [f'{size / copy:.2f}' if size else 'unavailable' for size in sizes]


def speeds(job: Job, rounds: int) -> list[str]:
  """Times whole updates of k micro-steps, in a new order in each round."""
  names = ['Optax', 'ours']
  runs = {name: job.step(job.optimizers()[name]) for name in names}
  rates: dict[str, list[float]] = {name: [] for name in names}
  for i in range(1 + rounds):
    for name in random.Random(i).sample(names, len(names)):
      step, state = runs[name]
      start = time.perf_counter()
      for _ in range(K):
        state = step(state, job.batch)
      runs[name] = step, jax.block_until_ready(state)
      if i:  # The first round compiles.
        rates[name].append(K / (time.perf_counter() - start))
  return [*(f'{np.median(rates[name]):.1f}' for name in names),
          pairs.ratio(rates['ours'], rates['Optax'])]


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--rounds', type=int, default=12)
  rounds = parser.parse_args().rounds

  sample = data.load('sample')[0]
  digits = (jnp.float32(sample.images[:EXAMPLES] / 255),
            jnp.int32(sample.labels[:EXAMPLES]))
  tokens = jax.random.randint(jax.random.key(0), (1, EXAMPLES + 1), 0, WORDS)
  text = tokens[:, :-1], tokens[:, 1:]
  mlp = models.MLP(nnx.Rngs(0))
  clipped = optax.chain(optax.clip_by_global_norm(1), ADAMW)
  jobs = {
      'MLP': Job(mlp, digits),
      'MLP, with clipping': Job(mlp, digits, clipped),
      'CNN': Job(models.CNN(nnx.Rngs(0)), digits),
      'transformer': Job(transformer(), text),
      'transformer, in bfloat16': Job(transformer(jnp.bfloat16), text)}

  print(f'{pairs.machine()}\nAdamW; k = {K}; {EXAMPLES} images or tokens per '
        f'micro-batch; {rounds} rounds\n\nPeaks, in copies of the weights:')
  print(tables.grid([
      ['', 'alone', 'Optax', 'ours', 'not donated: alone', 'Optax', 'ours'],
      *([name, *peaks(job, True), *peaks(job, False)]
        for name, job in jobs.items())]))

  print('\nDonated micro-steps per second:')
  print(tables.grid([
      ['', 'Optax', 'ours', 'ratio'],
      *([name, *speeds(jobs[name], rounds)]
        for name in ('CNN', 'transformer'))]))


if __name__ == '__main__':
  main()
