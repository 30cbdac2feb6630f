"""What a loop needs on several devices: a mesh, `shard_map` or `pmap`."""

from typing import Any

import jax
from jax import lax
import jax.numpy as jnp


def spread(slices: Any, whole: Any) -> Any:
  """On an Auto mesh, shards each micro-batch as the superbatch was sharded."""
  mesh = jax.typeof(whole).sharding.mesh
  if not any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
    return slices

  # Left alone, XLA shards the axis of length k, and then gathers all of it.
  free = [jax.P.UNCONSTRAINED] * whole.ndim
  slices = lax.with_sharding_constraint(
    slices, jax.NamedSharding(mesh, jax.P(None, *free))
  )

  # A strided split groups the wrong examples, but has the right sharding. It is
  # never selected, yet XLA gives both operands of a select the same sharding.
  strided = whole.reshape(-1, len(slices), *whole.shape[1:]).swapaxes(0, 1)
  return jnp.where(lax.optimization_barrier(True), slices, strided)


def axes_of(aval: Any) -> frozenset:
  """Returns the axes of a `shard_map` along which a type's values differ."""
  if hasattr(aval, 'manual_axis_type'):
    return aval.manual_axis_type.varying
  return aval.vma  # In older JAX.


def varying(x: Any) -> frozenset:
  return axes_of(jax.typeof(x))


def vary(x: Any, axes: frozenset) -> Any:
  """Lets `x` differ between the devices along `axes`."""
  if not (missing := tuple(axes - varying(x))):
    return x
  if hasattr(lax, 'pcast'):
    return lax.pcast(x, missing, to='varying')
  return lax.pvary(x, missing)  # type: ignore[attr-defined]  # In older JAX.


def average(new: Any, old: Any) -> Any:
  """Averages `new` over the devices that share `old`, such as a statistic."""
  axes = tuple(varying(new) - varying(old))
  is_float = jnp.issubdtype(new.dtype, jnp.inexact)
  return lax.pmean(new, axes) if axes and is_float else new
