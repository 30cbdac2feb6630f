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
from gradaccum.measure.tables import prose
from gradaccum.mnist import data
from gradaccum.mnist import models
from gradaccum.run import budget
from gradaccum.run import console
from gradaccum.run import logs
from gradaccum.run import sizes
from gradaccum.run import snapshot
from gradaccum.run import validation
from gradaccum.run import workdir as workdirs

_SWEEPS = {
    'batch': 'The batch fixed, k rising',
    'micro_batch': 'The micro-batch fixed, k rising'}
_DEPEND_ON_K = {
    nnx.BatchStat: 'BatchNorm takes its statistics from each micro-batch.',
    nnx.RngState: 'Stock dropout draws its masks for each micro-batch.'}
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
    defaults: ConfigDict,
) -> list[dict[str, Any]]:
  """Prints a table, writes compare.json and .png; returns the rows.

  `train` is train.py: its `create_model`, `create_optimizer` and `strategies`.
  """
  if jax.process_count() > 1:
    raise InputError("--mode=compare runs on one host. Drop the hosts' flags.")
  k: Any = {**defaults, **config}['accum_steps']
  config = validation.check(config, workdir, defaults)
  config.accum_steps = int(k)  # Even under `none`, which would ignore it.
  config.schedule = 'constant'  # A warm-up would shrink the differences.

  splits = budget.load_data(config)
  model = train.create_model(config, *workdirs.sizes_of(splits))
  models.use_quick_conv(model)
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
  with workdirs.full_disk_explained(path), workdirs.lock(path):
    weights = sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
    console.say(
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
    workdirs.move_aside(path, ('compare.json', 'compare.png'))
    logs.write_json(path / 'compare.json', rows)
    from gradaccum.run import plots  # Matplotlib is slow to import.

    plots.sweeps(rows, _SWEEPS).savefig(path / 'compare.png')
  own_k = validation.nearest_k(config.batch_size, config.accum_steps)
  console.say(f'{_describe(rows, own_k, model)}\nThe files are in {path}')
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
  for sweep, size, k in points:
    for name in names:
      if name != 'none':
        yield sweep, k, (name, size, k)
      elif k == 1 or sweep == 'micro_batch':
        yield sweep, k, (name, size, 1)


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
    with contextlib.closing(console.Progress('trial', len(keys))) as progress:
      for name, n, k in keys:
        trial = trials[name, n, k] = self._trial(name, n, k, tx)
        if trial.fits:
          with _unless_out_of_memory(trial):
            update, checked = (trial.update, trial.tx) if sgd is tx else (
                self._strategies(sgd, k)[name])
            model, optimizer = self._fresh(checked)
            update(model, optimizer, trial.batch, k, sizes.unobserved)
            weights = jax.device_get(nnx.state(model, nnx.Param))
            if name == 'none':
              references = {n: weights}
            if n in references:
              trial.diff = _largest_difference(weights, references[n])
        progress.show(len(trials), 'compiling')
    return trials

  def time(self, trials: Iterable[_Trial]) -> None:
    """Times them in turns, so that a noisy machine slows all of them alike."""
    with contextlib.closing(console.Progress('round', _ROUNDS)) as progress:
      for i in range(_ROUNDS):
        for trial in trials:
          if trial.fits:
            with _unless_out_of_memory(trial):
              trial.rates.append(_rate(trial, *self._fresh(trial.tx)))
        progress.show(i + 1, 'timing')

  def _trial(self, name: str, n: int, k: int, tx: Any) -> _Trial:
    chosen = np.arange(n) % len(self._examples)
    split = data.Split(
        self._examples.images[chosen], self._examples.labels[chosen])
    batch = next(data.batches(split, n))

    update, tx = self._strategies(tx, k)[name]
    optimizer = sizing.abstract_optimizer(self._model, tx)
    size, _ = sizes.of_update(update, self._model, optimizer, batch, k)
    return _Trial(update, tx, batch, k, size, (size.peak or 0) <= self._room)

  def _fresh(self, tx: Any) -> tuple[nnx.Module, nnx.Optimizer]:
    graphdef, state = nnx.split(
        (self._model, nnx.Optimizer(self._model, tx, wrt=nnx.Param)))
    copy = jax.block_until_ready(snapshot.replicate(state))
    return nnx.merge(graphdef, copy)


def _rate(trial: _Trial, model: nnx.Module, optimizer: nnx.Optimizer) -> float:
  examples, start = 0, time.perf_counter()
  while (seconds := time.perf_counter() - start) < _SECONDS_PER_TURN:
    trial.update(model, optimizer, trial.batch, trial.k, sizes.unobserved)
    jax.block_until_ready(model)
    examples += len(trial.batch['label'])
  return examples / seconds


def _largest_difference(a: Any, b: Any) -> float | None:
  gaps = jax.tree.map(lambda x, y: np.abs(x - y).max(), a, b)
  largest = float(np.max(jax.tree.leaves(gaps)))
  return largest if np.isfinite(largest) else None


@contextlib.contextmanager
def _unless_out_of_memory(trial: _Trial) -> Iterator[None]:
  notes: list[str] = []
  with room.if_it_fits('a trial', notes):
    yield
  if notes:  # They have XLA's own words, as the cause may be another.
    console.say(prose(notes[0]))
    trial.fits = False


def _describe(
    rows: Sequence[Mapping[str, Any]], k: int, model: nnx.Module) -> str:
  """Shows the strategies at the config's k, and at the largest batch."""
  largest = max(row['batch_size'] for row in rows)
  shown = [row for row in rows if (
      row['accum_steps'] == k or row['accumulation'] == 'none'
      if row['sweep'] == 'batch' else
      row['batch_size'] == largest > rows[0]['batch_size'])]

  cells: list[list[object]] = [[
      'strategy', 'batch', 'k', 'accumulator', 'temporaries', 'peak',
      'examples/s', 'weight diff']]
  for row in shown:
    diff, rate = row['max_param_diff'], row['examples_per_second']
    cells.append([
        row['accumulation'], row['batch_size'],
        1 if row['accumulation'] == 'none' else row['accum_steps'],
        *(mib(row[part]) for part in ('accumulator', 'temporaries', 'peak')),
        f'{rate:,.0f}' if row['fits'] else "won't fit",
        'unavailable' if diff is None else f'{diff:.1e}'])

  note = (
      'Memory is the compiler\'s estimate. "weight diff" is the largest '
      'difference from `none`, which takes the whole batch at once, after one '
      'SGD update. compare.png and compare.json have more values of k.')
  if max(row['max_param_diff'] or 0 for row in rows) > 1e-5:
    causes = ' '.join(
        text for kind, text in _DEPEND_ON_K.items() if nnx.state(model, kind))
    note += ' Some differences are more than rounding. ' + (causes or (
        'A mistake in a step can do that, or a loss that is no sum over '
        "examples, or an accelerator's coarse matrix products."))
  return '\n'.join([
      '', grid(cells), prose(note), *console.describe_device_peaks(), '',
      prose(_verdict(rows))])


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
