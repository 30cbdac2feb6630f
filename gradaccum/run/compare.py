"""`--mode=compare`: the strategies side by side, in two sweeps over k."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
import contextlib
import dataclasses
import os
import pathlib
import statistics
import time
from typing import Any

from flax import nnx
import jax
from ml_collections import ConfigDict
import numpy as np

from gradaccum.errors import choose
from gradaccum.errors import InputError
from gradaccum.measure import memory
from gradaccum.measure import room
from gradaccum.measure import sizing
from gradaccum.measure.tables import grid
from gradaccum.measure.tables import mib
from gradaccum.measure.tables import PARTS
from gradaccum.measure.tables import prose
from gradaccum.mnist import data
from gradaccum.run import budget
from gradaccum.run import logs
from gradaccum.run import snapshot as _snapshot
from gradaccum.run import validation
from gradaccum.run import workdir as _workdir

SWEEPS = {
    'batch': 'The batch fixed, k rising',
    'micro_batch': 'The micro-batch fixed, k rising'}
_ROUNDS = 7
_SECONDS_PER_TURN = 0.05


@dataclasses.dataclass
class _Trial:
  """One strategy at one size. It may stand in both sweeps."""

  update: Callable
  tx: Any
  batch: data.Batch
  k: int
  size: memory.Parts
  fits: bool
  diff: float | None = None
  rates: list[float] = dataclasses.field(default_factory=list)


def sweep(
    config: ConfigDict, workdir: str | os.PathLike[str], train: Any,
    defaults: ConfigDict | None,
) -> list[dict[str, Any]]:
  """Prints the sweeps, writes compare.json and .png; returns the rows.

  `train` is train.py: its `create_model`, `create_optimizer` and `strategies`.
  """
  if jax.process_count() > 1:
    raise InputError("--mode=compare runs on one host. Drop the hosts' flags.")
  k: Any = {**(defaults or {}), **config}.get('accum_steps')
  config = validation.check(config, workdir, defaults)
  config.accum_steps = int(k)  # Even under `none`, which would ignore it.
  config.schedule = 'constant'  # A warm-up would shrink the differences.

  splits = budget.load_data(config)
  model = train.create_model(config, *_workdir.sizes_of(splits))
  tx = sgd = train.create_optimizer(config, 1)[0]
  # Adam and clipping are blind to scale, so they would hide a wrong division.
  if config.optimizer != 'sgd' or config.clip_norm:
    plain = ConfigDict(dict(config, optimizer='sgd', clip_norm=0.0))
    sgd = train.create_optimizer(plain, 1)[0]
  options = train.strategies(tx, 1)
  choose(config, 'accumulation', **options)
  # `none` comes first at each size: it is the others' reference.
  cases = list(_cases(config, sorted(options, key=lambda x: (x != 'none', x))))
  keys = sorted(dict.fromkeys(key for *_, key in cases), key=lambda key: key[1])

  path = pathlib.Path(workdir).expanduser()
  with _workdir.full_disk_explained(path), _workdir.lock(path):
    weights = sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
    logs.say(
        f'Comparing the strategies: {weights:,} parameters, {config.optimizer},'
        f' {jax.device_count()} x {jax.devices()[0].device_kind}.')
    bench = _Bench(model, train.strategies, splits[0], config.memory_limit_mb)
    trials = bench.prepare(keys, tx, sgd)
    bench.time(trials.values())

    rows = []
    for name, k, key in cases:
      trial = trials[key]
      rows.append({
          'sweep': name, 'accumulation': key[0], 'batch_size': key[1],
          'accum_steps': k, **vars(trial.size),
          'fits': trial.fits, 'max_param_diff': trial.diff,
          'examples_per_second':
              statistics.median(trial.rates) if trial.fits else None})
    _workdir.move_aside(path, ('compare.json', 'compare.png'))
    logs.write_json(path / 'compare.json', rows)
    from gradaccum.run import plots  # Matplotlib is slow to import.

    plots.sweeps(rows).savefig(path / 'compare.png')
  stateful = bool(nnx.state(model, nnx.Not(nnx.Param)))
  logs.say(f'{sweeps(rows, stateful)}\nThe files are in {path}')
  return rows


def _cases(
    config: ConfigDict, names: Sequence[str]
) -> Iterator[tuple[str, int, tuple]]:
  """Yields the sweep, k, and the trial's strategy, batch size and own k."""
  size = config.batch_size
  own, small, large = (
      validation.nearest_k(size, k) for k in (config.accum_steps, 4, 16))
  points = [('batch', size, k) for k in sorted(
      {1, own, large if own <= small else small})]
  points += [('micro_batch', size // own * k, k) for k in sorted(
      {1, 2, own, 8 if own <= 4 else own})]
  for sweep, rows, k in points:
    for name in names:
      if name != 'none':
        yield sweep, k, (name, rows, k)
      elif k == 1 or sweep == 'micro_batch':
        yield sweep, k, (name, rows, 1)


class _Bench:
  """Runs each trial from the same first weights."""

  def __init__(
      self, model: nnx.Module, strategies: Callable, examples: data.Split,
      limit_mb: float,
  ) -> None:
    self._model, self._strategies = model, strategies
    self._examples, self._room = examples, room.available(limit_mb)

  def prepare(
      self, keys: list[tuple], tx: Any, sgd: Any
  ) -> dict[tuple, _Trial]:
    """Sizes and compiles each trial, and compares its weights with `none`'s."""
    trials, references = {}, {}
    with contextlib.closing(logs.Progress('row', len(keys))) as progress:
      for name, rows, k in keys:
        trial = trials[name, rows, k] = self._trial(name, rows, k, tx)
        if trial.fits:
          with _unless_out_of_memory(trial):
            update, checked = (trial.update, trial.tx) if sgd is tx else (
                self._strategies(sgd, k)[name])
            model, optimizer = self._fresh(checked)
            update(model, optimizer, trial.batch, k, budget.unobserved)
            weights = jax.device_get(nnx.state(model, nnx.Param))
            if name == 'none':
              references = {rows: weights}
            if rows in references:
              trial.diff = _largest_difference(weights, references[rows])
        progress.show(len(trials), 'compiling')
    return trials

  def time(self, trials: Iterable[_Trial]) -> None:
    """Times them in turns, so that a noisy machine slows all of them alike."""
    with contextlib.closing(logs.Progress('round', _ROUNDS)) as progress:
      for i in range(_ROUNDS):
        for trial in trials:
          if trial.fits:
            with _unless_out_of_memory(trial):
              trial.rates.append(_rate(trial, *self._fresh(trial.tx)))
        progress.show(i + 1, 'timing')

  def _trial(self, name: str, rows: int, k: int, tx: Any) -> _Trial:
    chosen = np.arange(rows) % len(self._examples)
    split = data.Split(
        self._examples.images[chosen], self._examples.labels[chosen])
    batch = next(data.batches(split, rows))

    update, tx = self._strategies(tx, k)[name]
    optimizer = sizing.abstract_optimizer(self._model, tx)
    size = budget.size(update, self._model, optimizer, batch, k)
    return _Trial(update, tx, batch, k, size, (size.peak or 0) <= self._room)

  def _fresh(self, tx: Any) -> tuple[nnx.Module, nnx.Optimizer]:
    graphdef, state = nnx.split(
        (self._model, nnx.Optimizer(self._model, tx, wrt=nnx.Param)))
    copy = jax.block_until_ready(_snapshot.replicate(state))
    return nnx.merge(graphdef, copy)


def _rate(trial: _Trial, model: nnx.Module, optimizer: nnx.Optimizer) -> float:
  examples, start = 0, time.perf_counter()
  while (seconds := time.perf_counter() - start) < _SECONDS_PER_TURN:
    trial.update(model, optimizer, trial.batch, trial.k, budget.unobserved)
    jax.block_until_ready(model)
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


def sweeps(rows: Sequence[Mapping[str, Any]], stateful: bool = False) -> str:
  """Shows the rows of compare.json, and what follows from them."""
  text = []
  columns = [part for part in PARTS if part != 'model_state']
  for sweep, title in SWEEPS.items():
    cells: list[list[object]] = [[
        'strategy', 'batch', 'k', 'params', 'optimizer', 'accum', 'data',
        'temp', 'peak', 'examples/s', 'weight diff']]
    for row in rows:
      if row['sweep'] == sweep:
        diff, rate = row['max_param_diff'], row['examples_per_second']
        cells.append([
            row['accumulation'], row['batch_size'], row['accum_steps'],
            *(mib(row[part], '') for part in [*columns, 'peak']),
            f'{rate:,.0f}' if row['fits'] else "won't fit",
            'unavailable' if diff is None else f'{diff:.1e}'])
    text += ['', f"{title} (MiB by XLA's estimate)", grid(cells)]
  text += ['', prose(
      '"weight diff" is the largest difference from `none`, which takes the '
      'whole batch at once, after one SGD update.')]
  if max(row['max_param_diff'] or 0 for row in rows) > 1e-5:
    text.append(prose(
        'Those differences are more than rounding. ' + (
            'BatchNorm takes its statistics from each micro-batch, and stock '
            'dropout draws its masks for each, so with either the result '
            'depends on k. GroupNorm and LayerNorm do not.' if stateful else
            "A mistake in a step can do that, or a loss that is no sum over "
            "examples, or an accelerator's coarse matrix products.")))
  text += budget.describe_device_peaks()
  return '\n'.join([*text, '', prose(_verdict(rows))])


def _verdict(rows: Sequence[Mapping[str, Any]]) -> str:
  whole, *others = [row for row in rows if row['sweep'] == 'batch']
  split = [row for row in others if row['accum_steps'] > 1 and row['peak']]
  if not (split and whole['peak']):
    return 'No verdict: it takes compiled sizes, and a batch that can be split.'
  best = min(split, key=lambda row: (row['peak'], row['accum_steps']))
  saves = best['peak'] < whole['peak']
  text = (
      f'Accumulation {"saves" if saves else "costs"} memory here: at best '
      f'{mib(best["peak"])} ({best["accumulation"]}, k = {best["accum_steps"]})'
      f' against {mib(whole["peak"])} for the whole batch')
  text += '.' if saves else (
      ', as the accumulator outweighs the activations that it spares.')
  if best['fits'] and whole['fits']:
    speed = best['examples_per_second'] / whole['examples_per_second']
    text += f' That row runs at {speed:.2f} times the speed of the whole batch'
    text += '.' if jax.default_backend() != 'cpu' else (
        ' on this CPU; expect no speed-up from it on an accelerator.')
  return text
