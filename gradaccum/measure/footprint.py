"""`gradaccum.footprint`: what fills the memory of any jitted step."""

import collections
from collections.abc import Iterable
import dataclasses
import inspect
import pathlib
import re
import tempfile
from typing import Any, NamedTuple

import jax
import numpy as np

from gradaccum.measure import gpus, memory, tables
from gradaccum.measure.memory import Tree
from gradaccum.measure.tables import mib

_SHOWN = 6  # Rows in a printed table.
_NOTABLE = 0.05  # The share of the peak that deserves a note.


@dataclasses.dataclass(frozen=True, repr=False)
class Footprint(memory.Call):
  """A step's `peak`: its `arguments`, `results` and `temporaries`, in bytes.

  Attributes:
    parts: the bytes of the arguments by path, the heaviest first.
    largest: for each kind of array alive at the peak, the heaviest first, its
      `shape`, `dtype` and `count`, and their `bytes` together.
    notes: what follows from the figures, in words.
  """

  parts: dict[str, int]
  largest: list[dict[str, Any]]
  notes: list[str]

  def __repr__(self) -> str:
    lines = [
      f'An estimate for {self.device}.',
      f"XLA's peak is {mib(self.peak)}: arguments {mib(self.arguments)}, "
      f'results {mib(self.results)}, temporaries {mib(self.temporaries)}.',
    ]
    if self.parts:
      lines.append(
        _heaviest(
          ['largest arguments', 'size'], self.parts.items(), self.arguments
        )
      )
    return '\n'.join(
      [*lines, table(self.largest, self.peak), *map(tables.prose, self.notes)]
    )


def footprint(
  step: Any, /, *args: Tree, gpu: str | None = None, **kwargs: Tree
) -> Footprint:
  """Sizes one call of a step, on one device. It compiles, but runs nothing.

  Args:
    step: a function from `jax.jit`, `nnx.jit` or Equinox's `filter_jit`.
    *args: its arguments. Any array may be a `jax.ShapeDtypeStruct`.
    gpu: one to compile for, such as 't4' or 'h100'. It need not be there.
    **kwargs: the step's keyword arguments.
  """
  inputs, lowered = (args, kwargs), memory.lower(step, args, kwargs, gpu)
  with tempfile.TemporaryDirectory() as folder:
    call = memory.size(lowered, inputs, gpu, xla_dump_to=folder)
    alive = _alive_at_peak(_read(folder, 'buffer-assignment', 'live-range'))
    program = _read(folder, 'before_optimizations')
  if call is None:
    raise NotImplementedError(
      f'XLA gives no sizes on the {jax.default_backend()} back end.'
    )

  notes = []
  if gpu:
    limit = gpus.limit_mb(gpu)
    verdict = 'within' if call.peak <= limit * memory.MIB else 'more than'
    notes.append(
      f'That is {verdict} the {limit:,} MiB that JAX claims of this '
      'GPU by default.'
    )
  reusable = min(call.results, _donatable(lowered, inputs))
  if reusable > _NOTABLE * call.peak:
    notes.append(
      f'It returns {mib(reusable)} without donation, in the shapes '
      'of its arguments. If those results replace the arguments, as '
      'new weights do, let them share memory: give jit '
      "`donate_argnums`, or in Equinox `donate='all'`."
    )
  constants = memory.nbytes([_array(*x) for x in _CONSTANT.findall(program)])
  if constants > _NOTABLE * call.peak:
    notes.append(
      f'The peak leaves out {mib(constants)} of constants, such as '
      'arrays that the step closes over. Pass those as arguments.'
    )
  largest = group((x.array.shape, x.array.dtype, x.size) for x in alive)
  parts = _parts(step, args, kwargs)
  if sum(parts.values()) > call.arguments:  # `jit` shards them in its own way.
    parts = {}
  return Footprint(**vars(call), parts=parts, largest=largest, notes=notes)


def _parts(step: Any, args: tuple, kwargs: dict) -> dict[str, int]:
  """Adds up the arguments by path, less any ending that two arrays share.

  So `model.dense.kernel` and `opt.mu.dense.kernel` go to `model` and `opt.mu`.
  """
  try:
    named = inspect.signature(step).bind(*args, **kwargs).arguments
  except (TypeError, ValueError):
    named = {'args': args, **kwargs}
  leaves = [
    (jax.tree_util.keystr(path, simple=True, separator='.').split('.'), x)
    for path, x in memory.nodes(dict(named))
    if hasattr(x, 'dtype')
  ]
  endings = collections.Counter(
    (*path[i:], x.shape) for path, x in leaves for i in range(1, len(path))
  )

  parts: collections.Counter = collections.Counter()
  for path, x in leaves:
    shared = (i for i in range(1, len(path)) if endings[*path[i:], x.shape] > 1)
    parts['.'.join(path[: next(shared, None)])] += memory.nbytes(x)
  return dict(parts.most_common())


def group(arrays: Iterable[tuple[tuple, Any, int]]) -> list[dict[str, Any]]:
  """Adds up arrays, each a shape, dtype and size, by kind; heaviest first."""
  counts = collections.Counter(  # XLA adds and drops axes of length 1 freely.
    (tuple(n for n in shape if n != 1), dtype, size)
    for shape, dtype, size in arrays
  )
  kinds = [
    {'shape': shape, 'dtype': dtype, 'count': count, 'bytes': count * size}
    for (shape, dtype, size), count in counts.items()
  ]
  return sorted(kinds, key=lambda kind: (-kind['bytes'], kind['shape']))


def table(largest: list[dict[str, Any]], total: int) -> str:
  if not largest:
    return 'XLA does not list the arrays.'
  return _heaviest(
    ['largest arrays', 'count', 'together'],
    (
      (f'{x["dtype"]}{list(x["shape"])}', x['count'], x['bytes'])
      for x in largest
    ),
    total,
  )


def _heaviest(header: list[str], rows: Iterable[tuple], total: int) -> str:
  """Shows the first rows, which end in bytes, and what remains of the total."""
  shown = [row for row in rows if row[-1] >= total / 100][:_SHOWN]
  rest = 'the rest', *[''] * len(header[2:]), total - sum(x[-1] for x in shown)
  return tables.grid(
    [header, *([*row[:-1], mib(row[-1])] for row in (*shown, rest))]
  )


def _donatable(lowered: jax.stages.Lowered, args: Tree) -> int:
  """Returns the bytes of results that match an argument yet to be donated."""

  def types(arrays: Iterable) -> collections.Counter:
    return collections.Counter(
      jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays
    )

  inputs = jax.tree.leaves(lowered.args_info)
  results = types(jax.tree.leaves(lowered.out_info))
  results -= types(x for x in inputs if x.donated)
  results &= types(x for x in inputs if not x.donated)
  return memory.nbytes_like(list(results.elements()), args)


# XLA's dump. Its format may change, and lines that don't match are ignored.

_TYPE = r'(pred|bf|[fsuc])(\d\w*|)\[([\d,]*)\]'  # f32[2,3]
_CONSTANT = re.compile(rf'= {_TYPE}\S* constant\(')
_VALUE = re.compile(  # value: <9 dot.1 @0> (size=24,offset=64): f32[2,3]
  r' value: <\d+ ([^\s{]+)(\{[\d,]*\})?.*?> \(size=(\d+),offset=(\d+)\): '
  + _TYPE
)
_LIVE_RANGE = re.compile(r'^ +(\S+\}):(\d+)-(\d+)$', re.M)  # dot.1{}:39-41
_DTYPES = {
  'pred': 'bool',
  'bf': 'bfloat',
  'f': 'float',
  's': 'int',
  'u': 'uint',
  'c': 'complex',
}


class _Buffer(NamedTuple):
  address: tuple[int, int]  # The allocation, and the offset within it.
  first: int  # The operations that it lives between, inclusive.
  last: int
  size: int
  array: jax.ShapeDtypeStruct


def _read(folder: str, *endings: str) -> str:
  return ''.join(
    path.read_text(errors='replace')
    for ending in endings
    for path in pathlib.Path(folder).glob(f'*{ending}.txt')
  )


def _array(kind: str, bits: str, shape: str) -> jax.ShapeDtypeStruct:
  dtype = _DTYPES[kind] + re.sub(r'^(\d)e', r'\1_e', bits)  # float8_e5m2
  return jax.ShapeDtypeStruct(tuple(map(int, re.findall(r'\d+', shape))), dtype)


def _alive_at_peak(dump: str) -> list[_Buffer]:
  """Arguments and results keep their buffers throughout; temporaries don't."""
  lives = {
    name: (int(first), int(last))
    for name, first, last in _LIVE_RANGE.findall(dump)
  }
  kept, temporaries = [], []
  for i, allocation in enumerate(dump.split('\nallocation ')):
    buffers = [
      _Buffer((i, int(offset)), *life, int(size), _array(*array))
      for name, index, size, offset, *array in _VALUE.findall(allocation)
      if (life := lives.get(name + (index or '{}')))
    ]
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
    alive[x.first : x.last + 1] += x.size
  moment = alive.argmax()
  return [x for x in distinct if x.first <= moment <= x.last]
