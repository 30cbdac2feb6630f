"""A run's memory: the k that meets its limit, and where the bytes go."""

import dataclasses
import functools
from typing import Any

import jax
from ml_collections import ConfigDict
import optax

from gradaccum import accumulation
from gradaccum import data
from gradaccum import memory
from gradaccum import models
from gradaccum import parallel
from gradaccum import tables
from gradaccum import trace
from gradaccum import validation
from gradaccum.errors import InputError
from gradaccum.logs import say


def choose_k(
    config: ConfigDict, strategy: accumulation.Strategy,
    loss_fn: accumulation.LossFn, tx: optax.GradientTransformation,
) -> int:
  """Returns `accum_steps` or, under a limit, the smallest k that fits it."""
  if not config.memory_limit_mb:
    return config.accum_steps
  limit = config.memory_limit_mb * memory.MIB
  state = models.abstract_state(config, tx)
  superbatch = data.blank_batch(config.batch_size)
  whole = config.accumulation == 'none'
  too_large = {}
  # No bisection: the peak may rise from k = 1 to 2 before it falls.
  for k in [1] if whole else validation.valid_ks(config.batch_size):
    for observe in [None, trace.observe] if config.trace_every else [None]:
      update = memory.Metered(strategy, loss_fn, tx, k, observe)
      size = update.footprint(state, superbatch)
      if size.peak is None or size.peak > limit:
        too_large[k] = size
        break
    else:
      say(f'memory_limit_mb={config.memory_limit_mb:g}: chose accum_steps={k}, '
          f'the smallest that fits, with a peak of {tables.mib(size.peak)}.')
      return k

  peaks = {k: size.peak for k, size in too_large.items() if size.peak}
  if not peaks:
    raise InputError(
        f'Compiled sizes are unavailable on {jax.default_backend()}. Set '
        'memory_limit_mb=0 and choose accum_steps yourself.')
  k = min(peaks, key=lambda k: peaks[k])
  remedy = (
      'use accumulation=scan' if whole else
      'shrink the optimizer state (optimizer=sgd, momentum=0) or the model')
  raise InputError(
      f'No k fits memory_limit_mb={config.memory_limit_mb:g}. The floor is '
      f'{tables.mib(peaks[k])}, at accum_steps={k}: '
      f'{tables.parts(too_large[k])}.\nRaise the limit, or {remedy}.')


class Account:
  """The sizes of a run's own programs, and of two baselines."""

  def __init__(
      self, config: ConfigDict, plain: memory.Metered, traced: memory.Metered
  ) -> None:
    self._config, self._plain, self._traced = config, plain, traced
    self._traced_size: memory.Footprint | None = None

  def start(self, state: accumulation.State) -> None:
    self._state = parallel.replicate_shapes(state)
    if self._config.trace_every:
      self._traced_size = self._measure(self._traced, self._config.batch_size)

  def micro_steps(self) -> list[dict[str, int | None]]:
    """Returns the memory of each micro-step of the update just traced."""
    size, samples = self._traced_size, self._traced.samples
    assert size is not None
    peak = size.micro_step_peak
    unseen = [None] * (self._traced.k - len(samples))  # Inside a scan.
    return [
        {'resident_bytes': size.resident, 'accumulator_bytes': size.accumulator,
         'temporary_bytes': None if peak is None else peak - size.resident,
         'sampled_bytes': sample}
        for sample in [*unseen, *samples]]

  def table(self) -> str:
    name, rows, k = self._plain.name, self._config.batch_size, self._plain.k
    labels = (
        f'{name}, {k} x {rows // k}', f'whole batch of {rows}',
        f'one micro-batch of {rows // k}')
    return tables.footprints(
        dict(zip(labels, self._sizes, strict=True)), self._traced_size)

  def to_json(self) -> dict[str, Any]:
    ours, whole, one = map(dataclasses.asdict, self._sizes)
    return {
        **ours, 'traced_peak': self._traced_size and self._traced_size.peak,
        'peak_bytes_in_use': memory.device_stat('peak_bytes_in_use'),
        'whole_batch': whole, 'one_micro_batch': one}

  @functools.cached_property
  def _sizes(self) -> list[memory.Footprint]:
    plain, rows = self._plain, self._config.batch_size
    none = plain if plain.name == 'none' else memory.Metered(
        parallel.spread(accumulation.none), plain.loss_fn, plain.tx, 1)
    return [
        self._measure(plain, rows), self._measure(none, rows),
        self._measure(none, rows // plain.k)]

  def _measure(self, update: memory.Metered, rows: int) -> memory.Footprint:
    return update.footprint(self._state, data.blank_batch(rows))
