"""`value_and_grad` against `optax.microbatch`, on small transformers.

python -m benchmarks.transformer [--only=memory|speed]
"""

import argparse
import functools
from typing import NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import gpt2
from benchmarks import pairs
from benchmarks import steps
from benchmarks.steps import ADAMW
from gradaccum.measure import tables

K = 8
LENGTH = 64  # Tokens in an example.
ROUNDS = 12


class Job(NamedTuple):
  model: nnx.Module
  batch_size: int


def microbatch(model: nnx.Module, batch: steps.Batch) -> nnx.State:
  """The gradient of the mean loss, from `optax.microbatch`."""
  graphdef = nnx.graphdef(model)

  def summed_loss(weights: nnx.State, batch: steps.Batch) -> jax.Array:
    model = nnx.merge(graphdef, weights, copy=True)
    loss, _, _ = steps.loss_fn(model, batch)
    return loss

  summed_gradient = optax.microbatch(
    jax.grad(summed_loss), argnums=1, microbatch_size=len(batch.inputs) // K
  )
  scale = 1 / batch.mask.sum()
  return optax.tree.scale(scale, summed_gradient(nnx.state(model), batch))


GRADIENTS: dict[str, steps.Gradient] = {
  'optax.microbatch': microbatch,
  'value_and_grad': steps.scan(K),
  'in_place=True': steps.scan(K, in_place=True),
}


def print_peaks(job: Job) -> None:
  devices = steps.devices('h100')

  def peaks(batch_size: int, gradient: steps.Gradient) -> list[str]:
    batch = steps.text(batch_size, LENGTH)
    return [
      f'{steps.peak(device, job.model, batch, ADAMW, gradient):.1f}'
      for device in devices
    ]

  table = [
    ['peak in MiB', *devices],
    ['one micro-batch alone', *peaks(job.batch_size // K, steps.whole)],
  ]
  for name, gradient in GRADIENTS.items():
    table.append([name, *peaks(job.batch_size, gradient)])
  print(tables.grid(table))


def print_speeds(job: Job) -> None:
  trainers = {
    name: steps.build(job.model, ADAMW, gradient)
    for name, gradient in GRADIENTS.items()
  }
  rates = steps.race(trainers, steps.text(job.batch_size, LENGTH), ROUNDS)

  table = [['', 'examples/s', 'speed ratio']]
  for name in trainers:
    examples_per_second = job.batch_size * np.median(rates[name])
    ratio = pairs.ratio(rates[name], rates['optax.microbatch'])
    table.append([name, f'{examples_per_second:,.1f}', ratio])
  print(tables.grid(table))


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--only', choices=['memory', 'speed'])
  only = parser.parse_args().only

  create = functools.partial(gpt2.small, width=192, heads=4, rank=4)
  jobs = {
    '2 layers': Job(create(depth=2), batch_size=32),
    '12 stacked layers': Job(create(depth=12, stacked=True), batch_size=K),
    '6 layers in bfloat16': Job(
      create(depth=6, dtype=jnp.bfloat16), batch_size=K
    ),
  }

  print(pairs.machine())
  print(
    f'Donated AdamW updates; {LENGTH} tokens per example; k = {K}; '
    f'{ROUNDS} rounds'
  )
  for title, job in jobs.items():
    num_weights = optax.tree.size(job.model)
    print(f'\n{title}: {num_weights:,} weights, {job.batch_size} examples')
    if only != 'speed':
      print_peaks(job)
    if only != 'memory':
      print_speeds(job)


if __name__ == '__main__':
  main()
