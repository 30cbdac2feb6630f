"""Turns each result into one vector. Of a large array it keeps only a sample.

A check holds dozens of results at once, and each is as large as the model.
"""

from collections.abc import Iterator
import math
from typing import NamedTuple

import numpy as np

from gradaccum.checks.trees import Arrays
from gradaccum.checks.verdict import listed
from gradaccum.checks.verdict import NoComparison

Vector = np.ndarray  # The sampled numbers of all arrays, end to end.
PerArray = np.ndarray  # One figure for each array.

# How a verdict starts if that result is not finite.
LARGE_BATCH = "Can't tell: at k = 1 the result"
ACCUMULATED = 'Fail: the accumulated result'

_SAMPLED_IN_ALL = 2**19  # About so many numbers are kept of a large model,
_SAMPLED_OF_EACH = 4096  # but at least so many of each array,
_SMALL_MODEL_STRIDE = 16  # and a smaller model is thinned out by this much.
_CHUNK = 2**18  # So many numbers are converted to float64 at a time.


class Sampler:
  """Reads every result at the same positions.

  Attributes:
    sizes: the size of each array, by name.
    strides: for each array, how many numbers one sampled number stands for.
    counts: for each array, how many numbers are sampled.
  """

  def __init__(self, arrays: Arrays) -> None:
    if not arrays:
      raise NoComparison("Can't tell: the result has no arrays.")
    self.sizes = {name: array.size for name, array in arrays.items()}

    sizes = np.array(list(self.sizes.values()))
    longest_stride = max(_SMALL_MODEL_STRIDE, sizes.sum() // _SAMPLED_IN_ALL)
    self.strides = np.clip(sizes // _SAMPLED_OF_EACH, 1, longest_stride)
    self.counts = sizes // self.strides

    # One position at random within each stride.
    rng = np.random.default_rng(0)
    self._positions = {
      name: stride * np.arange(count) + rng.integers(stride, size=count)
      for name, stride, count in zip(
        arrays, self.strides, self.counts, strict=True
      )
    }

  def include(self, name: str, position: int) -> None:
    """Samples that position of that array, in place of a neighbour."""
    positions = self._positions[name]
    neighbour = min(int(positions.searchsorted(position)), len(positions) - 1)
    positions[neighbour] = position

  def align(self, arrays: Arrays) -> Arrays:
    """Matches the arrays to the first result's, by name or else by order."""
    if arrays.keys() <= self.sizes.keys():  # PyTorch leaves out unused arrays.
      arrays = {
        name: arrays.get(name, np.broadcast_to(0.0, size))
        for name, size in self.sizes.items()
      }

    sizes = [array.size for array in arrays.values()]
    if sizes != list(self.sizes.values()):
      raise NoComparison(
        f"Can't tell: arrays of sizes {listed(sizes)} can't be compared "
        f"with the large batch's, of {listed(self.sizes.values())}."
      )
    return dict(zip(self.sizes, arrays.values(), strict=True))

  def read(self, arrays: Arrays, fill: Vector | float = 0) -> Vector:
    """Samples a result. Numbers that are not finite become `fill`."""
    samples = [
      array[self._positions[name]].astype(float)
      for name, array in self.align(arrays).items()
    ]
    vector = np.concatenate(samples)
    return np.where(np.isfinite(vector), vector, fill)

  def per_array(self, vector: Vector) -> PerArray:
    """Estimates each whole array's sum of absolute values."""
    starts = np.cumsum(self.counts) - self.counts
    return np.add.reduceat(np.abs(vector), starts) * self.strides

  def norm(self, vector: Vector) -> float:
    """Estimates the whole result's norm."""
    return math.sqrt(self.per_array(vector**2).sum())


class Comparison(NamedTuple):
  """One update's result, from the whole batch and from its micro-batches."""

  sampler: Sampler
  whole: Vector
  split: Vector
  whole_norm: float
  difference: float  # The norm of split - whole, over `whole_norm`; or NaN.


def compare(whole: Arrays, split: Arrays) -> Comparison:
  """Compares every number, and sees that the sample has the worst of them."""
  sampler = Sampler(whole)
  split = sampler.align(split)
  whole_norm = finite_norm(whole, LARGE_BATCH)
  finite_norm(split, ACCUMULATED)

  squares = 0.0
  for name in whole:
    largest_gap = 0.0
    worst_position = 0
    for start, chunk in _chunks(whole[name]):
      gaps = np.abs(chunk - split[name][start : start + _CHUNK])
      squares += np.square(gaps).sum()
      if gaps.max() > largest_gap:
        largest_gap = gaps.max()
        worst_position = start + int(gaps.argmax())
    sampler.include(name, worst_position)

  return Comparison(
    sampler,
    whole=sampler.read(whole),
    split=sampler.read(split),
    whole_norm=whole_norm,
    difference=math.sqrt(squares) / whole_norm if whole_norm else math.nan,
  )


@np.errstate(invalid='ignore', over='ignore')
def finite_norm(arrays: Arrays, subject: str) -> float:
  """Returns the norm over all numbers, or ends the check if there is none."""
  squares = 0.0
  for array in arrays.values():
    for _, chunk in _chunks(array):
      squares += np.square(chunk).sum()

  if not math.isfinite(squares):
    raise NoComparison(
      f'{subject} has NaNs or infinities. One possible cause is a batch of '
      'padding alone, whose mean is 0 / 0.'
    )
  return math.sqrt(squares)


def total(vector: Vector) -> float:
  """Returns the sum of absolute values."""
  return float(np.abs(vector).sum())


def _chunks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
  """Yields where each part starts, and the part in float64."""
  for start in range(0, array.size, _CHUNK):
    yield start, array[start : start + _CHUNK].astype(float)
