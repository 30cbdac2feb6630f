"""`value_and_grad` against `optax.microbatch`, on small transformers.

python -m benchmarks.transformer [--only=memory|speed]
"""

import argparse
import functools
from typing import Any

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

K, LENGTH, ROUNDS = 8, 64, 12
create = functools.partial(gpt2.small, 192, 4, rank=4)


def microbatch(model: Any, batch: tuple) -> Any:
  graphdef, weights = nnx.graphdef(model), nnx.state(model)

  def summed_loss(weights: Any, batch: tuple) -> Any:
    return steps.loss_fn(nnx.merge(graphdef, weights, copy=True), batch)[0]

  gradient = optax.microbatch(jax.grad(summed_loss), 1, len(batch[0]) // K)
  return optax.tree.scale(1 / batch[2].sum(), gradient(weights, batch))


GRADIENTS = {
  'optax.microbatch': microbatch,
  'value_and_grad': steps.scan(K),
  'in_place=True': steps.scan(K, in_place=True),
}


def peaks(model: Any, rows: int, *how: Any, **options: Any) -> list[str]:
  batch = steps.text(rows, LENGTH)
  return [
    f'{steps.peak(x, model, batch, ADAMW, *how, **options):.1f}'
    for x in steps.devices('h100')
  ]


def sizes(model: Any, rows: int) -> None:
  print(
    tables.grid(
      [
        ['peak in MiB', *steps.devices('h100')],
        ['one micro-batch alone', *peaks(model, rows // K)],
        *([name, *peaks(model, rows, x)] for name, x in GRADIENTS.items()),
      ]
    )
  )


def speeds(model: Any, rows: int) -> None:
  rates = steps.race(
    {name: steps.build(model, ADAMW, x) for name, x in GRADIENTS.items()},
    steps.text(rows, LENGTH),
    ROUNDS,
  )
  print(
    tables.grid(
      [
        ['', 'examples/s', 'speed ratio'],
        *(
          [
            name,
            f'{rows * np.median(x):,.1f}',
            pairs.ratio(x, rates['optax.microbatch']),
          ]
          for name, x in rates.items()
        ),
      ]
    )
  )


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--only', choices=['memory', 'speed'])
  only = parser.parse_args().only

  print(
    f'{pairs.machine()}\nDonated AdamW updates; {LENGTH} tokens per '
    f'example; k = {K}; {ROUNDS} rounds'
  )
  for title, model, rows in (
    ('2 layers', create(2), 32),
    ('12 stacked layers', create(12, stacked=True), K),
    ('6 layers in bfloat16', create(6, dtype=jnp.bfloat16), K),
  ):
    print(f'\n{title}: {optax.tree.size(model):,} weights, {rows} examples')
    if only != 'speed':
      sizes(model, rows)
    if only != 'memory':
      speeds(model, rows)


if __name__ == '__main__':
  main()
