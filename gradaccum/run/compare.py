"""`--mode=compare`: the strategies side by side, in two sweeps over k."""

from collections.abc import Callable, Iterator
import contextlib
import dataclasses
import os
import pathlib
import statistics
import time
from typing import Any

import jax
from ml_collections import ConfigDict
import numpy as np

from gradaccum import accumulation
from gradaccum import parallel
from gradaccum.errors import InputError
from gradaccum.measure import _room
from gradaccum.measure import memory
from gradaccum.mnist import data
from gradaccum.mnist import models
from gradaccum.run import _blueprint
from gradaccum.run import _disk
from gradaccum.run import _keys
from gradaccum.run import logs
from gradaccum.run import tables
from gradaccum.run import validation
from gradaccum.run.progress import Progress
from gradaccum.run.workdir import lock
from gradaccum.run.workdir import move_aside

_ROUNDS = 7
_SECONDS_PER_TURN = 0.05


@dataclasses.dataclass
class _Trial:
  """One strategy at one size. It may stand in both sweeps."""

  update: memory.Metered
  batch: data.Batch
  size: memory.Footprint
  fits: bool
  diff: float | None = None
  rates: list[float] = dataclasses.field(default_factory=list)


def run(
    config: ConfigDict, workdir: str | os.PathLike[str],
    loss_fn: accumulation.LossFn, create_optimizer: Callable,
    create_model: Callable | None = None, defaults: ConfigDict | None = None,
) -> list[dict[str, Any]]:
  """Prints the sweeps, writes compare.json and .png; returns the rows."""
  if jax.process_count() > 1:
    raise InputError("--mode=compare runs on one host. Drop the hosts' flags.")
  k: Any = {**(defaults or {}), **config}.get('accum_steps')
  config = validation.check(config, workdir, defaults)
  config.accum_steps = int(k)  # Even under `none`, which would ignore it.
  config.schedule = 'constant'  # A warm-up would shrink the differences.
  cases = list(_cases(config))
  train_set, test_set = _blueprint.load_data(config)

  def blueprint(config: ConfigDict) -> _blueprint.Blueprint:
    return _blueprint.Blueprint.for_data(
        create_model or models.create, config, create_optimizer(config, 1)[0],
        train_set, test_set)

  # Adam and clipping are blind to scale, so they would hide a wrong division.
  timed = checked = blueprint(config)
  if config.optimizer != 'sgd' or config.clip_norm:
    checked = blueprint(
        ConfigDict(dict(config, optimizer='sgd', clip_norm=0.0)))
  stateful = bool(timed.shapes.model_state)
  path = pathlib.Path(workdir).expanduser()
  with _disk.explained(path), lock(path):
    weights = sum(x.size for x in jax.tree.leaves(timed.shapes.params))
    logs.say(
        f'Comparing the strategies: {weights:,} parameters, {config.optimizer},'
        f' {jax.device_count()} x {jax.devices()[0].device_kind}.')
    # `none` comes first at each size: it is the others' reference.
    keys = sorted({key for _, _, key in cases},
                  key=lambda key: (key[1], key[0] != 'none', key))
    trials = _measure(keys, train_set, loss_fn, timed, checked)
    rows = []
    for sweep, k, key in cases:
      trial = trials[key]
      rows.append({
          'sweep': sweep, 'accumulation': key[0], 'batch_size': key[1],
          'accum_steps': k, **dataclasses.asdict(trial.size),
          'fits': trial.fits, 'max_param_diff': trial.diff,
          'examples_per_second':
              statistics.median(trial.rates) if trial.fits else None})
    move_aside(path, ('compare.json', 'compare.png'))
    logs.write_json(path / 'compare.json', rows)
    from gradaccum.run import plots  # Matplotlib is slow to import.

    plots.sweeps(rows).savefig(path / 'compare.png')
  logs.say(f'{tables.sweeps(rows, stateful)}\nThe files are in {path}')
  return rows


def _cases(config: ConfigDict) -> Iterator[tuple[str, int, tuple]]:
  """Yields the sweep, k, and the trial's strategy, batch size and own k."""
  size = config.batch_size
  own, small, large = (
      validation.nearest_k(size, k) for k in (config.accum_steps, 4, 16))
  points = [('batch', size, k) for k in sorted(
      {1, own, large if own <= small else small})]
  points += [('micro_batch', size // own * k, k) for k in sorted(
      {1, 2, own, 8 if own <= 4 else own})]
  for sweep, rows, k in points:
    for name in accumulation.STRATEGIES:
      if name != 'none':
        yield sweep, k, (name, rows, k)
      elif k == 1 or sweep == 'micro_batch':
        yield sweep, k, (name, rows, 1)


def _measure(
    keys: list[tuple], train_set: data.Split, loss_fn: accumulation.LossFn,
    timed: _blueprint.Blueprint, checked: _blueprint.Blueprint,
) -> dict[tuple, _Trial]:
  tx, sgd, shapes = timed.tx, checked.tx, timed.shapes
  room = _room.on_device(timed.config.memory_limit_mb)
  first = _on_host(checked)

  trials, references = {}, {}
  with contextlib.closing(Progress('row', len(keys))) as progress:
    for name, rows, k in keys:
      strategy = parallel.spread(accumulation.STRATEGIES[name])
      update = memory.Metered(strategy, loss_fn, tx, k)
      chosen = np.arange(rows) % len(train_set)
      batch = next(data.batches(
          data.Split(train_set.images[chosen], train_set.labels[chosen]), rows))
      size = update.footprint(shapes, batch)
      trial = _Trial(update, batch, size, fits=(size.peak or 0) <= room)
      trials[name, rows, k] = trial
      if trial.fits:
        with _unless_out_of_memory(trial):
          check = update if sgd is tx else strategy(loss_fn, sgd, k)
          params = jax.device_get(
              check(first(), batch)[0].params)
          if name == 'none':
            references = {rows: params}
          if rows in references:
            trial.diff = _largest_difference(params, references[rows])
      progress.show(len(trials), 'compiling')

  first = _on_host(timed)
  # In turns, so that a noisy machine slows all of them alike.
  with contextlib.closing(Progress('round', _ROUNDS)) as progress:
    for i in range(_ROUNDS):
      for trial in trials.values():
        if trial.fits:
          with _unless_out_of_memory(trial):
            trial.rates.append(_rate(trial, first()))
      progress.show(i + 1, 'timing')
  return trials


def _on_host(blueprint: _blueprint.Blueprint) -> Callable[[], Any]:
  """Keeps the first state on the host; the result copies it to the devices."""
  state = jax.device_get(_keys.unwrap(blueprint.first_state()))
  return lambda: _keys.wrap(parallel.replicate(state), blueprint.shapes)


def _rate(trial: _Trial, state: accumulation.State) -> float:
  jax.block_until_ready(state)
  examples, start = 0, time.perf_counter()
  while (seconds := time.perf_counter() - start) < _SECONDS_PER_TURN:
    state = jax.block_until_ready(trial.update(state, trial.batch))[0]
    examples += len(trial.batch['label'])
  return examples / seconds


def _largest_difference(a: Any, b: Any) -> float | None:
  gaps = jax.tree.map(lambda x, y: np.abs(x - y).max(), a, b)
  largest = float(np.max(jax.tree.leaves(gaps)))
  return largest if np.isfinite(largest) else None


@contextlib.contextmanager
def _unless_out_of_memory(trial: _Trial) -> Iterator[None]:
  try:
    yield
  except (jax.errors.JaxRuntimeError, ValueError) as error:
    if not memory.is_out_of_memory(error):
      raise
    trial.fits = False
