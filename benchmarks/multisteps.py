"""`gradaccum.MultiSteps` against Optax's: the figures of docs/optax.md.

  python -m benchmarks.multisteps [--only=memory|speed] [--all]

With `--all`, it sizes eight optimizers on two models, for two GPUs.
"""

import argparse
import itertools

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

K, EXAMPLES, ROUNDS = 8, 32, 12  # A micro-batch has 32 images, or 32 tokens.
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
IMAGES, TEXT = steps.images(EXAMPLES), steps.text(1, EXAMPLES)
JOBS = {
  'MLP': (models.MLP(nnx.Rngs(0)), IMAGES),
  'CNN': (models.CNN(nnx.Rngs(0)), IMAGES),
  'transformer': (gpt2.small(512, 8, 4), TEXT),
  'in bfloat16': (gpt2.small(512, 8, 4, dtype=jnp.bfloat16), TEXT),
}


def sizes(everything: bool) -> None:
  devices = steps.devices('t4', 'h100') if everything else steps.devices('h100')
  chosen = (
    itertools.product(['MLP', 'transformer'], OPTIMIZERS)
    if everything
    else [
      ('MLP', 'AdamW'),
      ('MLP', 'LAMB'),
      ('CNN', 'AdamW'),
      ('transformer', 'AdamW'),
      ('transformer', 'Lion'),
      ('in bfloat16', 'AdamW'),
    ]
  )
  print('\nPeaks of a donated step, in copies of the weights:')
  print(
    tables.grid(
      [
        ['', '', *(f'{x}: {name}' for x in devices for name in WRAPPERS)],
        *(
          [
            job,
            tx,
            *(
              f'{steps.copies(x, *JOBS[job], wrap(OPTIMIZERS[tx], K)):.2f}'
              for x in devices
              for wrap in WRAPPERS.values()
            ),
          ]
          for job, tx in chosen
        ),
      ]
    )
  )


def speeds(job: str) -> list[str]:
  model, batch = JOBS[job]
  rates = steps.race(
    {
      name: steps.build(model, wrap(ADAMW, K))
      for name, wrap in WRAPPERS.items()
    },
    batch,
    ROUNDS,
    calls=K,
  )
  return [
    job,
    *(f'{np.median(x):.1f}' for x in rates.values()),
    pairs.ratio(rates['ours'], rates['Optax']),
  ]


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--only', choices=['memory', 'speed'])
  parser.add_argument('--all', action='store_true')
  options = parser.parse_args()

  print(f'{pairs.machine()}\nk = {K}; {EXAMPLES} images or tokens at once')
  if options.only != 'speed':
    sizes(options.all)
  if options.only != 'memory':
    print(f'\nDonated AdamW micro-steps per second, in {ROUNDS} rounds:')
    print(
      tables.grid(
        [['', *WRAPPERS, 'ratio'], speeds('CNN'), speeds('transformer')]
      )
    )


if __name__ == '__main__':
  main()
