"""Makes compiling take less of a reader's time: in haste, and side by side."""

from collections.abc import Callable
from concurrent import futures
import contextlib
import functools
import os
from typing import Any

import jax

# For a program that is only sized: its buffers are laid out the same.
UNOPTIMISED: dict[str, Any] = {'xla_backend_optimization_level': 0}

# One compilation keeps two cores busy. More would only delay the first.
_POOL = futures.ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2))


def start(lowered: jax.stages.Lowered, **options: Any) -> futures.Future:
  """Compiles in the background. Without options, `jit` reuses the result."""
  job = _POOL.submit(lowered.compile, options or None)
  if jax.process_count() > 1:  # Hosts must compile in the same order.
    futures.wait([job])
  return job


@functools.cache
def haste(level: int = 0) -> dict[str, Any]:
  """Returns options under which a CPU compiles soon, and runs less quickly."""
  if jax.default_backend() != 'cpu':
    return {}
  quicker: dict[str, Any] = {
      'xla_backend_optimization_level': level,
      'xla_cpu_use_fusion_emitters': False}
  with contextlib.suppress(jax.errors.JaxRuntimeError):  # JAX 0.12 lacks that.
    jax.jit(lambda: ()).lower().compile(quicker)
    return quicker
  return UNOPTIMISED


@functools.cache
def hasty(function: Callable, **arguments: Any) -> Any:
  """Returns `jax.jit(function)`, to be compiled in haste."""
  # At level 0, one replay would lose more time than its compiling saved.
  return jax.jit(function, compiler_options=haste(level=1), **arguments)
