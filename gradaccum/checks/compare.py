"""Compares two results, array by array, and allows for their rounding.

A difference near the measured rounding error passes, one far above it fails,
and of the rest we can't tell.
"""

import dataclasses
import functools
import itertools
import math
import textwrap
from typing import Any

import numpy as np

from gradaccum.checks import trees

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


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
  """True if the loop passes. It prints as its explanation."""

  cause: str | None
  text: str
  difference: float | None = None
  right: list[float] | None = None  # The whole batch's weights.
  used: list[float] | None = None  # The loop's.

  def __bool__(self) -> bool:
    return self.cause is None

  def __repr__(self) -> str:
    return textwrap.fill(self.text, 80)


class NoComparison(Exception):
  """A result is empty, not finite, or of the wrong shape."""


class Sampler:
  """Reads results into vectors. Of a large array it keeps only a sample.

  Attributes:
    first: the first result, which sets the arrays' names and sizes.
    second: the second, if given. The sample includes where they differ most.
    difference: its distance from the first, over all their numbers.
    norms: of each result read, over all its numbers.
  """

  def __init__(self, first: Any, second: Any = None) -> None:
    first = {name: x for name, x in trees.arrays(first) if x.size}
    self.sizes = {name: x.size for name, x in first.items()}
    if not first:
      raise NoComparison("Can't tell: the result has no arrays.")

    # About half a million numbers in all, but some thousands of each array.
    sizes, rng = np.array(list(self.sizes.values())), np.random.default_rng(0)
    self.strides = np.clip(sizes // 4096, 1, max(16, sizes.sum() // 2**19))
    self.counts = sizes // self.strides
    self.picks = [
      stride * np.arange(n) + rng.integers(stride, size=n)
      for stride, n in zip(self.strides, self.counts, strict=True)
    ]

    second, gaps = self._align(first if second is None else second), []
    for name, picks in zip(first, self.picks, strict=True):
      gap, worst = _norm(first[name], second[name])
      picks[min(picks.searchsorted(worst), len(picks) - 1)] = worst
      gaps.append(gap)

    self.norms: list[float] = []
    self.first = self.read(first, "Can't tell: at k = 1 the result")
    self.second = self.read(second, 'Fail: the accumulated result')
    self.difference = math.hypot(*gaps) / (self.norms[0] or math.nan)

  def _align(self, result: Any) -> dict[str, np.ndarray]:
    arrays = {name: x for name, x in trees.arrays(result) if x.size}
    if arrays.keys() <= self.sizes.keys():  # PyTorch leaves out unused arrays.
      arrays = {
        name: arrays.get(name, np.broadcast_to(0.0, size))
        for name, size in self.sizes.items()
      }
    sizes, due = [x.size for x in arrays.values()], list(self.sizes.values())
    if sizes != due:
      raise NoComparison(
        f"Can't tell: arrays of sizes {listed(sizes)} can't be compared "
        f"with the large batch's, of {listed(due)}."
      )
    return dict(zip(self.sizes, arrays.values(), strict=True))

  def read(self, result: Any, subject: str = '', fill: Any = 0) -> np.ndarray:
    """NaNs end the check with a report on `subject`, or else become `fill`."""
    arrays = self._align(result).values()
    self.norms.append(math.hypot(*(_norm(x)[0] for x in arrays)))
    if subject and not math.isfinite(self.norms[-1]):
      raise NoComparison(
        f'{subject} has NaNs or infinities. Look for a '
        'micro-batch of padding alone, whose mean is 0 / 0.'
      )
    x = np.concatenate(
      [x[i].astype(float) for x, i in zip(arrays, self.picks, strict=True)]
    )
    return np.where(np.isfinite(x), x, fill)

  def per_array(self, x: np.ndarray) -> np.ndarray:
    """Estimates each whole array's sum of absolute values."""
    starts = np.cumsum(self.counts) - self.counts
    return np.add.reduceat(np.abs(x), starts) * self.strides

  def distance(self, x: np.ndarray, reference: np.ndarray) -> float:
    """Returns the norm of the difference, over the reference's norm."""
    gap, size = (self.per_array(y**2).sum() for y in (x - reference, reference))
    return math.sqrt(gap / size) if size else math.inf if gap else 0.0


class Baseline:
  """The large batch's result, and how far rounding may move each array.

  Differences are sums of absolute values. Unlike sums of squares, those are not
  swayed by the rare number that rounds the other way, or whose sign Adam flips.

  Attributes:
    scale: how far the results for other examples are from each array. Unlike
      the array's size, that is the same for new weights as for their change.
    grid: for each array, the spacing of its numbers' possible values, summed.
    noise: for each array, the measured rounding error.
    jump: the largest measured rounding error of any one number.
    coarse: whether the measured error is more than float32 makes.
  """

  def __init__(
    self,
    sampler: Sampler,
    others: list[np.ndarray],
    whole: np.ndarray,
    most: Any = math.inf,
  ) -> None:
    self.sampler, self.whole = sampler, whole
    self.scale = np.minimum(most, np.max([self.gap(x) for x in others], axis=0))
    grid = functools.reduce(np.fmin, map(_last_bit, [whole, *others]))
    self.grid = sampler.per_array(np.nan_to_num(grid))
    self.noise = self.steps = 0 * self.scale
    self.jump, self.coarse = 0.0, False
    self.residue = RESIDUE * self.scale.sum() * sampler.counts / len(whole)
    self.size = np.minimum(self.scale, sampler.per_array(whole))

  def gap(self, x: np.ndarray) -> np.ndarray:
    return self.sampler.per_array(x - self.whole)

  def measure(
    self, once: np.ndarray, twice: np.ndarray, thrice: np.ndarray
  ) -> None:
    """Measures the rounding error, from results with each example repeated.

    That leaves a mean as it was, except that thirds round differently.
    """
    scale, per_array = self.scale, self.sampler.per_array
    if not scale.any():
      return
    twice, thrice = twice - once, thrice - once
    size = max(self.gap(once).sum(), scale.sum())
    self.steps = np.minimum(2 * self.grid, BFLOAT16 * scale)

    # A sum grows as n, and a penalty's share falls as 1 / n. Take that out.
    error = np.maximum(np.abs(twice), np.abs(thrice))
    left = np.minimum(abs(thrice - 2 * twice), abs(thrice - 4 / 3 * twice))
    error = np.where(left < error / APART, left, error)
    if min(per_array(x).sum() for x in (error, twice)) >= MOST_PASSED * size:
      return  # Doubling is nearly exact, so this is no rounding. Dropout, say.

    # Where the true gradient is zero, Adam makes a full step of rounding.
    own = per_array(error) * scale.sum() / size
    is_zero = own > scale * max(APART * own.sum() / scale.sum(), 1 / APART)
    typical = own[~is_zero].sum() / scale.sum()
    self.noise = np.max(
      [self.noise, own, scale * typical, scale * is_zero], axis=0
    )
    error[np.repeat(is_zero, self.sampler.counts)] = 0
    self.jump = max(self.jump, error.max())
    self.coarse |= typical > FLOAT32 / 10

  def limit(self, margin: float = PASS) -> np.ndarray:
    floor = FLOAT32 * self.scale + self.residue
    # A small array may have a number or two that round the other way by chance.
    chance = np.minimum(self.jump / 2, FEW * self.scale)
    return floor + self.steps + margin * (self.noise + chance)

  def passes(self, x: np.ndarray, slack: float = 1) -> bool:
    gap = self.gap(x)
    return bool(
      (gap <= slack * self.limit()).all()
      and gap.sum() <= MOST_PASSED * self.scale.sum()
    )

  def fails(self, x: np.ndarray) -> bool:
    """Whether the difference is far more than rounding.

    `measure` misses some errors of coarse arithmetic, and the few signs that
    Adam or Lion flips. There the difference must be gross, over all arrays.
    """
    gap, sizes = self.gap(x), self.sampler.counts * self.sampler.strides
    squares = self.sampler.per_array((x - self.whole) ** 2)
    # gap**2 / squares counts the numbers that differ. One alone may be a flip.
    is_dense = gap**2 >= squares * np.maximum(FEW * sizes, 1.5 * (sizes > 1))
    if not self.coarse and (is_dense & (gap > self.limit(FAIL))).any():
      return True
    return gap.sum() > max(GROSS * self.scale.sum(), CLEAR * self.noise.sum())

  def is_random(self, x: np.ndarray, again: np.ndarray) -> bool:
    # A GPU may add in another order on each call, which can change a last bit.
    harmless = BFLOAT16 * (self.scale + FEW * self.scale.sum())
    return bool((self.sampler.per_array(x - again) > harmless).any())

  def is_16_bit(self, x: np.ndarray) -> bool:
    """Whether the array that differs most is 16-bit floats times one factor."""
    arrays = np.split(self.whole, np.cumsum(self.sampler.counts))
    worst = arrays[self.gap(x).argmax()]
    sizes = np.abs(worst[worst != 0][:64])
    # A few numbers would fit by chance, and so would Adam's many of one size.
    if len(sizes) < 4 or len(sizes) > 16 and sizes.std() < 1e-3 * sizes[0]:
      return self.coarse
    factors = np.arange(2**10, 2**11) / sizes[0]  # Float16 has 11 bits.
    scaled = np.frexp(np.outer(factors, sizes))[0] * 2**11
    return self.coarse or (abs(scaled - scaled.round()) < 1e-3).all(1).any()

  def blind(self) -> np.ndarray:
    """Marks the arrays that are so small that rounding could hide a fault."""
    return self.limit() > BLIND * self.size

  def differing(self, x: np.ndarray) -> str:
    """Names the arrays that differ, if others that could differ do not."""
    differs = self.gap(x) > self.limit()
    others_agree = (~differs & ~self.blind()).any()
    return self._name('The difference shows in', differs & others_agree)

  def unjudged(self, x: np.ndarray, slack: float = 1) -> str:
    """Names the arrays that passed only for being small."""
    own = np.minimum(slack * (self.limit() - self.residue), BLIND * self.size)
    return self._name('Too small to judge were', self.gap(x) > own)

  def _name(self, start: str, chosen: np.ndarray) -> str:
    names = list(itertools.compress(self.sampler.sizes, chosen))
    return (
      (
        f'{start} {len(names)} of the {len(chosen)} arrays: '
        f'{listed(names, 16)}. '
      )
      if names
      else ''
    )


@np.errstate(invalid='ignore', over='ignore')
def _norm(x: np.ndarray, y: np.ndarray | None = None) -> tuple[float, int]:
  """Returns the norm of x - y and where it peaks, without a copy."""
  squares, peaks = 0.0, []
  for i in range(0, x.size, step := 2**18):
    gap = abs(
      x[i : i + step].astype(float) - (0 if y is None else y[i : i + step])
    )
    squares += np.square(gap).sum()
    peaks.append((gap.max(), i + int(gap.argmax())))
  return math.sqrt(squares), max(peaks)[1]


def _last_bit(x: np.ndarray) -> np.ndarray:
  """Returns the value of each number's lowest set bit; NaN for a zero."""
  fraction, exponent = np.frexp(np.abs(x))
  bits = np.ldexp(fraction, 53).astype(np.int64)
  return np.where(x == 0, np.nan, np.ldexp(bits & -bits, exponent - 53))


def total(x: np.ndarray) -> float:
  return float(np.abs(x).sum())


def percent(x: float) -> str:
  return f'{x:,.0%}' if x >= 0.1 else f'{100 * x:.2g}%'


def listed(items: Any, most: int = 8) -> str:
  texts = [
    f'{round(x, 5) + 0:.3g}' if isinstance(x, float) else str(x) for x in items
  ]
  if len(texts) > most:
    texts = [*texts[: most - 2], '...', texts[-1]]
  return ', '.join(texts)
