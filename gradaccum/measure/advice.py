"""What fills a step's peak, and which section of the manual shrinks each part.

The advice promises no saving, since only compiling the changed step shows one.
"""

from typing import NamedTuple

from gradaccum.measure import memory, tables

# Headings in docs/memory.md.
DONATE = 'Donate'
SPLIT = 'Split the batch'
RECOMPUTE = 'Recompute each block'
CHUNKS = 'Compute the loss in chunks'
HALF_PRECISION = 'Compute in 16 bits'
WEIGHTS = 'When the weights fill the memory'

NOTABLE = 0.05  # The share of the peak that deserves a mention.


class Share(NamedTuple):
  """A part of the peak."""

  size: int  # In bytes.
  what: str
  cure: str


class TemporaryParts(NamedTuple):
  """A step's temporaries in three parts, whose bytes add up to all of them."""

  like_arguments: int  # Those that have an argument's shape, as gradients do.
  largest: list[memory.Shard]  # Of the rest, the largest and all of its size.
  others: int


def divide(
  total: int, temporaries: list[memory.Shard], arguments: list[memory.Shard]
) -> TemporaryParts:
  """Sorts the temporaries that XLA listed, of `total` bytes in all."""
  # XLA may transpose an array, so the order of its axes says nothing.
  argument_axes = [sorted(argument.shape) for argument in arguments]
  like_arguments = 0
  rest = []
  for array in temporaries:
    if sorted(array.shape) in argument_axes:
      like_arguments += array.size
    else:
      rest.append(array)

  largest_size = max((array.size for array in rest), default=0)
  largest = [array for array in rest if array.size == largest_size]
  others = total - like_arguments - largest_size * len(largest)
  return TemporaryParts(like_arguments, largest, others)


def what_to_try(
  subject: str,
  peak: int,
  arguments: list[Share],
  temporaries: TemporaryParts,
  can_split: bool,
) -> str:
  """Returns a list of the peak's parts with their cures, the heaviest first.

  Args:
    subject: what to call the peak.
    peak: its bytes.
    arguments: the parts that the step is given, such as the weights.
    temporaries: the parts that exist only while the step runs.
    can_split: whether accumulation is still to be tried.
  """
  split = f'"{SPLIT}", ' if can_split else ''
  gradients = Share(
    temporaries.like_arguments,
    'temporaries in the shapes of arguments, such as gradients',
    f'See "{WEIGHTS}".',
  )
  activations = Share(
    temporaries.others,
    'smaller temporaries, such as activations',
    f'See {split}"{RECOMPUTE}" (nnx.remat) and "{HALF_PRECISION}".',
  )

  others = [gradients, activations]
  if temporaries.largest:
    others.append(_largest(temporaries.largest, split))
  notable = [share for share in others if share.size > NOTABLE * peak]
  shares = arguments + notable

  lines = [f'To lower {subject}, with the sections of docs/memory.md:']
  for size, what, cure in sorted(shares, reverse=True):
    amount = f'{tables.percent(size / peak)} ({tables.mib(size)})'
    lines.append(tables.bullet(f'{amount} is {what}. {cure}'))
  return '\n'.join(lines)


def _largest(arrays: list[memory.Shard], split: str) -> Share:
  # XLA merges axes, so the array with the most is the easiest to recognise.
  array = min(arrays, key=lambda array: (-len(array.shape), array.shape))
  what = f'the largest temporary, {tables.array_type(array.shape, array.dtype)}'
  if len(arrays) > 1:
    what += f', and {len(arrays) - 1} more of its size'
  return Share(
    array.size * len(arrays),
    what,
    f'If it holds logits, see "{CHUNKS}". '
    f'If not, see {split}"{RECOMPUTE}" and "{HALF_PRECISION}".',
  )
