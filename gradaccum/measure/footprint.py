"""`gradaccum.footprint`: what fills the memory of any jitted step."""

import collections
from collections.abc import Iterable, Mapping, Sequence
import dataclasses
import inspect
import pathlib
import tempfile
from typing import TypedDict

import jax

from gradaccum.measure import advice, gpus, memory, tables, xla_dump
from gradaccum.measure.memory import Tree
from gradaccum.measure.tables import mib

_MOST_ROWS = 6  # In a printed table.


class ArrayGroup(TypedDict):
  """All the arrays of one shape and dtype."""

  shape: tuple[int, ...]
  dtype: memory.DType
  count: int
  bytes: int  # Of all of them together.


@dataclasses.dataclass(frozen=True, repr=False)
class Footprint(memory.Call):
  """A step's `peak`: its `arguments`, `results` and `temporaries`, in bytes.

  Attributes:
    parts: the bytes of the arguments by path, the heaviest first.
    largest: the arrays that are alive at the peak, the heaviest group first.
    notes: what follows from the figures, in words.
    temporary_parts: the temporaries, divided as the notes divide them.
  """

  parts: dict[str, int]
  largest: list[ArrayGroup]
  notes: list[str]
  temporary_parts: advice.TemporaryParts

  def __repr__(self) -> str:
    paragraphs = [
      f"An estimate for {self.device}. XLA's peak is {mib(self.peak)}: "
      f'arguments {mib(self.arguments)}, results {mib(self.results)}, '
      f'temporaries {mib(self.temporaries)}.'
    ]
    if self.parts:
      header = ['largest arguments', 'size']
      rows = [([path], size) for path, size in self.parts.items()]
      paragraphs.append(_heaviest(header, rows, self.arguments))
    paragraphs.append(array_table(self.largest, self.peak))
    return tables.page(paragraphs + self.notes)


def footprint(
  step: memory.Jitted, /, *args: Tree, gpu: str | None = None, **kwargs: Tree
) -> Footprint:
  """Sizes one call of a step, on one device. It compiles, but runs nothing.

  Args:
    step: a function from `jax.jit`, `nnx.jit` or Equinox's `filter_jit`.
    *args: its arguments. Any array may be a `jax.ShapeDtypeStruct`.
    gpu: one to compile for, such as 't4' or 'h100'. It need not be there.
    **kwargs: the step's keyword arguments.
  """
  inputs = args, kwargs
  lowered = memory.lower(step, args, kwargs, gpu)
  with tempfile.TemporaryDirectory() as folder:
    call = memory.size(lowered, inputs, gpu, dump_to=folder)
    contents = xla_dump.read(pathlib.Path(folder))
  if call is None:
    raise NotImplementedError(
      f'XLA gives no sizes on the {jax.default_backend()} back end.'
    )

  parts = _bytes_by_path(step, args, kwargs)
  if sum(parts.values()) > call.arguments:  # `jit` shards them in its own way.
    parts = {}
  temporary_parts = advice.divide(
    call.temporaries, contents.temporaries, memory.shards(inputs)
  )

  notes = []
  if gpu:
    notes.append(_whether_it_fits(call.peak, gpu))
  if contents.constant_bytes > advice.NOTABLE * call.peak:
    notes.append(
      f'The peak leaves out {mib(contents.constant_bytes)} of constants, such '
      'as arrays that the step closes over. Pass those as arguments.'
    )
  donatable = min(call.results, _donatable_bytes(lowered, inputs))
  if donatable > advice.NOTABLE * call.peak:
    notes.append(
      f'It returns {mib(donatable)} without donation, in the shapes of its '
      'arguments. If those results replace the arguments, as new weights do, '
      'let them share memory: give jit `donate_argnums`, or in Equinox '
      f'`donate=\'all\'`. See "{advice.DONATE}" in docs/memory.md.'
    )
  if call.peak:
    arguments = advice.Share(
      call.arguments,
      "the arguments, such as the weights and the optimizer's state",
      f'See "{advice.WEIGHTS}".',
    )
    notes.append(
      advice.what_to_try(
        'the peak', call.peak, [arguments], temporary_parts, can_split=True
      )
    )

  return Footprint(
    **vars(call),
    parts=parts,
    largest=group(contents.arguments_and_results + contents.temporaries),
    notes=notes,
    temporary_parts=temporary_parts,
  )


def _whether_it_fits(peak: int, gpu: str) -> str:
  limit_mb = gpus.limit_mb(gpu)
  verdict = 'within' if peak <= limit_mb * memory.MIB else 'more than'
  return (
    f'The peak is {verdict} the {limit_mb:,} MiB that JAX claims of this GPU '
    'by default.'
  )


def _bytes_by_path(
  step: memory.Jitted, args: Sequence[Tree], kwargs: Mapping[str, Tree]
) -> dict[str, int]:
  """Adds up the arguments by path, less any ending that two arrays share.

  So `model.dense.kernel` and `opt.mu.dense.kernel` go to `model` and `opt.mu`.
  """
  try:
    named = dict(inspect.signature(step).bind(*args, **kwargs).arguments)
  except (TypeError, ValueError):  # The step doesn't tell its signature.
    named = {'args': args, **kwargs}

  arrays = []
  for path, array in memory.nodes(named):
    if hasattr(array, 'dtype'):
      dotted = jax.tree_util.keystr(path, simple=True, separator='.')
      arrays.append((tuple(dotted.split('.')), array))

  times_seen = collections.Counter(
    (names[start:], array.shape)
    for names, array in arrays
    for start in range(1, len(names))
  )

  sizes = collections.Counter[str]()
  for names, array in arrays:
    end = 1
    while end < len(names) and times_seen[names[end:], array.shape] == 1:
      end += 1
    sizes['.'.join(names[:end])] += memory.nbytes(array)
  return dict(sizes.most_common())


def _donatable_bytes(lowered: jax.stages.Lowered, inputs: Tree) -> int:
  """Returns the bytes of results that match an argument yet to be donated."""

  def count(arrays: Tree) -> collections.Counter[jax.ShapeDtypeStruct]:
    return collections.Counter(
      jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays
    )

  arguments = jax.tree.leaves(lowered.args_info)
  donated = count(argument for argument in arguments if argument.donated)
  kept = count(argument for argument in arguments if not argument.donated)
  results = count(jax.tree.leaves(lowered.out_info))

  donatable = (results - donated) & kept
  return memory.nbytes_like(list(donatable.elements()), inputs)


def group(arrays: Iterable[memory.Shard]) -> list[ArrayGroup]:
  """Adds up the arrays by shape and dtype, and puts the heaviest first."""
  groups = [
    ArrayGroup(shape=shape, dtype=dtype, count=count, bytes=count * size)
    for (shape, dtype, size), count in collections.Counter(arrays).items()
  ]
  return sorted(groups, key=lambda group: (-group['bytes'], group['shape']))


def array_table(groups: list[ArrayGroup], total: int) -> str:
  if not groups:
    return 'XLA does not list the arrays.'
  rows = []
  for group in groups:
    name = tables.array_type(group['shape'], group['dtype'])
    rows.append(([name, str(group['count'])], group['bytes']))
  return _heaviest(['largest arrays', 'count', 'together'], rows, total)


def _heaviest(
  header: list[str], rows: list[tuple[list[str], int]], total: int
) -> str:
  """Shows the first rows, each labels and bytes, and the rest of the total."""
  lines = [header]
  rest = total
  for labels, size in rows[:_MOST_ROWS]:
    if size >= total / 100:
      lines.append([*labels, mib(size)])
      rest -= size

  blanks = [''] * (len(header) - 2)
  lines.append(['the rest', *blanks, mib(rest)])
  return tables.grid(lines)
