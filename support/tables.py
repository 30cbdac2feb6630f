"""The two tables, as text: an update's micro-steps, and XLA's peaks."""

from collections.abc import Mapping, Sequence
import textwrap

import jax

from support import memory, sizes, trace_rows
from support.trace_rows import TraceRow
from support.trace_rows import WholeBatch
from support.types import Sizes

_HEADING = """\
                                                            MiB   after    after
micro-step count loss sum gradient accumulator    weight before forward backward
"""
_MOST_ROWS = 16
_ROWS_AT_EACH_END = 4  # Of a table that has more.
_ROUNDING = 1e-4  # Rounding in float32 gives a difference of about 1e-6.


def micro_steps(rows: list[TraceRow], possible_causes: Sequence[str]) -> str:
  """Returns the first table, in which one weight's gradients add up."""
  last_row = rows[-1]
  count = sum(row['examples'] for row in rows)
  mean_loss = trace_rows.mean(sum(row['loss_sum'] for row in rows), count)

  lines = [
    '',
    f'update {last_row["update"]}, at rate {last_row["learning_rate"]:.3g}. '
    f'Gradients of one weight, {last_row["watched"]}:',
    _HEADING.rstrip(),
    *_abridge([_micro_step_line(row) for row in rows]),
    _mean_line('sum / count', count, mean_loss, last_row['watched_mean']),
  ]

  if 'whole_batch' in last_row:
    whole = last_row['whole_batch']
    line = _mean_line(
      'whole batch', count, whole['loss'], whole['watched_grad']
    )
    empty_weight_column = ' ' * 10
    lines.append(line + empty_weight_column + _memory_cells(whole))
    lines.append(_verdict(last_row['difference'], possible_causes))

  if 'mini_step' in last_row:
    mini_steps = _abridge([str(row['mini_step']) for row in rows])
    gradient_steps = _abridge([str(row['gradient_step']) for row in rows])
    lines.append(f"MultiSteps' mini_step: [{', '.join(mini_steps)}]")
    lines.append(f"MultiSteps' gradient_step: [{', '.join(gradient_steps)}]")

  if last_row['bytes_before'] is not None:
    lines.append(
      wrap(
        'The MiB are the arrays alive on one device, with each pass run by '
        'itself. The forward pass adds the activations, and the backward pass '
        'trades them for a gradient.'
      )
    )
  return '\n'.join(lines) + '\n'


def _micro_step_line(row: TraceRow) -> str:
  return (
    f'{row["micro_step"]:10}'
    f' {row["examples"]:5g}'
    f' {row["loss_sum"]:8.3f}'
    f' {row["watched_grad_sum"]:+8.4f}'
    f' {row["watched_accumulator"]:+11.4f}'
    f' {row["watched_value"]:+9.6f}'
    f'{_memory_cells(row)}'
  )


def _mean_line(label: str, count: float, loss: float, gradient: float) -> str:
  return f'{label:11} {count:4g} {loss:8.4f} {gradient:+20.6f}'


def _memory_cells(row: TraceRow | WholeBatch) -> str:
  if row['bytes_before'] is None:
    return ''
  readings = (
    row['bytes_before'],
    row['bytes_after_forward'],
    row['bytes_after_backward'],
  )
  return ' '.join(f'{mib(reading):>7}' for reading in readings)


def _verdict(difference: float | None, possible_causes: Sequence[str]) -> str:
  if difference is None:
    return "The whole batch's gradient is 0, so there is nothing to compare."
  text = (
    "Over all weights, the optimizer's gradient and the whole batch's differ "
    f'by {difference:.2g} of the norm.'
  )
  if not difference < _ROUNDING:  # A NaN is no match either.
    text += f'\nWhat could explain that: {"; ".join(possible_causes)}.'
  return text


def _abridge(items: list[str]) -> list[str]:
  """Leaves out the middle of a long list."""
  if len(items) <= _MOST_ROWS:
    return items
  return [*items[:_ROWS_AT_EACH_END], '...', *items[-_ROWS_AT_EACH_END:]]


def peaks(columns: Mapping[str, Sizes]) -> str:
  """Returns the closing table, with a column for each labelled update."""
  updates = columns.values()
  rows: dict[str, list[int | None]] = {
    'params': [update['params'] for update in updates],
    'model_state': [update['model_state'] for update in updates],
    'optimizer_state': [update['optimizer_state'] for update in updates],
    'accumulator': [update['accumulator'] for update in updates],
    'batch': [update['batch'] for update in updates],
    'sum: before a pass': [sizes.held_in(update) for update in updates],
    'temporaries': [update['temporaries'] for update in updates],
    'peak': [update['peak'] for update in updates],
  }
  cells = [["XLA's estimate, MiB", *columns]]
  for label, row in rows.items():
    cells.append([label, *map(mib, row)])

  note = wrap(
    f'This is the compiled update, on this {jax.default_backend().upper()}. '
    'Its temporaries hold the activations, a gradient and working memory. The '
    "working memory can put a peak above the first table's figures, and XLA's "
    'reuse of space can put it below. The data set and JAX itself are not '
    'counted.'
  )
  return f'\n{grid(cells)}\n{note}'


def grid(cells: Sequence[Sequence[str]]) -> str:
  """Aligns each column to the right."""
  columns = zip(*cells, strict=True)
  widths = [max(len(cell) for cell in column) for column in columns]
  lines = []
  for row in cells:
    padded = [
      cell.rjust(width) for cell, width in zip(row, widths, strict=True)
    ]
    lines.append('   '.join(padded))
  return '\n'.join(lines)


def mib(size: int | None) -> str:
  return 'unavailable' if size is None else f'{size / memory.MIB:.2f}'


def wrap(text: str) -> str:
  return textwrap.fill(text, width=80)
