"""The config's checks. They run before anything is compiled or written."""

from collections.abc import Callable, Mapping
import difflib
import math
import numbers
import os
from typing import Any

import jax
from ml_collections import ConfigDict

from gradaccum import parallel
from gradaccum.errors import InputError
from gradaccum.measure import sizing
from gradaccum.mnist import data
from gradaccum.run import workdir as workdirs

_CHOICES = {  # The names that may be typed in any case.
    'accumulation': ('none', 'loop', 'multisteps', 'scan'),
    'model': ('cnn', 'mlp'),
    'norm': ('none', 'group', 'batch'),
    'optimizer': ('sgd', 'adamw'),
    'schedule': ('cosine', 'constant'),
}
# The type, the lowest value, and the first that is too high.
_NUMBERS: dict[str, tuple[Callable, float, float]] = {
    'batch_size': (int, 1, 2**31),
    'accum_steps': (int, 1, math.inf),
    'num_epochs': (int, 1, math.inf),
    'max_updates': (int, -1, math.inf),
    'trace_every': (int, 0, math.inf),
    'seed': (int, 0, 2**32),
    'learning_rate': (float, 0, math.inf),
    'momentum': (float, 0, 1),
    'dropout_rate': (float, 0, 1),
    'weight_decay': (float, 0, math.inf),
    'clip_norm': (float, 0, math.inf),
    'memory_limit_mb': (float, 0, math.inf),
}
KEYS = (*_CHOICES, *_NUMBERS, 'dataset', 'resume')


def check(config: ConfigDict, workdir: str | os.PathLike[str],
          defaults: ConfigDict) -> ConfigDict:
  """Returns a copy of the config in normal form, or raises `InputError`.

  Keys that it lacks take their defaults, and a fork's own keys are kept.
  train.py judges the names, such as the model's.
  """
  values = workdirs.with_defaults(config, defaults)
  for key in set(values) - set(defaults):
    if close := difflib.get_close_matches(key, list(defaults), 1, cutoff=0.85):
      raise InputError(
          f'Unknown config key {key!r}. Did you mean {close[0]}? If it is a '
          'key of your own, give it a default in configs/default.py.')
  if missing := [key for key in KEYS if key not in values]:
    raise InputError(
        f'The config lacks {", ".join(missing)}. Build it from '
        'configs/default.py.')
  values |= {key: _value(key, values[key]) for key in KEYS}
  _require_storable(values)

  config = ConfigDict(values)
  if config.accumulation == 'none':
    config.accum_steps = 1
  # Under a memory limit, k is yet to be chosen.
  k = 1 if config.memory_limit_mb else config.accum_steps
  check_sizes(config.batch_size, k)
  with parallel.together():
    if parallel.is_first_host():
      workdirs.check_writable(workdir)
  return config


def valid_ks(batch_size: int) -> list[int]:
  """Returns each k that splits the batch evenly, over the devices too."""
  return sizing.divisors(batch_size // jax.device_count())


def nearest_k(batch_size: int, k: int) -> int:
  return min(valid_ks(batch_size), key=lambda other: abs(other - k))


def _value(key: str, value: Any) -> Any:
  if key in _CHOICES:
    return str(value).lower() if str(value).lower() in _CHOICES[key] else value
  if key in _NUMBERS:
    kind, low, high = _NUMBERS[key]
    number: Any = value if isinstance(value, numbers.Real) else math.nan
    if low <= number < high and kind(number) == number:
      return kind(number)
    wanted = f'a {"whole" if kind is int else "finite"} number, {low} or more'
    wanted += f' and below {high}.' if high < math.inf else '.'
  elif key == 'dataset':
    if isinstance(value, (str, os.PathLike)):
      text = os.fspath(value)
      named = text.lower() in data.NAMES and not os.path.exists(text)
      return text.lower() if named else text
    wanted = 'a name or a path.'
  elif isinstance(value, bool):
    return value
  else:
    wanted = 'True or False.'
  raise InputError(f'{key}={value!r} is not valid. It must be {wanted}')


def check_sizes(batch_size: int, k: int) -> None:
  """Refuses a k that does not split the batch evenly over the devices."""
  devices = jax.device_count()
  unit = k * devices
  if batch_size % unit == 0:
    return
  remedies = []
  if batch_size % devices == 0:
    remedies.append(f'accum_steps={nearest_k(batch_size, k)}')
  below = batch_size // unit * unit
  remedies += [f'batch_size={size}' for size in (below, below + unit) if size]
  nearest_sizes = f'The nearest that work: {", or ".join(remedies)}.'
  if batch_size % k:
    raise InputError(
        f'accum_steps={k} does not divide batch_size={batch_size}, which '
        f'counts the examples of a whole update. For {k} micro-batches of '
        f'{batch_size}, set batch_size={batch_size * k}.\n{nearest_sizes}')
  raise InputError(
      f'A micro-batch of {batch_size // k} examples does not divide among '
      f'{devices} devices. {nearest_sizes}')


def _require_storable(values: Mapping[str, Any]) -> None:
  for key, value in values.items():
    try:
      workdirs.as_json(value)
    except (AttributeError, TypeError) as error:
      raise InputError(
          f"{key}={value!r} can't be saved with the run. Use numbers, strings "
          'and lists of them, and look other things up by name in train.py.'
      ) from error
