"""Pictures of a workdir: learning curves, and the sweeps of compare mode."""

import collections
from collections.abc import Mapping, Sequence
import itertools
import json
import pathlib
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure

from gradaccum.measure import memory
from gradaccum.measure import plots
from gradaccum.measure.plots import OTHER_STYLE
from gradaccum.measure.plots import panels
from gradaccum.measure.plots import Rows
from gradaccum.measure.plots import STYLES
from gradaccum.run import logs


def curves(workdirs: Sequence[str | pathlib.Path]) -> Figure:
  """Draws each run's training loss and test accuracy against examples seen."""
  figure, (left, right) = panels(1, 2)
  dashes: dict[str, Any] = collections.defaultdict(
      lambda: itertools.cycle(['-', '--', ':']))
  for path in map(pathlib.Path, workdirs):
    config = json.loads((path / 'config.json').read_bytes())
    name, k = config['accumulation'], config['accum_steps']
    lines = logs.read(path, 'metrics')
    seen = plots.column(lines, 'examples_seen')
    style = STYLES.get(name, OTHER_STYLE) | {
        'label': f'{name}, {k} x {config["batch_size"] // k}',
        'linestyle': next(dashes[name])}
    left.plot(seen, plots.column(lines, 'train_loss'), **style)
    if all('test_accuracy' in line for line in lines):
      right.plot(seen, 100 * plots.column(lines, 'test_accuracy'), **style)
      right.set(ylabel='test accuracy (%)')
    else:  # A fork may have other metrics.
      right.plot(seen, plots.column(lines, 'test_loss'), **style)
      right.set(ylabel='test loss')
  left.set(ylabel='training loss', ylim=0)
  for axes in left, right:
    axes.set_xlabel('examples seen')
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=''))
  left.legend()
  return figure


def sweeps(rows: Rows, titles: Mapping[str, str]) -> Figure:
  """Draws compare.json: a column per sweep; peak, its parts, and speed."""
  figure, grid = panels(3, 2)
  for (peak, parts, speed), sweep in zip(grid.T, titles, strict=True):
    chosen = [row for row in rows if row['sweep'] == sweep]
    ks = sorted({row['accum_steps'] for row in chosen})
    for name in dict.fromkeys(row['accumulation'] for row in chosen):
      style = STYLES.get(name, OTHER_STYLE)
      own = [row for row in chosen if row['accumulation'] == name]
      x = ks if len(own) == 1 else plots.column(own, 'accum_steps')
      own = own * len(ks) if len(own) == 1 else own  # `none` ignores k.
      peak.plot(x, plots.column(own, 'peak') / memory.MIB, label=name, **style)
      speed.plot(x, plots.column(own, 'examples_per_second'), **style)
    peak.set(title=titles[sweep], ylabel='peak memory (MiB)')
    speed.set(ylabel='speed (examples/s)')
    for axes in peak, speed:
      axes.set(xscale='log', xlabel='k (micro-batches per update)', ylim=0)
      axes.set_xticks(ks, map(str, ks))
      axes.minorticks_off()
    plots.stack(parts, {
        f'{row["accumulation"]}, {row["accum_steps"]}': row for row in chosen})
    parts.set_ylabel('strategy, k')
    parts.tick_params(axis='y', labelsize=8)
  grid[0, 0].legend()
  plots.legend(figure, grid[1, 0])
  return figure


def save_run(path: pathlib.Path, strategy: str,
             sizes: Mapping[str, memory.Parts]) -> None:
  """Writes memory.png and, where the logs allow, curves.png and trace.png."""
  if logs.read(path, 'metrics'):
    curves([path]).savefig(path / 'curves.png')
  if steps := logs.read(path, 'trace'):
    first = [row for row in steps if row['update'] == steps[0]['update']]
    plots.update(first, strategy).savefig(path / 'trace.png')
  bars = {label: vars(size) for label, size in sizes.items()}
  plots.breakdown(bars).savefig(path / 'memory.png')
