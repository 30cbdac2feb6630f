"""Whether there is room in memory for a measurement."""

from collections.abc import Iterator
import contextlib
import ctypes
import gc
import pathlib
import re

import jax
import psutil

from gradaccum.measure import memory

_CGROUP = pathlib.Path('/sys/fs/cgroup')
_CGROUP_FILES = (  # A container's limit and its use, in versions 2 and 1.
  ('memory.max', 'memory.current', 'memory.stat'),
  (
    'memory/memory.limit_in_bytes',
    'memory/memory.usage_in_bytes',
    'memory/memory.stat',
  ),
)


def free_on_host() -> int:
  """Returns the bytes that this process may still allocate."""
  free = psutil.virtual_memory().available
  for names in _CGROUP_FILES:  # psutil sees only the host, not the container.
    with contextlib.suppress(OSError, ValueError):  # No such file, or no limit.
      limit, used, stats = ((_CGROUP / name).read_text() for name in names)
      cache = re.findall(r'^(?:in)?active_file (\d+)', stats, re.M)
      free = min(free, int(limit) - int(used) + sum(map(int, cache)))
  return free


def available(limit_mb: float) -> float:
  """Returns the bytes that one device may use: the limit, or all there is."""
  device = jax.local_devices()[0].memory_stats() or {}  # A CPU keeps none.
  return (
    limit_mb * memory.MIB
    or device.get('bytes_limit')
    or free_on_host() / jax.local_device_count()
  )


def give_back() -> None:
  """Returns freed arrays to the system. Linux's C library would keep them."""
  gc.collect(0)  # JAX lets go of what NumPy has viewed only then.
  with contextlib.suppress(AttributeError, OSError, TypeError):
    ctypes.CDLL(None).malloc_trim(0)


def require(size: float, limit_mb: float) -> None:
  if size > (free := available(limit_mb)):
    bound = 'memory_limit_mb is' if limit_mb else 'there is room for'
    raise MemoryError(
      f'it needs {size / memory.MIB:,.1f} MiB or more, and '
      f'{bound} {free / memory.MIB:,.1f}'
    )


@contextlib.contextmanager
def if_it_fits(what: str, notes: list[str]) -> Iterator[None]:
  """Skips the rest of the block for lack of memory, and notes that."""
  try:
    yield
  except (MemoryError, RuntimeError, ValueError) as error:  # JAX raises both.
    if not (isinstance(error, MemoryError) or memory.is_out_of_memory(error)):
      raise
    cause = str(error).partition('\n')[0][:200].rstrip('.') or 'out of memory'
    notes.append(f'Skipped {what}: {cause}.')
