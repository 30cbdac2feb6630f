"""From sums to the means that are logged: a test's, and an epoch's."""

from collections.abc import Mapping, Sequence
import time
from typing import Any

import jax
import numpy as np

from gradaccum.accumulation import Sums
from gradaccum.accumulation import Tree


def means(scores: Sequence[tuple]) -> dict[str, Any]:
  """Adds up what `loss_fn` returned for some batches, and divides once.

  A CLU metric divides for itself. Any other sum is divided by the count.
  """
  loss, count, metrics = jax.tree.map(
      lambda *xs: np.sum(xs, axis=0, dtype=float), *jax.device_get(scores))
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
    self._pending: list[Sums] = []
    self._metrics: Tree = None
    self._since: float | None = None

  def to_store(self) -> dict[str, Any]:
    sums = dict(self._sums)
    sums['correct'] = sums.pop('metrics.total')
    if np.array_equal(sums['metrics.count'], sums['examples']):
      del sums['metrics.count']
    return sums

  def add(self, totals: Sums) -> int:
    """Takes an update's totals, without waiting. Returns how many now wait."""
    self._pending.append(totals)
    return len(self._pending)

  def catch_up(self) -> list[Sums]:
    """Waits for the device; returns the totals that were pending."""
    pending, self._pending = jax.device_get(self._pending), []
    for totals in pending:
      self._metrics = totals.metrics
      values = {'loss': totals.loss, 'examples': totals.count}
      for name, x in (values | _named({'metrics': totals.metrics})).items():
        self._sums[name] = self._sums.get(name, 0.0) + np.asarray(x, float)
    return pending

  def start_clock(self) -> None:
    self._since = self._since or time.perf_counter()

  def stop_clock(self) -> None:
    """Keeps compiling, testing and saving out of the examples per second."""
    if self._since:
      self._sums['seconds'] += time.perf_counter() - self._since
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


def _named(tree: Tree, is_leaf: Any = None) -> dict[str, Any]:
  return {
      jax.tree_util.keystr(path, simple=True, separator='.'): x
      for path, x in jax.tree.leaves_with_path(tree, is_leaf)}
