"""Chooses the one weight that the first table follows.

A weight's gradient may always be 0, like that of the bias in attention's key
projection. That shows only once an update has run. So each micro-step records a
candidate from several arrays, and we choose among them afterwards.
"""

import jax
import jax.numpy as jnp
import numpy as np

from support import trees
from support.types import PyTree

# Any position in an array would do. In MNIST's last bias, this is the digit 3.
_POSITION = 3
# Reading from an array can make XLA keep a copy, so only small ones are read.
_MOST_WEIGHTS = 20_000
# A gradient below this fraction of the largest candidate's may be rounding.
_NEGLIGIBLE = 0.01


def sample(tree: PyTree) -> jax.Array:
  """Returns a vector with one number from each of the smallest arrays."""
  numbers = []
  for array in _smallest_arrays(tree).values():
    numbers.append(array.ravel()[_position(array)])
  return jnp.array(numbers, float)


def names(tree: PyTree) -> list[str]:
  """Returns a name for each number of `sample`, such as `dense2.bias[3]`."""
  arrays = _smallest_arrays(tree)
  return [f'{name}[{_position(array)}]' for name, array in arrays.items()]


def choose(sampled_grads: np.ndarray) -> int:
  """Returns the first candidate that moves, given a sample per micro-step."""
  magnitudes = np.abs(sampled_grads).max(axis=0)
  moves = magnitudes >= _NEGLIGIBLE * magnitudes.max()
  return int(np.argmax(moves))


def _position(array: jax.Array) -> int:
  return min(_POSITION, array.size - 1)


def _smallest_arrays(tree: PyTree) -> dict[str, jax.Array]:
  """Returns at least one array, by name, the smallest first."""
  arrays = trees.by_name(tree)
  smallest: dict[str, jax.Array] = {}
  weights_so_far = 0
  for name in sorted(arrays, key=lambda name: (arrays[name].size, name)):
    weights_so_far += arrays[name].size
    if smallest and weights_so_far > _MOST_WEIGHTS:
      break
    smallest[name] = arrays[name]
  return smallest
