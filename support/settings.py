"""Checks the config, before anything is compiled or written."""

import difflib
import importlib.util
from numbers import Real
from typing import Any

import jax
from ml_collections import ConfigDict

from configs import default
from support import InputError

_AT_LEAST = {
  'batch_size': 1,
  'accum_steps': 1,
  'num_epochs': 1,
  'seed': 0,
  'max_updates': -1,
  'trace_every': 0,
  'memory_limit_mb': 0,
  'learning_rate': 0,
  'momentum': 0,
  'dropout_rate': 0,
  'weight_decay': 0,
  'clip_norm': 0,
  'resume': False,
}
_TOP = {'seed': 2**32, 'momentum': 1, 'dropout_rate': 1}


def choose(config: ConfigDict, key: str, **options: Any) -> Any:
  if config[key] not in options:
    raise InputError(f'{key}={config[key]!r} is none of {", ".join(options)}.')
  return options[config[key]]


def toolkit(module: str) -> Any:
  if not importlib.util.find_spec('gradaccum'):
    raise InputError(
      '--mode=compare and dataset=PATH need the toolkit. Run '
      "`pip install .` in the gradaccum project's own folder."
    )
  return importlib.import_module(f'gradaccum.{module}')


def with_defaults(config: Any) -> ConfigDict:
  return ConfigDict({**default.get_config(), **config}, type_safe=False)


def check(given: Any) -> ConfigDict:
  """Returns a copy of the config, with the defaults of keys that it lacks."""
  config, defaults = with_defaults(given), default.get_config()
  for key in set(config) - set(defaults):  # A config file may add keys.
    if meant := difflib.get_close_matches(key, list(defaults), cutoff=0.85):
      raise InputError(f'Unknown config key {key!r}. Did you mean {meant[0]}?')
  for key, low in _AT_LEAST.items():
    x, kind, top = config[key], type(defaults[key]), _TOP.get(key, float('inf'))
    if not (isinstance(x, Real) and low <= float(x) < top and kind(x) == x):
      raise InputError(
        f'{key}={x!r} must be of type {kind.__name__}, at least '
        f'{low} and below {top}.'
      )
    config[key] = kind(x)
  for key in 'accumulation', 'model', 'norm', 'optimizer', 'schedule':
    config[key] = str(config[key]).lower()
  if config.accumulation == 'none' or config.memory_limit_mb:
    config.accum_steps = 1  # Under a limit, it is yet to be chosen.
  if config.batch_size % (config.accum_steps * jax.device_count()):
    raise InputError(
      f'batch_size={config.batch_size} must be a multiple of '
      f'accum_steps={config.accum_steps} times the devices.'
    )
  return config
