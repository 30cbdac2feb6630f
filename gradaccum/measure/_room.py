"""Whether something fits in memory, and doing without it if it doesn't."""

from collections.abc import Iterator
import contextlib

import jax
import psutil

from gradaccum.measure import memory


def free_on_host() -> int:
  """Returns the bytes that this process may still allocate."""
  free = psutil.virtual_memory().available
  if hasattr(psutil, 'RLIMIT_AS'):  # `ulimit -v`, where the system has it.
    process = psutil.Process()
    cap = process.rlimit(psutil.RLIMIT_AS)[0]
    if cap != psutil.RLIM_INFINITY:
      free = min(free, cap - process.memory_info().vms)
  return free


def on_device(limit_mb: float) -> float:
  """Returns the bytes that one device may use: the limit, or all there is."""
  return (limit_mb * memory.MIB or memory.device_stat('bytes_limit')
          or free_on_host() / jax.local_device_count())


def require(size: float, limit_mb: float) -> None:
  room = on_device(limit_mb)
  if size > room:
    bound = 'memory_limit_mb is' if limit_mb else 'there is room for'
    raise MemoryError(
        f'it needs {size / memory.MIB:,.1f} MiB or more, and {bound} '
        f'{room / memory.MIB:,.1f}')


@contextlib.contextmanager
def optional(what: str, notes: list[str]) -> Iterator[None]:
  """Skips the rest of the block if it fails, and notes why.

  Any failure counts: a compiler that runs out of memory need not say so.
  """
  try:
    yield
  except Exception as error:
    cause = str(error).partition('\n')[0][:200].rstrip('.') or repr(error)
    notes.append(f'Skipped {what}: {cause}.')
