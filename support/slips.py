"""Explains slips on the command line, each with its cure."""

from collections.abc import Iterator
import contextlib
import difflib

from absl import flags
from ml_collections import ConfigDict

from support import InputError

_OUR_FLAGS = [
  'workdir',
  'mode',
  'config',
  'coordinator_address',
  'num_processes',
  'process_id',
]


def check_flag_names(arguments: list[str], config: ConfigDict) -> None:
  """Refuses any of these flags that doesn't override a key of the config."""
  for argument in arguments:
    flag, equals, value = argument.partition('=')
    name = flag.lstrip('-')
    is_flag = flag.startswith('-') and name[:1].isalpha()  # Unlike -1.
    if not is_flag or _overrides_a_key(name, config):
      continue

    meant = _most_similar_flag(name, config)
    if meant is None:
      raise InputError(
        f'There is no flag {flag}. --help lists the flags and the keys.'
      )
    raise InputError(
      f'There is no flag {flag}. Did you mean --{meant}{equals}{value}?'
    )


def _overrides_a_key(name: str, config: ConfigDict) -> bool:
  """Accepts `config.KEY`, `config.KEY.PART`, `config.KEY[0]` and `noconfig`."""
  prefix, _, path = name.partition('.')
  key = path.partition('.')[0].partition('[')[0]
  return prefix in ('config', 'noconfig') and key in config


def _most_similar_flag(name: str, config: ConfigDict) -> str | None:
  # Compare without `config.`, which people both forget and add.
  flag_by_word = {key: f'config.{key}' for key in config}
  flag_by_word |= {flag: flag for flag in _OUR_FLAGS}
  word = name.removeprefix('config.')
  similar = difflib.get_close_matches(word, flag_by_word, n=1)
  return flag_by_word[similar[0]] if similar else None


@contextlib.contextmanager
def explain_overrides(config: ConfigDict) -> Iterator[None]:
  """Rewords what absl and ml-collections say of a bad --config.KEY=VALUE."""
  try:
    yield
  except flags.IllegalFlagValueError as error:
    raise InputError(_explain_value(str(error), config)) from error
  except (
    flags.Error,
    AttributeError,  # These three are for a part that a key doesn't have.
    LookupError,
    TypeError,
  ) as error:
    raise InputError(f'Cannot override the config: {error}') from error


def _explain_value(complaint: str, config: ConfigDict) -> str:
  wanted_by_type = {
    bool: 'True or False',
    int: 'a whole number',
    float: 'a number',
  }
  for key, present_value in config.items():
    wanted = wanted_by_type.get(type(present_value))
    if wanted and f'--config.{key}=' in complaint:
      return (
        f'--config.{key} takes {wanted}, as in --config.{key}={present_value}.'
      )
  return complaint
