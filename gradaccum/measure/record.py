"""What `watch` records of a micro-step: two norms, and one chosen weight.

`observe` runs inside the compiled update, so it sees the gradients that train.
A weight is named like `layer.bias[3]`.
"""

import math
import re
from typing import NamedTuple, NotRequired, TypedDict

from flax import nnx
import jax
import numpy as np
import optax

from gradaccum.checks.trees import Tree

NamedArrays = dict[str, jax.Array]  # By their dotted paths.


class MemoryReading(TypedDict):
  """The bytes of arrays that are alive. None if they were not observed."""

  bytes_before: int | None
  bytes_after_forward: int | None
  bytes_after_backward: int | None


class WholeBatch(MemoryReading):
  """The figures of one pass over the whole batch."""

  loss: float | None  # The mean.
  grad_norm: float
  watched_grad: float


class Row(MemoryReading):
  """One micro-step. A figure is None where it is undefined, or not finite."""

  update: int  # Always 1.
  micro_step: int  # From 1 to k.
  applied: bool  # True for the last micro-step.
  rows: int  # The micro-batch's size.
  examples: float  # Its count.
  loss: float | None  # Its mean loss.
  loss_sum: float | None
  grad_norm: float | None  # Of this micro-batch's mean gradient.
  accum_norm: float | None  # Of the mean gradient so far.
  watched_grad: float | None  # For the watched weight: of the mean loss.
  watched_grad_sum: float | None  # Of the summed loss.
  watched_accumulator: float | None  # The sum of those so far.
  watched_mean: float | None  # That, over the count so far.
  watched_value: float | None  # The weight itself.
  accumulator_bytes: int
  peak_bytes: int | None  # XLA's estimate for the micro-step.
  # Only in the last row, and only if the whole batch was run:
  difference: NotRequired[float | None]
  whole_batch: NotRequired[WholeBatch]


class Observation(NamedTuple):
  """Of the summed loss's gradient, and of the accumulator that includes it."""

  grad_norm: jax.Array
  watched_grad: jax.Array
  accumulator_norm: jax.Array
  watched_accumulator: jax.Array


def observe(grads: Tree, accumulator: Tree, weight: str) -> Observation:
  return Observation(
    grad_norm=optax.tree.norm(grads),
    watched_grad=read(grads, weight),
    accumulator_norm=optax.tree.norm(accumulator),
    watched_accumulator=read(accumulator, weight),
  )


def named(tree: Tree) -> NamedArrays:
  """Returns the arrays by their dotted paths. A bare array is `weights`."""
  nodes = jax.tree.leaves_with_path(
    tree, is_leaf=lambda node: isinstance(node, nnx.Variable)
  )
  arrays = {}
  for path, node in nodes:
    name = jax.tree_util.keystr(path, simple=True, separator='.')
    arrays[name or 'weights'] = jax.tree.leaves(node)[0]
  return arrays


def read(tree: Tree, weight: str) -> jax.Array:
  """Returns the one number that `weight` names."""
  arrays = named(tree)
  name, _, subscript = weight.partition('[')
  if name not in arrays:
    raise ValueError(
      f'weight={weight!r} is not trained. Choose among {", ".join(arrays)}.'
    )

  array = arrays[name]
  index = tuple(int(digits) for digits in re.findall(r'-?\d+', subscript))
  is_valid = len(index) == array.ndim and all(
    0 <= i < length for i, length in zip(index, array.shape, strict=True)
  )
  if not is_valid:
    raise ValueError(
      f'weight={weight!r} is not one number: {name} has shape '
      f'{array.shape}. Write it like {_weight_name(name, array.shape, 0)!r}.'
    )

  sharding = jax.typeof(array).sharding
  if any(sharding.spec):  # On an Explicit mesh, say where the number is to go.
    replicated = sharding.update(spec=jax.P(None))
    index_arrays = tuple(np.array([i]) for i in index)
    return array.at[index_arrays].get(out_sharding=replicated)[0]
  return array[index]


def weight_with_largest_gradient(grads: NamedArrays) -> str:
  magnitudes = {}
  for name, array in jax.device_get(grads).items():
    if array.size:
      for position in array.argmin(), array.argmax():  # `abs` would copy it.
        weight = _weight_name(name, array.shape, position)
        magnitudes[weight] = abs(array.flat[position])
  return max(magnitudes, key=lambda weight: magnitudes[weight])


def finite(value: float) -> float | None:
  """JSON can't hold a NaN or an infinity."""
  return float(value) if math.isfinite(value) else None


def ratio(numerator: float, denominator: float) -> float | None:
  return finite(numerator / denominator) if denominator else None


def _weight_name(name: str, shape: tuple[int, ...], position: int) -> str:
  if not shape:
    return name
  index = ', '.join(str(i) for i in np.unravel_index(position, shape))
  return f'{name}[{index}]'
