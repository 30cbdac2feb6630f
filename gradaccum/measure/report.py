"""What `watch` returns: a verdict, and the table of one update."""

from collections.abc import Mapping, Sequence
import dataclasses
import io
import math
from typing import Any

from gradaccum.checks.compare import Verdict
from gradaccum.measure import plots, tables
from gradaccum.measure.record import BYTES, Row

_MOST_SHOWN, _AT_EACH_END = 16, 4  # Of the micro-steps.
_WIDTH = 100
_COLUMNS = (  # Each title takes two lines.
  ('', 'micro-step'),
  ('', 'count'),
  ('summed', 'loss'),
  ('its', 'gradient'),
  ('sum so far:', 'accumulator'),
  ("weight's", 'value'),
  ('MiB', 'before'),
  ('MiB after', 'forward'),
  ('MiB after', 'backward'),
)


@dataclasses.dataclass(repr=False)
class Report:
  """What happened in one update. It prints as its verdict, and a table."""

  rows: list[Row]
  weight: str  # The name of the weight that the table follows.
  rate: float  # The update's learning rate.
  headline: str = "Can't tell: nothing was compared with the whole batch."
  verdict: Verdict | None = None  # As from `check`; None for a pass.
  notes: list[str] = dataclasses.field(default_factory=list)

  @property
  def difference(self) -> float | None:
    """From the whole batch's gradient, over that one's norm."""
    return self.rows[-1].get('difference') if self.rows else None

  def plot(self) -> Any:
    """Returns a Matplotlib figure of the memory over time."""
    return plots.memory_over_time(self.rows)

  def table(self) -> str:
    """Shows the micro-steps, their sum, the mean, and the whole batch."""
    rows, last, k = self.rows, self.rows[-1], len(self.rows)
    count = sum(row['examples'] for row in rows)
    loss = sum(
      math.nan if row['loss_sum'] is None else row['loss_sum'] for row in rows
    )
    sums = _style([row['watched_accumulator'] for row in rows])
    means = _style([last['watched_mean']])

    steps: list[list[object]] = [
      [
        f'{row["micro_step"]}/{k}',
        f'{row["examples"]:,.7g}',
        _number(row['loss_sum'], '.4f'),
        _number(row['watched_grad_sum'], sums),
        _number(row['watched_accumulator'], sums),
        _number(row['watched_value'], '.6f'),
        *_memory(row),
      ]
      for row in rows
    ]
    if k > _MOST_SHOWN:
      steps[_AT_EACH_END:-_AT_EACH_END] = [['...']]
    totals: list[list[object]] = [
      [
        'sum',
        f'{count:,.7g}',
        _number(loss, '.4f'),
        _number(last['watched_accumulator'], sums),
      ],
      [
        'sum / count',
        '',
        _number(loss / (count or math.nan), '.4f'),
        _number(last['watched_mean'], means),
      ],
    ]
    if whole := last.get('whole_batch'):
      totals.append(
        [
          'whole batch',
          '',
          _number(whole['loss'], '.4f'),
          _number(whole['watched_grad'], means),
          '',
          '',
          *_memory(whole),
        ]
      )

    cells = [
      [*line, *[''] * (len(_COLUMNS) - len(line))]
      for line in (*zip(*_COLUMNS, strict=True), *steps, *totals)
    ]
    grid = tables.grid(cells)
    if max(map(len, grid.splitlines())) > _WIDTH:  # Put the memory below.
      grid = '\n'.join(
        map(
          tables.grid,
          ([x[:-3] for x in cells], [x[:1] + x[-3:] for x in cells if x[-1]]),
        )
      )

    sizes = sorted({row['rows'] for row in rows})
    each = f'{sizes[0]:,}' + f' to {sizes[-1]:,}' * (len(sizes) > 1)
    title = (
      f'One update: {k} micro-batch{"es" * (k > 1)} of {each}. The '
      f'gradients are those of one weight, {self.weight}.'
    )
    note = (
      f'The last micro-step moves it by SGD at rate {self.rate:.3g}. The '
      'MiB are arrays alive between passes, each run again by itself.'
    )
    return '\n'.join([tables.prose(title), grid, tables.prose(note)])

  def __repr__(self) -> str:
    summary = '\n'.join(map(tables.prose, [self.headline, *self.notes]))
    return summary + (f'\n\n{self.table()}' if self.rows else '')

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


def _memory(row: Mapping[str, Any]) -> list[str]:
  return [
    '-' if row[name] is None else tables.mib(row[name], '') for name in BYTES
  ]


def _style(values: Sequence[float | None]) -> str:
  """Returns a format that shows four digits of the largest value, or more."""
  largest = max(abs(x or 0) for x in values) or 1
  decimals = 3 - math.floor(math.log10(largest))
  return f'+.{max(decimals, 4)}f' if -3 < decimals < 11 else '+.3e'


def _number(value: float | None, style: str) -> str:
  if value is None or math.isnan(value):
    return '-'
  return format(value + 0.0, style if abs(value) < 1e7 else '.3e')
