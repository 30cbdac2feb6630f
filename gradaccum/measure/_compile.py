"""Compiles in the background, so that programs compile side by side."""

from concurrent import futures
import os
from typing import Any

import jax

# For a program that runs once or never. Its buffers are laid out the same.
HURRIED: dict[str, Any] = {'xla_backend_optimization_level': 0}

_POOL = futures.ThreadPoolExecutor(max(2, os.cpu_count() or 0))


def start(lowered: jax.stages.Lowered, **options: Any) -> futures.Future:
  """Returns the future compiled program. Without options, `jit` reuses it."""
  job = _POOL.submit(lowered.compile, options or None)
  if jax.process_count() > 1:  # Hosts must compile in the same order.
    futures.wait([job])
  return job
