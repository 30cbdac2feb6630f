"""A run's memory: the k that meets its limit, and where the bytes go."""

from collections.abc import Callable, Mapping
import dataclasses
import functools
import math
from typing import Any

from flax import nnx
import jax
from ml_collections import ConfigDict

from gradaccum import parallel
from gradaccum.errors import InputError
from gradaccum.measure import memory
from gradaccum.measure import room
from gradaccum.measure import sizing
from gradaccum.measure import tables
from gradaccum.measure.memory import Parts
from gradaccum.measure.tables import mib
from gradaccum.mnist import data
from gradaccum.run import sizes as run_sizes
from gradaccum.run import validation
from gradaccum.run.logs import say


def unobserved(*_: Any) -> None:
  """What an update that is not traced calls in each micro-step."""


def size(
    update: Callable, model: nnx.Module, optimizer: nnx.Optimizer,
    superbatch: data.Batch, k: int, observe: Callable = unobserved,
) -> Parts:
  """Returns what an update needs on one of this run's devices."""
  return run_sizes.footprint(
      update, model, optimizer, superbatch, k, observe,
      parallel.replicate_shapes)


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


def choose_k(
    config: ConfigDict, size: Callable[[int, bool], Parts],
    weights: memory.Tree, held: int,
) -> int:
  """Returns the smallest k that fits `memory_limit_mb`.

  Args:
    config: the run's.
    size: compiles the update for a k, traced or not.
    weights: those that are trained.
    held: the bytes of the model and the optimizer's state.
  """
  limit = config.memory_limit_mb * memory.MIB
  whole = config.accumulation == 'none'
  refusal = f'No k fits memory_limit_mb={config.memory_limit_mb:g}.'
  remedy = 'shrink the optimizer state (optimizer=sgd, momentum=0) or the model'
  if limit < held:
    raise InputError(
        f"{refusal} The model and the optimizer's state alone take {mib(held)},"
        f" and accumulation can't shrink those.\nRaise the limit, or {remedy}.")

  tried: dict[int, Parts] = {}
  size = functools.cache(size)

  def peak(k: int) -> float:
    """A run with tracing has two programs, and the traced one is the larger."""
    tried[k] = size(k, bool(config.trace_every))
    if (tried[k].peak or math.inf) <= limit:
      tried[k] = max(tried[k], size(k, False), key=_peak)
    return _peak(tried[k])

  ks = [1] if whole else validation.valid_ks(config.batch_size)
  if k := sizing.smallest_fit(
      ks, peak, limit, held, sizing.accumulator_bytes(weights)):
    say(f'memory_limit_mb={config.memory_limit_mb:g}: chose accum_steps={k}, '
        f'the smallest that fits, with a peak of {mib(tried[k].peak)}.')
    return k

  peak(ks[-1])
  k = min(tried, key=lambda k: _peak(tried[k]))
  floor = max(tried[k], size(k, False), key=_peak)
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


def summary(
    config: ConfigDict, ours: Parts, whole: Parts, one: Parts,
    traced: Parts | None,
) -> tuple[dict[str, Any], str]:
  """Returns memory.json and its table. `one` is for one micro-batch alone."""
  rows, k = config.batch_size, config.accum_steps
  table = footprints(
      {f'{config.accumulation}, {k} x {rows // k}': ours,
       f'whole batch of {rows}': whole}, traced)
  return {
      **vars(ours), 'traced_peak': traced and traced.peak, **device_peaks(),
      'whole_batch': vars(whole), 'one_micro_batch': vars(one),
  }, '\n'.join([table, *describe_device_peaks()])


def footprints(
    columns: Mapping[str, Parts], traced: Parts | None
) -> str:
  """Shows where the bytes go, in a column for each labelled program."""
  sizes = columns.values()
  rows = [["XLA's estimate", *columns]]
  for name, label in {**tables.PARTS, 'peak': 'peak'}.items():
    if name != 'model_state' or any(size.model_state for size in sizes):
      rows.append([label, *(mib(getattr(size, name)) for size in sizes)])

  note = "Temporaries are the compiled program's working memory."
  if traced:
    note += (f' A traced update is another program, which also keeps gradients '
             f'to look at: it peaks at {mib(traced.peak)}.')
  return f'{tables.grid(rows)}\n{tables.prose(note)}'


def unknown(size: Parts) -> Parts:
  """Stands for a baseline that can't be sized."""
  nothing: Any = None
  return dataclasses.replace(
      size, accumulator=0, batch=nothing, temporaries=None, peak=None,
      micro_step_peak=None)


def device_peaks() -> dict[str, int | None]:
  names = 'peak_bytes_in_use', 'peak_bytes_reserved'
  return {name: memory.device_stat(name) for name in names}


def describe_device_peaks() -> list[str]:
  """Gives an accelerator's own figure. A TPU keeps temporaries apart."""
  in_use, reserved = device_peaks().values()
  if not in_use:
    return []
  text = f'{mib(in_use)} (peak_bytes_in_use)'
  if reserved:
    text = (f'at most {mib(in_use + reserved)}: {text}, and {mib(reserved)} for'
            ' temporaries (peak_bytes_reserved)')
  return [tables.prose(
      f'Observed by the device: {text}. That covers all that this process '
      'did, the whole batch included.')]


def _peak(size: Parts) -> float:
  return size.peak or math.inf


def _rounded_up(size: Parts) -> str:
  """So that the figure, given as the limit, is enough."""
  return f'{math.floor(100 * _peak(size) / memory.MIB + 1) / 100:.2f} MiB'
