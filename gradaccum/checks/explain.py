"""Explains a difference, by how a loop weights its micro-batches."""

from collections.abc import Callable, Iterator

import numpy as np

from gradaccum.checks.compare import BLIND, FLOAT32, listed, total

SLIGHT = 0.01  # A divisor that was rounded to bfloat16 is off by less.
SAME = 2 * SLIGHT  # So weights that are this close count as equal.
RESIDUAL = 1 / 4  # A fit explains a gap if it leaves less of it than this.

ROUNDING = (
  'Rounding could explain that. Run it again in float32 or float64, '
  'at the highest matmul precision.'
)
LOST = (
  'The result is too small beside its rounding error, as a gradient is '
  'at a minimum. Run it again with new weights, in float32.'
)
RETURN = (
  ' If the result is no gradient, return the change in the weights (after '
  'minus before) at rate 1 with plain SGD, or use check_training.'
)
ANY_K = 'Compare the losses, masks and divisors, and any learning rate or sign.'
RANDOM = (
  "Can't tell: two calls with the same input differ. Turn dropout off, "
  'as model.eval() does, seed any shuffle, and start each call with '
  'new weights, a new optimizer and an empty accumulator.'
)
MOTIONLESS = (
  "Can't tell: the result is the same for any examples. See if the weights "
  'are never updated, their moves are lost in rounding, the first weights '
  'are returned, or the loop ignores the data it is given.'
)
NO_WEIGHTING = (
  'No weighting of the micro-batches explains it. Possible causes: a '
  'penalty, weight decay or clipping in each micro-step.'
)
COUPLED = (
  "The whole batch's gradient is no weighted sum of its micro-batches'. "
  'Possible causes: a loss that compares examples, such as a contrastive '
  "one; a batch's statistics, as in BatchNorm; a penalty or clipping in each "
  'micro-step; or dropout, which does no harm (check after model.eval()).'
)


class Fit:
  """The weights that make up the whole batch's gradient, and the loop's.

  Each should be a weighted sum of the micro-batches' own gradients, `pieces`.
  A least-squares fit finds both sets of weights. With few numbers, any sum
  would fit, and `is_sure` is false. A misfit is a mean over the numbers.
  """

  def __init__(
    self,
    call: Callable,
    groups: list[np.ndarray],
    whole: np.ndarray,
    split: np.ndarray,
  ) -> None:
    self.call, self.groups, self.whole, k = call, groups, whole, len(groups)
    self.pieces = pieces = np.stack([call(x) for x in groups], axis=1)
    right, used = [(pieces, whole)], [(pieces, split)]

    # Returned weights are all nearly equal, so the rank is that of the gaps.
    real = pieces[:, pieces.any(axis=0)]
    gaps = real[:, 1:] - real[:, :1]
    rank = gaps.size and np.linalg.matrix_rank(gaps, FLOAT32 * abs(gaps).max())
    self.is_sure = rank == gaps.shape[1] < pieces.any(axis=1).sum() - 2
    if not self.is_sure:  # Add equations.
      right += self._repeating()
      # The loop's weights go with the places, so change who stands where.
      for order in np.arange(k), np.arange(k)[::-1]:
        for turn in (np.roll(order, i) for i in range(k)):
          used.append((pieces[:, turn], call(*(groups[i] for i in turn))))

    self.right, self.right_misfit = _solve(right)
    self.used, misfit = _solve(used)
    # A result that is k times too large rounds k times as much.
    self.used_misfit = misfit / max(1, total(split) / (total(whole) or 1))
    self.misfit = max(self.right_misfit, self.used_misfit)

  def _repeating(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A repeated micro-batch draws a mean towards itself, by its own weight."""
    k, twice = len(self.groups), self.call(np.concatenate(2 * self.groups))
    # A mean has power 0, a sum 1, and a mean that is divided again -1.
    power = np.log2((total(twice) or 1) / (total(self.whole) or 1))
    for i, group in enumerate(self.groups):
      drawn = (
        self.call(np.concatenate([*self.groups, group])) / (k + 1) ** power
      )
      pull = np.outer(self.pieces[:, i] - drawn, np.eye(k)[i])
      yield pull, drawn * k**power - self.whole

  def is_coupled(self, tolerance: float) -> bool:
    """Whether an example's share depends on the batch around it."""
    misfit = self.right_misfit
    if self.is_sure:
      # A repeated micro-batch brings in any term that ignores the examples.
      repeated = self.call(np.tile(self.groups[0], len(self.groups)))
      basis = np.column_stack([self.pieces, repeated])
      _, misfit = _solve([(basis, self.whole)])

    # The loss is to blame if the loop gives a weighted sum, or order matters.
    rolled = self.call(np.roll(np.concatenate(self.groups), 1)) - self.whole
    return misfit > tolerance and (
      self.used_misfit < min(tolerance, RESIDUAL * misfit)
      or np.abs(rolled).mean() > max(tolerance, RESIDUAL * misfit)
    )

  def describe(self) -> str:
    """Shows both sets of weights, and says what to change."""
    right, used = self.right, self.used
    counted, factor = right > SLIGHT * right.max(), used.sum() / right.sum()
    if (abs(used[counted]) < SLIGHT * abs(used).max()).any():
      advice = 'Some are lost. See if the accumulator is cleared too early.'
    elif np.allclose(right[counted], 1, atol=SAME):
      advice = (
        f'So k = 1 gives a sum, and this k {factor:.3g} times that sum.'
        ' Divide the sum by the count, whatever k is.'
      )
    elif right.sum() > 1 + SAME:
      advice = (
        'Those add up to more than 1, as if the gradients were clipped.'
        ' Check again without clipping, which hides a mean of means.'
      )
    elif right.sum() < 1 - BLIND:
      advice = (
        'Those add up to less than 1, so even at k = 1 something is '
        'divided twice. The loss may be a mean where a sum is due.'
      )
    elif np.allclose(used[counted], 1, atol=SAME):
      advice = 'Divide the sum by the count.'
    elif abs(factor - 1) > SAME:
      advice = f'In all, yours are {factor:.3g} times those.'
    else:
      advice = 'Sum the loss, sum the count, and divide once: no mean of means.'

    equal = np.allclose(right, right[0], rtol=SLIGHT / 2)
    due = f'{listed(right[:1])} each' if equal else listed(right)
    return (
      f'Your loop weights the {len(used)} micro-batches {listed(used)}. '
      f'The whole batch weights them {due}. {advice}'
    )


def _solve(equations: list[tuple]) -> tuple[np.ndarray, float]:
  a, b = map(np.concatenate, zip(*equations, strict=True))
  weights = np.linalg.lstsq(a, b, rcond=None)[0]
  return weights, float(np.abs(a @ weights - b).mean())
