"""Turns an update's records into rows, for trace.jsonl and the first table."""

import math
from typing import cast, TypedDict

from flax import nnx
import jax
import numpy as np
import optax

from support import scores, trees, watched
from support.timeline import Timeline
from support.types import Comparison, MemoryReading, Record, Replay, Scores


class WholeBatch(MemoryReading):
  """The superbatch in a single pass."""

  loss: float
  grad_norm: float
  watched_grad: float


class TraceRow(TypedDict, total=False):
  """One micro-step. A field that is undefined, such as 0 / 0, holds a NaN."""

  update: int
  micro_step: int
  rows: int  # Padding included.
  examples: float  # The count.
  examples_seen: int  # The real rows of the whole run, so far.
  loss_sum: float
  loss: float
  grad_norm: float  # Of this micro-batch's mean gradient.
  accum_norm: float  # Of the mean gradient so far.

  watched: str  # The name of the weight that the next five are about.
  watched_value: float
  watched_grad_sum: float
  watched_grad: float
  watched_accumulator: float
  watched_mean: float

  # From a replay, or else None:
  bytes_before: int | None
  bytes_after_forward: int | None
  bytes_after_backward: int | None
  peak_bytes: int | None  # The compiler's estimate.

  # Under MultiSteps:
  divisor: float
  mini_step: int
  gradient_step: int

  applied: bool  # Whether this is the update's last row.

  # Only that row has these:
  learning_rate: float
  update_scores: Scores
  difference: float | None
  whole_batch: WholeBatch


# Any other field of a record goes into its row as it is.
_REWORKED_FIELDS = 'loss', 'count', 'metrics', 'observed'


def create(
  step: int,
  timeline: Timeline,
  schedule: optax.Schedule,
  model: nnx.Module,
  records: Record,
  replay: Replay | None,
  peak_bytes: int | None,
) -> list[TraceRow]:
  """Returns a row for each micro-step of the update that was just made."""
  records = jax.device_get(records)
  k = len(records['count'])
  micro_step_records = [trees.row(records, index) for index in range(k)]
  micro_batch_size = timeline.batch_size // k
  weights = nnx.state(model, nnx.Param)
  choice = watched.choose(np.asarray(records['observed'].grads))
  watched_name = watched.names(weights)[choice]

  rows = []
  count_so_far = 0.0
  for index, record in enumerate(micro_step_records):
    count_so_far += float(record['count'])
    rows_done = (index + 1) * micro_batch_size
    row = TraceRow(
      update=step,
      micro_step=index + 1,
      rows=micro_batch_size,
      examples_seen=timeline.examples_seen(step, rows_done),
      applied=False,
      watched=watched_name,
      bytes_before=None,
      bytes_after_forward=None,
      bytes_after_backward=None,
      peak_bytes=peak_bytes,
    )
    row.update(_gradient_fields(record, count_so_far, choice))
    row.update(_other_fields(record))
    if replay and replay.readings:
      row.update(cast(TraceRow, replay.readings[index]))
    rows.append(row)

  last_row = rows[-1]
  last_row['applied'] = True
  last_row['learning_rate'] = float(jax.jit(schedule)(step - 1))
  last_row['update_scores'] = scores.average(micro_step_records)
  new_weights = np.asarray(jax.jit(watched.sample)(weights))
  last_row['watched_value'] = float(new_weights[choice])
  if replay and replay.comparison:
    last_row['difference'] = replay.comparison.difference
    last_row['whole_batch'] = _whole_batch(replay.comparison, choice)
  return rows


def _gradient_fields(
  record: Record, count_so_far: float, choice: int
) -> TraceRow:
  observed = record['observed']
  count = record['count'].item()
  return TraceRow(
    examples=count,
    loss_sum=float(record['loss']),
    loss=mean(record['loss'], count),
    grad_norm=mean(observed.grad_norm, count),
    accum_norm=mean(observed.accumulator_norm, count_so_far),
    watched_value=float(observed.weights[choice]),
    watched_grad_sum=float(observed.grads[choice]),
    watched_grad=mean(observed.grads[choice], count),
    watched_accumulator=float(observed.accumulator[choice]),
    watched_mean=mean(observed.accumulator[choice], count_so_far),
  )


def _other_fields(record: Record) -> TraceRow:
  """Returns MultiSteps' counters, and whatever a fork has added."""
  fields = {
    name: value
    for name, value in record.items()
    if name not in _REWORKED_FIELDS
  }
  return cast(TraceRow, fields)


def _whole_batch(comparison: Comparison, choice: int) -> WholeBatch:
  return WholeBatch(
    **comparison.memory,
    loss=comparison.loss,
    grad_norm=comparison.grad_norm,
    watched_grad=float(np.asarray(comparison.grads)[choice]),
  )


def mean(total: jax.Array | float, count: float) -> float:
  return float(total) / count if count else math.nan
