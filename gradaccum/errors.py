"""Errors that the command line shows without a traceback."""

from collections.abc import Iterable
import difflib
from typing import Any


class InputError(ValueError):
  """The config, data or workdir is wrong. The message says how to fix it."""


class DivergedError(FloatingPointError):
  """The loss, the weights or some state is no longer finite."""

  def __init__(self, what: str, update: int) -> None:
    super().__init__(
        f'Training diverged: {what} not finite at update {update}. Try a lower '
        'learning rate (--config.learning_rate).')


def choose(config: Any, key: str, **options: Any) -> Any:
  """Returns the option that `config[key]` names, or says what it may name."""
  if config[key] not in options:
    raise InputError(
        f'{key}={config[key]!r} is not valid. It must be one of '
        f'{", ".join(options)}.{suggest(str(config[key]), options)}')
  return options[config[key]]


def suggest(word: str, choices: Iterable[str]) -> str:
  """Returns ' Did you mean X?' for the closest choice, if any is close."""
  close = difflib.get_close_matches(word.lower(), list(choices), 1, cutoff=0.5)
  return f' Did you mean {close[0]}?' if close else ''
