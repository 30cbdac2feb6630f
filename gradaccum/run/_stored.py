"""Configs as config.json holds them, and as they come back."""

from collections.abc import Mapping
import json
from typing import Any

from gradaccum.errors import InputError


def with_defaults(config: Any, defaults: Any) -> dict[str, Any]:
  """Fills in missing keys at any depth, and makes tuples of stored tuples."""
  values = {**defaults, **config}
  for key, default in defaults.items():
    if hasattr(default, 'items') and hasattr(values[key], 'items'):
      values[key] = with_defaults(values[key], default)
    elif isinstance(default, tuple) and isinstance(values[key], list):
      values[key] = tuple(values[key])
  return values


def as_json(value: Any) -> Any:
  """Returns what would be read back. A nested `ConfigDict` becomes a dict."""
  return json.loads(json.dumps(value, default=lambda x: x.to_dict()))


def require_storable(values: Mapping[str, Any]) -> None:
  for key, value in values.items():
    try:
      as_json(value)
    except (AttributeError, TypeError) as error:
      raise InputError(
          f"{key}={value!r} can't be saved with the run. Use numbers, strings "
          'and lists of them, and look other things up by name in train.py.'
      ) from error
