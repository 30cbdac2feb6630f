"""Data parallelism over devices and hosts, with JAX's own sharding.

Every device holds the whole state and superbatch, and computes a share of each
micro-batch. With one device, nothing here changes anything.
"""

from collections.abc import Callable, Iterator
import contextlib
import functools
import inspect

import jax
from jax.experimental import multihost_utils
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
import numpy as np
import optax

from gradaccum import accumulation
from gradaccum.accumulation import LossFn
from gradaccum.accumulation import Tree
from gradaccum.errors import InputError

_AXIS = 'devices'


def spread(strategy: accumulation.Strategy) -> accumulation.Strategy:
  """Returns the same strategy, run on all devices."""
  if jax.device_count() == 1:
    return strategy

  @functools.wraps(strategy)
  def build(
      loss_fn: LossFn, tx: optax.GradientTransformation, k: int,
      observe: accumulation.Observe = None,
      jit: Callable = accumulation.donating_jit,
  ) -> accumulation.Update:
    # Left to itself, XLA all-reduces each micro-step's gradient.
    automatic = strategy(shared(loss_fn), tx, k, observe, jit)
    if observe or 'axis_name' not in inspect.signature(strategy).parameters:
      return automatic

    # Under `shard_map`, devices only talk where we say: once, after the loop.
    # `check_vma=False` keeps `jax.grad` from adding a `psum` of its own.
    def local_jit(update: Callable) -> Callable:
      return jit(jax.shard_map(
          update, mesh=_mesh(), in_specs=P(), out_specs=P(), check_vma=False))

    def local_loss(model: Tree, batch: Tree) -> Tree:
      return loss_fn(model, jax.tree.map(_own_rows, batch))

    local = strategy(local_loss, tx, k, jit=local_jit, axis_name=_AXIS)

    def update(state: accumulation.State, superbatch: Tree) -> Tree:
      # State such as BatchNorm's must see whole micro-batches.
      stateful = jax.tree.leaves(state.model_state)
      return (automatic if stateful else local)(state, superbatch)

    return update

  return build


@functools.cache  # The same function again is traced once.
def shared(loss_fn: LossFn) -> LossFn:
  """Returns a loss that deals the rows of its batch out to the devices."""

  def shared_loss(model: Tree, batch: Tree) -> Tree:
    if jax.device_count() > 1:
      batch = jax.lax.with_sharding_constraint(
          batch, NamedSharding(_mesh(), P(_AXIS)))
    return loss_fn(model, batch)

  return shared_loss


def replicate(tree: Tree) -> Tree:
  """Puts the first host's values on every device."""
  if jax.device_count() == 1:  # One program, or each shape would compile one.
    return jax.jit(lambda tree: jax.tree.map(jnp.array, tree))(tree)
  if jax.process_count() > 1:
    tree = multihost_utils.broadcast_one_to_all(jax.device_get(tree))
  return jax.device_put(tree, NamedSharding(_mesh(), P()))


def replicate_shapes(tree: Tree) -> Tree:
  """Returns the abstract arrays that `replicate` would give."""
  sharding = NamedSharding(_mesh(), P()) if jax.device_count() > 1 else None
  return jax.tree.map(
      lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def connect(address: str | None, count: int | None, index: int | None) -> None:
  """Joins the other hosts if the flags ask. Never looks for a cluster."""
  if address is None and count is None and index is None:
    return
  host, _, port = (address or '').rpartition(':')
  if not (host and port.isdigit() and index in range(count or 0)):
    raise InputError(
        'Several hosts need all of --coordinator_address=HOST:PORT, '
        '--num_processes=N and --process_id, from 0 to N - 1.')
  jax.config.update('jax_enable_preemption_service', False)  # SIGTERM is ours.
  loopback = host.startswith(('127.', 'localhost', '[::1]'))
  jax.distributed.initialize(
      address, count, index, cluster_detection_method='deactivate',
      coordinator_bind_address=address if loopback else None)


def is_first_host() -> bool:
  """Whether this is the process that prints and writes."""
  return jax.process_index() == 0


def any_host(flag: bool) -> bool:
  """Whether the flag is set on any host. All of them must ask."""
  if jax.process_count() == 1:
    return flag
  return bool(multihost_utils.process_allgather(np.array(flag)).any())


@contextlib.contextmanager
def together() -> Iterator[None]:
  """If one host refuses its input, all do: none is left waiting for it."""
  try:
    yield
  except InputError:
    any_host(True)
    raise
  if any_host(False):
    raise InputError('Another host refused its input; see the message there.')


def _mesh() -> jax.sharding.Mesh:
  return jax.sharding.Mesh(np.array(jax.devices()), (_AXIS,))


def _own_rows(x: jax.Array) -> jax.Array:
  shares = x.reshape(jax.device_count(), -1, *x.shape[1:])
  return shares[jax.lax.axis_index(_AXIS)]
