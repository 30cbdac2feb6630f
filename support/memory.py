"""How much memory there is, and whether it has run out.

The gradaccum toolkit has a copy of this, so that the example stands alone.
"""

from collections.abc import Iterator
import contextlib
from pathlib import Path

import jax
import psutil

from support import console

MIB = 2**20

_CGROUP = Path('/sys/fs/cgroup')
# A container's limit, its use, and the details of that use.
_CGROUP_FILES = [
  ('memory.max', 'memory.current', 'memory.stat'),  # Version 2.
  (
    'memory/memory.limit_in_bytes',
    'memory/memory.usage_in_bytes',
    'memory/memory.stat',
  ),
]
# A GPU's compiler gives the last two for lack of memory, or for a bad driver.
_SIGNS_OF_NO_MEMORY = [
  'RESOURCE_EXHAUSTED',
  'Out of memory',
  'No valid config found',
  'Autotuning failed',
]


def free_on_host() -> int:
  """Returns the bytes that this process may still allocate."""
  free = psutil.virtual_memory().available  # It knows nothing of containers.
  for names in _CGROUP_FILES:
    with contextlib.suppress(OSError, ValueError):  # No such file, or no limit.
      limit, used, details = ((_CGROUP / name).read_text() for name in names)
      free = min(free, int(limit) - int(used) + _cached_bytes(details))
  return free


def _cached_bytes(details: str) -> int:
  """Cached files count as used, but they give way to a process that asks."""
  sizes = dict(line.split() for line in details.splitlines())
  return int(sizes.get('active_file', 0)) + int(sizes.get('inactive_file', 0))


def device_statistics() -> dict[str, int]:
  """Returns an accelerator's own figures. A CPU keeps none."""
  return jax.local_devices()[0].memory_stats() or {}


def allowed_bytes(limit_mb: float) -> float:
  """Returns what one device may use: the limit if set, or all that there is."""
  if limit_mb:
    return limit_mb * MIB
  if device_limit := device_statistics().get('bytes_limit'):
    return device_limit
  return free_on_host() / jax.local_device_count()


def is_out_of_memory(error: Exception) -> bool:
  """Whether memory may have run out. Callers must show the error's own text."""
  if isinstance(error, MemoryError):
    return True
  return any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY)


@contextlib.contextmanager
def skip_if_it_runs_out(what: str) -> Iterator[None]:
  """Skips the rest of the block for lack of memory, and for nothing else."""
  try:
    yield
  except Exception as error:
    if not is_out_of_memory(error):
      raise
    reason = str(error).partition('\n')[0] or 'out of memory'
    console.say(f'Skipped {what}: {reason}')
