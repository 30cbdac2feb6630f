"""Figures as text, narrow enough for a notebook."""

from collections.abc import Sequence
import textwrap

from gradaccum.measure import memory

PARTS = {
  'params': 'weights',
  'model_state': 'model state',
  'optimizer_state': 'optimizer state',
  'accumulator': 'accumulator',
  'batch': 'batch',
  'temporaries': 'temporaries',
}


def mib(size: int | None, unit: str = ' MiB') -> str:
  if size is None:
    return 'unavailable'
  if 0 < size < 0.005 * memory.MIB:
    return f'<0.01{unit}'
  return f'{size / memory.MIB:,.2f}{unit}'


def prose(text: str) -> str:
  """Wraps text, but never between a figure and its unit."""
  return textwrap.fill(text.replace(' MiB', '\0MiB'), 92).replace('\0', ' ')


def grid(rows: Sequence[Sequence[object]]) -> str:
  """Aligns the rows, of which the first is the header, to the right."""
  cells = [[str(cell) for cell in row] for row in rows]
  widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
  return '\n'.join(
    '  '.join(map(str.rjust, row, widths)).rstrip() for row in cells
  )
