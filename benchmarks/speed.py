"""Times the strategies against a PyTorch loop, in turns: batch 128, k = 4.

python -m benchmarks.speed [--rounds=N]
"""

import argparse
from collections.abc import Callable
import contextlib
import importlib.util
import io
import pathlib
import queue
import random
import sys
import tempfile
import threading
import time
from typing import Any
from unittest import mock

from flax import nnx
import jax
import numpy as np
import optax

from benchmarks import pairs
from benchmarks import pytorch_loop
from benchmarks.pytorch_loop import BATCH
from benchmarks.pytorch_loop import K
from configs import default
from gradaccum.measure import tables
import input_pipeline
import models
from support import checkpoints
import train

EXAMPLES = default.get_config().trace_every * BATCH  # A turn holds one trace.
FLOP_PER_EXAMPLE = 27.4e6
STRATEGIES = 'none', 'loop', 'multisteps', 'scan'
Turn = Callable[[], float]  # Works for a while; returns examples per second.


class Trainer(threading.Thread):
  """A real `train_and_evaluate`, which pauses where it would test."""

  def __init__(self, path: pathlib.Path, epochs: int, **overrides: Any) -> None:
    super().__init__(daemon=True)
    self.path, self.config = path, default.get_config()
    self.config.update(num_epochs=epochs, learning_rate=0.01, **overrides)
    self.go: queue.Queue = queue.Queue()
    self.paused: queue.Queue = queue.Queue()

  def run(self) -> None:
    try:
      train.train_and_evaluate(self.config, str(self.path))
    finally:
      self.paused.put(None)

  def turn(self) -> None:
    self.go.put(None) if self.ident else self.start()
    self.paused.get()


def pause(*_: object) -> dict[str, float]:
  """Stands in for `evaluate`, whose time no contender counts."""
  trainer: Any = threading.current_thread()
  trainer.paused.put(None)
  trainer.go.get()
  return {'loss': 0.0, 'accuracy': 0.0}


def timed(work: Callable[[], object], examples: float) -> Turn:
  def turn() -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return examples / (time.perf_counter() - start)

  return turn


def stock(split: input_pipeline.Split, name: str) -> Turn:
  """One update with the convolution and pooling that accelerators get."""
  model, tx = models.CNN(nnx.Rngs(0)), optax.sgd(0.01, 0.9)
  optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
  batches = input_pipeline.cut(next(input_pipeline.batches(split, BATCH)), K)
  model.norm1.kind = 'stock'  # Or the usual CNN's compiled call would be used.
  update = train.switch(name, tx, K).update
  with mock.patch.object(jax, 'default_backend', lambda: 'gpu'):
    update(model, optimizer, batches)
  return timed(lambda: update(model, optimizer, batches), BATCH)


def race(folder: pathlib.Path, rounds: int) -> dict[str, np.ndarray]:
  """Returns each contender's examples per second, in each round."""
  sample = input_pipeline.load('sample')[0]
  x, y = sample.images[:EXAMPLES], sample.labels[:EXAMPLES]
  dataset = str(folder / 'data.npz')
  np.savez(dataset, x_train=x, y_train=y, x_test=x[:1], y_test=y[:1])
  variants: dict[str, dict[str, Any]] = {
    **{name: {'accumulation': name} for name in STRATEGIES},
    'scan, all traced': {'trace_every': 1},
  }
  turns = {
    name: timed(
      Trainer(folder / name, rounds + 3, dataset=dataset, **overrides).turn,
      EXAMPLES,
    )
    for name, overrides in variants.items()
  }
  for name in 'loop', 'scan':
    turns[f'{name}, stock convolution'] = stock(sample, name)
  if importlib.util.find_spec('torch'):
    turns['PyTorch loop'] = timed(pytorch_loop.create(x, y), EXAMPLES)
  a, square = jax.numpy.ones((2048, 2048)), jax.jit(lambda a: a @ a)
  turns['matmul ceiling'] = timed(
    lambda: square(a), 2 * 2048**3 / FLOP_PER_EXAMPLE
  )

  rates: dict[str, list[float]] = {name: [] for name in turns}
  for i in range(rounds + 1):  # The first round compiles.
    print(f'round {i} of {rounds}', file=sys.stderr)
    for name in random.Random(i).sample(list(turns), len(turns)):
      rates[name].append(turns[name]())
  return {name: np.array(x[1:]) for name, x in rates.items()}


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--rounds', type=int, default=15)
  rounds = parser.parse_args().rounds
  with (
    tempfile.TemporaryDirectory() as folder,
    mock.patch.object(train, 'evaluate', pause),
    mock.patch.object(checkpoints, 'save'),
    contextlib.redirect_stdout(io.StringIO()),
  ):
    rates = race(pathlib.Path(folder), rounds)

  def ratio(name: str, base: str) -> str:
    return pairs.ratio(rates[name], rates[base])

  bases = ['PyTorch loop', 'matmul ceiling']
  if 'PyTorch loop' not in rates:
    print(f'No {bases.pop(0)}: pip install -r benchmarks/requirements.txt')
  print(f'{pairs.machine()}\nMedians (quartiles) of {rounds} paired ratios')
  print(
    tables.grid(
      [
        ['', 'examples/s', *(f'/ {base}' for base in bases)],
        *(
          [
            name,
            f'{np.median(rates[name]):,.0f}',
            *(ratio(name, base) for base in bases),
          ]
          for name in rates
        ),
      ]
    )
  )
  print('scan / multisteps:', ratio('scan', 'multisteps'))


if __name__ == '__main__':
  main()
