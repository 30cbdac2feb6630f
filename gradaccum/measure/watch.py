"""`gradaccum.watch`: the table and the picture of one update, for any model."""

import operator
import os

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from gradaccum import gradient
from gradaccum.checks.trees import Tree
from gradaccum.core.flat import Flat, LossFn
from gradaccum.measure import memory, record, room, sizing, whole_batch
from gradaccum.measure.replay import Accumulated
from gradaccum.measure.replay import Replay
from gradaccum.measure.report import Report

# Compiling takes more than this, so a smaller excess is not worth avoiding.
_TOLERATED_EXCESS = 32 * memory.MIB

_FROZEN_BATCH_NORM = (
  'BatchNorm was frozen here, as after model.eval(). In training it takes '
  "its statistics from each micro-batch, so the gradient won't be the "
  "whole batch's. To see by how much, call model.train() and watch again."
)


def watch(
  loss_fn: LossFn,
  model: Tree,
  superbatch: Tree,
  k: int | None = None,
  *args: Tree,
  wrt: nnx.filterlib.Filter = nnx.Param,
  weight: str | None = None,
  learning_rate: float = 0.1,
  memory_limit_mb: float = 0,
  picture: str | os.PathLike[str] | None = None,
) -> Report:
  """Shows one update of `value_and_grad`, step by step. It changes nothing.

  Args:
    loss_fn: returns the summed loss, the count and any aux, as for
      `value_and_grad`.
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
  batches = _micro_batches(superbatch, k)
  flat = Flat(model, args, wrt)
  replay = Replay(loss_fn, flat, wrt, batches, memory_limit_mb)
  # Each step below adds to the report, so what came before a step that does not
  # fit in memory is kept.
  report = Report(rows=[], weight=weight or '', rate=learning_rate)

  # Accelerators would round matrix products, unless the user chose otherwise.
  precision = jax.config.values['jax_default_matmul_precision'] or 'highest'
  with (
    jax.default_matmul_precision(precision),
    room.if_it_fits('the update', report.notes),
  ):
    peaks = _size_micro_steps(replay)
    if not report.weight:  # Only a first run can tell which is the largest.
      report.weight = record.weight_with_largest_gradient(
        replay.accumulate(batches).grads
      )

    update = replay.accumulate(batches, report.weight)
    report.rows = _rows(replay, update, report.weight, learning_rate, peaks)
    whole_batch.compare(replay, update, report, came_split=k is None)
    del update  # Frees the gradient.

    with room.if_it_fits('observing the memory', report.notes):
      for row, batch in zip(report.rows, batches, strict=True):
        reading = replay.run(batch, with_accumulator=True).reading
        row['bytes_before'] = reading['bytes_before']
        row['bytes_after_forward'] = reading['bytes_after_forward']
        row['bytes_after_backward'] = reading['bytes_after_backward']

  if _has_frozen_batch_norm(flat):
    report.notes.append(_FROZEN_BATCH_NORM)
  report.notes.append(
    f'The loss received {_describe_shapes(batches[0])}. '
    "No optimizer's state is counted in the memory."
  )
  if picture:
    report.plot().savefig(picture)
  return report


def _micro_batches(superbatch: Tree, k: int | None) -> list[Tree]:
  if k is None:  # Make copies, since a loader may refill its arrays.
    batches = gradient.stream(superbatch)
    return [jax.tree.map(jnp.array, batch) for batch in batches]
  stacked = gradient.split(superbatch, k)
  return [jax.tree.map(operator.itemgetter(i), stacked) for i in range(k)]


def _size_micro_steps(replay: Replay) -> list[int | None]:
  """Returns each micro-step's peak. Raises `MemoryError` if one won't fit."""

  @jax.jit
  def micro_step(arrays: list[jax.Array], batch: Tree) -> record.NamedArrays:
    return replay.accumulate([batch], arrays=arrays).grads

  def size(batch: Tree) -> int | None:
    peak = memory.peak_of(micro_step, replay.arrays, batch)
    if peak is None:
      return None
    peak += sizing.accumulator_bytes(replay.weights)
    if peak > room.available(replay.limit_mb) + _TOLERATED_EXCESS:
      room.require(peak, replay.limit_mb)
    return peak

  by_shapes = {_describe_shapes(batch): batch for batch in replay.batches}
  peaks = {shapes: size(batch) for shapes, batch in by_shapes.items()}
  return [peaks[_describe_shapes(batch)] for batch in replay.batches]


def _rows(
  replay: Replay,
  update: Accumulated,
  weight: str,
  learning_rate: float,
  peaks: list[int | None],
) -> list[record.Row]:
  """Returns a row for each micro-step, with its memory still unobserved."""
  weights = replay.flat.like_model(replay.weights)
  value = float(record.read(weights, weight))
  accumulator_bytes = sizing.accumulator_bytes(weights)
  sums, observed = jax.device_get((update.sums, update.observations))

  rows = []
  count_so_far = 0.0
  for i, batch in enumerate(replay.batches):
    loss_sum = float(sums.loss[i])
    count = float(sums.examples[i])
    count_so_far += count
    grad = float(observed.watched_grad[i])
    grad_norm = float(observed.grad_norm[i])
    accumulator = float(observed.watched_accumulator[i])
    accumulator_norm = float(observed.accumulator_norm[i])
    row = record.Row(
      update=1,
      micro_step=i + 1,
      applied=False,
      rows=_length(batch),
      examples=int(count) if count.is_integer() else count,
      loss=record.ratio(loss_sum, count),
      loss_sum=record.finite(loss_sum),
      grad_norm=record.ratio(grad_norm, count),
      accum_norm=record.ratio(accumulator_norm, count_so_far),
      watched_grad=record.ratio(grad, count),
      watched_grad_sum=record.finite(grad),
      watched_accumulator=record.finite(accumulator),
      watched_mean=record.ratio(accumulator, count_so_far),
      watched_value=record.finite(value),
      accumulator_bytes=accumulator_bytes,
      peak_bytes=peaks[i],
      bytes_before=None,
      bytes_after_forward=None,
      bytes_after_backward=None,
    )
    rows.append(row)

  # The last mean is the update's own. Dividing the sums here would hide a
  # mistake in its division.
  mean = float(record.read(update.grads, weight))
  rows[-1]['applied'] = True
  rows[-1]['watched_mean'] = record.finite(mean)
  rows[-1]['watched_value'] = record.finite(value - learning_rate * mean)
  return rows


def _length(batch: Tree) -> int:
  """Returns the length of the longest first axis. A scalar's is 1."""
  shapes = [np.shape(array) for array in jax.tree.leaves(batch)]
  return max(shape[0] if shape else 1 for shape in shapes)


def _has_frozen_batch_norm(flat: Flat) -> bool:
  return any(
    getattr(node, 'use_running_average', False)
    for _, node in nnx.iter_graph(flat.objects)
  )


def _describe_shapes(batch: Tree) -> str:
  return ', '.join(
    f'batch{jax.tree_util.keystr(path)} of shape {list(np.shape(array))}'
    for path, array in jax.tree.leaves_with_path(batch)
  )
