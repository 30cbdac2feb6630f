"""The table of one update, for `watch` and the trainer alike."""

from collections.abc import Mapping, Sequence
import dataclasses
import io
import math
from typing import Any

from gradaccum import checks
from gradaccum.measure import tables
from gradaccum.measure.record import Row

_MOST_ROWS, _AT_EACH_END = 16, 4
MEMORY_NOTE = (
    '"held" stays between micro-steps. "activations" are observed in a replay, '
    'which keeps them all. The compiled program keeps fewer, but has other '
    'temporaries, so the two need not add up to its "peak".')


@dataclasses.dataclass(repr=False)
class Report:
  """What happened in one update. It prints as a table.

  Attributes:
    rows: a dict per micro-step, with the fields of trace.jsonl.
    weight: the name of the weight that the table follows.
    value_before: its value before the update.
    rate: the learning rate, if the update is known to be plain SGD.
    gradients: how many numbers the gradient has.
    verdict: what `check` says, if the result is not the whole batch's.
    notes: what was skipped and why, and how to read the memory.
  """

  rows: list[Row]
  weight: str
  value_before: float
  rate: float | None
  gradients: int
  verdict: checks.Verdict | None = None
  notes: list[str] = dataclasses.field(default_factory=list)

  @property
  def difference(self) -> float | None:
    """From the whole batch's gradient, over that one's norm."""
    return self.rows[-1].get('difference')

  def plot(self) -> Any:
    """Returns a Matplotlib figure of the memory over time."""
    from gradaccum.measure import plots  # Matplotlib is slow to import.

    return plots.memory_over_time(self.rows)

  def __repr__(self) -> str:
    lines = list(self.notes)
    if self.difference is not None:
      lines.insert(0, (
          f"All {self.gradients:,} gradients match the whole batch's, to "
          f'{self.difference:.0e}.' if self.difference <= checks.FLOAT32 else
          f"The gradient differs from the whole batch's by "
          f'{self.difference:.2g} of its size.'))
    elif 'whole_batch' in self.rows[-1]:
      lines.insert(0, 'A gradient of zeros or NaNs proves nothing.')
    if self.verdict is not None:
      lines.insert(self.difference is not None, self.verdict.text)
    text = table(self.rows, self.weight, self.value_before, self.rate)
    return '\n'.join([text, *map(tables.prose, lines)])

  def _ipython_display_(self) -> None:
    observed = self.rows[0].get('bytes_before') is not None
    display(self, self.plot() if observed else None)


def display(report: object, figure: Any) -> None:
  """In a notebook, shows a report and then its picture, if it has one."""
  from IPython import display as notebook

  print(report)
  if figure:
    picture = io.BytesIO()
    figure.savefig(picture, format='png')
    notebook.display(notebook.Image(picture.getvalue()))


def table(
    rows: Sequence[Row], weight: str, value_before: float | None,
    rate: float | None,
) -> str:
  """Shows the micro-steps, the division, the update and the whole batch."""
  k, last = len(rows), rows[-1]
  count = sum(row['examples'] for row in rows)
  losses = [row['examples'] * (row['loss'] or 0) for row in rows]
  known = count and None not in [row['loss'] for row in rows if row['examples']]
  # A micro-step works with the value that the one before it left.
  values = [value_before, *(row['watched_value'] for row in rows)]
  move = _minus(values[-1], value_before)
  sums = _style([row['watched_accumulator'] for row in rows], 4, '+')
  means, moves = _style([last['watched_mean']], 4, '+'), _style([move], 2, '')

  cells: list[list[object]] = [[
      'micro-step', 'count', 'loss', 'gradient', 'accumulator', 'value',
      'held', 'activations', 'peak']]
  cells += _shorten([[
      f'{row["micro_step"]}/{k}', _count(row['examples']),
      _number(row['loss'], '.4f'), _number(row['watched_grad_sum'], sums),
      _number(row['watched_accumulator'], sums), _number(value, moves),
      *_memory(row)] for row, value in zip(rows, values, strict=False)])
  cells.append([
      'divide by', _count(count),
      _number(sum(losses) / count if known else None, '.4f'), '',
      _number(last['watched_mean'], means), '', '', '', ''])
  step = f'moves {_number(move, "+" + moves)}' if rate is None else (
      f'x {-rate:.4g}')
  cells.append([
      'update', '', '', '', step, _number(values[-1], moves), '', '', ''])
  if whole := last.get('whole_batch'):
    cells.append([
        'whole batch', _count(count), _number(whole['loss'], '.4f'), '',
        _number(whole['watched_grad'], means), '', *_memory(whole)])

  grid = tables.grid(cells)
  header = grid.partition('\n')[0]
  value_end = header.index('value') + len('value')
  observed_end = header.index('activations') + len('activations')
  lines = [
      f'update {last["update"]}: {_split(rows)}',
      f'one weight, {weight}'.rjust(value_end)
      + 'MiB observed'.rjust(observed_end - value_end)
      + "XLA's".rjust(len(header) - observed_end), grid]
  if 'mini_step' in last:
    lines += ['MultiSteps, after each micro-step:', tables.grid([
        ['micro-step', 'mini_step', 'gradient_step', 'moves the weight by'],
        *_shorten([[
            f'{row["micro_step"]}/{k}', row['mini_step'], row['gradient_step'],
            _number(_minus(row['watched_value'], value), moves)]
            for row, value in zip(rows, values, strict=False)])])]
  return '\n'.join(lines)


def _split(rows: Sequence[Row]) -> str:
  text = f'{len(rows)} micro-batch{"es" if len(rows) > 1 else ""}'
  if 'rows' not in rows[0]:
    return text
  sizes = [row['rows'] for row in rows]
  each = f'{min(sizes):,}' + f' to {max(sizes):,}' * (len(set(sizes)) > 1)
  return f'{sum(sizes):,} rows as {text} of {each}'


def _shorten(rows: list[list[object]]) -> list[list[object]]:
  if len(rows) <= _MOST_ROWS:
    return rows
  return [*rows[:_AT_EACH_END], ['...'] * len(rows[0]), *rows[-_AT_EACH_END:]]


def _memory(row: Mapping[str, Any]) -> list[str]:
  held = row.get('bytes_before')
  activations = _minus(row.get('bytes_after_forward'), held)
  return [
      '-' if size is None else tables.mib(int(size), '')
      for size in (held, activations, row.get('peak_bytes'))]


def _style(values: Sequence[float | None], digits: int, sign: str) -> str:
  """Returns a format that shows `digits` of the largest value, or more."""
  largest = max(abs(x or 0) for x in values) or 1
  decimals = digits - 1 - math.floor(math.log10(largest))
  return f'{sign}.{max(decimals, 4)}f' if -3 < decimals < 11 else f'{sign}.3e'


def _number(value: float | None, style: str) -> str:
  if value is None:
    return '-'
  return format(value + 0.0, style if abs(value) < 1e7 else '.3e')


def _count(count: float) -> str:
  return f'{count:,.0f}' if count == int(count) else f'{count:.4g}'


def _minus(a: float | None, b: float | None) -> float | None:
  return None if a is None or b is None else a - b
