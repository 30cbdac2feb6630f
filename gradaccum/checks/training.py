"""`check_training`: tests a whole loop against the large batch.

It trains on ever more of the data: one update, then three, and then two with a
short one after them. The first stage that fails tells where to look.
"""

from collections.abc import Callable
import functools
from typing import NamedTuple

import numpy as np

from gradaccum.checks import rounding, sampling, trees, verdict
from gradaccum.checks.sampling import total
from gradaccum.checks.sampling import Vector
from gradaccum.checks.trees import Positions
from gradaccum.checks.trees import Tree
from gradaccum.checks.verdict import Verdict

Train = Callable[[Tree, int, int], Tree]

# How much of the last gradient an update may forget, and be said to repeat it:
_REPEATS_ALL = 5e-4  # No one uses a momentum over 0.999.
_REPEATS_NEARLY_ALL = 3e-3  # A momentum of 0.99 is common.

_POSSIBLE_CAUSES = {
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
  train: Train, data: Tree, micro_batch_size: int, k: int
) -> Verdict:
  """Tests a whole loop, with its optimizer, clipping, schedule and shuffle.

  Args:
    train: `train(data, micro_batch_size, k)` trains for one epoch, from the
      same first weights and seeds each time, and returns the last weights in
      any pytree. It is compared with `train(data, micro_batch_size * k, 1)`.
    data: two superbatches or more, in either form that `check` takes.
    micro_batch_size: examples per forward pass.
    k: micro-batches per update; 2 or more.

  Returns:
    A verdict that prints as its explanation, and is true only for a pass.
  """
  examples = trees.examples(data)
  if k < 2 or micro_batch_size < 1 or examples.size < 2 * micro_batch_size * k:
    raise ValueError(
      f'Cannot check {examples.size} examples in updates of '
      f'{micro_batch_size} x {k}. It takes k = 2 or more, and two '
      'superbatches or more.'
    )
  try:
    return _judge(_Trainer(train, examples, micro_batch_size, k))
  except verdict.NoComparison as error:
    return Verdict('unknown', str(error))


class _Trainer:
  """Runs the reader's `train` on chosen examples, and samples the weights.

  Attributes:
    a: the positions of the data's first superbatch.
    b: those of its second.
    after_a: the large batch's weights after training on `a` alone.
  """

  def __init__(
    self, train: Train, examples: trees.Examples, micro_batch_size: int, k: int
  ) -> None:
    self._train = train
    self.examples = examples
    self.micro_batch_size = micro_batch_size
    self.k = k
    self.batch_size = micro_batch_size * k
    self.a = np.arange(self.batch_size)
    self.b = self.a + self.batch_size

    weights = self._run(self.a, self.batch_size, k=1)
    self.sampler = sampling.Sampler(weights)
    sampling.finite_norm(weights, sampling.LARGE_BATCH)
    self.after_a = self.sampler.read(weights)

  def _run(self, positions: Positions, size: int, k: int) -> trees.Arrays:
    return trees.arrays(self._train(self.examples.select(positions), size, k))

  def large_batch(self, *parts: Positions) -> Vector:
    """Trains on the parts, one after the other, without accumulation."""
    weights = self._run(np.concatenate(parts), self.batch_size, k=1)
    sampling.finite_norm(weights, sampling.LARGE_BATCH)
    return self.sampler.read(weights)

  def accumulated(self, positions: Positions) -> Vector:
    weights = self._run(positions, self.micro_batch_size, self.k)
    sampling.finite_norm(weights, sampling.ACCUMULATED)
    return self.sampler.read(weights)

  def on_copies(self, part: Positions, count: int, batch_size: int) -> Vector:
    """Trains on `count` examples that repeat `part`, without accumulation."""
    # The part may be all padding, so NaNs are no fault here.
    return self.sampler.read(self._run(np.resize(part, count), batch_size, k=1))

  @functools.cached_property
  def after_b(self) -> Vector:
    return self.large_batch(self.b)

  @functools.cached_property
  def after_a_b(self) -> Vector:
    return self.large_batch(self.a, self.b)

  @functools.cached_property
  def repeats(self) -> list[rounding.Repeats]:
    """The results from which the rounding error is measured."""
    size = self.micro_batch_size

    def repeat(part: Positions, updates: int) -> rounding.Repeats:
      results = [
        self.on_copies(part, updates * batch_size, batch_size)
        for batch_size in (size, 2 * size, 3 * size)
      ]
      return rounding.Repeats(*results)

    return [
      repeat(self.a[:size], updates=1),
      repeat(self.b[:size], updates=1),
      # Over several updates, only copies of one example survive a shuffle.
      repeat(self.a[:1], updates=3),
    ]


class _Stage(NamedTuple):
  cause: verdict.Cause  # Of a failure that first shows here.
  positions: Positions  # Of the examples to train on.


def _stages(count: int, micro_batch_size: int, k: int) -> list[_Stage]:
  """Chooses what to train on, from `count` examples."""
  batch_size = micro_batch_size * k
  updates = min(count // batch_size, 3)
  first = np.arange(updates * batch_size)

  # In sorted data, neighbours have equal counts, which hide a mean of means.
  # So also try superbatches that each take examples from all over the data.
  spread = np.linspace(0, count - 1, len(first)).round().astype(int)
  spread = spread.reshape(batch_size, updates).T.ravel()

  stages = [
    _Stage('first_update', first[:batch_size]),
    _Stage('first_update', spread[:batch_size]),
    _Stage('later_updates', first),
    _Stage('later_updates', spread),
  ]

  # Try the data's own remainder, and see that one has under k micro-batches.
  own_remainder = count % batch_size
  remainders = [own_remainder] if own_remainder else []
  if own_remainder == 0 or own_remainder > batch_size - micro_batch_size:
    remainders.append(micro_batch_size * (k // 2))
  for remainder in remainders:
    full_updates = min((count - remainder) // batch_size, 2)
    positions = np.arange(full_updates * batch_size + remainder)
    stages.append(_Stage('remainder', positions))
  return stages


def _judge(trainer: _Trainer) -> Verdict:
  """Compares the loop with the large batch, stage by stage."""
  stages = _stages(trainer.examples.size, trainer.micro_batch_size, trainer.k)
  wholes = [trainer.after_a]  # The first stage is that superbatch.
  wholes += [trainer.large_batch(stage.positions) for stage in stages[1:]]
  others = [*wholes, trainer.after_b]
  if all(np.array_equal(other, trainer.after_a) for other in others):
    return Verdict('unknown', verdict.MOTIONLESS)
  second_update = trainer.after_a_b - trainer.after_a
  update_size = trainer.sampler.per_array(second_update).sum()

  worst_difference = 0.0
  first_update_gap = 0.0  # The largest that neither passed nor failed.
  unjudged = ''
  doubts = []
  for (cause, positions), whole in zip(stages, wholes, strict=True):
    if cause == 'remainder' and _drops_remainder(trainer, len(positions)):
      doubts.append(Verdict('unknown', _DROPPED, worst_difference))
      break

    baseline = rounding.Baseline(trainer.sampler, whole, others)
    split = trainer.accumulated(positions)
    gap = baseline.gap(split).sum()
    difference = float(gap / (update_size or baseline.scale.sum()))
    worst_difference = max(worst_difference, difference)

    if not baseline.passes(split):
      if _is_random(trainer, positions, baseline, split):
        return Verdict('random', verdict.RANDOM, difference)
      for repeats in trainer.repeats:
        baseline.measure(repeats)
    if baseline.passes(split):
      unjudged = unjudged or baseline.name_unjudged(split)
      continue

    observation = _observation(trainer, len(positions), difference)
    if baseline.fails(split):
      # Adam's first step keeps only signs, so its fault may fail only later.
      if cause == 'later_updates' and first_update_gap > rounding.FEW * gap:
        cause = 'first_update'
      text = verdict.sentences(
        f'Fail: {observation}',
        baseline.name_differing(split),
        _POSSIBLE_CAUSES[cause],
      )
      return Verdict(cause, text, difference)

    text = f"Can't tell: {observation} {verdict.ROUNDING} Use plain SGD."
    doubts.append(Verdict('rounding', text, difference))
    if cause == 'first_update' and gap > rounding.CLEAR * baseline.noise.sum():
      first_update_gap = max(first_update_gap, gap)

  never_cleared = _never_cleared(trainer, worst_difference)
  if never_cleared is not None:
    return never_cleared
  if doubts:
    return doubts[0]
  return _pass(trainer, stages, worst_difference, unjudged)


def _observation(trainer: _Trainer, count: int, difference: float) -> str:
  return (
    f'after {count} of the {trainer.examples.size} examples, in updates of '
    f'{trainer.batch_size}, the weights at k = {trainer.k} differ from the '
    f"large batch's by {verdict.percent(difference)} of an update."
  )


def _pass(
  trainer: _Trainer, stages: list[_Stage], difference: float, unjudged: str
) -> Verdict:
  counts = dict.fromkeys(len(stage.positions) for stage in stages)
  text = verdict.sentences(
    f'Pass: in updates of {trainer.batch_size}, the weights at '
    f"k = {trainer.k} are the large batch's after {verdict.listed(counts)} "
    f'examples (to {difference:.0e} of an update).',
    unjudged,
    _CAVEAT,
  )
  return Verdict(None, text, difference)


def _is_random(
  trainer: _Trainer,
  positions: Positions,
  baseline: rounding.Baseline,
  split: Vector,
) -> bool:
  if baseline.is_random(baseline.whole, trainer.large_batch(positions)):
    return True
  return baseline.is_random(split, trainer.accumulated(positions))


def _drops_remainder(trainer: _Trainer, count: int) -> bool:
  """Whether, even at k = 1, the short end of `count` examples is ignored."""
  size = trainer.batch_size
  remainder = count % size
  # Copies of one example survive a shuffle. Try a few, as some may be padding.
  for position in range(min(size, 4)):
    example = np.array([position])
    after_one = trainer.on_copies(example, size, size)
    after_remainder = trainer.on_copies(example, size + remainder, size)
    after_two = trainer.on_copies(example, 2 * size, size)

    full_move = total(after_two - after_one)
    if after_one.any() and full_move:
      short_move = total(after_remainder - after_one)
      return short_move < rounding.MOST_PASSED * full_move
  return False


def _never_cleared(trainer: _Trainer, difference: float) -> Verdict | None:
  """Looks for an update that repeats the one before, as happens at k = 1 too.

  Such a loop moves by 2A + B on the superbatches A, B. So swapping them changes
  the weights by A - B, just as A in place of B does in a single update.
  Momentum gives a little less.
  """
  a, b = trainer.a, trainer.b
  effect_after_one = trainer.after_a - trainer.after_b
  effect_size = total(effect_after_one)
  second_move = total(trainer.after_a_b - trainer.after_a)
  if effect_size == 0 or second_move <= effect_size / 2:
    return None

  after_b_a = trainer.large_batch(b, a)
  swap = trainer.after_a_b - after_b_a
  forgotten = total(swap - effect_after_one) / effect_size
  if forgotten > rounding.MOST_PASSED:
    return None

  # The loss's curvature c gives less too, so tell it from a momentum m. The
  # effect of the first superbatch grows to 1 + m - c times itself after two
  # updates, and to 1 + m + m**2 - 4c after three. Near m = 1, four times the
  # first of those, less the second, is 4 + m.
  effect_after_two = trainer.large_batch(a, a) - after_b_a
  after_b_a_a = trainer.large_batch(b, a, a)
  effect_after_three = trainer.large_batch(a, a, a) - after_b_a_a
  combined = 4 * effect_after_two - effect_after_three
  growth = combined @ effect_after_one / (effect_after_one @ effect_after_one)
  momentum = growth - 4

  observation = (
    "even at k = 1, the second update applies the first one's gradient again"
  )
  if min(forgotten, abs(1 - momentum)) < _REPEATS_ALL:
    text = (
      f'Fail: {observation}, in full. Clear the accumulator after each '
      'update, as zero_grad() does.'
    )
    return Verdict('later_updates', text, difference)
  if forgotten < _REPEATS_NEARLY_ALL:
    text = (
      f"Can't tell: {observation}, almost in full. Check again with no "
      'momentum and a constant rate, to see if the accumulator is cleared.'
    )
    return Verdict('unknown', text, difference)
  return None
