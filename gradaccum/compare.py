"""`--mode=compare`: the example's strategies side by side, in two sweeps."""

from collections.abc import Iterator, Sequence
import copy
import json
import time
from typing import Any

from flax import nnx
import jax
from matplotlib.figure import Figure
import numpy as np
import optax

from gradaccum.measure import plots, room
from gradaccum.measure.tables import grid, mib, prose

_SWEEPS = {
  'batch': 'The batch fixed, k rising',
  'micro_batch': 'The micro-batch fixed, k rising',
}
_ROUNDS = 7
_SECONDS_PER_TURN = 0.05
_ROUNDING = 1e-5  # One update in float32 leaves about 1e-7 in a weight.


class _Trial:
  """One strategy at one size. It may stand in both sweeps."""

  def __init__(self, train: Any, sizes: Any, name: str, k: int) -> None:
    self.strategy = lambda tx: train.strategies(tx, k)[name]
    self.batches = train.input_pipeline.cut(sizes.batch, k)
    parts = sizes.of(name, k)  # NaN where the compiler refuses the step.
    self.row = {
      'accumulation': name,
      'batch_size': sizes.config.batch_size,
      'max_param_diff': None,
    }
    self.row |= {part: None if np.isnan(x) else x for part, x in parts.items()}
    self.skipped = [] if parts['peak'] <= sizes.room else ['too large']
    self.rates: list[float] = []

  def run(self, model: nnx.Module, tx: Any, seconds: float = 0) -> Any:
    """Updates a copy once, then times more updates. Returns its weights."""
    if self.skipped:
      return None
    with room.if_it_fits('a trial', self.skipped):
      (update, tx), model = self.strategy(tx), copy.deepcopy(model)
      optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
      jax.block_until_ready(update(model, optimizer, self.batches))
      updates, start = 0, time.perf_counter()
      while (passed := time.perf_counter() - start) < seconds:
        jax.block_until_ready(update(model, optimizer, self.batches))
        updates += 1
      if updates:
        self.rates.append(updates * self.row['batch_size'] / passed)
      return jax.device_get(jax.tree.leaves(nnx.state(model, nnx.Param)))


def sweep(config: Any, workdir: Any, train: Any) -> list[dict[str, Any]]:
  """Prints a table, writes compare.json and .png. `train` is train.py."""
  if jax.process_count() > 1:
    raise train.settings.InputError('--mode=compare runs on one host.')
  # `none` and a limit would have the check ignore the config's k.
  wanted, config = config.accum_steps, train.settings.check(config)
  k = _nearest_k(config.batch_size, wanted)
  config.schedule = 'constant'  # A warm-up would shrink the differences.
  splits = train.input_pipeline.load(config.dataset)
  model = train.create_model(config, **train.input_pipeline.shapes(splits))
  tx = sgd = train.create_optimizer(config, 1)[0]
  # Adam and clipping are blind to scale, so they would hide a wrong division.
  if config.optimizer != 'sgd' or config.clip_norm:
    sgd = optax.sgd(config.learning_rate)
  train.choose(config, 'accumulation', **train.strategies(tx, 1))
  # `none` comes first at each size: it is the others' reference.
  names = sorted(train.strategies(tx, 1), key=lambda x: (x != 'none', x))
  cases = list(_cases(config.batch_size, k, names))

  with train.workdirs.lock(workdir) as path:
    print(
      f'Comparing the strategies under {config.optimizer}, on '
      f'{jax.device_count()} x {jax.devices()[0].device_kind}.',
      flush=True,
    )
    trials, references = {}, dict[int, Any]()
    for name, size, own_k in dict.fromkeys(key for *_, key in cases):
      config.batch_size = size
      sizes = train.sizes.Sizes(config, model, tx, train.strategies, splits[0])
      trial = trials[name, size, own_k] = _Trial(train, sizes, name, own_k)
      weights = trial.run(model, sgd)
      if weights and references.setdefault(size, name == 'none' and weights):
        gap = optax.tree.norm(optax.tree.sub(weights, references[size]), 'inf')
        trial.row['max_param_diff'] = float(gap) if np.isfinite(gap) else None

    for _ in range(_ROUNDS):  # In turns, so that noise slows all of them alike.
      for trial in trials.values():
        trial.run(model, tx, _SECONDS_PER_TURN)
    for trial in trials.values():
      rate = None if trial.skipped else float(np.median(trial.rates))
      trial.row.update(fits=not trial.skipped, examples_per_second=rate)

    rows = [
      {'sweep': sweep, 'accum_steps': x, **trials[key].row}
      for sweep, x, key in cases
    ]
    train.workdirs.move_aside(path, ('compare.json', 'compare.png'))
    (path / 'compare.json').write_text(json.dumps(rows, indent=2))
    _draw(rows).savefig(path / 'compare.png')
  causes = [
    text
    for kind, text in train.tracing.CAUSES.items()
    if nnx.state(model, kind)
  ] or [train.tracing.OTHER_CAUSES]
  print(f'\n{_describe(rows, k, causes)}\nThe files are in {path}')
  return rows


def _nearest_k(size: int, wanted: int) -> int:
  rows = size // jax.device_count()
  return min(
    (k for k in range(1, rows + 1) if rows % k == 0),
    key=lambda k: abs(k - wanted),
  )


def _cases(size: int, own: int, names: Sequence[str]) -> Iterator[tuple]:
  """Yields the sweep, k, and the trial's strategy, batch size and own k."""
  small, large = _nearest_k(size, 4), _nearest_k(size, 16)
  points = [
    ('batch', size, k)
    for k in sorted({1, own, large if own <= small else small})
  ]
  points += [
    ('micro_batch', size // own * k, k)
    for k in sorted({1, 2, own, 8 if own <= 4 else own})
  ]
  for sweep, size, k in points:
    for name in names:
      if name != 'none' or k == 1 or sweep == 'micro_batch':
        yield sweep, k, (name, size, 1 if name == 'none' else k)


def _describe(rows: plots.Rows, k: int, causes: Sequence[str]) -> str:
  """Shows the strategies at the config's k, and says whether any saves."""
  whole, *others = [row for row in rows if row['sweep'] == 'batch']
  cells: list[list[object]] = [
    [
      'strategy',
      'k',
      'accumulator',
      'temporaries',
      'peak',
      'examples/s',
      'weight diff',
    ]
  ]
  for row in whole, *(row for row in others if row['accum_steps'] == k):
    diff, rate = row['max_param_diff'], row['examples_per_second']
    sizes = (mib(row[x]) for x in ('accumulator', 'temporaries', 'peak'))
    cells.append(
      [
        row['accumulation'],
        row['accum_steps'],
        *sizes,
        f'{rate:,.0f}' if row['fits'] else "won't fit",
        'unavailable' if diff is None else f'{diff:.1e}',
      ]
    )

  note = (
    'Memory is XLA\'s estimate for this device. "weight diff" is the '
    'largest difference from `none`, the whole batch, after one SGD '
    'update. compare.png and compare.json have more values of k.'
  )
  if max(row['max_param_diff'] or 0 for row in rows) > _ROUNDING:
    note += f' What could explain the larger differences: {"; ".join(causes)}.'
    if jax.default_backend() != 'cpu':
      note += " So would an accelerator's coarse matrix products."
  if split := [row for row in others if row['accum_steps'] > 1 and row['peak']]:
    best = min(split, key=lambda row: row['peak'])
    verb = 'saves' if best['peak'] < (whole['peak'] or np.inf) else 'costs'
    note += (
      f' Accumulation {verb} memory here: at best {mib(best["peak"])}, '
      f'for {best["accumulation"]} at k = {best["accum_steps"]}.'
    )
  return f'{grid(cells)}\n{prose(note)}'


def _draw(rows: plots.Rows) -> Figure:
  """Draws a column for each sweep: the peak, its parts, and the speed."""
  figure, panels = plots.panels(3, 2)
  for (peak, parts, speed), sweep in zip(panels.T, _SWEEPS, strict=True):
    chosen = [row for row in rows if row['sweep'] == sweep]
    ks = sorted({row['accum_steps'] for row in chosen})
    for i, name in enumerate(dict.fromkeys(x['accumulation'] for x in chosen)):
      own = [row for row in chosen if row['accumulation'] == name]
      own *= len(ks) // len(own)  # `none` is the same at every k.
      style = {'label': name, 'marker': 'xs^o+'[i % 5], 'mfc': 'none', 'ms': 9}
      peak.plot(ks, plots.column(own, 'peak') / 2**20, **style)
      speed.plot(ks, plots.column(own, 'examples_per_second'), **style)
    peak.set(title=_SWEEPS[sweep], ylabel='peak memory (MiB)')
    speed.set(ylabel='speed (examples/s)')
    for axes in peak, speed:
      axes.set(xscale='log', xlabel='k (micro-batches per update)', ylim=0)
      axes.set_xticks(ks, map(str, ks))
      axes.minorticks_off()
    plots.stack(
      parts, {f'{x["accumulation"]}, k = {x["accum_steps"]}': x for x in chosen}
    )
    parts.tick_params(axis='y', labelsize=8)
  panels[0, 0].legend()
  plots.legend(figure, panels[1, 0])
  return figure
