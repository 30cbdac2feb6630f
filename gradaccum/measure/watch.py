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
from gradaccum.measure import comparison
from gradaccum.measure import memory
from gradaccum.measure import record
from gradaccum.measure import room
from gradaccum.measure import sizing
from gradaccum.measure.memory import Tree
from gradaccum.measure.replay import Replay
from gradaccum.measure.report import Report

# Compiling takes more than this, so a smaller excess is not worth avoiding.
_SLACK = 32 * memory.MIB


def watch(
    loss_fn: Callable, model: Any, superbatch: Tree, k: int | None = None,
    *args: Any, wrt: Any = nnx.Param, weight: str | None = None,
    learning_rate: float = 0.1, memory_limit_mb: float = 0,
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
  batches = micro_batches(superbatch, k)
  flat = gradient.Flat(model, args, wrt)
  resident = memory.nbytes((flat.arrays, batches))
  replay = Replay(loss_fn, flat, wrt, resident, memory_limit_mb)
  report = Report([], weight or '', math.nan, learning_rate)

  with comparison.highest_precision():
    with room.if_it_fits('the update', report.notes):
      grads, after = _accumulate(replay, batches, report)
    if report.rows:
      replay.observe_memory(
          flat.arrays, batches, report.rows, report.notes, memory.nbytes(grads))
      update = comparison.Update(
          replay, flat.arrays, after, batches, superbatch if k else None, grads)
      _compare(update, report)

  report.notes += [
      *_frozen(flat), f'The loss received {_describe(batches[0])}. '
      "No optimizer's state is counted in the memory."]
  if picture:
    report.plot().savefig(picture)
  return report


def micro_batches(superbatch: Tree, k: int | None) -> list[Tree]:
  if k is None:  # Copies, since a loader may refill its arrays.
    return [jax.tree.map(jnp.array, x) for x in gradient.stream(superbatch)]
  batches = gradient.split(superbatch, k)
  return [jax.tree.map(operator.itemgetter(i), batches) for i in range(k)]


def _accumulate(
    replay: Replay, batches: list[Tree], report: Report) -> tuple[dict, list]:
  """Fills in the report's rows. Returns the gradient, and the arrays after."""
  flat = replay.flat
  weights = flat.like_model(flat.arrays[:flat.trained])
  peaks = _peaks(replay, batches)
  if not report.weight:
    report.weight = record.by_gradient(
        replay.accumulate(flat.arrays, batches)[0])
  report.value_before = float(record.read(weights, report.weight))

  observe = functools.partial(record.observe, weights, weight=report.weight)
  grads, after, outputs = replay.accumulate(flat.arrays, batches, observe)
  mean = float(record.read(grads, report.weight))
  moved = report.value_before - report.rate * mean
  rows = record.rows(record.unstack(outputs), 1, moved, mean)
  for row, batch in zip(rows, batches, strict=True):
    row.update(
        rows=max(np.shape(x)[:1] or (1,) for x in jax.tree.leaves(batch))[0],
        accumulator_bytes=sizing.accumulator_bytes(weights),
        peak_bytes=peaks[_describe(batch)])
  report.rows = rows
  return grads, after


def _peaks(replay: Replay, batches: list[Tree]) -> dict[str, int | None]:
  """Sizes a micro-step of each shape. Raises `MemoryError` if one won't fit."""
  arrays = replay.flat.arrays
  accumulator = sizing.accumulator_bytes(arrays[:replay.flat.trained])
  step = jax.jit(lambda arrays, batch: replay.accumulate(arrays, [batch])[0])

  peaks = {}
  for shapes, batch in {_describe(x): x for x in batches}.items():
    alone = memory.peak_of(step, arrays, batch)
    peaks[shapes] = alone and alone + accumulator
    if (peak := peaks[shapes] or 0) > room.available(replay.limit_mb) + _SLACK:
      room.require(peak, replay.limit_mb)
  return peaks


def _compare(update: comparison.Update, report: Report) -> None:
  shapes = {tuple(np.shape(x)[1:] if np.ndim(x) else None
                  for x in jax.tree.leaves(batch)) for batch in update.batches}
  if len(shapes) > 1 or None in shapes.pop():
    report.notes.append(
        'Skipped the whole batch: micro-batches of different lengths, or with '
        'scalars, make no one array. To compare, pad them to one length, mask '
        'the padding, and pass that superbatch with a k.')
    return
  with room.if_it_fits('the whole batch', report.notes):
    update.compare(report)
    return
  report.notes.append('To compare with a whole batch, pass fewer examples.')


def _frozen(flat: gradient.Flat) -> list[str]:
  """Says so if the comparison leaves out what BatchNorm does in training."""
  if not any(getattr(node, 'use_running_average', False)
             for _, node in nnx.iter_graph(flat.objects)):
    return []
  return [
      'BatchNorm was frozen here, as after model.eval(). In training it takes '
      "its statistics from each micro-batch, so the gradient won't be the "
      "whole batch's. To see by how much, call model.train() and watch again."]


def _describe(batch: Tree) -> str:
  """Lists the shapes, each after its place in the batch."""
  return ', '.join(
      f'batch{jax.tree_util.keystr(path)} of shape {list(np.shape(x))}'
      for path, x in jax.tree.leaves_with_path(batch))
