"""Pictures of an update's memory, drawn without pyplot's global state."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
import numpy as np

from gradaccum.measure import memory, tables

_COLORS = {
  'params': '#444444',
  'model_state': '#CC79A7',
  'optimizer_state': '#999999',
  'accumulator': '#F0E442',
  'batch': '#E69F00',
  'temporaries': '#CFE3F0',
}
# A micro-step's three readings, and when in the micro-step each is drawn.
_READINGS = {
  'bytes_before': 0,
  'bytes_after_forward': 0.45,
  'bytes_after_backward': 1,
}

# A row of a report, or the same fields as read from a JSON file.
Fields = Mapping[str, Any]


def memory_over_time(rows: Sequence[Fields]) -> Figure:
  """Draws k small teeth on the accumulator, and the whole batch's tall one."""
  figure = Figure((10, 3.2), dpi=90, layout='constrained')
  left, right = figure.subplots(1, 2)

  title = '1 micro-batch' if len(rows) == 1 else f'{len(rows)} micro-batches'
  micro_steps = [row for row in rows if row['bytes_before'] is not None]
  accumulator_bytes = rows[0]['accumulator_bytes'] if rows else 0
  left_top = _teeth(left, title, micro_steps, accumulator_bytes)

  whole_batch = [row['whole_batch'] for row in rows if row.get('whole_batch')]
  right_top = _teeth(right, 'the whole batch at once', whole_batch, 0)

  top = max(left_top, right_top) or 1
  for axes in left, right:
    axes.set_ylim(0, 1.12 * top)
  _legend(figure, left)
  return figure


def _teeth(
  axes: Axes, title: str, steps: Sequence[Fields], accumulator_bytes: int
) -> float:
  """Draws a tooth for each step, and returns the highest reading in MiB."""
  axes.set(
    title=title,
    xticks=[],
    xlim=(0, 1),
    ylabel='MiB observed',
    xlabel='time: forward passes rise, backward passes fall',
  )
  if not steps:
    axes.text(0.5, 0.5, 'not measured', ha='center', transform=axes.transAxes)
    return 0

  times = []
  readings = []
  for index, step in enumerate(steps):
    for key, offset in _READINGS.items():
      times.append((index + offset) / len(steps))
      readings.append(step[key])
  heights = np.array(readings, float) / memory.MIB

  start = heights[0]
  floor = start - accumulator_bytes / memory.MIB
  for low, high, part, label in (
    (0, floor, 'optimizer_state', 'weights, state and batch'),
    (floor, start, 'accumulator', 'accumulator'),
    (start, heights, 'temporaries', 'activations, then the gradient'),
  ):
    axes.fill_between(times, low, high, color=_COLORS[part], lw=0, label=label)
  axes.plot(times, heights, '.-', color='#0072B2')  # Dots are readings.
  axes.set_title(f'{title}: up to {heights.max():,.2f} MiB')
  return heights.max()


def breakdown(
  sizes: Mapping[str, Fields], limit: float = 0, device: str | None = None
) -> Figure:
  """Draws a bar for each step, divided into the parts of its peak.

  Args:
    sizes: for each label, a row of `plan` or the example's `memory.json`.
    limit: where to draw a line, in MiB.
    device: what the figures are for, such as 'one T4'.
  """
  figure = Figure((10, 1.3 + 0.4 * len(sizes)), dpi=90, layout='constrained')
  axes = figure.subplots()

  ends = np.zeros(len(sizes))
  for part, name in tables.PARTS.items():
    widths = np.array([row[part] or 0 for row in sizes.values()]) / memory.MIB
    if widths.any():
      bars = axes.barh(
        list(sizes), widths, left=ends, label=name, color=_COLORS[part], lw=0
      )
      ends += widths
  peaks = [tables.mib(row['peak'], unit='') for row in sizes.values()]
  axes.bar_label(bars, peaks, padding=3, size=8)

  if limit:
    axes.axvline(limit, color='#D55E00', ls='--', label=f'limit: {limit:,g}')
  for_device = f' for {device}' if device else ''
  axes.set_xlabel(f"peak memory by XLA's estimate{for_device} (MiB)")
  axes.set_xlim(0, max(1.15 * ends.max(), 1.05 * limit))
  axes.invert_yaxis()
  _legend(figure, axes)
  return figure


def _legend(figure: Figure, axes: Axes) -> None:
  handles, _ = axes.get_legend_handles_labels()
  figure.legend(
    handles=handles,
    loc='outside lower center',
    ncols=7,
    frameon=False,
    fontsize=9,
    columnspacing=1,
  )
