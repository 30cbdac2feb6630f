"""Says whether two results differ by more than rounding, array by array.

A difference near the measured rounding error passes, one far above it fails,
and of the rest we can't tell. `benchmarks/verdicts.py` counts how often that is
right, so run it after changing any constant here.
"""

import itertools
from typing import NamedTuple

import numpy as np

from gradaccum.checks.sampling import PerArray
from gradaccum.checks.sampling import Sampler
from gradaccum.checks.sampling import Vector
from gradaccum.checks.verdict import listed

# As fractions of an array's scale:
FLOAT32 = 1e-4  # Float32's rounding stays below this, even in a deep model.
RESIDUE = 1e-6  # What a typical array's rounding leaves in one that is truly 0.
BFLOAT16 = 2**-7  # Its last bit. No coarser grid excuses more than this.
MOST_PASSED = 0.05  # No more than this passes, however coarse the arithmetic.
GROSS = 0.15  # Right loops in bfloat16 stay below this, or within `CLEAR`.
BLIND = 0.25  # Where this much may be rounding, a wrong factor can hide.

# As multiples of the measured rounding error, which comes from few samples:
CLEAR = 3  # Over all arrays together, the samples are within this of the truth.
PASS = 4  # In one array, they usually are within this,
FAIL = 16  # and hardly ever off by this much.

APART = 30  # Rounding errors of one kind differ by less than this factor.
FEW = 1 / 8  # Flipped signs, as Adam's, touch less of an array than this.


class Repeats(NamedTuple):
  """The results for one batch, with each example in it 1, 2 and 3 times."""

  once: Vector
  twice: Vector
  thrice: Vector


class Baseline:
  """The large batch's result, and how far rounding may move each array.

  A *gap* is a sum of absolute differences. Unlike a sum of squares, it is not
  swayed by the rare number that rounds the other way, or whose sign Adam flips.

  Until `measure` is called, only float32's rounding is allowed for.

  Attributes:
    whole: the large batch's result.
    scale: for each array, its largest gap to a result for other examples.
      Unlike the array's size, that is the same for new weights as for their
      change.
    grid: for each array, the spacing of its numbers' possible values, summed.
    noise: for each array, the measured rounding error.
  """

  def __init__(
    self,
    sampler: Sampler,
    whole: Vector,
    others: list[Vector],
    largest_scale: PerArray | float = np.inf,
  ) -> None:
    self.sampler = sampler
    self.whole = whole

    gaps = [self.gap(other) for other in others]
    self.scale = np.minimum(largest_scale, np.max(gaps, axis=0))

    spacing = _last_bit(whole)
    for other in others:
      spacing = np.fmin(spacing, _last_bit(other))
    self.grid = sampler.per_array(np.nan_to_num(spacing))

    # Each array gets a share of the residue, by how many numbers it has.
    self._residue = RESIDUE * self.scale.sum() * sampler.counts / len(whole)
    # A gap of more than this is too much to overlook in that array.
    self._overlookable = BLIND * np.minimum(
      self.scale, sampler.per_array(whole)
    )

    # `measure` sets these.
    self.noise = np.zeros_like(self.scale)
    self._grid_error = np.zeros_like(self.scale)
    self._largest_error = 0.0  # Of any one number.
    self._is_coarse = False  # Whether the noise is more than float32 makes.

  def gap(self, result: Vector) -> PerArray:
    return self.sampler.per_array(result - self.whole)

  def measure(self, repeats: Repeats) -> None:
    """Measures the rounding error, and allows for it from now on.

    Repeating every example leaves a mean as it was, except that thirds round
    differently.
    """
    if not self.scale.any():
      return
    self._grid_error = np.minimum(2 * self.grid, BFLOAT16 * self.scale)

    per_array = self.sampler.per_array
    total_scale = self.scale.sum()
    # A few examples give a larger result than many do, and larger errors.
    repeats_scale = max(self.gap(repeats.once).sum(), total_scale)

    # Doubling is nearly exact, so a large change is no rounding. Dropout, say.
    errors = _rounding_errors(repeats)
    doubling = per_array(repeats.twice - repeats.once).sum()
    if min(per_array(errors).sum(), doubling) >= MOST_PASSED * repeats_scale:
      return
    noise = per_array(errors) * total_scale / repeats_scale

    # Where the true gradient is zero, Adam makes a full step of rounding. Such
    # an array may differ by all of its scale, and tells nothing of the others.
    outlying_share = max(APART * noise.sum() / total_scale, 1 / APART)
    is_all_noise = noise > self.scale * outlying_share
    typical_share = noise[~is_all_noise].sum() / total_scale
    least_noise = self.scale * np.maximum(typical_share, is_all_noise)
    self.noise = np.max([self.noise, noise, least_noise], axis=0)

    errors[np.repeat(is_all_noise, self.sampler.counts)] = 0
    self._largest_error = max(self._largest_error, errors.max())
    if typical_share > FLOAT32 / 10:
      self._is_coarse = True

  def excuse(self, result: Vector) -> None:
    """Allows for the gap to a result that can differ only by rounding."""
    self.noise = np.maximum(self.noise, self.gap(result))

  def limit(self, margin: float = PASS) -> PerArray:
    """Returns the largest gap that is put down to rounding."""
    floor = FLOAT32 * self.scale + self._residue
    # A small array may have a number or two that round the other way by chance.
    chance = np.minimum(self._largest_error / 2, FEW * self.scale)
    return floor + self._grid_error + margin * (self.noise + chance)

  def passes(self, result: Vector, slack: float = 1) -> bool:
    """Whether the difference is no more than rounding."""
    gap = self.gap(result)
    if gap.sum() > MOST_PASSED * self.scale.sum():
      return False
    return bool((gap <= slack * self.limit()).all())

  def fails(self, result: Vector) -> bool:
    """Whether the difference is far more than rounding.

    `measure` misses some errors of coarse arithmetic, and the few signs that
    Adam or Lion flips. There the difference must be gross, over all arrays.
    """
    gap = self.gap(result)
    if not self._is_coarse:
      is_far = gap > self.limit(FAIL)
      if (is_far & self._differs_widely(result)).any():
        return True
    return gap.sum() > max(GROSS * self.scale.sum(), CLEAR * self.noise.sum())

  def _differs_widely(self, result: Vector) -> PerArray:
    """Marks the arrays in which more than a few numbers differ."""
    sizes = self.sampler.counts * self.sampler.strides
    # One number alone may be a flipped sign, unless it is the whole array.
    few = np.where(sizes > 1, np.maximum(FEW * sizes, 1.5), FEW)
    # If n numbers differ by the same amount, then gap**2 is n * squares.
    squares = self.sampler.per_array((result - self.whole) ** 2)
    return self.gap(result) ** 2 >= few * squares

  def is_random(self, result: Vector, again: Vector) -> bool:
    """Whether two results for the same input differ."""
    # A GPU may add in another order on each call, which can change a last bit.
    harmless = BFLOAT16 * (self.scale + FEW * self.scale.sum())
    return bool((self.sampler.per_array(result - again) > harmless).any())

  def may_be_16_bit(self, result: Vector) -> bool:
    """Whether the array that differs most may have been summed in 16 bits."""
    if self._is_coarse:
      return True
    arrays = np.split(self.whole, np.cumsum(self.sampler.counts))
    return _is_scaled_16_bit(arrays[self.gap(result).argmax()])

  def too_small(self) -> PerArray:
    """Marks the arrays that are so small that rounding could hide a fault."""
    return self.limit() > self._overlookable

  def name_differing(self, result: Vector) -> str:
    """Names the arrays that differ, if others that could differ do not."""
    differs = self.gap(result) > self.limit()
    agrees = ~differs & ~self.too_small()
    if not agrees.any():
      return ''
    return self._name('The difference shows in', differs)

  def name_unjudged(self, result: Vector, slack: float = 1) -> str:
    """Names the arrays that passed only for being small."""
    own_limit = slack * (self.limit() - self._residue)
    is_unjudged = self.gap(result) > np.minimum(own_limit, self._overlookable)
    return self._name('Too small to judge were', is_unjudged)

  def _name(self, opening: str, is_chosen: PerArray) -> str:
    names = list(itertools.compress(self.sampler.sizes, is_chosen))
    if not names:
      return ''
    return (
      f'{opening} {len(names)} of the {len(is_chosen)} arrays: '
      f'{listed(names, most=16)}.'
    )


def _rounding_errors(repeats: Repeats) -> Vector:
  """Returns how far each number moved when the examples were repeated."""
  doubling = repeats.twice - repeats.once
  tripling = repeats.thrice - repeats.once
  change = np.maximum(np.abs(doubling), np.abs(tripling))

  # With n copies, a sum grows as n, and a penalty's share falls as 1 / n. Where
  # a number follows one of those laws, only the rest of its change is rounding.
  off_a_sum = np.abs(tripling - 2 * doubling)
  off_a_penalty = np.abs(tripling - 4 / 3 * doubling)
  rest = np.minimum(off_a_sum, off_a_penalty)
  return np.where(rest < change / APART, rest, change)


def _is_scaled_16_bit(array: np.ndarray) -> bool:
  """Whether the numbers are 16-bit floats, all times one factor."""
  magnitudes = np.abs(array[array != 0][:64])
  # A few numbers would fit by chance, and so would Adam's many of one size.
  if len(magnitudes) < 4:
    return False
  if len(magnitudes) > 16 and magnitudes.std() < 1e-3 * magnitudes[0]:
    return False

  # Float16 has 11 bits. Try each factor that makes the first number fit those.
  factors = np.arange(2**10, 2**11) / magnitudes[0]
  fractions, _ = np.frexp(np.outer(factors, magnitudes))
  mantissas = fractions * 2**11
  is_whole = np.abs(mantissas - mantissas.round()) < 1e-3
  return bool(is_whole.all(axis=1).any())


def _last_bit(vector: Vector) -> Vector:
  """Returns the value of each number's lowest set bit; NaN for a zero."""
  fraction, exponent = np.frexp(np.abs(vector))
  mantissa = np.ldexp(fraction, 53).astype(np.int64)
  lowest_bit = mantissa & -mantissa
  return np.where(vector == 0, np.nan, np.ldexp(lowest_bit, exponent - 53))
