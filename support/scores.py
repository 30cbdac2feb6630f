"""Averages the loss and the metrics, by the same rule as the gradients."""

import time

import jax
import numpy as np

from support import trees
from support.types import NamedArrays, PyTree, Record, Scores


class Tally:
  """Adds up the records of an epoch's updates, and times those updates."""

  def __init__(self, sums: NamedArrays | None = None) -> None:
    self.sums = sums or {}  # By name, as a checkpoint holds them.
    self._layout: PyTree = None  # How those sums were nested in the records.
    self._times = [time.perf_counter()]

  def add(self, records: Record) -> None:
    """Adds the stacked records of one update."""
    update_sums = jax.tree.map(_sum_rows, _summable(records))
    self._layout = jax.tree.structure(update_sums)
    self.sums = {
      name: np.asarray(self.sums.get(name, 0) + value)
      for name, value in trees.by_name(update_sums).items()
    }
    self._times.append(time.perf_counter())

  def means(self) -> Scores:
    return _divide(jax.tree.unflatten(self._layout, self.sums.values()))

  def seconds_per_update(self) -> float:
    """Returns the median, so that one slow update counts for little."""
    return float(np.median(np.diff(self._times)))


def average(records: list[Record]) -> Scores:
  """Returns the means over several batches, given a record for each."""
  summable = [_summable(record) for record in records]
  sums = jax.tree.map(lambda *values: _sum_rows(values), *summable)
  return _divide(sums)


def to_text(scores: Scores) -> str:
  parts = []
  for name, value in scores.items():
    if name == 'accuracy':
      parts.append(f'{name}: {value:.2%}')
    else:
      parts.append(f'{name}: {np.round(value, 4)}')
  return ', '.join(parts)


def _summable(record: Record) -> Record:
  return Record(
    loss=record['loss'], count=record['count'], metrics=record['metrics']
  )


def _sum_rows(rows: PyTree) -> np.ndarray:
  return np.asarray(rows, np.float64).sum(axis=0)


def _divide(sums: Record) -> Scores:
  """Divides each sum by the count. CLU's metrics do that in `compute`."""
  count = sums['count'] or np.nan

  def is_from_clu(metric: object) -> bool:
    return hasattr(metric, 'compute')

  def mean(metric: PyTree) -> PyTree:
    return metric.compute() if is_from_clu(metric) else metric / count

  means = jax.tree.map(mean, sums['metrics'], is_leaf=is_from_clu)
  scores: Scores = {}
  for name, value in trees.by_name(means).items():
    # A metric that is in no dict is named for its class, such as `Accuracy`.
    name = name or type(sums['metrics']).__name__.lower()
    scores[name] = np.asarray(value, np.float64)
  scores['loss'] = float(sums['loss'] / count)
  return scores
