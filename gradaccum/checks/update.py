"""`check`: tests one update against the whole batch."""

from collections.abc import Callable
import dataclasses
import math
from typing import Any

import numpy as np

from gradaccum.checks import compare, explain, trees
from gradaccum.checks.compare import Verdict

_NEAR = 0.1  # Weights differ by less from batch to batch; gradients by more.
_EQUAL = 4e-3  # Clipped results, or Adam's first steps, are this close in size.


def check(
  gradient: Callable, superbatch: Any, k: int, *, reference: Any = None
) -> Verdict:
  """Tests one update of an accumulation loop, in JAX, PyTorch or NumPy.

  Args:
    gradient: `gradient(superbatch, k)` runs the loop from the same weights each
      time, on any number of examples. It returns, in any pytree, the gradient
      that it would apply, or what plain SGD did to the weights.
    superbatch: a list of examples, or a pytree of arrays that has the examples
      on the first axis.
    k: how many micro-batches to try; 2 or more.
    reference: the true result. A loop that differs from it fails, even if k
      changes nothing.
  """
  count, select = trees.examples(superbatch)
  if k < 2 or not count or count % k:
    raise ValueError(
      f'Cannot split {count} examples into k = {k}. Check with '
      'k = 2 or more, and pad the examples to a multiple of k.'
    )

  def run(*groups: np.ndarray, nudge: bool = False) -> Any:
    batch = select(np.concatenate(groups))
    return gradient(trees.nudged(batch) if nudge else batch, len(groups))

  groups = np.split(everything := np.arange(count), k)
  first = dict(trees.arrays(select(0 * everything)))  # Copies of example 0.
  alike = all(
    np.array_equal(x, first.get(name, ()))
    for name, x in trees.arrays(superbatch)
  )
  try:
    sampler = compare.Sampler(  # The second call may reuse the first's arrays.
      {name: x.copy() for name, x in trees.arrays(run(everything))},
      run(*groups),
    )
    return _judge(Update(run, groups, sampler, alike), reference)
  except compare.NoComparison as error:
    return Verdict('unknown', str(error))


class Update:
  """One update's result, whole and split, and the experiments on their gap.

  `run(*groups)` accumulates over micro-batches that list their examples'
  positions. With `from_zero`, the result is measured against its own size,
  however little the examples differ.
  """

  def __init__(
    self,
    run: Callable,
    groups: list[np.ndarray],
    sampler: compare.Sampler,
    from_zero: bool,
  ) -> None:
    self.run, self.groups, self.sampler = run, groups, sampler
    whole, self.split = sampler.first, sampler.second
    if not sampler.norms[0]:
      raise compare.NoComparison("Can't tell: the result has only zeros.")

    # Other batches of the same size. Padding alone may give NaNs; ignore those.
    count, parts = sum(map(len, groups)), (groups[0], groups[-1], groups[0][:1])
    others = [sampler.read(run(np.resize(x, count)), fill=whole) for x in parts]
    distances = [sampler.distance(x, whole) for x in others]
    self.like_weights = max(sampler.difference, *distances[:2]) < _NEAR

    # Unless something caps it, fewer examples give a larger gradient.
    growths = (
      max(sampler.norms[2:]) / sampler.norms[0],
      max(abs(x).max() for x in others) / (abs(whole).max() or 1),
    )
    pinned = len(whole) == 1 and max(distances) < compare.RESIDUE
    self.clipped = (
      not from_zero
      and (pinned or not self.like_weights)
      and any(abs(x - 1) < _EQUAL for x in growths)
    )

    # A sum rounds as its terms do, even where they cancel.
    terms = [
      sampler.per_array(x - whole) * len(part) / count
      for x, part in zip(others, parts, strict=True)
    ]
    self.base = compare.Baseline(
      sampler,
      others + [0 * whole] * (from_zero or pinned),
      whole,
      most=np.max([sampler.per_array(whole), *terms], axis=0),
    )

  def call(self, *groups: np.ndarray, nudge: bool = False) -> np.ndarray:
    return self.sampler.read(self.run(*groups, nudge=nudge))

  def measure(self) -> None:
    for group in self.groups[0], self.groups[-1]:
      self.base.measure(*(self.call(np.tile(group, n)) for n in (1, 2, 3)))
    # Where a model fits its data exactly, the last bits decide the gradient.
    nudged = self.call(np.concatenate(self.groups), nudge=True)
    self.base.noise = np.maximum(self.base.noise, self.base.gap(nudged))

  def fault(self) -> Verdict | None:
    """Returns what stands against a pass, if anything does."""
    base, split, difference = self.base, self.split, self.sampler.difference
    if changed := not base.passes(split):
      if base.is_random(
        base.whole, self.call(np.concatenate(self.groups))
      ) or base.is_random(split, self.call(*self.groups)):
        return Verdict('random', explain.RANDOM, difference)
      self.measure()

    if base.scale[base.blind()].sum() > base.scale.sum() / 2:
      found: Verdict | None = Verdict('rounding', explain.LOST)
    else:
      found = self._explain() if changed else None
    if found is None:
      return None
    seen = (
      f'k = {len(self.groups)} changes the result by '
      f'{compare.percent(difference)}. '
    )
    seen = (
      f"Can't tell: {seen}"
      if found.cause == 'rounding'
      else f'Fail: {seen}{base.differing(split)}'
    )
    return dataclasses.replace(
      found, text=seen + found.text, difference=difference
    )

  def _explain(self) -> Verdict | None:
    base, sampler, split = self.base, self.sampler, self.split
    differs = base.gap(split) > base.limit()
    arrays = differs if differs.any() else ~differs
    count = (sampler.counts * sampler.strides)[arrays].sum()
    gap, scale, limit, grid = (
      x[arrays].sum() / count
      for x in (base.gap(split), base.scale, base.limit(), base.grid)
    )
    if base.passes(split) and gap <= explain.SLIGHT * scale:
      return None

    sample, k = np.flatnonzero(arrays.repeat(sampler.counts)), len(self.groups)
    if len(sample) > (most := max(2**20 // k**2, 8 * k)):  # To save memory.
      sample = np.random.default_rng(0).choice(sample, most)
    fit = explain.Fit(
      lambda *groups: self.call(*groups)[sample],
      self.groups,
      base.whole[sample],
      split[sample],
    )
    grid *= fit.is_sure
    tolerance = min(limit + grid, explain.RESIDUAL * gap, _NEAR * scale)
    fits = fit.misfit <= tolerance and (fit.is_sure or not self.like_weights)

    # Rounding is noise, which a fit to many numbers would not explain.
    least = max(fit.misfit / explain.RESIDUAL, explain.SLIGHT * scale)
    is_explained = fit.is_sure and gap > least
    if not is_explained and base.passes(split):
      return None
    # A long sum of 16-bit numbers can be off by any amount.
    if not (is_explained or base.fails(split)) or (
      not fits and base.is_16_bit(split)
    ):
      return Verdict('rounding', explain.ROUNDING)

    if fits:
      return Verdict(
        'weighting',
        fit.describe(),
        right=fit.right.tolist(),
        used=fit.used.tolist(),
      )
    # A result that is no gradient spoils the fit just as coupled examples do.
    is_gradient = not (
      self.like_weights
      or self.clipped
      or grid > max(fit.right_misfit, explain.SLIGHT * scale)
    )
    if is_gradient and fit.is_coupled(tolerance):
      return Verdict('coupled', explain.COUPLED)
    return Verdict('unknown', explain.NO_WEIGHTING)


def _judge(update: Update, reference: Any) -> Verdict:
  base, split, sampler = update.base, update.split, update.sampler
  truth, versus = base.whole, ''
  if reference is not None:
    truth = sampler.read(reference, "Can't tell: the reference")
    off = sampler.distance(split, truth)
    versus = f' It differs from the reference by {compare.percent(off)}.'
    factor = split @ truth / (truth @ truth or math.inf)
    if factor and sampler.distance(factor * truth, split) < _NEAR * off:
      versus = f' The result is {factor:.3g} times the reference.'
  elif not (base.scale.any() or sampler.difference):
    return Verdict('unknown', explain.MOTIONLESS, 0.0)

  if (fault := update.fault()) is not None:
    hint = explain.RETURN * (fault.cause in ('rounding', 'unknown'))
    return dataclasses.replace(fault, text=fault.text + versus + hint)

  seen = f'k = {len(update.groups)} makes no difference to the result'
  if not base.passes(truth):
    update.measure()
  # A reference may be more precise in its forward pass too, hence the slack.
  if not base.passes(truth, slack=compare.CLEAR):
    if base.fails(truth):
      why = f'{versus} {base.differing(truth)}{explain.ANY_K}'
      return Verdict('unknown', f'Fail: {seen}, but it is wrong.{why}', off)
    return Verdict(
      'rounding', f"Can't tell: {seen}.{versus} {explain.ROUNDING}", off
    )

  unjudged = base.unjudged(truth, slack=compare.CLEAR) or base.unjudged(split)
  text = f'Pass: {seen} (to {sampler.difference:.0e}). {unjudged}'
  pieces = (update.call(x) / len(update.groups) for x in update.groups)
  if update.clipped:
    text += (
      'But fewer examples give a result of the same size, so it seems '
      'to be clipped. That hides a gradient that is k times too large. '
    )
  elif base.passes(sum(pieces, 0 * split)):
    text += 'A mean of means would pass too, so check with unequal counts. '
  text += 'Clipping and Adam hide a wrong scale. ' + (
    'It matches the reference.'
    if versus
    else 'An error that is the same at every k needs reference=.'
  )
  return Verdict(None, text, sampler.difference)
