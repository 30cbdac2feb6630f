"""What a loop needs on several devices: a mesh, `shard_map` or `pmap`.

Inside `shard_map`, an array's type says along which axes of the mesh it
*varies*, which is to say that the devices may hold different values.
"""

from collections.abc import Hashable

import jax
from jax import lax
import jax.numpy as jnp

from gradaccum.core.flat import ArrayType

Axes = frozenset[Hashable]  # Names of a mesh's axes.


def shard_like(micro_batches: jax.Array, superbatch: jax.Array) -> jax.Array:
  """On an Auto mesh, shards each micro-batch as the superbatch was sharded.

  Args:
    micro_batches: `[k, examples / k, ...]`.
    superbatch: `[examples, ...]`.
  """
  mesh = jax.typeof(superbatch).sharding.mesh
  if not any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
    return micro_batches

  # Left alone, XLA shards the axis of length k, and then gathers all of it.
  other_axes = [jax.P.UNCONSTRAINED] * superbatch.ndim
  k_unsharded = jax.NamedSharding(mesh, jax.P(None, *other_axes))
  micro_batches = lax.with_sharding_constraint(micro_batches, k_unsharded)

  # A strided split groups the wrong examples, but has the right sharding. It is
  # never selected, yet XLA gives both operands of a select the same sharding.
  k = len(micro_batches)
  strided = superbatch.reshape(-1, k, *superbatch.shape[1:]).swapaxes(0, 1)
  return jnp.where(lax.optimization_barrier(True), micro_batches, strided)


def varying_in_type(array_type: ArrayType) -> Axes:
  if hasattr(array_type, 'manual_axis_type'):
    return array_type.manual_axis_type.varying
  return array_type.vma  # In older JAX.


def varying(array: jax.typing.ArrayLike) -> Axes:
  """Returns the axes along which an array may differ between devices."""
  return varying_in_type(jax.typeof(array))


def vary(array: jax.Array, axes: Axes) -> jax.Array:
  """Lets an array differ between the devices along `axes`."""
  missing = tuple(axes - varying(array))
  if not missing:
    return array
  if hasattr(lax, 'pcast'):
    return lax.pcast(array, missing, to='varying')
  return lax.pvary(array, missing)  # type: ignore[attr-defined]  # Older JAX.


def average(array: jax.Array, like: jax.Array) -> jax.Array:
  """Averages a float array over the devices that hold the same `like`."""
  axes = tuple(varying(array) - varying(like))
  is_float = jnp.issubdtype(array.dtype, jnp.inexact)
  if axes and is_float:
    return lax.pmean(array, axes)
  return array
