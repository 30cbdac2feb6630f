"""Finds the weight that a loop gives to each micro-batch, and the right one.

The whole batch's gradient is a weighted sum of its micro-batches' own
gradients. So is the result of most wrong loops, with other weights. A
least-squares fit finds both sets.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gradaccum.checks import rounding
from gradaccum.checks.sampling import total
from gradaccum.checks.sampling import Vector
from gradaccum.checks.trees import Positions
from gradaccum.checks.verdict import listed

SLIGHT = 0.01  # A divisor that was rounded to bfloat16 is off by less.
SAME = 2 * SLIGHT  # So weights that are this close count as equal.
RESIDUAL = 1 / 4  # A fit explains a gap if it leaves less of it than this.


class _Equations(NamedTuple):
  """They say that `matrix @ weights` is `target`."""

  matrix: np.ndarray  # [numbers, weights]
  target: Vector  # [numbers]


class _Solution(NamedTuple):
  weights: np.ndarray
  misfit: float  # What is left unexplained, as a mean over the numbers.


class Fit:
  """The weights that make up the whole batch's result, and the loop's.

  Attributes:
    right: each micro-batch's weight in the whole batch's result.
    used: each micro-batch's weight in the loop's result.
    right_misfit: what `right` leaves unexplained, as a mean over the numbers.
    misfit: the same, for whichever of `right` and `used` fits worse.
    has_many_numbers: whether a good fit can't be chance. With few numbers,
      some weighted sum would fit any result.
  """

  def __init__(
    self,
    accumulate: Callable[[list[Positions]], Vector],
    micro_batches: list[Positions],
    whole: Vector,
    split: Vector,
  ) -> None:
    self._accumulate = accumulate
    self._micro_batches = micro_batches
    self._whole = whole
    # Each micro-batch's own result is a column: [numbers, k].
    self._pieces = np.column_stack(
      [accumulate([micro_batch]) for micro_batch in micro_batches]
    )

    for_right = [_Equations(self._pieces, whole)]
    for_used = [_Equations(self._pieces, split)]
    self.has_many_numbers = _is_overdetermined(self._pieces)
    if not self.has_many_numbers:
      for_right += self._equations_from_repeating()
      for_used += self._equations_from_reordering()

    self.right, self.right_misfit = _solve(for_right)
    self.used, used_misfit = _solve(for_used)
    # A result that is k times too large rounds k times as much.
    excess = max(1, total(split) / (total(whole) or 1))
    self._used_misfit = used_misfit / excess
    self.misfit = max(self.right_misfit, self._used_misfit)

  def _at_once(self, micro_batches: list[Positions]) -> Vector:
    """Returns the result at k = 1, for those micro-batches as one batch."""
    return self._accumulate([np.concatenate(micro_batches)])

  def _equations_from_repeating(self) -> Iterator[_Equations]:
    """A repeated micro-batch draws a mean towards itself, by its own weight."""
    k = len(self._micro_batches)
    # The result grows as a power of the batch's size: 0 for a mean, 1 for a
    # sum, and -1 for a mean that is divided again.
    doubled = self._at_once(2 * self._micro_batches)
    power = np.log2((total(doubled) or 1) / (total(self._whole) or 1))

    for i, micro_batch in enumerate(self._micro_batches):
      result = self._at_once([*self._micro_batches, micro_batch])
      mean = result / (k + 1) ** power
      matrix = np.zeros_like(self._pieces)
      matrix[:, i] = self._pieces[:, i] - mean
      yield _Equations(matrix, mean * k**power - self._whole)

  def _equations_from_reordering(self) -> Iterator[_Equations]:
    """The loop's weights go with the places, so change who stands where."""
    forwards = np.arange(len(self._micro_batches))
    for start in forwards, forwards[::-1]:
      for shift in forwards:
        order = np.roll(start, shift)
        result = self._accumulate([self._micro_batches[i] for i in order])
        yield _Equations(self._pieces[:, order], result)

  def is_coupled(self, tolerance: float) -> bool:
    """Whether an example's share depends on the batch around it."""
    misfit = self.right_misfit
    if self.has_many_numbers:
      # A repeated micro-batch brings in any term that ignores the examples,
      # such as a penalty. That is no coupling, so let the fit use it.
      k = len(self._micro_batches)
      repeated = self._at_once(k * self._micro_batches[:1])
      matrix = np.column_stack([self._pieces, repeated])
      misfit = _solve([_Equations(matrix, self._whole)]).misfit
    if misfit <= tolerance:
      return False

    # The loss is to blame if the loop does give a weighted sum,
    if self._used_misfit < min(tolerance, RESIDUAL * misfit):
      return True
    # or if the order of the examples matters even at k = 1.
    rotated = np.roll(np.concatenate(self._micro_batches), 1)
    change = np.abs(self._at_once([rotated]) - self._whole).mean()
    return change > max(tolerance, RESIDUAL * misfit)

  def describe(self) -> str:
    """Shows both sets of weights, and says what to change."""
    if np.allclose(self.right, self.right[0], rtol=SLIGHT / 2):
      right = f'{listed(self.right[:1])} each'
    else:
      right = listed(self.right)
    return (
      f'Your loop weights the {len(self.used)} micro-batches '
      f'{listed(self.used)}. The whole batch weights them {right}. '
      f'{_advice(self.right, self.used)}'
    )


def _advice(right: np.ndarray, used: np.ndarray) -> str:
  is_counted = right > SLIGHT * right.max()  # Padding rightly has no weight.
  is_ignored = np.abs(used) < SLIGHT * np.abs(used).max()
  if (is_counted & is_ignored).any():
    return 'Some are lost. See if the accumulator is cleared too early.'
  if right.sum() < 1 - rounding.BLIND:
    return (
      'Those add up to less than 1, so even at k = 1 the result is no mean '
      'over the examples. See if the loss is a mean where a sum is due.'
    )

  factor = used.sum() / right.sum()
  if np.allclose(right[is_counted], 1, atol=SAME):
    return (
      f'So k = 1 gives a sum, and this k {factor:.3g} times that sum. '
      'Divide the sum by the count, whatever k is.'
    )
  if right.sum() > 1 + SAME:
    return (
      'Those add up to more than 1, so even at k = 1 the result is no mean '
      'over the examples. If the gradients are clipped, check again without '
      'clipping, which can hide a mean of means.'
    )
  if np.allclose(used[is_counted], 1, atol=SAME):
    return 'Divide the sum by the count.'
  if abs(factor - 1) > SAME:
    return f'In all, yours are {factor:.3g} times those.'
  return 'Sum the loss, sum the count, and divide once: no mean of means.'


def _is_overdetermined(pieces: np.ndarray) -> bool:
  """Whether the pieces are independent, with numbers to spare for a fit."""
  real_pieces = pieces[:, pieces.any(axis=0)]  # Padding gives only zeros.
  # Returned weights are all nearly equal, so look at their differences.
  differences = real_pieces[:, 1:] - real_pieces[:, :1]
  rank = 0
  if differences.size:
    tolerance = rounding.FLOAT32 * np.abs(differences).max()
    rank = np.linalg.matrix_rank(differences, tolerance)

  numbers = pieces.any(axis=1).sum()
  return bool(rank == differences.shape[1] and numbers > rank + 2)


def _solve(equations: list[_Equations]) -> _Solution:
  matrix = np.concatenate([part.matrix for part in equations])
  target = np.concatenate([part.target for part in equations])
  weights = np.linalg.lstsq(matrix, target, rcond=None)[0]
  return _Solution(weights, float(np.abs(matrix @ weights - target).mean()))
