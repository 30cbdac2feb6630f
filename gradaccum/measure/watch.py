"""`gradaccum.watch`: the table and the picture of one update, for any model."""

from collections.abc import Callable
import functools
import math
import operator
import os
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from gradaccum import gradient
from gradaccum.checks import compare
from gradaccum.checks.explain import SLIGHT
from gradaccum.checks.update import Update
from gradaccum.core.flat import dotted, Flat
from gradaccum.measure import memory, record, room, sizing
from gradaccum.measure.memory import Tree
from gradaccum.measure.replay import Replay
from gradaccum.measure.report import Report

# Compiling takes more than this, so a smaller excess is not worth avoiding.
_SLACK = 32 * memory.MIB

_JOINED = (
  'The whole batch was made by joining the micro-batches end to end. '
  'That changes their meaning if they index themselves, as graphs do. '
  'To compare, join them yourself, and pass that superbatch with a k.'
)
_CONSTANT = (
  'But the count is a constant, so loss_fn may suit only one size '
  'of batch. Take the count from the batch, and watch again.'
)


def watch(
  loss_fn: Callable,
  model: Any,
  superbatch: Tree,
  k: int | None = None,
  *args: Any,
  wrt: Any = nnx.Param,
  weight: str | None = None,
  learning_rate: float = 0.1,
  memory_limit_mb: float = 0,
  picture: str | os.PathLike[str] | None = None,
) -> Report:
  """Shows one update of `value_and_grad`, step by step. It changes nothing.

  Args:
    loss_fn: as for `value_and_grad`; so are the next five.
    model: an NNX module or any pytree of arrays.
    superbatch: arrays to split or, without k, a list of micro-batches.
    k: the number of micro-batches.
    *args: what `loss_fn` takes after the batch.
    wrt: which variables are trained.
    weight: the one to follow, such as 'dense.bias[3]'. By default, the one with
      the largest gradient.
    learning_rate: of the SGD update that is shown, and then thrown away.
    memory_limit_mb: measurements that need more than this are skipped.
    picture: a file in which to save the picture.

  Returns:
    A report that prints as its verdict and the table. A notebook shows the
    picture too.
  """
  if k is None:  # Copies, since a loader may refill its arrays.
    batches = [jax.tree.map(jnp.array, x) for x in gradient.stream(superbatch)]
  else:
    slices = gradient.split(superbatch, k)
    batches = [jax.tree.map(operator.itemgetter(i), slices) for i in range(k)]
  flat = Flat(model, args, wrt)
  replay = Replay(loss_fn, flat, wrt, batches, memory_limit_mb)
  report = Report([], weight or '', learning_rate)

  # Accelerators would round matrix products, unless the user chose otherwise.
  precision = jax.config.values['jax_default_matmul_precision'] or 'highest'
  with (
    jax.default_matmul_precision(precision),
    room.if_it_fits('the update', report.notes),
  ):
    grads, after = _accumulate(replay, report)
    _compare(replay, grads, after, k is not None, report)
    del grads
    with room.if_it_fits('observing the memory', report.notes):
      for row, batch in zip(report.rows, batches, strict=True):
        row.update(replay.run(batch, accumulates=True).sizes)

  report.notes += [
    *_frozen(flat),
    f'The loss received {_describe(batches[0])}. '
    "No optimizer's state is counted in the memory.",
  ]
  if picture:
    report.plot().savefig(picture)
  return report


def _accumulate(replay: Replay, report: Report) -> tuple[dict, list]:
  """Fills in the report's rows. Returns the gradient, and the arrays after."""
  flat, batches = replay.flat, replay.batches
  weights = flat.like_model(flat.arrays[: flat.trained])
  peaks = _peaks(replay)
  if not report.weight:  # Only a first run can tell which is the largest.
    report.weight = record.by_gradient(replay.accumulate(batches)[0])
  before = float(record.read(weights, report.weight))

  observe = functools.partial(record.observe, weight=report.weight)
  grads, after, outputs = replay.accumulate(batches, observe)
  rows = record.rows(outputs, before)
  # Dividing the sums here would hide a mistake in the update's own division.
  mean = float(record.read(grads, report.weight))
  moved = record.finite(before - report.rate * mean)
  rows[-1].update(
    applied=True, watched_mean=record.finite(mean), watched_value=moved
  )
  for row, batch in zip(rows, batches, strict=True):
    row.update(
      rows=max(np.shape(x)[:1] or (1,) for x in jax.tree.leaves(batch))[0],
      accumulator_bytes=sizing.accumulator_bytes(weights),
      peak_bytes=peaks[_describe(batch)],
    )
  report.rows = rows
  return grads, after


def _peaks(replay: Replay) -> dict[str, int | None]:
  """Sizes a micro-step of each shape. Raises `MemoryError` if one won't fit."""
  arrays = replay.flat.arrays
  accumulator = sizing.accumulator_bytes(arrays[: replay.flat.trained])
  step = jax.jit(lambda xs, batch: replay.accumulate([batch], arrays=xs)[0])

  peaks = {}
  for shapes, batch in {_describe(x): x for x in replay.batches}.items():
    alone = memory.peak_of(step, arrays, batch)
    peaks[shapes] = alone and alone + accumulator
    if (peak := peaks[shapes] or 0) > room.available(replay.limit_mb) + _SLACK:
      room.require(peak, replay.limit_mb)
  return peaks


def _compare(
  replay: Replay, grads: dict, after: list, was_cut: bool, report: Report
) -> None:
  shapes = {
    tuple(
      np.shape(x)[1:] if np.ndim(x) else None for x in jax.tree.leaves(batch)
    )
    for batch in replay.batches
  }
  if len(shapes) > 1 or None in shapes.pop():
    report.notes.append(
      'Skipped the whole batch: micro-batches of different lengths, or with '
      'scalars, make no one array. To compare, pad them to one length, mask '
      'the padding, and pass that superbatch with a k.'
    )
    return
  with room.if_it_fits('the whole batch', report.notes):
    try:
      _judge(replay, grads, after, was_cut, report)
    except compare.NoComparison as error:
      report.headline = str(error)
    return
  report.notes.append('To compare with a whole batch, pass fewer examples.')


def _judge(
  replay: Replay, grads: dict, after: list, was_cut: bool, report: Report
) -> None:
  """Adds the whole batch and the verdict to the report. It empties `grads`."""
  positions = np.arange(len(replay.batches))
  counts = np.array([row['examples'] for row in report.rows], float)

  def join(group: np.ndarray) -> Tree:
    batches = [replay.batches[i] for i in group]
    return jax.tree.map(lambda *xs: jnp.concatenate(xs), *batches)

  def run(*groups: np.ndarray, nudge: bool = False) -> dict:
    if groups[1:]:
      return replay.accumulate([join(x) for x in groups])[0]
    count = counts[groups[0]].sum() if is_constant else None
    return replay.run(join(groups[0]), count, nudge=nudge).grads

  whole = replay.run(join(positions), beside=memory.nbytes(grads))
  if is_constant := _is_constant(whole.divisor, whole.loss, report):
    whole.grads.clear()
    whole = replay.run(join(positions), counts.sum(), memory.nbytes(grads))

  sampler = compare.Sampler(whole.grads, grads)
  report.rows[-1].update(
    difference=record.finite(sampler.difference),
    whole_batch={
      'loss': record.ratio(whole.loss, whole.divisor),
      'grad_norm': sampler.norms[0],
      **whole.sizes,
      'watched_grad': float(record.read(whole.grads, report.weight)),
    },
  )
  whole.grads.clear()  # The judge has its samples, and needs the room.
  grads.clear()

  report.headline = doubt = (
    "Can't tell: the gradient differs from the whole batch's by "
    f'{compare.percent(sampler.difference)}.'
  )
  with room.if_it_fits('judging that difference', report.notes):
    update = Update(run, list(positions[:, None]), sampler, from_zero=True)
    cause, why = _expected(replay, whole.state)
    if is_constant and not why:
      cause, why = 'unknown', _CONSTANT
    if why and not update.base.passes(update.split):
      verdict = compare.Verdict(cause, f'{doubt} {why}', sampler.difference)
    elif (fault := update.fault()) is None:
      unjudged = update.base.unjudged(update.split)
      which = 'the' if unjudged else f'all {sum(sampler.sizes.values()):,}'
      report.headline = (
        f"Pass: {which} gradients match the whole batch's, to "
        f'{sampler.difference:.0e} of their size. {unjudged}'
      )
      report.notes[:0] = _state_notes(replay, whole.state, after)
      return
    # A join that mixes up indices can look as if it lost a micro-batch.
    elif (
      was_cut
      or fault.cause == 'rounding'
      or (fault.right and min(fault.right) > SLIGHT * max(fault.right))
    ):
      verdict = fault
    else:
      verdict = compare.Verdict(
        'unknown', f'{doubt} {_JOINED}', sampler.difference
      )
    report.verdict, report.headline = verdict, verdict.text


def _is_constant(count: float, loss: float, report: Report) -> bool:
  """Whether the loss is a sum, whose count is the same for any batch."""
  counts = [row['examples'] for row in report.rows]
  if math.isclose(count, sum(counts), rel_tol=compare.FLOAT32):
    return False
  summed = sum(row['loss_sum'] or 0 for row in report.rows)
  is_mean = count == 1 and abs(loss - summed / len(counts)) < abs(loss - summed)
  is_constant = set(counts) == {count} and not is_mean
  report.notes.insert(
    0,
    (
      f"The micro-batches' counts add up to {sum(counts):g}, but the whole "
      f"batch's is {count:g}. "
      + (
        'Both sums were divided by the first, so see that it is right.'
        if is_constant
        else 'It should count what the loss sums over.'
      )
    ),
  )
  return is_constant


def _expected(replay: Replay, state: dict) -> tuple[str, str]:
  """Names what makes even a right update differ from the whole batch's."""
  flat, causes = replay.flat, []
  moved = {
    flat.paths[i][:-1]
    for i, x in state.items()
    if not np.array_equal(x, flat.arrays[i])
  }
  if layers := [
    dotted(path)
    for path, node in nnx.iter_graph(flat.objects)
    if isinstance(node, nnx.BatchNorm) and path in moved
  ]:
    causes.append(
      f'BatchNorm ({compare.listed(layers, 4)}), which sees one '
      'micro-batch at a time'
    )
  if replay.draws():
    causes.append("random draws, such as dropout's, which do no harm")
  why = (
    f'That is expected with {", and with ".join(causes)}. To judge the '
    'rest, watch again without that: see model.eval().'
  )
  return 'coupled' if layers else 'random', why if causes else ''


def _state_notes(replay: Replay, state: dict, after: list) -> list[str]:
  """Names the state that k forward passes leave otherwise than one does."""
  differing = [
    i
    for i, x in state.items()
    if np.shape(x) == np.shape(after[i])
    and not np.allclose(after[i], x, 10 * compare.FLOAT32, equal_nan=True)
  ]
  if not differing:
    return []
  names = compare.listed((dotted(replay.flat.paths[i]) for i in differing), 4)
  ours, theirs = (
    np.ravel(x[differing[0]]).astype(float) for x in (after, state)
  )
  at = np.abs(ours - theirs).argmax()
  return [
    f'But the forward pass changes state, and it ran {len(replay.batches)} '
    f'times: {names}. It left {ours[at]:.4g} where the whole batch leaves '
    f'{theirs[at]:.4g}. To change it once, do that outside the loss.'
  ]


def _frozen(flat: Flat) -> list[str]:
  """Says so if the comparison leaves out what BatchNorm does in training."""
  if not any(
    getattr(node, 'use_running_average', False)
    for _, node in nnx.iter_graph(flat.objects)
  ):
    return []
  return [
    'BatchNorm was frozen here, as after model.eval(). In training it takes '
    "its statistics from each micro-batch, so the gradient won't be the "
    "whole batch's. To see by how much, call model.train() and watch again."
  ]


def _describe(batch: Tree) -> str:
  """Lists the shapes, each after its place in the batch."""
  return ', '.join(
    f'batch{jax.tree_util.keystr(path)} of shape {list(np.shape(x))}'
    for path, x in jax.tree.leaves_with_path(batch)
  )
