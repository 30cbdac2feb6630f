"""Data parallelism over devices and hosts, with JAX's own sharding.

Every device holds the whole state and superbatch, and computes a share of each
micro-batch. With one device, nothing here changes anything.
"""

from collections.abc import Callable, Iterator
import contextlib
import functools
from typing import Any

from flax import nnx
import jax
from jax.experimental import multihost_utils
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
import numpy as np

from gradaccum.errors import InputError

Tree = Any
_AXIS = 'devices'


@functools.cache  # The same function again is traced once.
def shared(loss_fn: Callable) -> Callable:
  """Returns a loss that shards the examples of its batch over the devices."""

  def shard(x: Any) -> Any:
    if not isinstance(x, jax.core.Tracer) or len(x) % jax.device_count():
      return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(_mesh(), P(_AXIS)))

  @functools.wraps(loss_fn)
  def shared_loss(model: Tree, batch: Tree) -> Tree:
    # Under a mesh, such as `per_device`'s, the batch is sharded already.
    if jax.device_count() > 1 and jax.sharding.get_abstract_mesh().empty:
      batch = jax.tree.map(shard, batch)
    return loss_fn(model, batch)

  return shared_loss


def per_device(update: Callable) -> Callable:
  """Runs an update on each device alone, which must call `sum_over_devices`.

  Left to itself, XLA would add up the devices' gradients in every micro-step.
  """

  @functools.wraps(update)
  def spread_out(
      model: nnx.Module, optimizer: nnx.Optimizer, superbatch: Tree, k: int,
      observe: Callable,
  ) -> Tree:
    # State such as BatchNorm's must see whole micro-batches.
    if jax.device_count() == 1 or nnx.state(model, nnx.Not(nnx.Param)):
      return update(model, optimizer, superbatch, k, observe)
    graphdef, state = nnx.split((model, optimizer))

    def own_share(x: jax.Array) -> jax.Array:
      shares = x.reshape(k, jax.device_count(), -1, *x.shape[1:])
      return shares[:, jax.lax.axis_index(_AXIS)].reshape(-1, *x.shape[1:])

    def local(state: Tree, superbatch: Tree) -> Tree:
      pair = nnx.merge(graphdef, state, copy=True)
      result = update(*pair, jax.tree.map(own_share, superbatch), k, observe)
      return result, nnx.state(pair)

    # `check_vma=False` keeps `jax.grad` from adding a sum of its own.
    result, state = jax.shard_map(
        local, mesh=_mesh(), in_specs=P(), out_specs=P(), check_vma=False,
    )(state, superbatch)
    nnx.update((model, optimizer), state)
    return result

  return spread_out


def sum_over_devices(tree: Tree) -> Tree:
  """Under `per_device`, adds up the devices' sums. Elsewhere XLA does it."""
  if _AXIS in jax.sharding.get_abstract_mesh().manual_axes:
    return jax.lax.psum(tree, _AXIS)
  return tree


def mean_over_devices(tree: Tree) -> Tree:
  """Under `per_device`, averages what the devices computed."""
  if _AXIS in jax.sharding.get_abstract_mesh().manual_axes:
    return jax.lax.pmean(tree, _AXIS)
  return tree


def replicate(tree: Tree) -> Tree:
  """Puts the first host's values on every device."""
  if jax.device_count() == 1:  # Under one `jit`, so that it compiles once.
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
