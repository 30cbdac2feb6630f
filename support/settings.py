"""Reads and checks the config, before anything is compiled or written."""

from collections.abc import Mapping
import difflib
import json
import math
import numbers
import os
from pathlib import Path
import runpy
from typing import NamedTuple, TypeVar

import jax
from ml_collections import ConfigDict

from configs import default
from support import files, InputError

Option = TypeVar('Option')

_CONFIG_FOLDER = Path(default.__file__).parent
_KEYS_THAT_IGNORE_CASE = (
  'accumulation',
  'model',
  'norm',
  'optimizer',
  'schedule',
)


class Range(NamedTuple):
  kind: type[int] | type[float]
  at_least: int
  below: float = math.inf


_RANGES = {
  'batch_size': Range(int, at_least=1),
  'accum_steps': Range(int, at_least=1),
  'memory_limit_mb': Range(float, at_least=0),
  'dropout_rate': Range(float, at_least=0, below=1),
  'learning_rate': Range(float, at_least=0),
  'momentum': Range(float, at_least=0, below=1),
  'weight_decay': Range(float, at_least=0),
  'clip_norm': Range(float, at_least=0),
  'num_epochs': Range(int, at_least=1),
  'max_updates': Range(int, at_least=-1),
  'seed': Range(int, at_least=0, below=2**32),
  'trace_every': Range(int, at_least=0),
}


def read_file(name: str) -> ConfigDict:
  """Returns the config that --config names: NAME, FILE.py or FILE.py:ARG."""
  arguments = []
  if '.py:' in name:
    stem, argument = name.split('.py:', maxsplit=1)
    name = f'{stem}.py'
    arguments.append(argument)

  bundled = {path.stem: path for path in _CONFIG_FOLDER.glob('*.py')}
  path = bundled.get(name.lower()) or files.expand(name)
  if not path.is_file():
    raise InputError(
      f'There is no config {name}. Give --config one of '
      f'{", ".join(sorted(bundled))}, or the path of a file.'
    )

  try:
    definitions = runpy.run_path(str(path))
    if 'get_config' not in definitions:
      raise ValueError('it must define get_config()')
    return with_defaults(definitions['get_config'](*arguments))
  except Exception as error:  # The file may hold any Python at all.
    kind = type(error).__name__
    raise InputError(
      f'The config file {path} failed with {kind}: {error}'
    ) from error


def with_defaults(config: ConfigDict | Mapping[str, object]) -> ConfigDict:
  """Returns a copy, in which each key that was missing has its default."""
  return ConfigDict({**default.get_config(), **config}, type_safe=False)


def check(given: ConfigDict | Mapping[str, object]) -> ConfigDict:
  """Returns a complete and tidy copy of the config, or says what is wrong."""
  config = with_defaults(given)
  _refuse_misspelt_keys(config)

  for key, allowed in _RANGES.items():
    config[key] = _number(key, config[key], allowed)
  for key in _KEYS_THAT_IGNORE_CASE:
    config[key] = str(config[key]).lower()
  if config.resume not in (True, False):
    raise InputError(f'resume={config.resume!r} must be True or False.')
  config.resume = bool(config.resume)

  _refuse_uneven_split(config)
  for key, value in config.to_dict().items():
    _refuse_what_is_not_json(key, value)
  return config


def choose(config: ConfigDict, key: str, **options: Option) -> Option:
  """Returns the option that `config[key]` names."""
  if config[key] not in options:
    names = ', '.join(options)
    raise InputError(f'{key}={config[key]!r} must be one of {names}.')
  return options[config[key]]


def to_json(value: object) -> str:
  """Returns a config, or a part of one, as JSON. A path becomes a string."""
  if isinstance(value, ConfigDict):
    value = value.to_dict()
  return json.dumps(value, default=os.fspath, allow_nan=False)


def _refuse_misspelt_keys(config: ConfigDict) -> None:
  """A config file may add keys, but not one that is almost one of ours."""
  our_keys = list(default.get_config())
  for key in config:
    # A longer name, such as `min_learning_rate`, is no misspelling.
    if any(f'_{ours}_' in f'_{key}_' for ours in our_keys):
      continue
    similar = difflib.get_close_matches(key, our_keys, cutoff=0.85)
    if similar:
      raise InputError(
        f'Unknown config key {key!r}. Did you mean {similar[0]}?'
      )


def _number(key: str, value: object, allowed: Range) -> int | float:
  if isinstance(value, numbers.Real):
    is_in_range = allowed.at_least <= float(value) < allowed.below
    if is_in_range and allowed.kind is float:
      return float(value)
    if is_in_range and float(value).is_integer():
      return int(float(value))

  wanted = 'a whole number' if allowed.kind is int else 'a number'
  wanted += f', at least {allowed.at_least}'
  if allowed.below < math.inf:
    wanted += f' and below {allowed.below}'
  raise InputError(f'{key}={value!r} must be {wanted}.')


def _refuse_uneven_split(config: ConfigDict) -> None:
  devices = jax.device_count()
  if config.batch_size % devices != 0:
    raise InputError(
      f'batch_size={config.batch_size} must be a multiple of the number of '
      f'devices, {devices}.'
    )

  ignores_accum_steps = config.accumulation == 'none' or config.memory_limit_mb
  if ignores_accum_steps:
    return
  if config.batch_size % (config.accum_steps * devices) != 0:
    raise InputError(
      f'batch_size={config.batch_size} must be a multiple of '
      f'accum_steps={config.accum_steps} times the devices, of which there are '
      f'{devices}.'
    )


def _refuse_what_is_not_json(key: str, value: object) -> None:
  """A run is resumed and loaded from config.json, so that must hold it all."""
  try:
    to_json(value)
  except (TypeError, ValueError) as error:
    raise InputError(
      f'config.{key} cannot be stored in config.json. Use finite numbers, '
      'strings, booleans, None, and lists or dicts of those. For an array, use '
      '.tolist(); for a function or a dtype, its name.'
    ) from error
