"""A run's memory: the k that meets its limit, what fits, and the last table."""

from collections.abc import Callable
import functools
import math
from typing import Any

from flax import nnx
import jax
from ml_collections import ConfigDict

from gradaccum import parallel
from gradaccum.errors import InputError
from gradaccum.measure import comparison
from gradaccum.measure import memory
from gradaccum.measure import room
from gradaccum.measure import sizing
from gradaccum.measure import tables
from gradaccum.measure.memory import Parts
from gradaccum.measure.tables import mib
from gradaccum.mnist import data
from gradaccum.run import console
from gradaccum.run import diagnostics
from gradaccum.run import sizes
from gradaccum.run import validation
from gradaccum.run.console import say


def load_data(config: ConfigDict) -> tuple[data.Split, data.Split]:
  """Returns both splits, if the host has room for a superbatch of them."""
  train_set, test_set = data.load(config.dataset)
  batch = data.blank_batch(config.batch_size, train_set.images.shape[1:])
  # It is there twice while it is padded, or copied to a device.
  need, free = 2 * memory.nbytes(batch), room.free_on_host()
  with parallel.together():
    if need > free:
      raise InputError(
          f'batch_size={config.batch_size} needs {mib(need)} for its images '
          f'alone, and {mib(free)} is free. Lower it: the training set has '
          f'{len(train_set):,} examples.')
  return train_set, test_set


class Budget:
  """Sizes the updates of one model, under any strategy and k.

  Attributes:
    strategies: train.py's, as a function of k. Empty until `choose_k`.
    size: that of the run's own update. Set by `adopt`.
    calls: how many compiled calls that update makes.
  """

  def __init__(self, config: ConfigDict, image_shape: tuple) -> None:
    self._config, self._image_shape = config, image_shape
    self.strategies: Callable = lambda k: {}

  def choose_k(self, recorder: diagnostics.Recorder, tx: Any) -> int:
    """Returns the smallest k that fits `memory_limit_mb`."""
    config, model, self._recorder = self._config, recorder.model, recorder
    recorder.skips_whole_batch = 'the run has a memory limit'
    limit = config.memory_limit_mb * memory.MIB
    held = memory.nbytes((model, sizing.abstract_optimizer(model, tx)))
    refusal = f'No k fits memory_limit_mb={config.memory_limit_mb:g}.'
    remedy = 'shrink the model or the optimizer (optimizer=sgd, momentum=0)'
    if limit < held:
      raise InputError(
          f"{refusal} The model and the optimizer's state alone take "
          f"{mib(held)}, and accumulation can't shrink those.\n"
          f'Raise the limit, or {remedy}.')

    size = functools.cache(
        functools.partial(self._size_of, config.accumulation))
    tried: dict[int, Parts] = {}

    def peak(k: int) -> float:
      """A run with traced updates has two programs, and both must fit."""
      both = size(k, bool(config.trace_every)), size(k, False)
      tried[k] = max(both, key=_peak)
      return _peak(tried[k])

    whole = config.accumulation == 'none'
    ks = [1] if whole else validation.valid_ks(config.batch_size)
    accumulator = sizing.accumulator_bytes(nnx.state(model, nnx.Param))
    if k := sizing.smallest_fit(ks, peak, limit, held, accumulator):
      say(f'memory_limit_mb={config.memory_limit_mb:g}: chose accum_steps={k}, '
          f'the smallest that fits, with a peak of {mib(tried[k].peak)}.')
      return k

    peak(ks[-1])
    k, floor = min(tried.items(), key=lambda item: _peak(item[1]))
    if floor.peak is None:
      raise InputError(
          f'Compiled sizes are unavailable on {jax.default_backend()}. Set '
          'memory_limit_mb=0 and choose accum_steps yourself.')
    untraced = ''
    if _peak(size(k, False)) < floor.peak:
      untraced = f' trace_every=0 lowers it to {_rounded_up(size(k, False))}.'
    raise InputError(
        f'{refusal} The floor is {_rounded_up(floor)}, at accum_steps={k}: '
        f'{tables.parts(floor)}.{untraced}\nRaise the limit, or '
        f'{"use accumulation=scan" if whole else remedy}.')

  def adopt(self, recorder: diagnostics.Recorder, update: Callable,
            optimizer: nnx.Optimizer) -> None:
    """Sizes the run's own update, and refuses one that is over the limit."""
    config, self._recorder = self._config, recorder
    self._own = update, optimizer, config.accum_steps
    validation.check_sizes(config.batch_size, config.accum_steps)
    self.size, self.calls = self._size(*self._own)
    if 0 < config.memory_limit_mb * memory.MIB < (self.size.peak or 0):
      raise InputError(
          f'An update needs {mib(self.size.peak)}, which is over '
          'memory_limit_mb. Raise that or accum_steps, or call run.choose_k.')

  def fit_diagnostics(self) -> bool:
    """Turns off the diagnostics that don't fit. Returns whether to trace."""
    limit, recorder = self._config.memory_limit_mb, self._recorder
    # They add a few copies of the weights, so size them only near the edge.
    tight = (self.size.peak or 0) + 5 * self.size.params > room.available(limit)

    if jax.process_count() > 1:  # They could disagree about what fits.
      recorder.skips_whole_batch = 'the run has several hosts'
      return True
    if self._config.accum_steps == 1:
      recorder.skips_whole_batch = 'at k = 1, this is the whole batch'
    elif limit or tight:
      recorder.skips_whole_batch = 'it may not fit in the memory allowed'

    notes: list[str] = []
    with room.if_it_fits('tracing', notes):
      room.require((self._traced.peak or 0) if tight else 0, limit)
      return True
    say(tables.prose(notes[0]))
    return False

  def summarise(self, tracing: bool) -> tuple[dict[str, Parts], dict[str, Any]]:
    """Prints the closing table. Returns its columns, and memory.json."""
    own, batch_size, k = (
        self._config[x] for x in ('accumulation', 'batch_size', 'accum_steps'))

    def size(name: str, k: int, examples: int = 0) -> Parts:
      if name == own:
        return self.size
      with room.if_it_fits(name, []):  # Its column then reads "unavailable".
        if name in self.strategies(k):
          return self._size_of(name, k, False, examples)
      return sizes.unknown(self.size)

    names = [x for x in ('scan', 'multisteps') if x in self.strategies(k)]
    columns = {f'{name}, {k} x {batch_size // k}': size(name, k)
               for name in (*names, own) if name != 'none'}
    columns[f'whole batch of {batch_size}'] = whole = size('none', 1)
    traced = self._traced if tracing else None
    say(f'\n{console.describe_memory(columns, traced)}\n')
    return columns, {
        **vars(self.size), 'traced_peak': traced and traced.peak,
        **console.device_peaks(), 'whole_batch': vars(whole),
        'one_micro_batch': vars(size('none', 1, batch_size // k))}

  @functools.cached_property
  def _traced(self) -> Parts:
    return self._size(*self._own, traced=True)[0]

  def _size_of(
      self, name: str, k: int, traced: bool, examples: int = 0) -> Parts:
    update, tx = self.strategies(k)[name]
    optimizer = sizing.abstract_optimizer(self._recorder.model, tx)
    return self._size(update, optimizer, k, traced, examples)[0]

  def _size(self, update: Callable, optimizer: nnx.Optimizer, k: int,
            traced: bool = False, examples: int = 0) -> tuple[Parts, int]:
    recorder, examples = self._recorder, examples or self._config.batch_size
    batch = data.blank_batch(examples, self._image_shape)
    if not traced:
      return sizes.of_update(update, recorder.model, optimizer, batch, k)
    optimizer = nnx.clone(optimizer)
    diagnostics.swap(optimizer, jax.eval_shape(recorder.blanks))
    with comparison.highest_precision():
      return sizes.of_update(
          update, recorder.model, optimizer, batch, k, recorder.observe)


def _peak(size: Parts) -> float:
  return size.peak or math.inf


def _rounded_up(size: Parts) -> str:
  """So that the figure, given as the limit, is enough."""
  return f'{math.floor(100 * _peak(size) / memory.MIB + 1) / 100:.2f} MiB'
