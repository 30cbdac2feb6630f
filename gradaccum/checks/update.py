"""`check`: tests one update against the whole batch."""

from collections.abc import Callable
import dataclasses
from typing import NamedTuple

import numpy as np

from gradaccum.checks import diagnosis, rounding, sampling, trees, verdict
from gradaccum.checks.trees import Positions
from gradaccum.checks.trees import Tree
from gradaccum.checks.verdict import Verdict

_WHAT_TO_RETURN = (
  'If the result is no gradient, return the change in the weights (after '
  'minus before) at rate 1 with plain SGD, or use check_training.'
)
_WRONG_AT_EVERY_K = (
  'Compare the losses, masks and divisors, and any learning rate or sign.'
)
_HIDDEN_SCALE = (
  "If the result is clipped, or is Adam's step, that can hide a wrong scale, "
  'such as a gradient that is k times too large.'
)

# A reference may be more precise in its forward pass too, so it gets more room.
_REFERENCE_SLACK = rounding.CLEAR


class _Reference(NamedTuple):
  """The true result, and how the loop's compares with it."""

  vector: sampling.Vector
  difference: float | None  # Over the reference's norm; None if that is 0.
  sentence: str


def check(
  gradient: Callable[[Tree, int], Tree],
  superbatch: Tree,
  k: int,
  *,
  reference: Tree | None = None,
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

  Returns:
    A verdict that prints as its explanation, and is true only for a pass.
  """
  examples = trees.examples(superbatch)
  if k < 2 or not examples.size or examples.size % k:
    raise ValueError(
      f'Cannot split {examples.size} examples into k = {k}. Check with '
      'k = 2 or more, and pad the examples to a multiple of k.'
    )

  def loop(micro_batches: list[Positions], nudge: bool = False) -> trees.Arrays:
    batch = examples.select(np.concatenate(micro_batches))
    if nudge:
      batch = trees.nudged(batch)
    return trees.arrays(gradient(batch, len(micro_batches)))

  micro_batches = np.split(np.arange(examples.size), k)
  try:
    comparison = _compare_with_whole_batch(loop, micro_batches)
    update = diagnosis.Update(
      loop, micro_batches, comparison, from_zero=_are_all_equal(examples)
    )
    if reference is None:
      return _judge(update, micro_batches)
    return _judge_against(
      _read_reference(reference, comparison), update, micro_batches
    )
  except verdict.NoComparison as error:
    return Verdict('unknown', str(error))


def _compare_with_whole_batch(
  loop: diagnosis.Loop, micro_batches: list[Positions]
) -> sampling.Comparison:
  whole = loop([np.concatenate(micro_batches)])
  # The next call may write into the same arrays, as PyTorch's `.grad` does.
  whole = {name: array.copy() for name, array in whole.items()}
  return sampling.compare(whole, split=loop(micro_batches))


def _are_all_equal(examples: trees.Examples) -> bool:
  given = trees.arrays(examples.select(np.arange(examples.size)))
  copies = trees.arrays(examples.select(np.zeros(examples.size, int)))
  return all(
    np.array_equal(array, copies.get(name, ())) for name, array in given.items()
  )


def _read_reference(
  reference: Tree, comparison: sampling.Comparison
) -> _Reference:
  sampler = comparison.sampler
  split = comparison.split
  arrays = trees.arrays(reference)
  vector = sampler.read(arrays)
  norm = sampling.finite_norm(arrays, "Can't tell: the reference")
  if not norm:
    return _Reference(vector, None, 'The reference has only zeros.')

  difference = sampler.norm(split - vector) / norm
  sentence = f'It differs from the reference by {verdict.percent(difference)}.'

  # Name a factor if it accounts for nearly all of the result, and of the gap.
  if overlap := split @ vector:
    factor = overlap / (vector @ vector)
    unexplained = sampler.norm(split - factor * vector) / sampler.norm(split)
    if unexplained < diagnosis.NEAR * min(difference, 1):
      sentence = f'The result is {factor:.3g} times the reference.'
  return _Reference(vector, difference, sentence)


def _judge(update: diagnosis.Update, micro_batches: list[Positions]) -> Verdict:
  if not update.baseline.scale.any() and not update.difference:
    return Verdict('unknown', verdict.MOTIONLESS, 0.0)

  fault = update.fault()
  if fault is not None:
    return _with_advice(fault)
  return _pass(
    update,
    micro_batches,
    unjudged=update.baseline.name_unjudged(update.split),
    closing='An error that is the same at every k needs reference=.',
  )


def _judge_against(
  reference: _Reference,
  update: diagnosis.Update,
  micro_batches: list[Positions],
) -> Verdict:
  fault = update.fault()
  if fault is not None:
    return _with_advice(fault, reference.sentence)

  baseline = update.baseline
  if not baseline.passes(reference.vector):
    update.measure_rounding()
  if baseline.passes(reference.vector, _REFERENCE_SLACK):
    unjudged = baseline.name_unjudged(reference.vector, _REFERENCE_SLACK)
    return _pass(
      update,
      micro_batches,
      unjudged=unjudged or baseline.name_unjudged(update.split),
      closing='It matches the reference.',
    )

  observation = f'k = {len(micro_batches)} makes no difference to the result'
  if baseline.fails(reference.vector):
    text = verdict.sentences(
      f'Fail: {observation}, but it is not the reference.',
      reference.sentence,
      baseline.name_differing(reference.vector),
      _WRONG_AT_EVERY_K,
    )
    return Verdict('unknown', text, reference.difference)
  text = f"Can't tell: {observation}. {reference.sentence} {verdict.ROUNDING}"
  return Verdict('rounding', text, reference.difference)


def _with_advice(fault: Verdict, about_reference: str = '') -> Verdict:
  text = verdict.sentences(fault.text, about_reference)
  if fault.cause in ('rounding', 'unknown'):
    text = verdict.sentences(text, _WHAT_TO_RETURN)
  return dataclasses.replace(fault, text=text)


def _pass(
  update: diagnosis.Update,
  micro_batches: list[Positions],
  unjudged: str,
  closing: str,
) -> Verdict:
  """Returns a pass, which says what the check could not have seen."""
  k = len(micro_batches)
  mean_of_means = np.zeros_like(update.split)
  for micro_batch in micro_batches:
    mean_of_means += update.accumulate([micro_batch]) / k

  caveat = ''
  if update.is_one_fixed_number:
    caveat = 'But every batch that was tried gave the same number.'
  elif update.baseline.passes(mean_of_means):
    caveat = 'A mean of means would pass too, so check with unequal counts.'

  text = verdict.sentences(
    f'Pass: k = {k} makes no difference to the result '
    f'(to {update.difference:.0e}).',
    unjudged,
    caveat,
    _HIDDEN_SCALE,
    closing,
  )
  return Verdict(None, text, update.difference)
