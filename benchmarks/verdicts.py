"""Counts the verdicts of the checks on right and broken loops.

  python -m benchmarks.verdicts

Each seed draws the weights of a one-block transformer, and 54 sentences of 1 to
8 tokens. Micro-batches have 4 sentences, and k is 4. In bfloat16, the forward
and backward passes are in bfloat16, and the weights and optimizer in float32.
"""

import collections
from collections.abc import Callable
import functools
from typing import Any

import jax
from jax import flatten_util
import jax.numpy as jnp
import numpy as np
import optax

import gradaccum

SEEDS = range(7000, 7060)
MICRO_BATCH_SIZE, K, SENTENCES, TOKENS = 4, 4, 54, 8
WORDS, WIDTH = 24, 16
LAYERS = {
  'query': (WIDTH, WIDTH),
  'key': (WIDTH, WIDTH),
  'value': (WIDTH, WIDTH),
  'up': (WIDTH, 2 * WIDTH),
  'down': (2 * WIDTH, WIDTH),
  'head': (WIDTH, WORDS),
}
OPTIMIZERS = {
  'SGD': optax.sgd(0.1),
  'AdamW': optax.adamw(1e-3),
  'Muon': optax.contrib.muon(1e-2),
}
RIGHT = ['right', 'value_and_grad']
BROKEN = ['mean of means', 'never divided', 'last only', 'remainder dropped']


def draw(seed: int) -> tuple[dict, dict]:
  """Returns first weights, and data."""
  rng = np.random.default_rng(seed)
  weights = {'embedding': rng.normal(size=(WORDS, WIDTH))}
  for name, shape in LAYERS.items():
    weights[name] = rng.normal(size=shape) / shape[0] ** 0.5
    weights[f'{name} bias'] = np.zeros(shape[1])
  lengths = rng.integers(1, TOKENS + 1, (SENTENCES, 1))
  data = {
    'tokens': rng.integers(WORDS, size=(SENTENCES, TOKENS + 1)),
    'mask': np.arange(TOKENS) < lengths,
  }
  return jax.tree.map(jnp.float32, weights), data


def loss_fn(weights: dict, batch: dict, dtype: str) -> tuple:
  """Returns the summed loss, the count of tokens, and no aux."""
  w = optax.tree.cast(weights, dtype)

  def dense(name: str, x: jax.Array) -> jax.Array:
    return x @ w[name] + w[f'{name} bias'][None, None]

  x = w['embedding'][batch['tokens'][:, :-1]]
  query, key, value = (dense(name, x) for name in ('query', 'key', 'value'))
  scores = query @ key.mT / WIDTH**0.5
  x += jax.nn.softmax(scores, where=np.tri(TOKENS, dtype=bool)[None]) @ value
  x += dense('down', jax.nn.relu(dense('up', jax.nn.standardize(x))))
  logits = dense('head', jax.nn.standardize(x)).astype('float32')
  losses = optax.softmax_cross_entropy_with_integer_labels(
    logits, batch['tokens'][:, 1:]
  )
  return losses.sum(where=batch['mask']), batch['mask'].sum(), ()


@functools.partial(jax.jit, static_argnames='dtype')
def flat_gradient(
  weights: dict, batch: dict, divisor: float, dtype: str
) -> jax.Array:
  grads = jax.grad(lambda w: loss_fn(w, batch, dtype)[0] / divisor)(weights)
  return flatten_util.ravel_pytree(grads)[0]


@jax.jit
def shaped_like(weights: dict, flat: jax.Array) -> dict:
  return flatten_util.ravel_pytree(weights)[1](flat)


@functools.partial(jax.jit, static_argnames=('k', 'dtype'))
def scanned(weights: dict, superbatch: dict, k: int, dtype: str) -> dict:
  loss = functools.partial(loss_fn, dtype=dtype)
  return gradaccum.value_and_grad(loss, k)(weights, superbatch)[1]


@functools.partial(jax.jit, static_argnames='optimizer')
def apply(weights: dict, state: Any, grads: dict, optimizer: str) -> tuple:
  tx = OPTIMIZERS[optimizer]
  state = tx.init(weights) if state is None else state
  updates, state = tx.update(grads, state, weights)
  return optax.apply_updates(weights, updates), state


def batches(data: dict, size: int) -> list[dict]:
  return [
    {name: x[i : i + size] for name, x in data.items()}
    for i in range(0, len(data['mask']), size)
  ]


def gradient(
  loop: str, dtype: str, weights: dict, superbatch: dict, size: int, k: int
) -> dict:
  """Accumulates over micro-batches of `size`, with the loop's mistake."""
  if loop == 'value_and_grad':  # A short superbatch is padded.
    padding = (0, size * k - len(superbatch['mask'])), (0, 0)
    padded = {name: np.pad(x, padding) for name, x in superbatch.items()}
    return scanned(weights, padded, k, dtype)

  pieces = batches(superbatch, size)
  counts = np.array([x['mask'].sum() for x in pieces], 'float32')
  means = np.array(
    [
      flat_gradient(weights, x, count, dtype)
      for x, count in zip(pieces, counts, strict=True)
    ]
  )
  shares = {
    'mean of means': np.ones_like(counts) / len(counts),
    'never divided': np.ones_like(counts),
    'last only': np.eye(len(counts), dtype='float32')[-1] / len(counts),
  }
  return shaped_like(weights, shares.get(loop, counts / counts.sum()) @ means)


def check(loop: str, dtype: str, seed: int) -> Any:
  weights, data = draw(seed)

  def run(superbatch: dict, k: int) -> dict:
    size = len(superbatch['mask']) // k
    return gradient(loop, dtype, weights, superbatch, size, k)

  return gradaccum.check(run, batches(data, MICRO_BATCH_SIZE * K)[0], K)


def check_training(optimizer: str, loop: str, dtype: str, seed: int) -> Any:
  first, data = draw(seed)

  def train(data: dict, size: int, k: int) -> dict:
    weights, state = first, None
    for superbatch in batches(data, size * k):
      is_short = len(superbatch['mask']) <= size * (k - 1)
      if not (is_short and loop == 'remainder dropped'):
        grads = gradient(loop, dtype, weights, superbatch, size, k)
        weights, state = apply(weights, state, grads, optimizer)
    return weights

  return gradaccum.check_training(train, data, MICRO_BATCH_SIZE, K)


def tally(judge: Callable, loop: str, dtype: str) -> str:
  words = collections.Counter(
    judge(loop, dtype, seed).text.split(':')[0] for seed in SEEDS
  )
  return '/'.join(str(words[x]) for x in ('Pass', "Can't tell", 'Fail'))


def main() -> None:
  judges: dict[str, Callable] = {'check': check}
  judges |= {x: functools.partial(check_training, x) for x in OPTIMIZERS}
  print(f"Pass/Can't tell/Fail, of {len(SEEDS)} seeds.")
  print('', *RIGHT, *BROKEN, sep=' | ')
  for name, judge in judges.items():
    loops = RIGHT + (BROKEN[:-1] if judge is check else BROKEN)
    for dtype in 'float32', 'bfloat16':
      cells = (tally(judge, loop, dtype) for loop in loops)
      print(f'{name}, {dtype}', *cells, sep=' | ', flush=True)


if __name__ == '__main__':
  main()
