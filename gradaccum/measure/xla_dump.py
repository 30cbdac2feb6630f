"""Reads which arrays fill a step from the files that XLA writes as it compiles.

Their format may change. Lines that don't match are ignored.
"""

import pathlib
import re
from typing import NamedTuple

import jax
import numpy as np

from gradaccum.measure import memory

# f32[2,3]
_TYPE = r'(?P<kind>pred|bf|[fsuc])(?P<bits>\d\w*|)\[(?P<shape>[\d,]*)\]'
# = f32[2,3]{1,0} constant(
_CONSTANT = re.compile(rf'= {_TYPE}\S* constant\(')
# value: <9 dot.1 @0> (size=24,offset=64): f32[2,3]
_VALUE = re.compile(
  r' value: <\d+ (?P<name>[^\s{]+)(?P<index>\{[\d,]*\})?.*?> '
  rf'\(size=(?P<size>\d+),offset=(?P<offset>\d+)\): {_TYPE}'
)
# dot.1{}:39-41
_LIVE_RANGE = re.compile(r'^ +(\S+\}):(\d+)-(\d+)$', re.MULTILINE)

_DTYPES = {
  'pred': 'bool',
  'bf': 'bfloat',
  'f': 'float',
  's': 'int',
  'u': 'uint',
  'c': 'complex',
}


class Contents(NamedTuple):
  """What a step holds at its peak."""

  arguments_and_results: list[memory.Shard]
  temporaries: list[memory.Shard]
  constant_bytes: int  # XLA's peak leaves these out.


class _Buffer(NamedTuple):
  address: tuple[int, int]  # The allocation, and the offset within it.
  first: int  # The operations that it lives between, inclusive.
  last: int
  array: memory.Shard


def read(folder: pathlib.Path) -> Contents:
  """Reads the folder that was the flag `xla_dump_to` for one compilation."""
  assignment = _text(folder, 'buffer-assignment') + _text(folder, 'live-range')
  lives = {
    name: (int(first), int(last))
    for name, first, last in _LIVE_RANGE.findall(assignment)
  }

  arguments_and_results = []
  temporaries = []
  for number, allocation in enumerate(assignment.split('\nallocation ')):
    buffers = _buffers(number, allocation, lives)
    heading = allocation.partition('\n')[0]
    if buffers and ('parameter' in heading or 'live-out' in heading):
      # It lasts the whole step, though XLA may lend it to smaller arrays.
      owner = max(buffers, key=lambda buffer: (buffer.array.size, buffer.last))
      arguments_and_results.append(owner.array)
    elif 'constant' not in heading:
      temporaries += buffers

  program = _text(folder, 'before_optimizations')
  constants = [_shape(match) for match in _CONSTANT.finditer(program)]
  return Contents(
    arguments_and_results, _at_peak(temporaries), memory.nbytes(constants)
  )


def _text(folder: pathlib.Path, ending: str) -> str:
  paths = folder.glob(f'*{ending}.txt')
  return ''.join(path.read_text(errors='replace') for path in paths)


def _shape(match: re.Match[str]) -> jax.ShapeDtypeStruct:
  bits = re.sub(r'^(\d)e', r'\1_e', match['bits'])  # As in float8_e5m2.
  shape = tuple(int(length) for length in match['shape'].split(',') if length)
  return jax.ShapeDtypeStruct(shape, _DTYPES[match['kind']] + bits)


def _buffers(
  number: int, allocation: str, lives: dict[str, tuple[int, int]]
) -> list[_Buffer]:
  """Returns the arrays that take turns in one allocation."""
  buffers = []
  for match in _VALUE.finditer(allocation):
    name = match['name'] + (match['index'] or '{}')
    if name in lives:
      first, last = lives[name]
      address = number, int(match['offset'])
      array = memory.shard_of(_shape(match))._replace(size=int(match['size']))
      buffers.append(_Buffer(address, first, last, array))
  return buffers


def _at_peak(buffers: list[_Buffer]) -> list[memory.Shard]:
  """Returns the arrays that are alive when the most bytes are."""
  # XLA's lives overlap where a result overwrites its operand. To count such a
  # pair once, end each life before the next at the same address begins.
  buffers = sorted(buffers, key=lambda x: (x.address, x.first, x.last))
  for i in range(len(buffers) - 1):
    buffer, successor = buffers[i], buffers[i + 1]
    if buffer.address == successor.address:
      buffers[i] = buffer._replace(last=min(buffer.last, successor.first - 1))

  end = max((buffer.last for buffer in buffers), default=0)
  bytes_alive = np.zeros(end + 1, np.int64)
  for buffer in buffers:
    bytes_alive[buffer.first : buffer.last + 1] += buffer.array.size

  moment = bytes_alive.argmax()
  return [
    buffer.array for buffer in buffers if buffer.first <= moment <= buffer.last
  ]
