"""Pictures, for the command line and the notebooks alike."""

from collections.abc import Mapping, Sequence
import itertools
import json
import pathlib
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure
import numpy as np

from gradaccum import logs
from gradaccum import memory
from gradaccum import tables
from gradaccum import trace

# Okabe and Ito's palette, with a marker each so that colour is never needed.
STYLES: dict[str, dict[str, Any]] = {
    'none': {'color': '#000000', 'marker': 'x'},
    'loop': {'color': '#009E73', 'marker': '^'},
    'multisteps': {'color': '#D55E00', 'marker': 's'},
    'scan': {'color': '#0072B2', 'marker': 'o'}}
_FILLS = {
    'params': '#444444', 'model_state': '#CC79A7', 'optimizer_state': '#999999',
    'accumulator': '#F0E442', 'batch': '#FFFFFF', 'temporaries': '#CFE3F0'}
Rows = Sequence[Mapping[str, Any]]


def panels(rows: int, columns: int, height: float = 3.2) -> tuple[Figure, Any]:
  """Returns a figure and its axes, without pyplot's global state."""
  figure = Figure((10, height * rows), dpi=90, layout='constrained')
  return figure, figure.subplots(rows, columns)


def curves(workdirs: Sequence[str | pathlib.Path]) -> Figure:
  """Draws each run's training loss and test accuracy against examples seen."""
  figure, (left, right) = panels(1, 2)
  dashes = {name: itertools.cycle(['-', '--', ':']) for name in STYLES}
  for path in map(pathlib.Path, workdirs):
    config = json.loads((path / 'config.json').read_bytes())
    name, k = config['accumulation'], config['accum_steps']
    lines = list(logs.read_lines(path / 'metrics.jsonl'))
    seen = _column(lines, 'examples_seen')
    style = STYLES[name] | {
        'label': f'{name}, {k} x {config["batch_size"] // k}',
        'linestyle': next(dashes[name])}
    left.plot(seen, _column(lines, 'train_loss'), **style)
    right.plot(seen, 100 * _column(lines, 'test_accuracy'), **style)
  left.set(ylabel='training loss (nats, mean of the epoch)', yscale='log')
  right.set(ylabel='test accuracy (%)')
  for axes in left, right:
    axes.set_xlabel('examples seen')
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=''))
  left.legend()
  return figure


def update(rows: Rows, strategy: str) -> Figure:
  """Draws the trace of one update: norms, and the watched weight."""
  figure, (norms, grads, value) = panels(1, 3)
  x, style = _column(rows, 'micro_step'), STYLES[strategy]
  for axes, micro, mean in (
      (norms, 'grad_norm', 'accum_norm'),
      (grads, 'watched_grad', 'watched_mean')):
    axes.bar(x, _column(rows, micro), color='#CCCCCC', label='this micro-batch')
    axes.plot(x, _column(rows, mean), label='mean so far', **style)
  value.plot(x, _column(rows, 'watched_value'), drawstyle='steps-post', **style)
  norms.set_ylabel('gradient norm')
  grads.set_ylabel(f'gradient of {trace.WATCHED}')
  value.set_ylabel(f'{trace.WATCHED} afterwards')
  for axes in norms, grads, value:
    axes.set_xlabel('micro-step')
    axes.locator_params('x', integer=True, min_n_ticks=1)
  figure.legend(*norms.get_legend_handles_labels(), loc='outside lower center',
                ncols=2, frameon=False)
  figure.suptitle(f'Update {rows[0]["update"]} under {strategy}')
  return figure


def breakdown(sizes: Mapping[str, Mapping[str, Any]]) -> Figure:
  """Draws a stacked bar for each labelled `Footprint`, given as a dict."""
  figure, axes = panels(1, 1, height=1.3 + 0.4 * len(sizes))
  _stack(axes, sizes)
  _legend(figure, axes)
  return figure


def sweeps(rows: Rows) -> Figure:
  """Draws compare.json: a column per sweep; peak, its parts, and speed."""
  figure, grid = panels(3, 2)
  for (peak, parts, speed), sweep in zip(grid.T, tables.SWEEPS, strict=True):
    chosen = [row for row in rows if row['sweep'] == sweep]
    ks = sorted({row['accum_steps'] for row in chosen})
    for name, style in STYLES.items():
      own = [row for row in chosen if row['accumulation'] == name]
      x = ks if len(own) == 1 else _column(own, 'accum_steps')
      own = own * len(ks) if len(own) == 1 else own  # `none` ignores k.
      peak.plot(x, _column(own, 'peak') / memory.MIB, label=name, **style)
      speed.plot(x, _column(own, 'examples_per_second'), **style)
    peak.set(title=tables.SWEEPS[sweep], ylabel='peak memory (MiB)')
    speed.set(ylabel='speed (examples/s)')
    for axes in peak, speed:
      axes.set(xscale='log', xlabel='k (micro-batches per update)', ylim=0)
      axes.set_xticks(ks, map(str, ks))
      axes.minorticks_off()
    _stack(parts, {
        f'{row["accumulation"]}, {row["accum_steps"]}': row for row in chosen})
    parts.set_ylabel('strategy, k')
    parts.tick_params(axis='y', labelsize=8)
  grid[0, 0].legend()
  _legend(figure, grid[1, 0])
  return figure


def save_run(path: pathlib.Path) -> None:
  """Writes curves.png, trace.png and memory.png, where the logs allow."""
  name = json.loads((path / 'config.json').read_bytes())['accumulation']
  if any(logs.read_lines(path / 'metrics.jsonl')):
    curves([path]).savefig(path / 'curves.png')
  lines = logs.read_lines(path / 'trace.jsonl')
  for _, rows in itertools.groupby(lines, lambda row: row['update']):
    update(list(rows), name).savefig(path / 'trace.png')
    break
  sizes = json.loads((path / 'memory.json').read_bytes())
  breakdown({
      name: sizes, 'whole batch at once': sizes['whole_batch'],
      'one micro-batch alone': sizes['one_micro_batch'],
  }).savefig(path / 'memory.png')


def _column(rows: Rows, key: str) -> np.ndarray:
  return np.array([row[key] for row in rows], float)  # None becomes NaN.


def _stack(axes: Any, sizes: Mapping[str, Mapping[str, Any]]) -> None:
  rows, left = list(sizes.values()), np.zeros(len(sizes))
  for part, label in tables.PARTS.items():
    width = np.nan_to_num(_column(rows, part)) / memory.MIB
    if width.any():
      bars = axes.barh(
          list(sizes), width, left=left, label=label, color=_FILLS[part],
          edgecolor='black', linewidth=0.5)
      left += width
  axes.bar_label(
      bars, [tables.mib(row['peak'], '') for row in rows], padding=3, size=8)
  axes.set(xlabel='compiled peak memory (MiB)', xlim=(0, 1.15 * left.max()))
  axes.invert_yaxis()


def _legend(figure: Figure, axes: Any) -> None:
  figure.legend(*axes.get_legend_handles_labels(), loc='outside lower center',
                ncols=6, frameon=False)
