"""Whether there is room in memory for a measurement."""

from collections.abc import Iterator
import contextlib
import ctypes
import gc
import pathlib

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
      free = min(free, int(limit) - int(used) + _cached_bytes(stats))
  return free


def _cached_bytes(stats: str) -> int:
  """Cached files count as used, but they give way to a process that asks."""
  sizes = dict(line.split() for line in stats.splitlines())
  return int(sizes.get('active_file', 0)) + int(sizes.get('inactive_file', 0))


def available(limit_mb: float) -> float:
  """Returns the bytes that one device may use: the limit, or all there is."""
  if limit_mb:
    return limit_mb * memory.MIB
  statistics = jax.local_devices()[0].memory_stats() or {}  # A CPU keeps none.
  if device_limit := statistics.get('bytes_limit'):
    return device_limit
  return free_on_host() / jax.local_device_count()


def give_back() -> None:
  """Returns freed arrays to the system. Linux's C library would keep them."""
  gc.collect(0)  # JAX lets go of what NumPy has viewed only then.
  with contextlib.suppress(AttributeError, OSError, TypeError):
    ctypes.CDLL(None).malloc_trim(0)


def require(size: float, limit_mb: float) -> None:
  free = available(limit_mb)
  if size > free:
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
  except Exception as error:
    if not memory.is_out_of_memory(error):
      raise
    cause = str(error).partition('\n')[0][:200].rstrip('.') or 'out of memory'
    notes.append(f'Skipped {what}: {cause}.')
