"""Compares an accumulated gradient with the whole batch's, and explains a gap.

`watch` and the trainer's table both end here.
"""

import dataclasses
import functools
import math
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from gradaccum import checks
from gradaccum.gradient import dotted
from gradaccum.gradient import is_key
from gradaccum.measure import memory
from gradaccum.measure import record
from gradaccum.measure import room
from gradaccum.measure.memory import Tree
from gradaccum.measure.replay import Replay
from gradaccum.measure.report import Report

Named = dict[str, np.ndarray]


def highest_precision() -> Any:
  """Keeps accelerators from rounding matrix products, unless the user chose."""
  chosen = jax.config.values['jax_default_matmul_precision']
  return jax.default_matmul_precision(chosen or 'highest')


@dataclasses.dataclass
class Update:
  """An accumulated update, to be compared.

  Attributes:
    replay: runs its loss.
    before: the arrays that it started from, as in `gradient.Flat`.
    after: the arrays that it left.
    batches: its micro-batches.
    superbatch: what they were cut from; None if they came as a list.
    grads: the mean gradient that it gave, by name.
  """

  replay: Replay
  before: list
  after: list
  batches: list[Tree]
  superbatch: Tree
  grads: dict[str, Any]

  def compare(self, report: Report) -> None:
    """Adds the whole batch to the report, and gives it its verdict."""
    self._ours = {name: np.asarray(x) for name, x in self.grads.items()}
    whole = self._replay(
        _join(self.batches) if self.superbatch is None else self.superbatch)

    count = _divisor(whole.examples, report)
    self._truth = truth = self._mean(whole.grads, count)
    size = math.hypot(*map(_norm, truth.values()))
    gap = math.hypot(*(_norm(self._ours[x] - truth[x]) for x in truth))
    report.rows[-1].update(difference=record.ratio(gap, size), whole_batch={
        'loss': record.ratio(whole.loss, count),
        'grad_norm': record.finite(size),
        'watched_grad': record.finite(record.read(truth, report.weight)),
        **whole.sizes})

    if not 0 < size < math.inf:
      report.headline = (
          "Can't tell: the whole batch's gradient is all zeros, or not finite.")
    elif not self._differing(checks.FLOAT32, 1e-6):
      numbers = sum(x.size for x in truth.values())
      report.headline = (f'Pass: all {numbers:,} gradients match the whole '
                         f"batch's, to {gap / size:.0e} of their size.")
      report.notes[:0] = self._state_notes(whole.state)
    else:
      loss = sum(row['loss_sum'] or 0 for row in report.rows)
      self._same_loss = math.isclose(loss, whole.loss, rel_tol=0.1)
      report.verdict = self._explain(
          gap / size, whole.state, count == whole.examples, report.notes)
      report.headline = report.verdict.text

  def _replay(self, batch: Tree) -> Any:
    return self.replay.run(self.before, batch, beside=memory.nbytes(self.grads))

  def _mean(self, grads: list, count: float) -> Named:
    """Empties `grads`, so that each array is freed as its mean is made."""
    means = [np.asarray(grads.pop(0)) / (count or 1) for _ in range(len(grads))]
    return record.named(self.replay.flat.like_model(means))

  def _differing(self, own_share: float, typical_share: float) -> list[str]:
    """Names the arrays that differ by more than a share of their own norm.

    An array whose true gradient is 0 holds only rounding, so each may also
    differ by a share of the norm that a typical array of its size has.
    """
    norms = {name: _norm(x) for name, x in self._truth.items()}
    numbers = sum(x.size for x in self._truth.values())
    typical = math.hypot(*norms.values()) / math.sqrt(numbers)
    return [
        name for name, x in self._truth.items()
        if not _norm(self._ours[name] - x) <= (
            own_share * norms[name] + typical_share * typical * x.size**0.5)]

  def _explain(self, difference: float, state: dict[int, Any],
               may_search: bool, notes: list[str]) -> checks.Verdict:
    def verdict(cause: str, word: str, text: str) -> checks.Verdict:
      return checks.Verdict(cause, (
          f"{word}: the gradient differs from the whole batch's by "
          f'{difference:.2g} of its size. {text}'), difference)

    forward = functools.partial(self.replay.flat.call, self.replay.loss_fn)
    program = str(jax.make_jaxpr(lambda *inputs: forward(*inputs)[0][0])(
        self.before, self.batches[0]))
    random = _RANDOM if 'random_bits' in program else ''
    if layers := self._batch_norms(state):
      return verdict('coupled', 'Fail', (
          f'BatchNorm ({", ".join(layers[:4])}) takes its statistics from each '
          'micro-batch, so its result depends on k. GroupNorm and LayerNorm do '
          f'not. {random}{_JUDGE_THE_REST}'))
    if random:
      return verdict('random', "Can't tell", random + _JUDGE_THE_REST)

    found = self._search(notes) if may_search and self.batches[1:] else None
    was_cut = self.superbatch is not None
    if found is not None and (was_cut or not _may_be_from_joining(found)):
      return found

    coarse = [x for x in ('bf16', 'f16') if f':{x}[' in program]
    gross = self._differing(*((0.25, 0.1) if coarse else (1e-2, 1e-4)))
    # A gradient's long sums in 16 bits can be off by any amount.
    if not gross or (coarse and self._same_loss):
      return verdict('rounding', "Can't tell", _ROUNDING.format(
          *(('16 bits', 'float32') if coarse else ('32 bits', 'float64'))))
    if not was_cut:
      return verdict('unknown', "Can't tell", _JOINED)
    return verdict('unknown', 'Fail', (
        f'That is more than rounding in {len(gross)} of the {len(self._ours)} '
        f'arrays, such as {gross[0]}. To find the cause, pass fewer examples.'))

  def _search(self, notes: list[str]) -> checks.Verdict | None:
    """Hands the loss to `check`, with each micro-batch as one example."""
    in_order = np.arange(len(self.batches))

    def gradient(chosen: np.ndarray, k: int) -> Named:
      if k > 1 and np.array_equal(chosen, in_order):
        return self._ours  # So that a mistake in the caller's own step shows.
      batches = [_join([self.batches[i] for i in group])
                 for group in np.split(chosen, k)]
      if k > 1:
        return self.replay.accumulate(self.before, batches)[0]
      result = self._replay(*batches)
      return self._mean(result.grads, result.examples)

    with room.if_it_fits('the search for a cause', notes):
      room.require(self.replay.resident + 6 * memory.nbytes(self.grads),
                   self.replay.limit_mb)
      return checks.check(gradient, in_order, len(in_order))
    return None

  def _batch_norms(self, state: dict[int, Any]) -> list[str]:
    """Names the BatchNorm layers whose averages the forward pass moved."""
    flat = self.replay.flat
    moved = {flat.paths[i][:-1] for i, x in state.items()
             if not np.array_equal(x, self.before[i])}
    return [dotted(path) for path, node in nnx.iter_graph(flat.objects)
            if isinstance(node, nnx.BatchNorm) and path in moved]

  def _state_notes(self, state: dict[int, Any]) -> list[str]:
    """Names the state that k forward passes leave otherwise than one does."""
    differing = [
        i for i, x in state.items() if np.shape(x) == np.shape(self.after[i])
        and not is_key(x)
        and not np.allclose(self.after[i], x, 1e-3, equal_nan=True)]
    if not differing:
      return []
    names = ', '.join(dotted(self.replay.flat.paths[i]) for i in differing[:4])
    ours, theirs = (
        np.ravel(x[differing[0]]).astype(float) for x in (self.after, state))
    at = np.abs(ours - theirs).argmax()
    return [
        f'But the forward pass changes state, and it ran {len(self.batches)} '
        f'times: {names}. It left {ours[at]:.4g} where the whole batch leaves '
        f'{theirs[at]:.4g}. To change it once, do that outside the loss.']


def _divisor(count: float, report: Report) -> float:
  """Takes the whole batch's count. Returns what to divide its sums by."""
  ours = sum(row['examples'] for row in report.rows)
  if math.isclose(count, ours, rel_tol=1e-4):
    return count
  divided = math.isclose(ours, 1, rel_tol=1e-4)
  report.notes.insert(0, (
      f"The micro-batches' counts add up to {ours:g}, but the whole batch's is "
      f'{count:g}. ' + (
          "That suits a loss that is divided already, so the whole batch's was "
          'not divided again.' if divided else
          'The count should be of what the loss sums over.')))
  return ours if divided else count


def _join(batches: list[Tree]) -> Tree:
  return jax.tree.map(lambda *xs: jnp.concatenate(xs), *batches)


def _may_be_from_joining(verdict: checks.Verdict) -> bool:
  """A join that mixes up indices can look as if it lost a micro-batch."""
  if verdict.right:
    return min(verdict.right) < 1e-2 * max(verdict.right)
  return verdict.cause not in (None, 'rounding')


def _norm(x: np.ndarray) -> float:
  return math.sqrt(np.square(np.abs(x)).sum(dtype=float))


_RANDOM = (
    'The loss draws random numbers, as dropout does. Those may depend on the '
    'split, which does training no harm. ')
_JUDGE_THE_REST = 'To judge the rest, compare without that: see model.eval().'
_ROUNDING = (
    'The loss computes in {}, whose rounding can explain that much. To be '
    'sure, compare in {}.')
_JOINED = (
    'The whole batch was made by joining the micro-batches end to end. That '
    'changes their meaning if they index themselves, as graphs do. To compare, '
    'join them yourself, and pass that superbatch with a k.')
