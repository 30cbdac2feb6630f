"""`--mode=compare`: the strategies' memory, speed and weights, side by side."""

from collections.abc import Callable, Iterator
import copy
import statistics
import time
from typing import NamedTuple

from flax import nnx
import jax
from ml_collections import ConfigDict
import numpy as np
import optax

import input_pipeline
from support import (
  compare_report,
  console,
  files,
  InputError,
  memory,
  settings,
  sizes,
  summary,
  workdirs,
)
from support.compare_report import Row
from support.types import Batch, Folder, Sizes, Switch
import tracing

# The signatures of `train.create_model` and `train.create_optimizer`.
CreateModel = Callable[..., nnx.Module]
CreateOptimizer = Callable[
  [ConfigDict, int], tuple[optax.GradientTransformation, optax.Schedule]
]

_ACCUMULATING = 'loop', 'multisteps', 'scan'
# Values of k to show beside the config's own.
_SMALL_K = 4
_LARGE_K = 16
_ROUNDS = 7
_SECONDS_PER_TURN = 0.05


class Case(NamedTuple):
  """One strategy at one size."""

  accumulation: str
  batch_size: int
  k: int


class Point(NamedTuple):
  """One point of the picture."""

  sweep: str
  k: int  # Its x value. `none` is drawn there too, but it runs with k = 1.
  case: Case


def sweep(
  config: ConfigDict,
  workdir: Folder,
  create_model: CreateModel,
  create_optimizer: CreateOptimizer,
  switch: Switch,
) -> list[Row]:
  """Prints a table, writes compare.json and compare.png; returns the rows."""
  if jax.process_count() > 1:
    raise InputError('--mode=compare runs on one host.')
  config = settings.check(config)
  config.schedule = 'constant'  # A warm-up would shrink the differences.
  train_set, test_set = input_pipeline.load(config.dataset)
  data = input_pipeline.describe(train_set, test_set)
  model = create_model(
    config, image_shape=data.image_shape, num_classes=data.num_classes
  )
  tx, _ = create_optimizer(config, 1)

  # Adam and clipping are blind to scale, so they would hide a wrong division.
  is_plain_sgd = config.optimizer == 'sgd' and not config.clip_norm
  sgd = tx if is_plain_sgd else optax.sgd(config.learning_rate)

  k = _nearest_k(config.batch_size, config.accum_steps)
  points = [
    *_fixed_batch_points(config.batch_size, k),
    *_fixed_micro_batch_points(config.batch_size, k),
  ]

  with workdirs.use(workdir) as path:
    console.say(f'Comparing under {config.optimizer}, on {summary.devices()}.')
    trials: dict[Case, Trial] = {}
    for case in dict.fromkeys(point.case for point in points):  # Each once.
      trials[case] = Trial(
        case, switch, model, tx, train_set, config.memory_limit_mb
      )

    differences, causes = _compare_weights(trials, sgd)
    for _ in range(_ROUNDS):  # In turns, so that noise slows all of them alike.
      for trial in trials.values():
        trial.time_updates()

    rows = [
      _row(point, trials[point.case], differences.get(point.case))
      for point in points
    ]
    workdirs.move_aside(path, ['compare.json', 'compare.png'])
    files.write_json(path / 'compare.json', rows)
    compare_report.draw(rows).savefig(path / 'compare.png')

  console.say(f'\n{compare_report.describe(rows, k, causes)}')
  console.say(f'The files are in {path}')
  return rows


class Trial:
  """Sizes and runs one case, always on a copy of the model."""

  def __init__(
    self,
    case: Case,
    switch: Switch,
    model: nnx.Module,
    tx: optax.GradientTransformation,
    train_set: input_pipeline.Split,
    memory_limit_mb: float,
  ) -> None:
    self._case = case
    self._switch = switch
    self._model = model
    self._tx = tx

    example = input_pipeline.one_example(train_set)
    estimator = sizes.Estimator(switch, model, tx, example, case.batch_size)
    self.sizes: Sizes = estimator.sizes(case.accumulation, case.k)
    peak = self.sizes['peak']
    # Without an estimate, only running it can tell.
    self.fits = peak is None or peak <= memory.allowed_bytes(memory_limit_mb)
    self.examples_per_second: list[float] = []

    superbatch = next(input_pipeline.batches(train_set, case.batch_size))
    self._micro_batches: Batch = input_pipeline.cut(superbatch, case.k)

  def update_once(self, tx: optax.GradientTransformation) -> nnx.Module | None:
    """Returns the model after one update, or None if that doesn't fit."""
    return self._run(tx, seconds=0)

  def time_updates(self) -> None:
    self._run(self._tx, _SECONDS_PER_TURN)

  def _run(
    self, tx: optax.GradientTransformation, seconds: float
  ) -> nnx.Module | None:
    """Makes one update, which may compile, and then times some more."""
    if not self.fits:
      return None
    case = self._case
    strategy = self._switch(case.accumulation, tx, case.k)

    with memory.skip_if_it_runs_out(f'{case.accumulation} at k = {case.k}'):
      model = copy.deepcopy(self._model)
      optimizer = nnx.Optimizer(model, strategy.tx, wrt=nnx.Param)

      def update() -> None:
        records = strategy.update(model, optimizer, self._micro_batches)
        jax.block_until_ready((records, model))

      update()
      examples = 0
      start = time.perf_counter()
      while time.perf_counter() - start < seconds:
        update()
        examples += case.batch_size
      if examples:
        self.examples_per_second.append(
          examples / (time.perf_counter() - start)
        )
      return model

    self.fits = False  # We get here only if the block ran out of memory.
    return None


def _compare_weights(
  trials: dict[Case, Trial], sgd: optax.GradientTransformation
) -> tuple[dict[Case, float], list[str]]:
  """Returns how far each case ends from `none`, and the possible causes."""
  differences = {}
  causes = []
  # By batch size. This relies on `none` being the first case of each size.
  whole_batch_weights = {}
  for case, trial in trials.items():
    model = trial.update_once(sgd)
    if model is None:
      continue

    weights = tracing.flatten(nnx.state(model, nnx.Param))
    if case.accumulation == 'none':
      whole_batch_weights[case.batch_size] = weights
    if case.batch_size in whole_batch_weights:
      errors = np.abs(weights - whole_batch_weights[case.batch_size])
      if np.isfinite(errors).all():
        differences[case] = float(errors.max())
    causes = tracing.possible_causes(model)
  return differences, causes


def _row(point: Point, trial: Trial, difference: float | None) -> Row:
  speed = statistics.median(trial.examples_per_second) if trial.fits else None
  return Row(
    sweep=point.sweep,
    accum_steps=point.k,
    accumulation=point.case.accumulation,
    batch_size=point.case.batch_size,
    max_param_diff=difference,
    **trial.sizes,
    fits=trial.fits,
    examples_per_second=speed,
  )


def _fixed_batch_points(batch_size: int, config_k: int) -> Iterator[Point]:
  """Cuts one batch three ways: k = 1, the config's k, and another k."""
  small_k = _nearest_k(batch_size, _SMALL_K)
  large_k = _nearest_k(batch_size, _LARGE_K)
  other_k = large_k if config_k <= small_k else small_k

  yield Point('batch', 1, Case('none', batch_size, 1))
  for k in sorted({1, config_k, other_k}):
    for accumulation in _ACCUMULATING:
      yield Point('batch', k, Case(accumulation, batch_size, k))


def _fixed_micro_batch_points(
  batch_size: int, config_k: int
) -> Iterator[Point]:
  """Puts more and more of the config's micro-batches into one update."""
  micro_batch_size = batch_size // config_k
  largest_k = 2 * _SMALL_K if config_k <= _SMALL_K else config_k

  for k in sorted({1, 2, config_k, largest_k}):
    size = k * micro_batch_size
    yield Point('micro_batch', k, Case('none', size, 1))
    for accumulation in _ACCUMULATING:
      yield Point('micro_batch', k, Case(accumulation, size, k))


def _nearest_k(batch_size: int, wanted: int) -> int:
  return min(sizes.possible_ks(batch_size), key=lambda k: abs(k - wanted))
