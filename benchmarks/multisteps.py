"""`gradaccum.MultiSteps` against Optax's: the figures of docs/optax.md.

  python -m benchmarks.multisteps [--only=memory|speed] [--all]

With `--all`, it sizes eight optimizers on two models, for two GPUs.
"""

import argparse
import functools
import itertools
from typing import NamedTuple

from flax import nnx
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import gpt2
from benchmarks import pairs
from benchmarks import steps
from benchmarks.steps import ADAMW
import gradaccum
from gradaccum.measure import tables
import models

K = 8
MICRO_BATCH_SIZE = 32  # In images, or in tokens.
ROUNDS = 12

WRAPPERS = {'Optax': optax.MultiSteps, 'ours': gradaccum.MultiSteps}
OPTIMIZERS = {
  'AdamW': ADAMW,
  'clipping': optax.chain(optax.clip_by_global_norm(1), ADAMW),
  'momentum': optax.sgd(0.1, 0.9),
  'Lion': optax.lion(1e-4),
  'LAMB': optax.lamb(1e-3),
  'Muon': optax.contrib.muon(1e-3),
  'Adafactor': optax.adafactor(1e-3),
  'apply_if_finite': optax.apply_if_finite(ADAMW, 10),
}


class Job(NamedTuple):
  model: nnx.Module
  micro_batch: steps.Batch


IMAGES = steps.images(MICRO_BATCH_SIZE)
TEXT = steps.text(rows=1, length=MICRO_BATCH_SIZE)
transformer = functools.partial(gpt2.small, width=512, heads=8, depth=4)
JOBS = {
  'MLP': Job(models.MLP(nnx.Rngs(0)), IMAGES),
  'CNN': Job(models.CNN(nnx.Rngs(0)), IMAGES),
  'transformer': Job(transformer(), TEXT),
  'in bfloat16': Job(transformer(dtype=jnp.bfloat16), TEXT),
}

# Each case names a job and an optimizer.
DOCUMENTED_CASES = [
  ('MLP', 'AdamW'),
  ('MLP', 'LAMB'),
  ('CNN', 'AdamW'),
  ('transformer', 'AdamW'),
  ('transformer', 'Lion'),
  ('in bfloat16', 'AdamW'),
]
ALL_CASES = list(itertools.product(['MLP', 'transformer'], OPTIMIZERS))


def print_peaks(cases: list[tuple[str, str]], devices: list[str]) -> None:
  columns = list(itertools.product(devices, WRAPPERS))
  headings = [f'{device}: {wrapper}' for device, wrapper in columns]
  table = [['', '', *headings]]
  for job, optimizer in cases:
    model, micro_batch = JOBS[job]
    row = [job, optimizer]
    for device, wrapper in columns:
      tx = WRAPPERS[wrapper](OPTIMIZERS[optimizer], K)
      row.append(f'{steps.copies(device, model, micro_batch, tx):.2f}')
    table.append(row)

  print('\nPeaks of a donated step, in copies of the weights:')
  print(tables.grid(table))


def print_speeds() -> None:
  table = [['', 'Optax', 'ours', 'ratio']]
  for job in 'CNN', 'transformer':
    model, micro_batch = JOBS[job]
    trainers = {
      name: steps.build(model, wrap(ADAMW, K))
      for name, wrap in WRAPPERS.items()
    }
    rates = steps.race(trainers, micro_batch, ROUNDS, calls=K)
    theirs = f'{np.median(rates["Optax"]):.1f}'
    ours = f'{np.median(rates["ours"]):.1f}'
    ratio = pairs.ratio(rates['ours'], rates['Optax'])
    table.append([job, theirs, ours, ratio])

  print(f'\nDonated AdamW micro-steps per second, in {ROUNDS} rounds:')
  print(tables.grid(table))


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--only', choices=['memory', 'speed'])
  parser.add_argument('--all', action='store_true')
  options = parser.parse_args()

  print(pairs.machine())
  print(f'k = {K}; {MICRO_BATCH_SIZE} images or tokens at once')
  if options.only != 'speed':
    if options.all:
      print_peaks(ALL_CASES, steps.devices('t4', 'h100'))
    else:
      print_peaks(DOCUMENTED_CASES, steps.devices('h100'))
  if options.only != 'memory':
    print_speeds()


if __name__ == '__main__':
  main()
