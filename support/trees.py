"""Small helpers for pytrees: arrays nested in dicts, lists and tuples."""

from collections.abc import Iterable
import zlib

import jax
import numpy as np

from support.types import PyTree

# An `nnx.Variable` keeps its array in this attribute. Names leave it out.
_VALUE = jax.tree_util.GetAttrKey('value')


def by_name(tree: PyTree) -> dict[str, jax.Array]:
  """Returns the arrays by their paths, such as `dense2.bias`."""
  named_arrays = {}
  for path, array in jax.tree.leaves_with_path(tree):
    keys = tuple(key for key in path if key != _VALUE)
    name = jax.tree_util.keystr(keys, simple=True, separator='.')
    named_arrays[name] = array
  return named_arrays


def row(tree: PyTree, index: int) -> PyTree:
  """Takes the same row of each array."""
  return jax.tree.map(lambda array: array[index], tree)


def nbytes(tree: PyTree) -> int:
  arrays = jax.tree.leaves(tree)
  return sum(array.size * array.dtype.itemsize for array in arrays)


def checksum(arrays: Iterable[np.ndarray]) -> int:
  """Returns the CRC-32 of the arrays' bytes, read where they lie."""
  crc = 0
  for array in arrays:
    crc = zlib.crc32(np.ravel(array).view(np.uint8).data, crc)
  return crc
