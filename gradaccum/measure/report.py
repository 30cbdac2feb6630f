"""What `watch` returns: a verdict, and the table of one update."""

import dataclasses
import io
import math
from typing import NamedTuple

from matplotlib.figure import Figure

from gradaccum.checks.verdict import Verdict
from gradaccum.measure import plots, tables
from gradaccum.measure.record import MemoryReading, Row

_MOST_STEPS_SHOWN = 16
_STEPS_AT_EACH_END = 4  # If there are more than that.
_WIDTH = 100

_NOT_COMPARED = Verdict(
  'unknown', "Can't tell: nothing was compared with the whole batch."
)


class _Line(NamedTuple):
  """The cells of one line of the table."""

  label: str
  examples: str = ''
  loss: str = ''
  gradient: str = ''
  accumulator: str = ''
  value: str = ''
  memory: tuple[str, str, str] = ('', '', '')

  def without_memory(self) -> list[str]:
    return [
      self.label,
      self.examples,
      self.loss,
      self.gradient,
      self.accumulator,
      self.value,
    ]


_HEADER = [
  _Line(
    label='',
    loss='summed',
    gradient='its',
    accumulator='sum so far:',
    value="weight's",
    memory=('MiB', 'MiB after', 'MiB after'),
  ),
  _Line(
    label='micro-step',
    examples='count',
    loss='loss',
    gradient='gradient',
    accumulator='accumulator',
    value='value',
    memory=('before', 'forward', 'backward'),
  ),
]


@dataclasses.dataclass(repr=False)
class Report:
  """What happened in one update. It prints as its verdict, and a table.

  Attributes:
    rows: one for each micro-step; none if the update did not fit in memory.
    weight: the name of the weight that the table follows.
    rate: the update's learning rate.
    outcome: of the comparison with the whole batch, whether it passed or not.
    notes: what else was seen, and what was skipped.
  """

  rows: list[Row]
  weight: str
  rate: float
  outcome: Verdict = _NOT_COMPARED
  notes: list[str] = dataclasses.field(default_factory=list)

  @property
  def headline(self) -> str:
    return self.outcome.text

  @property
  def verdict(self) -> Verdict | None:
    """None for a pass, and otherwise as from `check`."""
    return None if self.outcome.cause is None else self.outcome

  @property
  def difference(self) -> float | None:
    """From the whole batch's gradient, over that one's norm."""
    return self.rows[-1].get('difference') if self.rows else None

  def plot(self) -> Figure:
    """Returns a picture of the memory over time."""
    return plots.memory_over_time(self.rows)

  def table(self) -> str:
    """Shows the micro-steps, their sum, the mean, and the whole batch."""
    title = (
      f'One update: {_describe_micro_batches(self.rows)}. The gradients are '
      f'those of one weight, {self.weight}.'
    )
    sum_format = _format_for([row['watched_accumulator'] for row in self.rows])
    lines = [
      *_HEADER,
      *_step_lines(self.rows, sum_format),
      *_total_lines(self.rows, sum_format),
    ]
    footnote = (
      f'The last micro-step moves it by SGD at rate {self.rate:.3g}. The '
      'MiB are arrays alive between passes, each run again by itself.'
    )
    return '\n'.join(
      [tables.prose(title), _lay_out(lines), tables.prose(footnote)]
    )

  def __repr__(self) -> str:
    paragraphs = [self.headline, *self.notes]
    summary = '\n'.join(tables.prose(text) for text in paragraphs)
    return f'{summary}\n\n{self.table()}' if self.rows else summary

  def _ipython_display_(self) -> None:
    has_memory = self.rows and self.rows[0]['bytes_before'] is not None
    display(self, self.plot() if has_memory else None)


def display(report: object, figure: Figure | None) -> None:
  """In a notebook, shows a report and then its picture, if it has one."""
  from IPython import display as notebook

  print(report)
  if figure:
    picture = io.BytesIO()
    figure.savefig(picture, format='png')
    notebook.display(notebook.Image(picture.getvalue()))


def _describe_micro_batches(rows: list[Row]) -> str:
  noun = 'micro-batch' if len(rows) == 1 else 'micro-batches'
  smallest = min(row['rows'] for row in rows)
  largest = max(row['rows'] for row in rows)
  if smallest == largest:
    return f'{len(rows)} {noun} of {smallest:,}'
  return f'{len(rows)} {noun} of {smallest:,} to {largest:,}'


def _step_lines(rows: list[Row], sum_format: str) -> list[_Line]:
  lines = [
    _Line(
      label=f'{row["micro_step"]}/{len(rows)}',
      examples=f'{row["examples"]:,.7g}',
      loss=_number(row['loss_sum'], '.4f'),
      gradient=_number(row['watched_grad_sum'], sum_format),
      accumulator=_number(row['watched_accumulator'], sum_format),
      value=_number(row['watched_value'], '.6f'),
      memory=_memory_cells(row),
    )
    for row in rows
  ]
  if len(lines) > _MOST_STEPS_SHOWN:
    lines[_STEPS_AT_EACH_END:-_STEPS_AT_EACH_END] = [_Line('...')]
  return lines


def _total_lines(rows: list[Row], sum_format: str) -> list[_Line]:
  last = rows[-1]
  count = sum(row['examples'] for row in rows)
  loss_sum = sum(
    math.nan if row['loss_sum'] is None else row['loss_sum'] for row in rows
  )
  mean_format = _format_for([last['watched_mean']])

  lines = [
    _Line(
      label='sum',
      examples=f'{count:,.7g}',
      loss=_number(loss_sum, '.4f'),
      gradient=_number(last['watched_accumulator'], sum_format),
    ),
    _Line(
      label='sum / count',
      loss=_number(loss_sum / count if count else None, '.4f'),
      gradient=_number(last['watched_mean'], mean_format),
    ),
  ]
  if whole := last.get('whole_batch'):
    lines.append(
      _Line(
        label='whole batch',
        loss=_number(whole['loss'], '.4f'),
        gradient=_number(whole['watched_grad'], mean_format),
        memory=_memory_cells(whole),
      )
    )
  return lines


def _lay_out(lines: list[_Line]) -> str:
  """Aligns the cells. If that is too wide, the memory gets a table below."""
  grid = tables.grid([[*line.without_memory(), *line.memory] for line in lines])
  if max(len(text) for text in grid.splitlines()) <= _WIDTH:
    return grid

  above = [line.without_memory() for line in lines]
  below = [[line.label, *line.memory] for line in lines if any(line.memory)]
  return f'{tables.grid(above)}\n{tables.grid(below)}'


def _memory_cells(reading: MemoryReading) -> tuple[str, str, str]:
  def cell(size: int | None) -> str:
    return '-' if size is None else tables.mib(size, '')

  return (
    cell(reading['bytes_before']),
    cell(reading['bytes_after_forward']),
    cell(reading['bytes_after_backward']),
  )


def _format_for(values: list[float | None]) -> str:
  """Returns a format that shows four digits of the largest value, or more."""
  largest = max(abs(value or 0) for value in values) or 1
  if not 1e-7 <= largest < 1e6:
    return '+.3e'
  decimals = 3 - math.floor(math.log10(largest))
  return f'+.{max(decimals, 4)}f'


def _number(value: float | None, number_format: str) -> str:
  if value is None or math.isnan(value):
    return '-'
  if abs(value) >= 1e7:
    number_format = '.3e'
  return format(value + 0.0, number_format)  # Adding 0 turns -0 into 0.
