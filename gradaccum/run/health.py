"""Tells when a run has diverged, or has collapsed to guessing."""

from collections.abc import Iterable, Sequence
import math

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict
import numpy as np

from gradaccum.errors import DivergedError
from gradaccum.measure.memory import Tree

_WINDOW = 1000  # The examples over which a loss is steady enough to judge.


class Divergence:
  """Stops a run whose loss or arrays are no longer finite."""

  def __init__(self, state: Tree) -> None:
    """An array that starts with an infinity, such as a mask, may keep it."""
    self._began_finite = np.array(
        [np.isfinite(np.array(x)).all() for x in _floats(state)])

  def check(self, updates: Sequence[tuple[float, float]], state: Tree,
            last: int) -> None:
    """Takes the loss and count of the updates up to `last`, and the state."""
    for n, (loss, _) in enumerate(updates, last - len(updates) + 1):
      if not math.isfinite(loss):
        raise DivergedError('the loss is', n)
    # A ReLU can hide a NaN from the loss.
    finite = np.asarray(_are_finite(_floats(state)))
    if (self._began_finite & ~finite).any():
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


def _floats(tree: Tree) -> list:
  return [x for x in jax.tree.leaves(tree)
          if jnp.issubdtype(jnp.result_type(x), jnp.inexact)]


@jax.jit
def _are_finite(arrays: list) -> jax.Array:
  return jnp.array([jnp.isfinite(x).all() for x in arrays])
