"""Pictures of an update's memory."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
import numpy as np

from gradaccum.measure import memory, tables

_FILLS = {
  'params': '#444444',
  'model_state': '#CC79A7',
  'optimizer_state': '#999999',
  'accumulator': '#F0E442',
  'batch': '#E69F00',
  'temporaries': '#CFE3F0',
}
Rows = Sequence[Mapping[str, Any]]


def panels(rows: int, columns: int, height: float = 3.2) -> tuple[Figure, Any]:
  """Returns a figure and its axes, without pyplot's global state."""
  figure = Figure((10, height * rows), dpi=90, layout='constrained')
  return figure, figure.subplots(rows, columns)


def memory_over_time(rows: Rows) -> Figure:
  """Draws k small teeth on the accumulator, and the whole batch's tall one."""
  figure, pair = panels(1, 2)
  k = len(rows)
  runs = [
    [row for row in rows if row['bytes_before'] is not None],
    [row['whole_batch'] for row in rows if row.get('whole_batch')],
  ]
  accumulator = rows[0]['accumulator_bytes'] / memory.MIB if rows else 0
  titles = f'{k} micro-batch{"es" * (k > 1)}', 'the whole batch at once'
  top = 0.0
  for axes, steps, title, held in zip(
    pair, runs, titles, (accumulator, 0), strict=True
  ):
    axes.set(
      title=title,
      xticks=[],
      xlim=(0, 1),
      ylabel='MiB observed',
      xlabel='time: forward passes rise, backward passes fall',
    )
    if not steps:
      axes.text(0.5, 0.5, 'not measured', ha='center', transform=axes.transAxes)
      continue
    before, forward, backward = (
      column(steps, f'bytes_{when}') / memory.MIB
      for when in ('before', 'after_forward', 'after_backward')
    )
    y = np.column_stack([before, forward, backward]).ravel()
    x = (np.arange(len(steps))[:, None] + [0, 0.45, 1]).ravel() / len(steps)
    floor = before[0] - held
    for low, high, part, label in (
      (0, floor, 'optimizer_state', 'weights, state and batch'),
      (floor, before[0], 'accumulator', 'accumulator'),
      (before[0], y, 'temporaries', 'activations, then the gradient'),
    ):
      axes.fill_between(x, low, high, color=_FILLS[part], lw=0, label=label)
    axes.plot(x, y, '.-', color='#0072B2')  # Dots are readings.
    axes.set_title(f'{title}: up to {y.max():,.2f} MiB')
    top = max(top, y.max())
  for axes in pair:
    axes.set_ylim(0, 1.12 * top or 1)
  legend(figure, pair[0])
  return figure


def breakdown(
  sizes: Mapping[str, Mapping[str, Any]],
  limit: float = 0,
  device: str | None = None,
) -> Figure:
  """Draws a stacked bar for each labelled row of `plan`, and a limit in MiB."""
  figure, axes = panels(1, 1, height=1.3 + 0.4 * len(sizes))
  stack(axes, sizes)
  if device:
    axes.set_xlabel(f"peak memory by XLA's estimate for {device} (MiB)")
  if limit:
    axes.axvline(limit, color='#D55E00', ls='--', label=f'limit: {limit:,g}')
    axes.set_xlim(right=max(axes.get_xlim()[1], 1.05 * limit))
  legend(figure, axes)
  return figure


def column(rows: Rows, key: str) -> np.ndarray:
  return np.array([row[key] for row in rows], float)  # None becomes NaN.


def stack(axes: Any, sizes: Mapping[str, Mapping[str, Any]]) -> None:
  rows, left = list(sizes.values()), np.zeros(len(sizes))
  for part, label in tables.PARTS.items():
    width = np.nan_to_num(column(rows, part)) / memory.MIB
    if width.any():
      bars = axes.barh(
        list(sizes),
        width,
        left=left,
        label=label,
        color=_FILLS[part],
        edgecolor='none',
      )
      left += width
  axes.bar_label(
    bars, [tables.mib(row['peak'], '') for row in rows], padding=3, size=8
  )
  axes.set(
    xlabel="peak memory by the compiler's estimate (MiB)",
    xlim=(0, 1.15 * left.max()),
  )
  axes.invert_yaxis()


def legend(figure: Figure, axes: Any) -> None:
  handles, _ = axes.get_legend_handles_labels()
  figure.legend(
    handles=handles,
    loc='outside lower center',
    ncols=7,
    frameon=False,
    fontsize=9,
    columnspacing=1,
  )
