"""Guards against a bug in the JAX that Colab has. It needs no JAX itself.

On a CPU, its XNNPACK matrix product remembers a matrix by its address. Weights
that are overwritten in place, or land where others were, keep their old values.
tests/toolkit/old_jax_test.py shows it.
"""

from importlib import metadata
import os
import re
import sys
import warnings

_FLAG = '--xla_cpu_use_xnnpack=false'
_FIXED_IN = 0, 8, 3  # The version of jaxlib.


def guard() -> None:
  """Turns XNNPACK off, if this JAX has the bug and the user has not chosen."""
  flags = os.environ.get('XLA_FLAGS', '')
  if not _has_the_bug() or 'xla_cpu_use_xnnpack' in flags:
    return

  os.environ['XLA_FLAGS'] = f'{flags} {_FLAG}'.strip()
  if _is_running_on_a_cpu():  # Then XLA has read its flags already.
    warnings.warn(
      'On a CPU, this JAX can compute with outdated weights. Restart, and '
      f'import gradaccum before you use JAX, or set XLA_FLAGS={_FLAG}.',
      RuntimeWarning,
      stacklevel=3,
    )


def _has_the_bug() -> bool:
  try:
    version = metadata.version('jaxlib')
  except metadata.PackageNotFoundError:  # The checks need no JAX.
    return False
  numbers = tuple(int(number) for number in re.findall(r'\d+', version))
  return numbers < _FIXED_IN


def _is_running_on_a_cpu() -> bool:
  # A private module, but the versions with the bug will not change any more.
  bridge = sys.modules.get('jax._src.xla_bridge')
  if bridge is None or not bridge.backends_are_initialized():
    return False
  return bridge.default_backend() == 'cpu'
