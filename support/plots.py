"""Pictures of a workdir: the first update, and the learning curves."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
import numpy as np

from support import console, logs, memory, tables
from support.types import Folder, Sizes

_BLUE = '#0072B2'
_PALE_BLUE = '#CFE3F0'
_YELLOW = '#F0E442'
_ORANGE = '#E69F00'
_GREY = '#BBBBBB'
_READINGS = 'bytes_before', 'bytes_after_forward', 'bytes_after_backward'


def first_update(workdir: Path) -> Figure:
  """Draws the first table: the gradients add up, and the memory doesn't."""
  trace = logs.read(workdir, logs.TRACE)
  rows = [
    row for row in trace if row['update'] == 1 and 'watched_grad_sum' in row
  ]
  figure = Figure(figsize=(12, 4), layout='constrained')
  if not rows:
    figure.text(0.5, 0.5, 'The first update was not traced.', ha='center')
    return figure

  sums, means, memory_axes = figure.subplots(1, 3, width_ratios=[3, 1.8, 3.6])
  _draw_sums(sums, rows)
  _draw_means(means, rows)
  _draw_memory_panel(memory_axes, rows)
  figure.legend(loc='outside lower center', ncols=5, frameon=False)
  return figure


def _draw_sums(axes: Axes, rows: list[logs.Fields]) -> None:
  """Each gradient's bar starts where the accumulator stood."""
  micro_steps = _column(rows, 'micro_step')
  grads = _column(rows, 'watched_grad_sum')
  accumulator = _column(rows, 'watched_accumulator')
  axes.use_sticky_edges = False  # Leave a margin at both ends of the bars.
  bars = axes.bar(
    micro_steps,
    grads,
    bottom=accumulator - grads,
    width=0.6,
    color=_PALE_BLUE,
    label="a micro-step's gradient",
  )
  if len(rows) <= 6:  # More numbers would overlap.
    axes.bar_label(
      bars, [f'{grad:+.3g}' for grad in grads], label_type='center'
    )
  # An arrowhead at the end of each bar shows which way it goes.
  for sign, marker in (1, '^'), (-1, 'v'):
    has_sign = np.sign(grads) == sign
    axes.scatter(
      micro_steps[has_sign],
      accumulator[has_sign],
      marker=marker,
      color=_BLUE,
      zorder=3,
    )
  axes.hlines(
    accumulator,
    micro_steps - 0.3,
    micro_steps + 0.7,
    color=_ORANGE,
    linewidth=2.5,
    label='the running sum',
  )
  axes.axhline(0, color='black', linewidth=0.8)
  axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
  axes.set(
    title=f'The gradients add up to {accumulator[-1]:+.4g}',
    xlabel='micro-step',
    ylabel=_as_text(f'gradient of {rows[0].get("watched", "one weight")}'),
  )


def _draw_means(axes: Axes, rows: list[logs.Fields]) -> None:
  last_row = rows[-1]
  means = {'sum / count': last_row['watched_mean']}
  if last_row.get('whole_batch'):
    means['whole batch'] = last_row['whole_batch']['watched_grad']

  heights = np.array(list(means.values()), float)
  bars = axes.bar(list(means), heights, color=[_ORANGE, _GREY])
  axes.bar_label(bars, fmt='%+.6f', label_type='center', fontsize=9)
  axes.axhline(0, color='black', linewidth=0.8)
  count = _column(rows, 'examples').sum()
  axes.set(title=f'Divide once, by {count:g}', ylabel='mean gradient')


def _draw_memory_panel(axes: Axes, rows: list[logs.Fields]) -> None:
  if rows[0].get('bytes_before') is None:
    axes.set_title('The memory was not measured')
    axes.set_axis_off()
    return

  if rows[-1].get('whole_batch'):
    _draw_memory(axes, [rows[-1]['whole_batch']], 'whole batch', 'grey')
  _draw_memory(axes, rows, 'micro-batches', _BLUE)
  axes.margins(y=0.15)
  axes.set(
    title='Activations come and go',
    xlabel='time: forward passes rise, backward passes fall',
    xticks=[],
    ylabel='MiB alive between passes',
    ylim=0,
  )


def _draw_memory(
  axes: Axes, passes: list[logs.Fields], label: str, colour: str
) -> None:
  """Draws a rise for each forward pass, and a fall for each backward pass."""
  times = []
  sizes = []
  for index, readings in enumerate(passes):
    times += [index, index + 0.5, index + 1]
    sizes += [readings[name] / memory.MIB for name in _READINGS]

  label = f'{label}: up to {max(sizes):.2f} MiB'
  axes.plot(
    np.divide(times, len(passes)), sizes, '.-', color=colour, label=label
  )


def curves(workdirs: Iterable[Folder]) -> Figure:
  """Overlays the runs' loss and, if they have one, their accuracy."""
  paths = [Path(workdir) for workdir in workdirs]
  has_accuracy = any(_has_accuracy(path) for path in paths)
  score_names = ['loss', 'accuracy'] if has_accuracy else ['loss']

  figure = Figure(figsize=(10, 3.8), layout='constrained')
  figure.suptitle(
    'Lines: the training batches. Marks: the test set, after each epoch.',
    fontsize=10,
  )
  panels = figure.subplots(1, len(score_names), squeeze=False)[0]
  for axes, score_name in zip(panels, score_names, strict=True):
    marks = [
      _draw_score(axes, path, score_name, index)
      for index, path in enumerate(paths)
    ]
    axes.set(xlabel='examples seen', ylabel=score_name)

  # A run's marks look the same in every panel, so one legend will do.
  panels[0].legend(marks, [_as_text(path.name) for path in paths])
  return figure


def _has_accuracy(workdir: Path) -> bool:
  return any(
    'test_accuracy' in epoch for epoch in logs.read(workdir, logs.METRICS)
  )


def _draw_score(
  axes: Axes, workdir: Path, score_name: str, index: int
) -> Line2D:
  """Draws one run's training line and test marks, and returns the marks."""
  epochs = logs.read(workdir, logs.METRICS)
  trace = logs.read(workdir, logs.TRACE)
  updates = [row for row in trace if 'update_scores' in row]
  if updates:
    examples_seen = _column(updates, 'examples_seen')
    training = _column([row['update_scores'] for row in updates], score_name)
  else:  # Without a trace, there are only the epochs' means.
    examples_seen = _column(epochs, 'examples_seen')
    training = _column(epochs, f'train_{score_name}')

  # The styles differ, so that runs which lie on one another can still be seen.
  colour = f'C{index}'
  line_style = ['-', '--', ':', '-.'][index % 4]
  marker = ['o', 's', 'x', '+', '^'][index % 5]
  axes.plot(
    examples_seen, training, color=colour, linestyle=line_style, linewidth=1
  )
  (marks,) = axes.plot(
    _column(epochs, 'examples_seen'),
    _column(epochs, f'test_{score_name}'),
    marker,
    color=colour,
    markersize=9,
    markerfacecolor='none',
  )
  return marks


def draw_peaks(axes: Axes, updates: Mapping[str, Sizes]) -> None:
  """Draws a bar for each labelled update, split into the parts of its peak."""
  labels = [_as_text(label) for label in updates]
  rows = list(updates.values())
  parts = [
    (
      'weights, state and batch',
      ['params', 'model_state', 'optimizer_state', 'batch'],
      _GREY,
    ),
    ('accumulator', ['accumulator'], _YELLOW),
    ('temporaries', ['temporaries'], _PALE_BLUE),
  ]
  left = np.zeros(len(rows))
  for part, fields, colour in parts:
    sizes = np.nansum([_column(rows, field) for field in fields], axis=0)
    widths = sizes / memory.MIB
    bars = axes.barh(labels, widths, left=left, color=colour, label=part)
    left = left + widths

  axes.bar_label(bars, [tables.mib(row['peak']) for row in rows], padding=3)
  axes.set(
    xlabel="XLA's estimate of the peak (MiB)", xlim=(0, 1.15 * left.max())
  )
  axes.invert_yaxis()


def _column(rows: Iterable[Mapping[str, object]], field: str) -> np.ndarray:
  """A field that is null or missing gives a NaN, which isn't drawn."""
  return np.array([row.get(field) for row in rows], float)


def _as_text(name: str) -> str:
  """Keeps Matplotlib from reading a name as mathematics."""
  return console.printable(name).replace('$', r'\$')
