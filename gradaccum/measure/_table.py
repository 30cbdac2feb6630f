"""The table of one update: its columns add up by eye."""

from collections.abc import Mapping, Sequence
import math
from typing import Any

from gradaccum.measure import tables
from gradaccum.measure.trace import Row

_MOST_ROWS, _AT_EACH_END = 16, 4
MEMORY_NOTE = (
    'Memory is measured in a slow replay, which keeps every activation as an '
    'array. The compiled program is laid out differently.')


def update(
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
      'micro-step', 'examples', 'loss', 'gradient', 'accumulator', 'value',
      'forward', 'backward']]
  cells += _shorten([[
      f'{row["micro_step"]}/{k}', _count(row['examples']),
      _number(row['loss'], '.4f'), _number(row['watched_grad_sum'], sums),
      _number(row['watched_accumulator'], sums), _number(value, moves),
      *_memory(row)] for row, value in zip(rows, values, strict=False)])
  cells.append([
      'divide by', _count(count),
      _number(sum(losses) / count if known else None, '.4f'), '',
      _number(last['watched_mean'], means), '', '', ''])
  cells.append([
      'update', '', '', '', 'optimizer' if rate is None else f'x {-rate:.4g}',
      _number(values[-1], moves), '', ''])
  if whole := last.get('whole_batch'):
    cells.append([
        'whole batch', _count(count), _number(whole['loss'], '.4f'), '',
        _number(whole['watched_grad'], means), '', *_memory(whole)])

  grid = tables.grid(cells)
  header = grid.partition('\n')[0]
  middle = header.index('value') + len('value')
  pieces = 'micro-batch' if k == 1 else 'micro-batches'
  lines = [
      f'update {last["update"]}: {_count(count)} examples as {k} {pieces}',
      f'one weight, {weight}'.rjust(middle)
      + 'MiB in use after'.rjust(len(header) - middle), grid]
  if 'mini_step' in last:
    lines += ['MultiSteps, after each micro-step:', tables.grid([
        ['micro-step', 'mini_step', 'gradient_step', 'moves the weight by'],
        *_shorten([[
            f'{row["micro_step"]}/{k}', row['mini_step'], row['gradient_step'],
            _number(_minus(row['watched_value'], value), moves)]
            for row, value in zip(rows, values, strict=False)])])]
  return '\n'.join(lines)


def _shorten(rows: list[list[object]]) -> list[list[object]]:
  if len(rows) <= _MOST_ROWS:
    return rows
  return [*rows[:_AT_EACH_END], ['...'] * len(rows[0]), *rows[-_AT_EACH_END:]]


def _memory(row: Mapping[str, Any]) -> list[str]:
  sizes = row.get('bytes_after_forward'), row.get('bytes_after_backward')
  return ['-' if size is None else tables.mib(size, '') for size in sizes]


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
