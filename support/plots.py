"""Pictures of a workdir: the learning curves, and the first update."""

from pathlib import Path

from matplotlib.figure import Figure
import numpy as np

from support.workdirs import read_log

BYTES = 'bytes_before', 'bytes_after_forward', 'bytes_after_backward'


def curves(workdirs: list) -> Figure:
  """Draws each run's training loss and test score against examples seen."""
  figure = Figure((10, 3.2), layout='constrained')
  panels = figure.subplots(1, 2)
  for i, path in enumerate(map(Path, workdirs)):
    lines = [fields for _, fields in read_log(path, 'metrics') if fields]
    test = 'accuracy' if all('test_accuracy' in x for x in lines) else 'loss'
    for axes, name in zip(panels, ('train_loss', f'test_{test}'), strict=True):
      axes.plot(
        [x['examples_seen'] for x in lines],
        [x[name] for x in lines],
        marker='sox+^'[i % 5],
        ms=10,
        mfc='none',
        label=path.name,
      )
      axes.set(xlabel='examples seen', ylabel=name.replace('_', ' '))
  panels[0].legend([Path(x).name.replace('$', r'\$') for x in workdirs])
  return figure


def update(workdir: Path) -> Figure:
  """Draws the first update: the gradients' norms, and the memory's sawtooth."""
  rows = [x for _, x in read_log(workdir, 'trace') if x.get('update') == 1]
  figure = Figure((10, 3.2), layout='constrained')
  left, right = figure.subplots(1, 2)
  steps = [str(row['micro_step']) for row in rows]
  own, mean = ([x[y] or 0 for x in rows] for y in ('grad_norm', 'accum_norm'))
  left.bar(steps, own, color='silver', label="norm of this micro-batch's mean")
  left.plot(steps, mean, 'o-', label='norm of the running mean')
  left.set(xlabel='micro-step', ylabel='gradient')
  whole = [row['whole_batch'] for row in rows if row.get('whole_batch')]
  for passes, label in (rows, 'micro-batches'), (whole, 'the whole batch'):
    y = np.array([row.get(x) for row in passes for x in BYTES], float)
    right.plot(np.linspace(0, 1, len(y)), y / 2**20, '.-', label=label)
  right.set(xlabel='time', xticks=[], ylabel='MiB of live arrays', ylim=0)
  left.legend(loc='lower center'), right.legend()
  return figure
