"""Counts the verdicts of the checks on right and broken loops.

  python -m benchmarks.verdicts

Each seed draws the weights of a one-block transformer, and 54 sentences of 1 to
8 tokens. Micro-batches have 4 sentences, and k is 4. In bfloat16, the forward
and backward passes are in bfloat16, and the weights and optimizer in float32.
"""

import collections
from collections.abc import Callable
import functools
from typing import NamedTuple

import jax
from jax import flatten_util
import jax.numpy as jnp
import numpy as np
import optax

import gradaccum
from gradaccum.checks.verdict import Verdict

SEEDS = range(7000, 7060)
MICRO_BATCH_SIZE = 4
K = 4
SENTENCES = 54
TOKENS = 8
WORDS = 24
WIDTH = 16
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

Weights = dict[str, jax.Array]
Batch = dict[str, np.ndarray]  # Its 'tokens' and their 'mask'.
Judge = Callable[[str, str, int], Verdict]  # Of a loop, a dtype and a seed.


class Problem(NamedTuple):
  weights: Weights
  data: Batch


def draw(seed: int) -> Problem:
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
  return Problem(jax.tree.map(jnp.float32, weights), data)


def loss_fn(
  weights: Weights, batch: Batch, dtype: str
) -> tuple[jax.Array, np.integer, tuple[()]]:
  """Returns the summed loss, the count of tokens, and no aux."""
  weights = optax.tree.cast(weights, dtype)

  def dense(name: str, x: jax.Array) -> jax.Array:
    return x @ weights[name] + weights[f'{name} bias'][None, None]

  x = weights['embedding'][batch['tokens'][:, :-1]]
  query, key, value = (dense(name, x) for name in ('query', 'key', 'value'))
  scores = query @ key.mT / WIDTH**0.5
  is_earlier = np.tri(TOKENS, dtype=bool)[None]
  x += jax.nn.softmax(scores, where=is_earlier) @ value

  hidden = jax.nn.relu(dense('up', jax.nn.standardize(x)))
  x += dense('down', hidden)

  logits = dense('head', jax.nn.standardize(x)).astype('float32')
  losses = optax.softmax_cross_entropy_with_integer_labels(
    logits, batch['tokens'][:, 1:]
  )
  return losses.sum(where=batch['mask']), batch['mask'].sum(), ()


@functools.partial(jax.jit, static_argnames='dtype')
def flat_gradient(
  weights: Weights, batch: Batch, divisor: float, dtype: str
) -> jax.Array:
  def divided_loss(weights: Weights) -> jax.Array:
    loss, _, _ = loss_fn(weights, batch, dtype)
    return loss / divisor

  flat, _ = flatten_util.ravel_pytree(jax.grad(divided_loss)(weights))
  return flat


@jax.jit
def shaped_like(weights: Weights, flat: jax.Array) -> Weights:
  _, unflatten = flatten_util.ravel_pytree(weights)
  return unflatten(flat)


@functools.partial(jax.jit, static_argnames=('k', 'dtype'))
def scanned(weights: Weights, superbatch: Batch, k: int, dtype: str) -> Weights:
  loss = functools.partial(loss_fn, dtype=dtype)
  _, grads = gradaccum.value_and_grad(loss, k)(weights, superbatch)
  return grads


@functools.partial(jax.jit, static_argnames='optimizer')
def apply(
  weights: Weights, state: optax.OptState | None, grads: Weights, optimizer: str
) -> tuple[Weights, optax.OptState]:
  tx = OPTIMIZERS[optimizer]
  state = tx.init(weights) if state is None else state
  updates, state = tx.update(grads, state, weights)
  return optax.apply_updates(weights, updates), state


def batches(data: Batch, size: int) -> list[Batch]:
  return [
    {name: x[i : i + size] for name, x in data.items()}
    for i in range(0, len(data['mask']), size)
  ]


def gradient(
  loop: str, dtype: str, weights: Weights, superbatch: Batch, size: int, k: int
) -> Weights:
  """Accumulates over micro-batches of `size`, with the loop's mistake."""
  if loop == 'value_and_grad':  # A short superbatch is padded.
    padding = (0, size * k - len(superbatch['mask'])), (0, 0)
    padded = {name: np.pad(x, padding) for name, x in superbatch.items()}
    return scanned(weights, padded, k, dtype)

  micro_batches = batches(superbatch, size)
  counts = np.array([batch['mask'].sum() for batch in micro_batches], 'float32')
  mean_gradients = np.array(
    [
      flat_gradient(weights, batch, count, dtype)
      for batch, count in zip(micro_batches, counts, strict=True)
    ]
  )
  return shaped_like(weights, shares(loop, counts) @ mean_gradients)


def shares(loop: str, counts: np.ndarray) -> np.ndarray:
  """Returns the weight that the loop gives to each micro-batch's mean."""
  if loop == 'mean of means':
    return np.ones_like(counts) / len(counts)
  if loop == 'never divided':
    return np.ones_like(counts)
  if loop == 'last only':
    only_last = np.zeros_like(counts)
    only_last[-1] = 1 / len(counts)
    return only_last
  return counts / counts.sum()


def check(loop: str, dtype: str, seed: int) -> Verdict:
  weights, data = draw(seed)

  def run(superbatch: Batch, k: int) -> Weights:
    size = len(superbatch['mask']) // k
    return gradient(loop, dtype, weights, superbatch, size, k)

  return gradaccum.check(run, batches(data, MICRO_BATCH_SIZE * K)[0], K)


def check_training(optimizer: str, loop: str, dtype: str, seed: int) -> Verdict:
  first_weights, data = draw(seed)

  def train(data: Batch, size: int, k: int) -> Weights:
    weights = first_weights
    state = None
    for superbatch in batches(data, size * k):
      is_short = len(superbatch['mask']) <= size * (k - 1)
      if not (is_short and loop == 'remainder dropped'):
        grads = gradient(loop, dtype, weights, superbatch, size, k)
        weights, state = apply(weights, state, grads, optimizer)
    return weights

  return gradaccum.check_training(train, data, MICRO_BATCH_SIZE, K)


def tally(judge: Judge, loop: str, dtype: str) -> str:
  counts: collections.Counter[str] = collections.Counter()
  for seed in SEEDS:
    word, _, _ = judge(loop, dtype, seed).text.partition(':')
    counts[word] += 1
  return '/'.join(str(counts[word]) for word in ('Pass', "Can't tell", 'Fail'))


def print_rows(name: str, judge: Judge, loops: list[str]) -> None:
  for dtype in 'float32', 'bfloat16':
    cells = [tally(judge, loop, dtype) for loop in loops]
    print(f'{name}, {dtype}', *cells, sep=' | ', flush=True)


def main() -> None:
  print(f"Pass/Can't tell/Fail, of {len(SEEDS)} seeds.")
  loops = RIGHT + BROKEN
  print('', *loops, sep=' | ')
  print_rows('check', check, loops[:-1])  # One update has no remainder.
  for optimizer in OPTIMIZERS:
    print_rows(optimizer, functools.partial(check_training, optimizer), loops)


if __name__ == '__main__':
  main()
