"""What the benchmarks share: the machine's name, and paired ratios."""

import contextlib
import os
import pathlib
import platform
import re

import jax
import numpy as np
from numpy.typing import ArrayLike

_VECTOR_BITS = {'asimd': 128, 'sse2': 128, 'avx2': 256, 'avx512f': 512}


def machine() -> str:
  name, width = platform.processor() or platform.machine(), 'unknown'
  with contextlib.suppress(OSError):  # Only Linux has this file.
    info = pathlib.Path('/proc/cpuinfo').read_text()
    name = ' '.join(re.findall(r'model name\s*: (.*)', info)[:1]) or name
    for flag, bits in _VECTOR_BITS.items():
      width = f'{bits}-bit' if flag in info.split() else width
  return (
    f'{os.cpu_count()} cores of {name}, with {width} vectors; JAX '
    f'{jax.__version__}'
  )


def ratio(a: ArrayLike, b: ArrayLike) -> str:
  """Returns the median of a / b, pair by pair, and its quartiles."""
  low, median, high = np.percentile(np.divide(a, b), [25, 50, 75])
  return f'{median:.2f} ({low:.2f} to {high:.2f})'
