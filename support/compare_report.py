"""The table and the picture of `--mode=compare`."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
import numpy as np

from support import memory, plots, tables
from support.types import Sizes

_TITLES = {
  'batch': 'The batch fixed, k rising',
  'micro_batch': 'The micro-batch fixed, k rising',
}
_MARKERS = {'none': 'x', 'loop': 's', 'multisteps': '^', 'scan': 'o'}
_ROUNDING = 1e-5  # One update in float32 leaves about 1e-7 in a weight.


class Row(Sizes):
  """One strategy at one point of a sweep."""

  sweep: str
  accumulation: str
  batch_size: int
  accum_steps: int
  fits: bool
  examples_per_second: float | None
  max_param_diff: float | None  # From `none`, after one SGD update.


def describe(rows: list[Row], k: int, possible_causes: Sequence[str]) -> str:
  """Shows the strategies at the config's k, and says whether any saves."""
  whole, *others = [row for row in rows if row['sweep'] == 'batch']
  cells = [
    [
      'strategy',
      'k',
      'accumulator',
      'temporaries',
      'peak',
      'examples/s',
      'weight diff',
    ],
    _cells(whole),
  ]
  cells += [_cells(row) for row in others if row['accum_steps'] == k]

  notes = [
    "Memory is XLA's estimate for this device, in MiB.",
    '"weight diff" is the largest difference from `none`, the whole batch, '
    'after one SGD update.',
    'compare.png and compare.json have more values of k.',
  ]
  if any((row['max_param_diff'] or 0) > _ROUNDING for row in rows):
    causes = '; '.join(possible_causes)
    notes.append(f'What could explain the larger differences: {causes}.')
  notes.append(_verdict(whole, others))
  return f'{tables.grid(cells)}\n{tables.wrap(" ".join(notes))}'


def _cells(row: Row) -> list[str]:
  speed = row['examples_per_second']
  difference = row['max_param_diff']
  return [
    row['accumulation'],
    str(row['accum_steps']),
    tables.mib(row['accumulator']),
    tables.mib(row['temporaries']),
    tables.mib(row['peak']),
    "won't fit" if speed is None else f'{speed:,.0f}',
    'unavailable' if difference is None else f'{difference:.1e}',
  ]


def _verdict(whole: Row, others: list[Row]) -> str:
  """Compares the leanest accumulation with the whole batch."""
  accumulating = [
    row for row in others if row['accum_steps'] > 1 and row['peak']
  ]
  if not accumulating:
    return ''

  leanest = min(accumulating, key=_peak_or_infinity)
  saves = _peak_or_infinity(leanest) < _peak_or_infinity(whole)
  return (
    f'Accumulation {"saves" if saves else "costs"} memory here. Its lowest '
    f'peak is {tables.mib(leanest["peak"])} MiB, for {leanest["accumulation"]} '
    f'at k = {leanest["accum_steps"]}.'
  )


def _peak_or_infinity(row: Row) -> float:
  """The compiler gives no peak for an update that it finds too large."""
  return np.inf if row['peak'] is None else row['peak']


def draw(rows: list[Row]) -> Figure:
  """Draws a column for each sweep: the peak, its parts, and the speed."""
  figure = Figure(figsize=(11, 10), dpi=90, layout='constrained')
  panels = figure.subplots(3, 2, height_ratios=[2, 3, 2])
  for column, (sweep, title) in enumerate(_TITLES.items()):
    peak_axes, parts_axes, speed_axes = panels[:, column]
    sweep_rows = [row for row in rows if row['sweep'] == sweep]

    peaks = np.array([row['peak'] for row in sweep_rows], float) / memory.MIB
    _draw_against_k(peak_axes, sweep_rows, peaks)
    peak_axes.set(title=title, ylabel='peak memory (MiB)')

    labelled = {
      f'{row["accumulation"]}, k = {row["accum_steps"]}': row
      for row in sweep_rows
    }
    plots.draw_peaks(parts_axes, labelled)

    speeds = np.array([row['examples_per_second'] for row in sweep_rows], float)
    _draw_against_k(speed_axes, sweep_rows, speeds)
    speed_axes.set(ylabel='speed (examples/s)')

  panels[0, 0].legend()
  parts, labels = panels[1, 0].get_legend_handles_labels()
  figure.legend(
    parts, labels, loc='outside lower center', ncols=3, frameon=False
  )
  return figure


def _draw_against_k(axes: Axes, rows: list[Row], values: np.ndarray) -> None:
  """Draws a line for each strategy, given a value for each row."""
  ks = sorted({row['accum_steps'] for row in rows})
  for accumulation, marker in _MARKERS.items():
    is_own = [row['accumulation'] == accumulation for row in rows]
    # With the batch fixed, `none` has one value, which holds for every k.
    line = np.broadcast_to(values[is_own], len(ks))
    axes.plot(
      ks, line, label=accumulation, marker=marker, markerfacecolor='none'
    )

  axes.set(xscale='log', xlabel='k (micro-batches per update)', ylim=0)
  axes.set_xticks(ks, [str(k) for k in ks])
  axes.minorticks_off()
