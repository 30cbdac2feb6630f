"""`gradaccum.budget`: a run's memory, under the released strategies."""

import functools
from typing import Any

from ml_collections import ConfigDict
import optax

from gradaccum import parallel
from gradaccum._released import accumulation
from gradaccum._released import models
from gradaccum._released import observers
from gradaccum._released.memory import Metered
from gradaccum._released.spread import spread
from gradaccum.measure import memory
from gradaccum.mnist import data
from gradaccum.run import _budget


def choose_k(
    config: ConfigDict, strategy: accumulation.Strategy,
    loss_fn: accumulation.LossFn, tx: optax.GradientTransformation,
    state: accumulation.State | None = None, image_shape: tuple = (28, 28, 1),
    observe: accumulation.Observe = observers.observe,
) -> int:
  """Returns `accum_steps` or, under a limit, the smallest k that fits it."""
  if not config.memory_limit_mb:
    return config.accum_steps
  state = state or models.abstract_state(config, tx)
  superbatch = data.blank_batch(config.batch_size, image_shape)

  def size(k: int, traced: bool) -> memory.Footprint:
    update = Metered(strategy, loss_fn, tx, k, observe if traced else None)
    return update.footprint(state, superbatch)

  return _budget.choose_k(config, size, state.params, memory.nbytes(state))


class Account:
  """The sizes of a run's own programs, and of two baselines."""

  def __init__(
      self, config: ConfigDict, plain: Metered, traced: Metered | None,
      image_shape: tuple = (28, 28, 1),
  ) -> None:
    self._config, self._plain, self._traced = config, plain, traced
    self._image_shape = image_shape
    self._traced_size: memory.Footprint | None = None

  def start(self, state: accumulation.State) -> None:
    self._state = parallel.replicate_shapes(state)
    if self._traced and self._config.trace_every:
      self._traced_size = self._size(self._traced, self._config.batch_size)

  def micro_steps(self) -> list[dict[str, int | None]]:
    """Returns the memory of each micro-step of the update just traced."""
    assert self._traced and self._traced_size
    size, samples = self._traced_size, self._traced.samples
    peak = size.micro_step_peak
    unseen = [None] * (self._traced.k - len(samples))  # Inside a scan.
    return [
        {'resident_bytes': size.resident, 'accumulator_bytes': size.accumulator,
         'temporary_bytes': None if peak is None else peak - size.resident,
         'sampled_bytes': sample}
        for sample in [*unseen, *samples]]

  def table(self) -> str:
    return _budget.summary(self._config, *self._sizes, self._traced_size)[1]

  def to_json(self) -> dict[str, Any]:
    return _budget.summary(self._config, *self._sizes, self._traced_size)[0]

  @functools.cached_property
  def _sizes(self) -> tuple[Any, Any, Any]:
    plain, rows = self._plain, self._config.batch_size
    none = Metered(spread(accumulation.none), plain.loss_fn, plain.tx, 1)
    return (self._size(plain, rows), self._size(none, rows),
            self._size(none, rows // plain.k))

  def _size(self, update: Metered, rows: int) -> memory.Footprint:
    batch = data.blank_batch(rows, self._image_shape)
    return update.footprint(self._state, batch)
