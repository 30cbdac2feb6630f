"""Adds up an epoch's scores and seconds, and turns scores into means.

Scores are what `loss_fn` returns: the summed loss, the count, and the metrics.
"""

import collections
from collections.abc import Mapping, Sequence
import time
from typing import Any

import jax
import numpy as np

from gradaccum.measure.memory import Tree


def means(scores: Sequence[tuple]) -> dict[str, Any]:
  """Adds up what `loss_fn` returned for some batches, and divides once.

  A CLU metric divides for itself. Any other sum is divided by the count.
  """
  loss, count, metrics = _add_up(list(jax.device_get(scores)))
  result: dict[str, Any] = {}
  for name, x in _named(metrics, lambda x: hasattr(x, 'compute')).items():
    value = x.compute() if hasattr(x, 'compute') else x / count
    if not name and not isinstance(value, dict):  # As in `metrics.Accuracy`.
      name = type(x).__name__.lower() if hasattr(x, 'compute') else 'metric'
    result |= _named({name: value} if name else value)
  return {'loss': float(loss / count)} | {
      'metric_loss' if name == 'loss' else name: np.asarray(x, float).tolist()
      for name, x in result.items()}


class EpochSums:
  """The sums of the epoch so far. A checkpoint stores them, to resume with."""

  def __init__(self, stored: Mapping[str, Any]) -> None:
    # The workdir's format calls an accuracy's sums `correct` and `examples`.
    self._sums = {'loss': 0.0, 'examples': 0.0, 'seconds': 0.0, **stored}
    self._sums['metrics.total'] = self._sums.pop('correct', 0.0)
    self._sums.setdefault('metrics.count', self._sums['examples'])
    self._pending: list[Tree] = []
    self._metrics: Tree = None
    self._since: float | None = None

  def to_store(self) -> dict[str, Any]:
    sums = dict(self._sums)
    sums['correct'] = sums.pop('metrics.total')
    if np.array_equal(sums['metrics.count'], sums['examples']):
      del sums['metrics.count']
    return sums

  def add(self, scores: Tree) -> int:
    """Takes an update's scores, without waiting. Returns how many now wait."""
    self._pending.append(scores)
    return len(self._pending)

  def catch_up(self) -> list[tuple[float, float]]:
    """Waits for the device; returns each pending update's loss and count."""
    pending, self._pending = map(_add_up, jax.device_get(self._pending)), []
    totals = []
    for loss, count, metrics in pending:
      self._metrics = metrics
      values = {'loss': loss, 'examples': count}
      for name, x in (values | _named({'metrics': metrics})).items():
        self._sums[name] = self._sums.get(name, 0.0) + x
      totals.append((float(loss), float(count)))
    return totals

  def start_clock(self) -> None:
    if not self._since:
      self._since = time.time()
      _compiling.clear()

  def stop_clock(self) -> None:
    """Counts the seconds since the start, less those spent compiling."""
    if self._since:
      compiling = sum(end - start for start, end in _compiling)
      self._sums['seconds'] += time.time() - self._since - compiling
    self._since = None

  @property
  def examples(self) -> float:
    """The count: examples, unless a fork's loss counts something else."""
    return float(self._sums['examples'])

  @property
  def seconds(self) -> float:
    return self._sums['seconds']

  def means(self) -> dict[str, Any]:
    names = _named({'metrics': self._metrics})
    metrics = jax.tree.unflatten(
        jax.tree.structure(self._metrics), [self._sums[name] for name in names])
    return means([(self._sums['loss'], self.examples, metrics)])


def _note_compiling(
    event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
  """Notes when JAX compiled. It reports a span after the spans inside it."""
  if event.startswith('/jax/core/compile/'):
    while _compiling and _compiling[-1][0] >= start_time:
      _compiling.pop()
    _compiling.append((start_time, end_time))


_compiling: collections.deque = collections.deque(maxlen=100_000)
jax.monitoring.register_event_time_span_listener(_note_compiling)


def _add_up(scores: Tree) -> Tree:
  """Adds up a list of scores, or scores that are stacked."""
  if isinstance(scores, list):
    return jax.tree.map(lambda *xs: np.sum(xs, axis=0, dtype=float), *scores)
  return jax.tree.map(lambda x: np.sum(x, axis=0, dtype=float), scores)


def _named(tree: Tree, is_leaf: Any = None) -> dict[str, Any]:
  return {
      jax.tree_util.keystr(path, simple=True, separator='.'): x
      for path, x in jax.tree.leaves_with_path(tree, is_leaf)}
