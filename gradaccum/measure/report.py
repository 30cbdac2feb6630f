"""The table of one update, for `watch` and the trainer alike."""

from collections.abc import Mapping, Sequence
import dataclasses
import io
import math
from typing import Any

from gradaccum import checks
from gradaccum.measure import tables
from gradaccum.measure.record import BYTES
from gradaccum.measure.record import Row

_MOST_SHOWN, _AT_EACH_END = 16, 4  # Of the micro-steps.
_COLUMNS = (  # Each title takes two lines.
    ('', 'micro-step'), ('', 'count'), ('summed', 'loss'), ('its', 'gradient'),
    ('sum so far:', 'accumulator'), ("weight's", 'value'), ('MiB', 'before'),
    ('MiB after', 'forward'), ('MiB after', 'backward'))


@dataclasses.dataclass(repr=False)
class Report:
  """What happened in one update. It prints as its verdict, and a table.

  Attributes:
    rows: a dict per micro-step, with the fields of trace.jsonl.
    weight: the name of the weight that the table follows.
    value_before: its value before the update.
    rate: the update's learning rate.
    headline: the verdict, in words.
    verdict: as from `check`, if the gradient is not the whole batch's.
    notes: what else was seen, and what was skipped.
  """

  rows: list[Row]
  weight: str
  value_before: float
  rate: float
  headline: str = "Can't tell: nothing was compared with the whole batch."
  verdict: checks.Verdict | None = None
  notes: list[str] = dataclasses.field(default_factory=list)

  @property
  def difference(self) -> float | None:
    """From the whole batch's gradient, over that one's norm."""
    return self.rows[-1].get('difference') if self.rows else None

  def plot(self) -> Any:
    """Returns a Matplotlib figure of the memory over time."""
    from gradaccum.measure import plots  # Matplotlib is slow to import.

    return plots.memory_over_time(self.rows)

  def summary(self) -> str:
    return '\n'.join(map(tables.prose, [self.headline, *self.notes]))

  def table(self, explained: bool = True) -> str:
    """Shows the micro-steps, their sum, the mean, and the whole batch."""
    rows, last, k = self.rows, self.rows[-1], len(self.rows)
    count = sum(row['examples'] for row in rows)
    loss = sum(math.nan if row['loss_sum'] is None else row['loss_sum']
               for row in rows)
    sums = _style([row['watched_accumulator'] for row in rows])
    means = _style([last['watched_mean']])
    # A micro-step works with the value that the one before it left.
    values = [self.value_before, *(row['watched_value'] for row in rows)]

    steps: list[list[object]] = [[
        f'{row["micro_step"]}/{k}', f'{row["examples"]:,.7g}',
        _number(row['loss_sum'], '.4f'), _number(row['watched_grad_sum'], sums),
        _number(row['watched_accumulator'], sums), _number(value, '.6f'),
        *_memory(row)] for row, value in zip(rows, values, strict=False)]
    totals: list[list[object]] = [
        ['sum', f'{count:,.7g}', _number(loss, '.4f'),
         _number(last['watched_accumulator'], sums)],
        ['sum / count', '', _number(loss / (count or math.nan), '.4f'),
         _number(last['watched_mean'], means)]]
    if whole := last.get('whole_batch'):
      totals.append([
          'whole batch', '', _number(whole['loss'], '.4f'),
          _number(whole['watched_grad'], means), '', '', *_memory(whole)])

    cells = [*zip(*_COLUMNS, strict=True), *_shorten(steps, ['...']), *totals]
    sizes = sorted({row['rows'] for row in rows})
    each = f'{sizes[0]:,}' + f' to {sizes[-1]:,}' * (len(sizes) > 1)
    return '\n'.join([
        f'update {last["update"]}: {k} micro-batch{"es" * (k > 1)} of {each}. '
        f'The gradients are those of one weight, {self.weight}.',
        tables.grid([
            [*line, *[''] * (len(_COLUMNS) - len(line))] for line in cells]),
        *(tables.prose(text) for text in (
            self._describe_move(count, means), _describe_counters(rows),
            _describe_memory(rows) * explained) if text)])

  def _describe_move(self, count: float, style: str) -> str:
    last = self.rows[-1]
    mean, after = last['watched_mean'], last['watched_value']
    if not mean or after is None:
      return ''
    move = after - self.value_before
    text = (f'The optimizer was given {mean:{style}}, and moved the weight by '
            f'{move:{_style([move])}}, which is {move / mean:.3g} times that. '
            f'The learning rate in this update is {self.rate:.3g}.')
    if not math.isclose(move, -self.rate * mean, rel_tol=0.02):
      text += (' Plain SGD would move it by minus the rate times the gradient; '
               'momentum, Adam, clipping and decay change that.')
    divided = (last['watched_accumulator'] or 0) / (count or math.nan)
    if not math.isclose(mean, divided, rel_tol=1e-2):
      text += f' The sum over the count is {divided:{style}}, not what it got.'
    return text

  def __repr__(self) -> str:
    return self.summary() + (f'\n\n{self.table()}' if self.rows else '')

  def _ipython_display_(self) -> None:
    observed = self.rows and self.rows[0]['bytes_before'] is not None
    display(self, self.plot() if observed else None)


def display(report: object, figure: Any) -> None:
  """In a notebook, shows a report and then its picture, if it has one."""
  from IPython import display as notebook

  print(report)
  if figure:
    picture = io.BytesIO()
    figure.savefig(picture, format='png')
    notebook.display(notebook.Image(picture.getvalue()))


def _describe_counters(rows: Sequence[Row]) -> str:
  if 'mini_step' not in rows[0]:
    return ''
  mini, full = (', '.join(_shorten([str(row[name]) for row in rows], '...'))
                for name in ('mini_step', 'gradient_step'))
  return (f"MultiSteps' counters after each call: mini_step {mini}; "
          f'gradient_step {full}.')


def _describe_memory(rows: Sequence[Row]) -> str:
  if rows[0]['bytes_before'] is None:
    return ''
  text = ('To observe the memory, each pass was run again by itself. The '
          'forward pass keeps activations for the backward pass, which frees '
          'them and leaves a gradient.')
  if len(rows) > 1 and len({tuple(_memory(row)) for row in rows}) == 1:
    text += ' The equal rows are the point: nothing piles up, whatever k is.'
  return text


def _shorten(items: list, gap: Any) -> list:
  if len(items) <= _MOST_SHOWN:
    return items
  return [*items[:_AT_EACH_END], gap, *items[-_AT_EACH_END:]]


def _memory(row: Mapping[str, Any]) -> list[str]:
  return ['-' if row[name] is None else tables.mib(row[name], '')
          for name in BYTES]


def _style(values: Sequence[float | None]) -> str:
  """Returns a format that shows four digits of the largest value, or more."""
  largest = max(abs(x or 0) for x in values) or 1
  decimals = 3 - math.floor(math.log10(largest))
  return f'+.{max(decimals, 4)}f' if -3 < decimals < 11 else '+.3e'


def _number(value: float | None, style: str) -> str:
  if value is None or math.isnan(value):
    return '-'
  return format(value + 0.0, style if abs(value) < 1e7 else '.3e')
