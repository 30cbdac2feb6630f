"""`gradaccum.footprint`: what fills the memory of any jitted step."""

import collections
from collections.abc import Iterable, Iterator
import contextlib
import dataclasses
import pathlib
import re
import tempfile
from typing import Any, NamedTuple

import jax
from jax.experimental.compilation_cache import compilation_cache
import numpy as np

from gradaccum.measure import memory
from gradaccum.measure import tables
from gradaccum.measure.memory import Tree
from gradaccum.measure.tables import mib

_SHOWN = 6  # Kinds of array in a printed table.
_NOTABLE = 0.05  # The share of the peak that deserves a note.


@dataclasses.dataclass(frozen=True, repr=False)
class Footprint(memory.Call):
  """A step's `peak`: its `arguments`, `results` and `temporaries`, in bytes.

  Attributes:
    largest: for each kind of array alive at the peak, the heaviest first, its
      `shape`, `dtype` and `count`, and their `bytes` together.
    notes: what follows from the figures, in words.
  """

  largest: list[dict[str, Any]]
  notes: list[str]

  def __repr__(self) -> str:
    total = (
        f"XLA's peak is {mib(self.peak)}: arguments {mib(self.arguments)}, "
        f'results {mib(self.results)}, temporaries {mib(self.temporaries)}.')
    return '\n'.join([
        total, table(self.largest, self.peak), *map(tables.prose, self.notes)])


def footprint(step: Any, /, *args: Tree, **kwargs: Tree) -> Footprint:
  """Sizes one call of a step, on one device. It compiles, but runs nothing.

  Args:
    step: a function from `jax.jit`, `nnx.jit` or Equinox's `filter_jit`.
    *args: its arguments. Any array may be a `jax.ShapeDtypeStruct`.
    **kwargs: its keyword arguments.
  """
  inputs, lowered = (args, kwargs), memory.lower(step, *args, **kwargs)
  with tempfile.TemporaryDirectory() as folder, _no_compilation_cache():
    call = memory.size(lowered, inputs, xla_dump_to=folder)
    alive = _alive_at_peak(_read(folder, 'buffer-assignment', 'live-range'))
    program = _read(folder, 'before_optimizations')
  if call is None:
    raise NotImplementedError(
        f'XLA gives no sizes on the {jax.default_backend()} back end.')

  notes = []
  reusable = min(call.results, _donatable(lowered, inputs))
  if reusable > _NOTABLE * call.peak:
    notes.append(
        f'It returns {mib(reusable)} without donation, in the shapes of its '
        'arguments. If those results replace the arguments, as new weights do, '
        "let them share memory: give jit `donate_argnums`, or in Equinox "
        "`donate='all'`.")
  constants = memory.nbytes([_array(*x) for x in _CONSTANT.findall(program)])
  if constants > _NOTABLE * call.peak:
    notes.append(
        f'The peak leaves out {mib(constants)} of constants, such as arrays '
        'that the step closes over. Pass those as arguments.')
  largest = group((x.array.shape, x.array.dtype, x.size) for x in alive)
  return Footprint(**vars(call), largest=largest, notes=notes)


def group(arrays: Iterable[tuple[tuple, Any, int]]) -> list[dict[str, Any]]:
  """Adds up arrays, each a shape, dtype and size, by kind; heaviest first."""
  counts = collections.Counter(  # XLA adds and drops axes of length 1 freely.
      (tuple(n for n in shape if n != 1), dtype, size)
      for shape, dtype, size in arrays)
  kinds = [
      {'shape': shape, 'dtype': dtype, 'count': count, 'bytes': count * size}
      for (shape, dtype, size), count in counts.items()]
  return sorted(kinds, key=lambda kind: (-kind['bytes'], kind['shape']))


def table(largest: list[dict[str, Any]], total: int) -> str:
  """Shows the heaviest kinds of array, and what remains of the total."""
  if not largest:
    return 'XLA does not list the arrays.'
  shown = [x for x in largest[:_SHOWN] if x['bytes'] >= total / 100]
  return tables.grid([
      ['largest arrays', 'count', 'together'],
      *([f'{x["dtype"]}{list(x["shape"])}', x['count'], mib(x['bytes'])]
        for x in shown),
      ['the rest', '', mib(total - sum(x['bytes'] for x in shown))]])


def _donatable(lowered: jax.stages.Lowered, args: Tree) -> int:
  """Returns the bytes of results that match an argument yet to be donated."""
  def types(arrays: Iterable) -> collections.Counter:
    return collections.Counter(
        jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)

  inputs = jax.tree.leaves(lowered.args_info)
  results = types(jax.tree.leaves(lowered.out_info))
  results -= types(x for x in inputs if x.donated)
  results &= types(x for x in inputs if not x.donated)
  return memory.nbytes_like(list(results.elements()), args)


@contextlib.contextmanager
def _no_compilation_cache() -> Iterator[None]:
  """XLA writes no dump for a program that JAX finds in its persistent cache."""
  before = jax.config.values['jax_enable_compilation_cache']
  jax.config.update('jax_enable_compilation_cache', False)
  compilation_cache.reset_cache()  # JAX reads the setting only after this.
  try:
    yield
  finally:
    jax.config.update('jax_enable_compilation_cache', before)
    compilation_cache.reset_cache()


# XLA's dump. Its format may change, and lines that don't match are ignored.

_TYPE = r'(pred|bf|[fsuc])(\d\w*|)\[([\d,]*)\]'  # f32[2,3]
_CONSTANT = re.compile(rf'= {_TYPE}\S* constant\(')
_VALUE = re.compile(  # value: <9 dot.1 @0> (size=24,offset=64): f32[2,3]
    r' value: <\d+ ([^\s{]+)(\{[\d,]*\})?.*?> \(size=(\d+),offset=(\d+)\): '
    + _TYPE)
_LIVE_RANGE = re.compile(r'^ +(\S+\}):(\d+)-(\d+)$', re.M)  # dot.1{}:39-41
_DTYPES = {'pred': 'bool', 'bf': 'bfloat', 'f': 'float', 's': 'int',
           'u': 'uint', 'c': 'complex'}


class _Buffer(NamedTuple):
  address: tuple[int, int]  # The allocation, and the offset within it.
  first: int  # The operations that it lives between, inclusive.
  last: int
  size: int
  array: jax.ShapeDtypeStruct


def _read(folder: str, *endings: str) -> str:
  return ''.join(path.read_text(errors='replace') for ending in endings
                 for path in pathlib.Path(folder).glob(f'*{ending}.txt'))


def _array(kind: str, bits: str, shape: str) -> jax.ShapeDtypeStruct:
  dtype = _DTYPES[kind] + re.sub(r'^(\d)e', r'\1_e', bits)  # float8_e5m2
  return jax.ShapeDtypeStruct(tuple(map(int, re.findall(r'\d+', shape))), dtype)


def _alive_at_peak(dump: str) -> list[_Buffer]:
  """Arguments and results keep their buffers throughout; temporaries don't."""
  lives = {name: (int(first), int(last))
           for name, first, last in _LIVE_RANGE.findall(dump)}
  kept, temporaries = [], []
  for i, allocation in enumerate(dump.split('\nallocation ')):
    buffers = [
        _Buffer((i, int(offset)), *life, int(size), _array(*array))
        for name, index, size, offset, *array in _VALUE.findall(allocation)
        if (life := lives.get(name + (index or '{}')))]
    use = allocation.partition('\n')[0]
    if buffers and ('parameter' in use or 'live-out' in use):
      kept.append(max(buffers, key=lambda x: (x.size, x.last)))
    elif 'constant' not in use:
      temporaries += buffers
  return kept + _fullest(temporaries)


def _fullest(buffers: list[_Buffer]) -> list[_Buffer]:
  """Returns the buffers that are alive when the most bytes are.

  XLA's own list counts a result twice if it overwrites its operand.
  """
  distinct: list[_Buffer] = []
  for x in sorted(buffers, key=lambda x: (x.address, x.first, x.last)):
    if distinct and (old := distinct[-1]).address == x.address:
      distinct[-1] = old._replace(last=min(old.last, x.first - 1))
    distinct.append(x)

  alive = np.zeros(max((x.last for x in buffers), default=0) + 1, np.int64)
  for x in distinct:
    alive[x.first:x.last + 1] += x.size
  moment = alive.argmax()
  return [x for x in distinct if x.first <= moment <= x.last]
