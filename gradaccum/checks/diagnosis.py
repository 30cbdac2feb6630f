"""Judges one update against the whole batch, and looks for a fault's cause.

`check` and `watch` both come here. Every experiment runs the reader's loop
again, on another choice of the same examples.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np

from gradaccum.checks import rounding, verdict, weighting
from gradaccum.checks.sampling import Comparison
from gradaccum.checks.sampling import PerArray
from gradaccum.checks.sampling import Vector
from gradaccum.checks.trees import Arrays
from gradaccum.checks.trees import Positions
from gradaccum.checks.verdict import Verdict

NEAR = 0.1  # Weights differ by less from batch to batch; gradients by more.

_DROWNED = (
  'The result is too small beside its rounding error, as a gradient is '
  'at a minimum. Run it again with new weights, in float32.'
)
_COUPLED = (
  "The whole batch's gradient is no weighted sum of its micro-batches'. "
  'Possible causes: a loss that compares examples, such as a contrastive '
  "one; a batch's statistics, as in BatchNorm; a penalty or clipping in each "
  'micro-step; or dropout, whose masks change with the split.'
)
_UNEXPLAINED = (
  'No weighting of the micro-batches explains it. Possible causes: a '
  'penalty, weight decay or clipping in each micro-step.'
)


class Loop(Protocol):
  """Accumulates over micro-batches. `nudge` changes the inputs' last bits."""

  def __call__(
    self, micro_batches: list[Positions], nudge: bool = False
  ) -> Arrays: ...


class _Means(NamedTuple):
  """Figures of the `Baseline`, as means over the numbers of some arrays."""

  gap: float
  scale: float
  limit: float
  grid: float


class Update:
  """One update's result, whole and split, and the experiments on their gap.

  Attributes:
    baseline: the whole batch's result, and what rounding may do to it.
    split: the result from accumulating over the micro-batches.
    difference: the norm of their difference, over the whole batch's norm.
    is_one_fixed_number: whether the result is a single number that was the
      same for every batch, as a clipped gradient of one weight is.
  """

  def __init__(
    self,
    loop: Loop,
    micro_batches: list[Positions],
    comparison: Comparison,
    from_zero: bool,
  ) -> None:
    """Runs the loop on other batches, to learn the scale of its results.

    Args:
      loop: the loop to judge.
      micro_batches: the positions of the examples in each micro-batch.
      comparison: of the loop's results for those, whole and split.
      from_zero: whether to set a gap against the result's own size too, and not
        only against what other examples change.
    """
    if not comparison.whole_norm:
      raise verdict.NoComparison(
        "Can't tell: at k = 1 the result has only zeros."
      )
    self._loop = loop
    self._micro_batches = micro_batches
    self._superbatch = np.concatenate(micro_batches)
    self._sampler = sampler = comparison.sampler
    self.split = comparison.split
    self.difference = comparison.difference
    whole = comparison.whole

    # Three other batches of the same size, each made of copies of one part.
    size = len(self._superbatch)
    parts = [micro_batches[0], micro_batches[-1], micro_batches[0][:1]]
    others = []
    largest_scale = sampler.per_array(whole)
    for part in parts:
      # A part that is all padding may give NaNs. Those count as no change.
      other = sampler.read(loop([np.resize(part, size)]), fill=whole)
      others.append(other)
      # A sum rounds as its terms do, even where they cancel.
      term = sampler.per_array(other - whole) * len(part) / size
      largest_scale = np.maximum(largest_scale, term)

    distances = [
      sampler.norm(other - whole) / comparison.whole_norm for other in others
    ]
    self.is_one_fixed_number = (
      len(whole) == 1 and max(distances) < rounding.RESIDUE
    )

    # Two signs that the result may be no plain gradient: it hardly depends on
    # the examples, or its largest number doesn't, as with Adam's first step.
    # They are never reported, and only keep `_diagnose` from naming a cause.
    self._may_be_weights = max(self.difference, *distances[:2]) < NEAR
    self._has_ceiling = not from_zero and math.isclose(
      np.abs(others).max(), np.abs(whole).max(), rel_tol=1e-3
    )

    if from_zero or self.is_one_fixed_number:
      others.append(np.zeros_like(whole))
    self.baseline = rounding.Baseline(sampler, whole, others, largest_scale)

  def accumulate(self, micro_batches: list[Positions]) -> Vector:
    return self._sampler.read(self._loop(micro_batches))

  def measure_rounding(self) -> None:
    for micro_batch in self._micro_batches[0], self._micro_batches[-1]:
      results = [self.accumulate([np.tile(micro_batch, n)]) for n in (1, 2, 3)]
      self.baseline.measure(rounding.Repeats(*results))

    # Where a model fits its data exactly, the last bits decide the gradient.
    nudged = self._loop([self._superbatch], nudge=True)
    self.baseline.excuse(self._sampler.read(nudged))

  def fault(self) -> Verdict | None:
    """Returns what stands against a pass, if anything does."""
    baseline = self.baseline
    agrees_in_float32 = baseline.passes(self.split)
    if not agrees_in_float32:
      if self._is_random():
        return Verdict('random', verdict.RANDOM, self.difference)
      self.measure_rounding()

    drowned_scale = baseline.scale[baseline.too_small()].sum()
    if drowned_scale > baseline.scale.sum() / 2:
      return self._cannot_tell(_DROWNED)
    return None if agrees_in_float32 else self._diagnose()

  def _is_random(self) -> bool:
    whole_again = self.accumulate([self._superbatch])
    if self.baseline.is_random(self.baseline.whole, whole_again):
      return True
    split_again = self.accumulate(self._micro_batches)
    return self.baseline.is_random(self.split, split_again)

  def _diagnose(self) -> Verdict | None:
    """Puts a gap down to rounding, wrong weights, coupling, or none of them."""
    baseline = self.baseline
    # Look at the arrays that differ or, if none stands out, at all of them.
    is_chosen = baseline.gap(self.split) > baseline.limit()
    if not is_chosen.any():
      is_chosen[:] = True
    mean = self._means(is_chosen)
    slight = weighting.SLIGHT * mean.scale

    within_rounding = baseline.passes(self.split)
    if within_rounding and mean.gap <= slight:
      return None

    # Rounding is noise, which a fit to many numbers would not explain. So a gap
    # that the fit does explain is a fault, even if rounding is as large.
    fit = self._fit(is_chosen)
    is_systematic = fit.has_many_numbers and mean.gap > max(
      fit.misfit / weighting.RESIDUAL, slight
    )
    if not is_systematic:
      if within_rounding:
        return None
      if not baseline.fails(self.split):
        return self._cannot_tell(verdict.ROUNDING)

    # A few round numbers, such as 2 and 0.5, show no grid of the arithmetic.
    grid = mean.grid if fit.has_many_numbers else 0
    tolerance = min(
      mean.limit + grid, weighting.RESIDUAL * mean.gap, NEAR * mean.scale
    )
    is_trusted = fit.has_many_numbers or not self._may_be_weights
    if is_trusted and fit.misfit <= tolerance:
      return self._fail('weighting', fit.describe(), fit)

    # A long sum of 16-bit numbers can be off by any amount.
    if baseline.may_be_16_bit(self.split):
      return self._cannot_tell(verdict.ROUNDING)

    # A result that is no plain gradient spoils the fit just as coupling does.
    # So does a coarse grid, such as that of a tiny move of float32 weights.
    may_be_no_gradient = self._may_be_weights or self._has_ceiling
    is_coarse = grid > max(fit.right_misfit, slight)
    if not may_be_no_gradient and not is_coarse and fit.is_coupled(tolerance):
      return self._fail('coupled', _COUPLED)
    return self._fail('unknown', _UNEXPLAINED)

  def _means(self, is_chosen: PerArray) -> _Means:
    sizes = self._sampler.counts * self._sampler.strides

    def mean(sums: PerArray) -> float:
      return sums[is_chosen].sum() / sizes[is_chosen].sum()

    return _Means(
      gap=mean(self.baseline.gap(self.split)),
      scale=mean(self.baseline.scale),
      limit=mean(self.baseline.limit()),
      grid=mean(self.baseline.grid),
    )

  def _fit(self, is_chosen: PerArray) -> weighting.Fit:
    """Fits the micro-batches' weights to the numbers of the chosen arrays."""
    numbers = np.flatnonzero(is_chosen.repeat(self._sampler.counts))
    # The fit may hold k**2 vectors, so for a large k it gets shorter ones.
    k = len(self._micro_batches)
    most_numbers = max(2**20 // k**2, 8 * k)
    if len(numbers) > most_numbers:
      numbers = np.random.default_rng(0).choice(numbers, most_numbers)

    return weighting.Fit(
      lambda micro_batches: self.accumulate(micro_batches)[numbers],
      self._micro_batches,
      whole=self.baseline.whole[numbers],
      split=self.split[numbers],
    )

  def _observation(self) -> str:
    k = len(self._micro_batches)
    return f'k = {k} changes the result by {verdict.percent(self.difference)}.'

  def _cannot_tell(self, reason: str) -> Verdict:
    text = f"Can't tell: {self._observation()} {reason}"
    return Verdict('rounding', text, self.difference)

  def _fail(
    self, cause: verdict.Cause, reason: str, fit: weighting.Fit | None = None
  ) -> Verdict:
    text = verdict.sentences(
      f'Fail: {self._observation()}',
      self.baseline.name_differing(self.split),
      reason,
    )
    if fit is None:
      return Verdict(cause, text, self.difference)
    return Verdict(
      cause, text, self.difference, fit.right.tolist(), fit.used.tolist()
    )
