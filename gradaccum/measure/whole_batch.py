"""The verdict of `watch`: is the accumulated gradient the whole batch's?"""

import math

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from gradaccum.checks import (
  diagnosis,
  rounding,
  sampling,
  trees,
  verdict,
  weighting,
)
from gradaccum.checks.trees import Positions
from gradaccum.checks.trees import Tree
from gradaccum.checks.verdict import Verdict
from gradaccum.core.flat import dotted, Flat
from gradaccum.measure import memory, record, room
from gradaccum.measure.replay import Accumulated
from gradaccum.measure.replay import Replay
from gradaccum.measure.replay import Replayed
from gradaccum.measure.replay import State
from gradaccum.measure.report import Report

_UNJOINABLE = (
  'Skipped the whole batch: micro-batches of different lengths, or with '
  'scalars, make no one array. To compare, pad them to one length, mask '
  'the padding, and pass that superbatch with a k.'
)
_JOINED = (
  'The whole batch was made by joining the micro-batches end to end. '
  'That changes their meaning if they index themselves, as graphs do. '
  'To compare, join them yourself, and pass that superbatch with a k.'
)
_CONSTANT_COUNT = (
  'But the count is a constant, so loss_fn may suit only one size '
  'of batch. Take the count from the batch, and watch again.'
)


def compare(
  replay: Replay, update: Accumulated, report: Report, came_split: bool
) -> None:
  """Adds the whole batch's figures and the verdict to the report.

  Args:
    replay: runs the loss.
    update: the accumulated result. Its `grads` are emptied, to make room.
    report: has the update's rows already.
    came_split: whether the user gave micro-batches, and never a whole batch.
  """
  if not _can_be_joined(replay.batches):
    report.notes.append(_UNJOINABLE)
    return

  with room.if_it_fits('the whole batch', report.notes):
    try:
      _run_and_judge(replay, update, report, came_split)
    except verdict.NoComparison as error:
      report.outcome = Verdict('unknown', str(error))
    return
  # We come here only if the block above ran out of memory.
  report.notes.append('To compare with a whole batch, pass fewer examples.')


class _Loop:
  """Gives `diagnosis` the gradient for any choice of the micro-batches.

  Where `check` picks examples by their positions, this picks micro-batches.

  Attributes:
    counts: None, or each micro-batch's count, if the loss can't be trusted to
      count a batch of another size.
  """

  def __init__(self, replay: Replay) -> None:
    self._replay = replay
    self.counts: np.ndarray | None = None

  def __call__(
    self, micro_batches: list[Positions], nudge: bool = False
  ) -> trees.Arrays:
    if len(micro_batches) == 1:
      return trees.arrays(self.at_once(micro_batches[0], nudge=nudge).grads)
    batches = [self._join(positions) for positions in micro_batches]
    return trees.arrays(self._replay.accumulate(batches).grads)

  def at_once(
    self, positions: Positions, other_bytes: int = 0, nudge: bool = False
  ) -> Replayed:
    return self._replay.run(
      self._join(positions),
      divisor=None if self.counts is None else self.counts[positions].sum(),
      other_bytes=other_bytes,
      nudge=nudge,
    )

  def _join(self, positions: Positions) -> Tree:
    batches = [self._replay.batches[i] for i in positions]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *batches)


def _run_and_judge(
  replay: Replay, update: Accumulated, report: Report, came_split: bool
) -> None:
  k = len(replay.batches)
  everything = np.arange(k)
  loop = _Loop(replay)
  gradient_bytes = memory.nbytes(update.grads)
  whole = loop.at_once(everything, gradient_bytes)

  counts = np.array([row['examples'] for row in report.rows], float)
  has_constant_count = False
  if not math.isclose(whole.divisor, counts.sum(), rel_tol=rounding.FLOAT32):
    has_constant_count = _is_sum_with_constant_count(whole, report.rows)
    report.notes.append(
      _note_on_counts(counts.sum(), whole.divisor, has_constant_count)
    )
  if has_constant_count:  # Run it again, and divide as the update did.
    whole.grads.clear()
    loop.counts = counts
    whole = loop.at_once(everything, gradient_bytes)

  comparison = sampling.compare(
    trees.arrays(whole.grads), trees.arrays(update.grads)
  )
  report.rows[-1]['difference'] = record.finite(comparison.difference)
  report.rows[-1]['whole_batch'] = {
    'loss': record.ratio(whole.loss_sum, whole.divisor),
    'grad_norm': comparison.whole_norm,
    'watched_grad': float(record.read(whole.grads, report.weight)),
    **whole.reading,
  }
  # The comparison has its samples, and the experiments need the room.
  whole.grads.clear()
  update.grads.clear()

  # This stands if there is no room to judge the difference.
  report.outcome = _doubt('unknown', comparison)
  with room.if_it_fits('judging that difference', report.notes):
    experiments = diagnosis.Update(
      loop, np.split(everything, k), comparison, from_zero=True
    )
    excuse = _expected_difference(replay, whole.state, comparison)
    if excuse is None and has_constant_count:
      excuse = _doubt('unknown', comparison, _CONSTANT_COUNT)
    report.outcome = _judge(experiments, comparison, excuse, came_split)

    if report.verdict is None:
      note = _note_on_state(replay.flat, update.arrays, whole.state, k)
      if note:
        report.notes.insert(0, note)


def _judge(
  experiments: diagnosis.Update,
  comparison: sampling.Comparison,
  excuse: Verdict | None,
  came_split: bool,
) -> Verdict:
  """Returns the verdict. `excuse` is the one for any difference, if given."""
  baseline = experiments.baseline
  if excuse is not None and not baseline.passes(comparison.split):
    return excuse

  fault = experiments.fault()
  if fault is None:
    return _pass(comparison, baseline.name_unjudged(comparison.split))
  if came_split and _may_come_from_joining(fault):
    return _doubt('unknown', comparison, _JOINED)
  return fault


def _pass(comparison: sampling.Comparison, unjudged: str) -> Verdict:
  size = sum(comparison.sampler.sizes.values())
  which = 'the' if unjudged else f'all {size:,}'
  text = verdict.sentences(
    f"Pass: {which} gradients match the whole batch's, to "
    f'{comparison.difference:.0e} of their size.',
    unjudged,
  )
  return Verdict(None, text, comparison.difference)


def _doubt(
  cause: verdict.Cause, comparison: sampling.Comparison, reason: str = ''
) -> Verdict:
  text = verdict.sentences(
    "Can't tell: the gradient differs from the whole batch's by "
    f'{verdict.percent(comparison.difference)}.',
    reason,
  )
  return Verdict(cause, text, comparison.difference)


def _can_be_joined(batches: list[Tree]) -> bool:
  """Whether the batches' arrays have a first axis, and agree on the others."""
  layouts = set()
  for batch in batches:
    shapes = [np.shape(array) for array in jax.tree.leaves(batch)]
    if () in shapes:
      return False
    layouts.add(tuple(shape[1:] for shape in shapes))
  return len(layouts) == 1


def _may_come_from_joining(fault: Verdict) -> bool:
  if fault.cause == 'rounding':
    return False
  if fault.right is None:
    return True
  # A join that mixes up indices can look as if it lost a micro-batch.
  return min(fault.right) <= weighting.SLIGHT * max(fault.right)


def _is_sum_with_constant_count(
  whole: Replayed, rows: list[record.Row]
) -> bool:
  """Whether the loss gives one count for any batch, but sums over the batch."""
  if any(row['examples'] != whole.divisor for row in rows):
    return False
  if whole.divisor != 1:
    return True
  # A mean loss rightly counts 1. It is nearer to the micro-batches' mean.
  summed = sum(row['loss_sum'] or 0 for row in rows)
  mean = summed / len(rows)
  return abs(whole.loss_sum - summed) <= abs(whole.loss_sum - mean)


def _note_on_counts(summed: float, whole: float, is_constant: bool) -> str:
  if is_constant:
    advice = 'Both sums were divided by the first, so see that it is right.'
  else:
    advice = 'It should count what the loss sums over.'
  return (
    f"The micro-batches' counts add up to {summed:g}, but the whole batch's "
    f'is {whole:g}. {advice}'
  )


def _expected_difference(
  replay: Replay, state: State, comparison: sampling.Comparison
) -> Verdict | None:
  """Names what makes even a right update differ from the whole batch's."""
  reasons = []
  layers = _active_batch_norms(replay, state)
  if layers:
    reasons.append(
      f'BatchNorm ({verdict.listed(layers, most=4)}), which sees one '
      'micro-batch at a time'
    )
  if replay.draws_random_numbers():
    reasons.append("random draws, such as dropout's")
  if not reasons:
    return None

  reason = (
    f'Some difference is expected with {", and with ".join(reasons)}. To '
    'judge the rest, watch again without that: see model.eval().'
  )
  return _doubt('coupled' if layers else 'random', comparison, reason)


def _active_batch_norms(replay: Replay, state: State) -> list[str]:
  """Names the BatchNorm layers whose statistics the forward pass moved."""
  changed_layers = {
    replay.flat.paths[i][:-1]
    for i, array in state.items()
    if not np.array_equal(array, replay.arrays[i])
  }
  return [
    dotted(path)
    for path, node in nnx.iter_graph(replay.flat.objects)
    if isinstance(node, nnx.BatchNorm) and path in changed_layers
  ]


def _note_on_state(
  flat: Flat, after_split: list[jax.Array], after_whole: State, k: int
) -> str | None:
  """Names the state that k forward passes leave otherwise than one does."""
  differing = [
    i
    for i, array in after_whole.items()
    if np.shape(array) == np.shape(after_split[i])
    and not np.allclose(after_split[i], array, rtol=1e-3, equal_nan=True)
  ]
  if not differing:
    return None

  names = [dotted(flat.paths[i]) for i in differing]
  split = np.ravel(after_split[differing[0]]).astype(float)
  whole = np.ravel(after_whole[differing[0]]).astype(float)
  worst = np.abs(split - whole).argmax()
  return (
    f'But the forward pass changes state, and it ran {k} times: '
    f'{verdict.listed(names, most=4)}. It left {split[worst]:.4g} where the '
    f'whole batch leaves {whole[worst]:.4g}. To change it once, do that '
    'outside the loss.'
  )
