"""A run's memory: the k that meets its limit, and where the bytes go."""

from collections.abc import Callable
import dataclasses
import functools
import math
from typing import Any

import jax
from ml_collections import ConfigDict
import optax

from gradaccum import accumulation
from gradaccum import parallel
from gradaccum.errors import InputError
from gradaccum.measure import _compile
from gradaccum.measure import _room
from gradaccum.measure import memory
from gradaccum.measure import trace
from gradaccum.measure.tables import mib
from gradaccum.measure.tables import parts
from gradaccum.mnist import data
from gradaccum.mnist import models
from gradaccum.run import tables
from gradaccum.run import validation
from gradaccum.run.logs import say


def choose_k(
    config: ConfigDict, strategy: accumulation.Strategy,
    loss_fn: accumulation.LossFn, tx: optax.GradientTransformation,
    state: accumulation.State | None = None, image_shape: tuple = (28, 28, 1),
    observe: accumulation.Observe = trace.observe,
) -> int:
  """Returns `accum_steps` or, under a limit, the smallest k that fits it."""
  if not config.memory_limit_mb:
    return config.accum_steps
  state = state or models.abstract_state(config, tx)
  superbatch = data.blank_batch(config.batch_size, image_shape)
  limit = config.memory_limit_mb * memory.MIB
  whole = config.accumulation == 'none'

  @functools.cache
  def size(k: int, traced: bool) -> memory.Footprint:
    update = memory.Metered(
        strategy, loss_fn, tx, k, observe if traced else None)
    return update.footprint(state, superbatch)

  def peak(k: int, traced: bool) -> float:
    return size(k, traced).peak or math.inf

  def need(k: int) -> float:
    """A run with tracing has two programs, and both must fit."""
    return max(peak(k, False), peak(k, bool(config.trace_every)))

  ks = [1] if whole else validation.valid_ks(config.batch_size)
  for k in ks:  # No bisection: the peak may rise from k = 1 to 2, then fall.
    if peak(k, False) <= limit and need(k) <= limit:
      say(f'memory_limit_mb={config.memory_limit_mb:g}: chose accum_steps={k}, '
          f'the smallest that fits, with a peak of {mib(int(need(k)))}.')
      return k

  least, *others = sorted(ks, key=lambda k: peak(k, False))
  k = least
  for other in others:  # Compiles a traced program only if it could win.
    if peak(other, False) < need(k) and need(other) < need(k):
      k = other
  if need(k) == math.inf:
    raise InputError(
        f'Compiled sizes are unavailable on {jax.default_backend()}. Set '
        'memory_limit_mb=0 and choose accum_steps yourself.')
  remedy = (
      'use accumulation=scan' if whole else
      'shrink the optimizer state (optimizer=sgd, momentum=0) or the model')
  untraced = ''
  if peak(least, False) < need(k):
    untraced = f' trace_every=0 lowers it to {_rounded_up(peak(least, False))}.'
  raise InputError(
      f'No k fits memory_limit_mb={config.memory_limit_mb:g}. The floor is '
      f'{_rounded_up(need(k))}, at accum_steps={k}: '
      f'{parts(size(k, need(k) > peak(k, False)))}.{untraced}\n'
      f'Raise the limit, or {remedy}.')


def _rounded_up(size: float) -> str:
  """So that the figure, given as the limit, is enough."""
  return f'{math.floor(100 * size / memory.MIB + 1) / 100:.2f} MiB'


class Account:
  """The sizes of a run's own programs, and of two baselines."""

  def __init__(
      self, config: ConfigDict, plain: memory.Metered,
      traced: memory.Metered | None, image_shape: tuple = (28, 28, 1),
  ) -> None:
    self._config, self._plain, self._traced = config, plain, traced
    self._image_shape = image_shape
    self._traced_size: memory.Footprint | None = None

  def start(self, state: accumulation.State) -> None:
    self._state = parallel.replicate_shapes(state)
    if self._traced and self._config.trace_every:
      self._traced_size = self._begin(self._traced, self._config.batch_size)()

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
    rows, k = self._config.batch_size, self._plain.k
    ours, whole, _ = self._sizes()
    return tables.footprints(
        {f'{self._config.accumulation}, {k} x {rows // k}': ours,
         f'whole batch of {rows}': whole}, self._traced_size)

  def to_json(self) -> dict[str, Any]:
    ours, whole, one = map(dataclasses.asdict, self._sizes())
    return {
        **ours, 'traced_peak': self._traced_size and self._traced_size.peak,
        'peak_bytes_in_use': memory.device_stat('peak_bytes_in_use'),
        'whole_batch': whole, 'one_micro_batch': one}

  def _start_compiling(self) -> None:
    _ = self._jobs

  def _own_size(self) -> memory.Footprint:
    """Waits for the run's program; the baselines compile in the background."""
    return self._jobs[0]()

  @functools.cached_property
  def _jobs(self) -> list[Callable[[], memory.Footprint]]:
    plain, rows = self._plain, self._config.batch_size
    ours = self._begin(plain, rows)
    if self._config.accumulation == 'none':
      return [ours] * 3
    none = memory.Metered(
        parallel.spread(accumulation.none), plain.loss_fn, plain.tx, 1)
    baselines = {}
    for n in sorted({rows, rows // plain.k}):
      with _room.optional('a baseline', []):
        baselines[n] = self._begin(none, n, **_compile.UNOPTIMISED)
    return [ours, *(
        baselines.get(n, self._unknown) for n in (rows, rows // plain.k))]

  def _sizes(self) -> list[memory.Footprint]:
    sizes = [self._own_size(), self._unknown(), self._unknown()]
    for i in 1, 2:
      with _room.optional('a baseline', []):  # The table says "unavailable".
        sizes[i] = self._jobs[i]()
    return sizes

  def _unknown(self) -> memory.Footprint:
    nothing: Any = None
    return dataclasses.replace(
        self._own_size(), accumulator=0, batch=nothing, temporaries=None,
        peak=None, micro_step_peak=None)

  def _begin(
      self, update: memory.Metered, rows: int, **options: Any
  ) -> Callable[[], memory.Footprint]:
    batch = data.blank_batch(rows, self._image_shape)
    return update._start_footprint(self._state, batch, **options)
