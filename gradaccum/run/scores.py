"""What a run makes of its scores: means to log, and signs of ill health.

Scores are what `loss_fn` returns: the summed loss, the count, and the metrics.
"""

from collections.abc import Iterable, Mapping, Sequence
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict
import numpy as np

from gradaccum.errors import DivergedError
from gradaccum.measure.memory import Tree

_WINDOW = 1000  # The examples over which a loss is steady enough to judge.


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


def require_finite(
    updates: Sequence[tuple[float, float]], state: Tree, last: int
) -> None:
  """Takes the loss and count of the updates up to `last`, and the state."""
  for n, (loss, _) in enumerate(updates, last - len(updates) + 1):
    if not math.isfinite(loss):
      raise DivergedError('the loss is', n)
  if not _all_finite(state):  # A ReLU can hide a NaN from the loss.
    raise DivergedError('the weights or state are', last)


class Collapse:
  """Follows the training loss, to tell when too high a rate has wrecked it."""

  def __init__(self, earlier: Iterable[float], batchnorm: bool) -> None:
    """`earlier` has the losses that a resumed run has logged, in order."""
    self._losses = list(earlier)  # The first update's, then one per window.
    self._batchnorm = batchnorm
    self._worst = max(self._losses, default=0.0)
    self._loss = self._count = 0.0

  def add(self, updates: Sequence[tuple[float, float]]) -> None:
    for loss, count in (totals for totals in updates if totals[1]):
      self._worst = max(self._worst, loss / count)
      self._loss += loss
      self._count += count
      if self._count >= _WINDOW or not self._losses:
        self._losses.append(self._loss / self._count)
        self._loss = self._count = 0.0

  def warning(self, config: ConfigDict) -> str | None:
    if len(self._losses) < 2 or min(self._losses) < 0:
      return None
    first, best, now = self._losses[0], min(self._losses), self._losses[-1]
    if best < 0.7 * first and now - best > 0.25 * (first - best):
      story = f'fell to {best:.3g}, but has risen to {now:.3g}'
    elif self._worst > 1.5 * first and now > 0.7 * first:
      story = f'leapt from {first:.3g} to {self._worst:.3g}, and is {now:.3g}'
    else:
      return None
    cause = 'Accumulation is not the cause: the whole batch would do the same.'
    if self._batchnorm and config.accum_steps > 1:
      cause = 'BatchNorm on very small micro-batches can add to that.'
    return (
        f'Training has collapsed: the loss {story}. The learning rate is too '
        f'high for this batch size and optimizer. {cause} Lower learning_rate, '
        f'to {config.learning_rate / 10:g} or less; adamw wants about 0.001.')


@jax.jit
def _all_finite(tree: Tree) -> jax.Array:
  return jnp.array([
      jnp.isfinite(x).all() for x in jax.tree.leaves(tree)
      if jnp.issubdtype(x.dtype, jnp.inexact)]).all()


def _add_up(scores: Tree) -> Tree:
  """Adds up a list of scores, or arrays that have a row for each."""
  if isinstance(scores, list):
    return jax.tree.map(lambda *xs: np.sum(xs, axis=0, dtype=float), *scores)
  return jax.tree.map(lambda x: np.sum(x, axis=0, dtype=float), scores)


def _named(tree: Tree, is_leaf: Any = None) -> dict[str, Any]:
  return {
      jax.tree_util.keystr(path, simple=True, separator='.'): x
      for path, x in jax.tree.leaves_with_path(tree, is_leaf)}
