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


def guard() -> None:
  try:
    version = tuple(map(int, re.findall(r'\d+', metadata.version('jaxlib'))))
  except metadata.PackageNotFoundError:  # The checks need no JAX.
    return
  flags = os.environ.get('XLA_FLAGS', '')
  if version >= (0, 8, 3) or 'xla_cpu_use_xnnpack' in flags:
    return
  os.environ['XLA_FLAGS'] = f'{flags} {_FLAG}'.strip()
  # A private module, but these versions will not change any more.
  bridge = sys.modules.get('jax._src.xla_bridge')
  if (
    bridge
    and bridge.backends_are_initialized()
    and (bridge.default_backend() == 'cpu')
  ):
    warnings.warn(
      'On a CPU, this JAX can compute with outdated weights. Restart, and '
      f'import gradaccum before you use JAX, or set XLA_FLAGS={_FLAG}.',
      RuntimeWarning,
      stacklevel=3,
    )
