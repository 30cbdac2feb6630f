"""Pictures of one update: its gradients and its memory."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
import numpy as np

from gradaccum.measure import memory
from gradaccum.measure import tables

# Okabe and Ito's palette, with markers that show even where lines coincide.
STYLES: dict[str, dict[str, Any]] = {
    'none': {'color': '#000000', 'marker': 'x', 'ms': 13},
    'loop': {'color': '#009E73', 'marker': '^', 'ms': 12, 'mfc': 'none'},
    'multisteps': {'color': '#D55E00', 'marker': 's', 'ms': 9, 'mfc': 'none'},
    'scan': {'color': '#0072B2', 'marker': 'o', 'ms': 5}}
OTHER_STYLE: dict[str, Any] = {'color': '#CC79A7', 'marker': 'D'}  # A fork's.
_FILLS = {
    'params': '#444444', 'model_state': '#CC79A7', 'optimizer_state': '#999999',
    'accumulator': '#F0E442', 'batch': '#E69F00', 'temporaries': '#CFE3F0'}
Rows = Sequence[Mapping[str, Any]]


def panels(rows: int, columns: int, height: float = 3.2) -> tuple[Figure, Any]:
  """Returns a figure and its axes, without pyplot's global state."""
  figure = Figure((10, height * rows), dpi=90, layout='constrained')
  return figure, figure.subplots(rows, columns)


def memory_over_time(rows: Rows) -> Figure:
  """Draws k small teeth on the accumulator, and the whole batch's tall one."""
  figure, axes = panels(1, 2)
  _teeth(figure, axes, rows)
  return figure


def update(rows: Rows, strategy: str) -> Figure:
  """Draws one update as its table shows it, and the norms of its gradients."""
  measured = rows[0].get('bytes_before') is not None
  figure, grid = panels(1 + measured, 2)
  sums, norms = grid.flat[:2]
  x, counts = column(rows, 'micro_step'), column(rows, 'examples')
  whole = rows[-1].get('whole_batch') or {}

  for axes, own, so_far, label, times in (
      (sums, 'watched_grad', 'watched_mean', 'accumulator', counts),
      (norms, 'grad_norm', 'accum_norm', 'running mean', None)):
    # Every release logs means. Times their counts, they are the table's sums.
    each, total = (1, 1) if times is None else (times, times.cumsum())
    axes.bar(x, column(rows, own) * each, color='#CCCCCC',
             label='this micro-batch')
    axes.plot(x, column(rows, so_far) * total, label=label,
              **STYLES.get(strategy, OTHER_STYLE))
    if whole.get(own) is not None:
      axes.axhline(whole[own] * np.max(total), color='black', ls='--',
                   label='whole batch')
    axes.set_xlabel('micro-step')
    axes.locator_params('x', integer=True, min_n_ticks=1)
    axes.legend(fontsize=9, ncols=3, loc='lower center', frameon=False,
                bbox_to_anchor=(0.5, 1), columnspacing=1)
  sums.set_ylabel("one weight's gradient\nof the summed loss")
  norms.set_ylabel("norm of all the weights'\ngradient of the mean loss")

  if measured:
    _teeth(figure, grid[1], rows)
  figure.suptitle(f'Update {rows[0]["update"]} under {strategy}')
  return figure


def breakdown(sizes: Mapping[str, Mapping[str, Any]]) -> Figure:
  """Draws a stacked bar for each labelled `Parts`, given as a dict."""
  figure, axes = panels(1, 1, height=1.3 + 0.4 * len(sizes))
  stack(axes, sizes)
  legend(figure, axes)
  return figure


def _teeth(figure: Figure, pair: Any, rows: Rows) -> None:
  k = len(rows)
  runs = [[row for row in rows if row['bytes_before'] is not None],
          [row['whole_batch'] for row in rows if row.get('whole_batch')]]
  accumulator = rows[0]['accumulator_bytes'] / memory.MIB if rows else 0
  titles = f'{k} micro-batch{"es" * (k > 1)}', 'the whole batch at once'
  top = 0.0
  for axes, steps, title, held in zip(
      pair, runs, titles, (accumulator, 0), strict=True):
    axes.set(title=title, xticks=[], xlim=(0, 1),
             ylabel='MiB observed',
             xlabel='time: forward passes rise, backward passes fall')
    if not steps:
      axes.text(0.5, 0.5, 'not measured', ha='center', transform=axes.transAxes)
      continue
    before, forward, backward = (
        column(steps, f'bytes_{when}') / memory.MIB
        for when in ('before', 'after_forward', 'after_backward'))
    y = np.column_stack([before, forward, backward]).ravel()
    x = (np.arange(len(steps))[:, None] + [0, 0.45, 1]).ravel() / len(steps)
    floor = before[0] - held
    for low, high, part, label in (
        (0, floor, 'optimizer_state', 'weights, state and batch'),
        (floor, before[0], 'accumulator', 'accumulator'),
        (before[0], y, 'temporaries', 'activations, then the gradient')):
      axes.fill_between(x, low, high, color=_FILLS[part], lw=0, label=label)
    axes.plot(x, y, '.-', color=STYLES['scan']['color'])  # Dots are readings.
    axes.annotate(
        tables.mib(y.max() * memory.MIB),
        (x[y.argmax()], y.max()), (0, 3), textcoords='offset points',
        ha='center' if x[y.argmax()] > 0.1 else 'left')
    top = max(top, y.max())
  for axes in pair:
    axes.set_ylim(0, 1.12 * top or 1)
  legend(figure, pair[0])


def column(rows: Rows, key: str) -> np.ndarray:
  return np.array([row[key] for row in rows], float)  # None becomes NaN.


def stack(axes: Any, sizes: Mapping[str, Mapping[str, Any]]) -> None:
  rows, left = list(sizes.values()), np.zeros(len(sizes))
  for part, label in tables.PARTS.items():
    width = np.nan_to_num(column(rows, part)) / memory.MIB
    if width.any():
      bars = axes.barh(
          list(sizes), width, left=left, label=label, color=_FILLS[part],
          edgecolor='none')
      left += width
  axes.bar_label(
      bars, [tables.mib(row['peak'], '') for row in rows], padding=3, size=8)
  axes.set(xlabel="peak memory by the compiler's estimate (MiB)",
           xlim=(0, 1.15 * left.max()))
  axes.invert_yaxis()


def legend(figure: Figure, axes: Any) -> None:
  handles, _ = axes.get_legend_handles_labels()
  figure.legend(
      handles=handles, loc='outside lower center', ncols=6, frameon=False,
      fontsize=9, columnspacing=1)
