"""`check_training`: tests a whole loop against the large batch."""

from collections.abc import Callable
import functools
from typing import Any

import numpy as np

from gradaccum.checks import compare, explain, trees
from gradaccum.checks.compare import percent, total, Verdict

# How much of the last gradient an update may forget, and still be said to:
_REPEAT_ALL = 5e-4  # No one uses a momentum over 0.999.
_REPEAT_NEARLY_ALL = 3e-3  # A momentum of 0.99 is common.

_CAUSES = {
  'first_update': (
    'They part in the first update. Possible causes: a mean of means or a '
    'wrong divisor; clipping or a schedule that acts per micro-step; '
    'BatchNorm; dropout. `check` tells more.'
  ),
  'later_updates': (
    'The first update did not fail. Possible causes: a wrong weighting '
    'that rounding, Adam, clipping or a warm-up hid at first; an '
    'accumulator that is never cleared; a schedule or average that counts '
    'micro-steps; or a shuffle that depends on the batch size.'
  ),
  'remainder': (
    'The full updates did not fail, and the last is short. '
    'Possible causes: it is dropped; it is divided by k; or a '
    'short micro-batch in it counts as a full one.'
  ),
}
_DROPPED = (
  "Can't tell: the full updates agree, but at k = 1 a short last batch is "
  'dropped, so there is nothing to compare a short last update with. Check '
  'again with a loader that keeps it, as drop_last=False does.'
)
_CAVEAT = (
  'Some faults can still hide: a mean of means, if the counts were '
  'equal; a wrong scale, behind clipping or Adam; a long schedule '
  'that counts micro-steps; a missing zero_grad(), unless under plain '
  'SGD at a small rate with no shuffle.'
)


def check_training(
  train: Callable, data: Any, micro_batch_size: int, k: int
) -> Verdict:
  """Tests a whole loop, with its optimizer, clipping, schedule and shuffle.

  Args:
    train: `train(data, micro_batch_size, k)` trains for one epoch, from the
      same first weights and seeds each time, and returns the last weights in
      any pytree. It is compared with `train(data, micro_batch_size * k, 1)`.
    data: two superbatches or more, in either form that `check` takes.
    micro_batch_size: examples per forward pass.
    k: micro-batches per update; 2 or more.
  """
  size = micro_batch_size * k
  count, select = trees.examples(data)
  if k < 2 or not 0 < 2 * size <= count:
    raise ValueError(
      f'Cannot check {count} examples in updates of {micro_batch_size} x {k}.'
      ' It takes k = 2 or more, and two superbatches or more.'
    )

  def run(
    positions: Any, batch_size: int = size, k: int = 1, subject: str = ''
  ) -> np.ndarray:
    return sampler.read(train(select(positions), batch_size, k), subject)

  try:
    sampler = compare.Sampler(train(select(np.arange(size)), size, 1))
    return _judge(
      run, sampler, _stages(count, micro_batch_size, k), micro_batch_size, k
    )
  except compare.NoComparison as error:
    return Verdict('unknown', str(error))


def _stages(count: int, micro: int, k: int) -> list[tuple]:
  """Lists each comparison's cause, and its examples' positions."""
  size = micro * k
  updates = min(count // size, 3)
  first = np.arange(updates * size)
  # In sorted data, neighbours have equal counts, which hide a mean of means.
  spread = np.linspace(0, count - 1, len(first)).round().astype(int)
  spread = spread.reshape(size, updates).T.ravel()

  # The loop will meet the data's own remainder, but that may fill all k.
  parts = [count % size] if count % size else []
  if not 0 < count % size <= size - micro:
    parts.append(micro * (k // 2))
  return [
    ('first_update', first[:size]),
    ('first_update', spread[:size]),
    ('later_updates', first),
    ('later_updates', spread),
    *(
      ('remainder', np.arange(size * min((count - n) // size, 2) + n))
      for n in parts
    ),
  ]


def _judge(
  run: Callable,
  sampler: compare.Sampler,
  stages: list[tuple],
  micro: int,
  k: int,
) -> Verdict:
  """Compares the loop with the large batch, on ever more of the data."""
  size, sizes = micro * k, (micro, 2 * micro, 3 * micro)
  a, b = np.split(np.arange(2 * size), 2)

  def large(*parts: np.ndarray) -> np.ndarray:
    return run(np.concatenate(parts), subject="Can't tell: at k = 1 the result")

  @functools.cache
  def repeats() -> list[list[np.ndarray]]:
    # Over several updates, only copies of one example survive a shuffle.
    return [
      [run(np.resize(x, updates * n), n) for n in sizes]
      for x, updates in ((a[:micro], 1), (b[:micro], 1), (a[:1], 3))
    ]

  wholes = [sampler.first, *(large(x) for _, x in stages[1:]), large(b)]
  if all(np.array_equal(x, sampler.first) for x in wholes):
    return Verdict('unknown', explain.MOTIONLESS)
  ab = large(a, b)
  one_update = sampler.per_array(ab - sampler.first).sum()

  worst, early, unjudged, doubts = 0.0, 0.0, '', []
  for (cause, positions), whole in zip(stages, wholes, strict=False):
    if cause == 'remainder' and _drops(run, size, len(positions) % size):
      doubts.append(Verdict('unknown', _DROPPED, worst))
      break

    base = compare.Baseline(sampler, wholes, whole)
    split = run(positions, micro, k, 'Fail: the accumulated result')
    gap = base.gap(split).sum()
    difference = float(gap / (one_update or base.scale.sum()))
    worst = max(worst, difference)
    if not base.passes(split):
      if base.is_random(whole, large(positions)) or base.is_random(
        split, run(positions, micro, k)
      ):
        return Verdict('random', explain.RANDOM, difference)
      for results in repeats():
        base.measure(*results)

    seen = (
      f'after {len(positions)} examples, in updates of {size}, the '
      f"weights at k = {k} differ from the large batch's by "
      f'{percent(difference)} of an update. '
    )
    if base.passes(split):
      unjudged = unjudged or base.unjudged(split)
    elif base.fails(split):
      # Adam's first step keeps only signs, so its fault may fail only later.
      if cause == 'later_updates' and early > compare.FEW * gap:
        cause = 'first_update'
      text = f'Fail: {seen}{base.differing(split)}{_CAUSES[cause]}'
      return Verdict(cause, text, difference)
    else:
      text = f"Can't tell: {seen}{explain.ROUNDING} Use plain SGD."
      doubts.append(Verdict('rounding', text, difference))
      if cause == 'first_update' and gap > compare.CLEAR * base.noise.sum():
        early = max(early, gap)

  if uncleared := _never_cleared(large, a, b, wholes[0], wholes[-1], ab):
    return Verdict(*uncleared, worst)
  counts = compare.listed(dict.fromkeys(len(x) for _, x in stages))
  return (
    doubts[0]
    if doubts
    else Verdict(
      None,
      (
        f'Pass: in updates of {size}, the weights at k = {k} are the large '
        f"batch's after {counts} examples (to {worst:.0e} of an update). "
        f'{unjudged}{_CAVEAT}'
      ),
      worst,
    )
  )


def _drops(run: Callable, size: int, part: int) -> bool:
  """Whether the large batch's loop ignores a last batch of `part` examples."""
  for example in range(min(size, 4)):  # Padding would move nothing.
    one, more, two = (  # Copies of one example survive a shuffle.
      run(np.full(size + n, example)) for n in (0, part, size)
    )
    if one.any() and (full := total(two - one)):
      return total(more - one) < compare.MOST_PASSED * full
  return False


def _never_cleared(
  large: Callable,
  a: np.ndarray,
  b: np.ndarray,
  after_a: np.ndarray,
  after_b: np.ndarray,
  ab: np.ndarray,
) -> tuple[str, str] | None:
  """Looks for an update that repeats the one before, as happens at k = 1 too.

  Such a loop moves by 2A + B on the superbatches A, B. So swapping them changes
  as much as B in place of A does. Momentum gives a little less.
  """
  effect, ba = after_a - after_b, large(b, a)
  if not total(ab - after_a) > total(effect) / 2 > 0:
    return None
  forgotten = total(ab - ba - effect) / total(effect)
  if forgotten > compare.MOST_PASSED:
    return None

  # Curvature gives less too. Under SGD, the effect of the first superbatch is
  # 1 + m - c after two updates, and 1 + m + m**2 - 4 * c after three.
  two, three = large(a, a) - ba, large(a, a, a) - large(b, a, a)
  momentum = (4 * two - three) @ effect / (effect @ effect) - 4
  seen = "even at k = 1, the second update applies the first one's gradient "
  if min(forgotten, abs(1 - momentum)) < _REPEAT_ALL:
    return 'later_updates', (
      f'Fail: {seen}again, in full. Clear the accumulator after each update, '
      'as zero_grad() does.'
    )
  if forgotten < _REPEAT_NEARLY_ALL:
    return 'unknown', (
      f"Can't tell: {seen}again, almost in full. Check again with no "
      'momentum and a constant rate, to see if the accumulator is cleared.'
    )
  return None
