"""Keeps several hosts in step. With one host, none of this does anything."""

from collections.abc import Iterator
import contextlib

import jax
from jax.experimental import multihost_utils

from support import InputError
from support.types import PyTree

_LOOPBACK = '127.', 'localhost', '[::1]'


def join(address: str, num_processes: int, process_id: int) -> None:
  """Connects to the other hosts, if the flags ask for any."""
  if not address and num_processes == 1 and process_id == 0:
    return

  host, _, port = address.rpartition(':')
  if not (host and port.isdecimal() and 0 <= process_id < num_processes):
    raise InputError(
      'Several hosts need all of --coordinator_address=HOST:PORT, '
      '--num_processes=N and --process_id, from 0 to N - 1.'
    )

  # We handle SIGTERM ourselves. Older versions of JAX lack this option.
  if jax.__version_info__ >= (0, 8, 2):
    jax.config.update('jax_enable_preemption_service', False)

  jax.distributed.initialize(
    address,
    num_processes,
    process_id,
    cluster_detection_method='deactivate',
    # A trial on one machine must not listen to the network.
    coordinator_bind_address=address if host.startswith(_LOOPBACK) else None,
  )


def is_first() -> bool:
  return jax.process_index() == 0


def from_first(tree: PyTree) -> PyTree:
  """Returns the first host's arrays. The others pass any of the same shapes."""
  return multihost_utils.broadcast_one_to_all(tree)


def is_true_on_any(condition: bool) -> bool:
  return bool(multihost_utils.process_allgather(condition).any())


@contextlib.contextmanager
def fail_together() -> Iterator[None]:
  """If the block fails on one host, the others fail too, instead of waiting."""
  has_failed = True
  try:
    yield
    has_failed = False
  finally:
    any_has_failed = is_true_on_any(has_failed)

  if any_has_failed:
    raise InputError('Another host could not start the run. See its output.')
