"""Figures as text, narrow enough for a notebook."""

from collections.abc import Iterable, Sequence
import textwrap

from gradaccum.measure import memory

_WIDTH = 92
_UNBREAKABLE_SPACE = '\N{NO-BREAK SPACE}'

# The parts of a step's peak: each one's key in a row, and its name in print.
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


def percent(fraction: float) -> str:
  return '<1%' if 0 < fraction < 0.01 else f'{fraction:,.0%}'


def array_type(shape: Sequence[int], dtype: memory.DType) -> str:
  """Returns a name such as 'float32[2, 3]'."""
  return f'{dtype}{list(shape)}'


def prose(text: str, indent: str = '') -> str:
  """Wraps text, but never between a figure and its unit."""
  text = text.replace(' MiB', f'{_UNBREAKABLE_SPACE}MiB')
  wrapped = textwrap.fill(text, _WIDTH, subsequent_indent=indent)
  return wrapped.replace(_UNBREAKABLE_SPACE, ' ')


def bullet(text: str) -> str:
  return prose(f'- {text}', indent='  ')


def page(paragraphs: Iterable[str]) -> str:
  """Wraps the paragraphs that have no line breaks of their own."""
  wrapped = [text if '\n' in text else prose(text) for text in paragraphs]
  return '\n\n'.join(wrapped)


def grid(rows: Sequence[Sequence[object]]) -> str:
  """Aligns the rows, of which the first is the header, to the right."""
  cells = [[str(cell) for cell in row] for row in rows]
  widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
  return '\n'.join(
    '  '.join(map(str.rjust, row, widths)).rstrip() for row in cells
  )
