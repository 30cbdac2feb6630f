"""`parallel.spread`, for the strategies of `gradaccum.accumulation`."""

from collections.abc import Callable
import functools
import inspect

import jax
from jax.sharding import PartitionSpec as P
import numpy as np
import optax

from gradaccum._released import accumulation
from gradaccum._released.accumulation import LossFn
from gradaccum._released.accumulation import Tree
from gradaccum.parallel import shared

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
      mesh = jax.sharding.Mesh(np.array(jax.devices()), (_AXIS,))
      return jit(jax.shard_map(
          update, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False))

    def local_loss(model: Tree, batch: Tree) -> Tree:
      return loss_fn(model, jax.tree.map(_own_rows, batch))

    local = strategy(local_loss, tx, k, jit=local_jit, axis_name=_AXIS)

    def update(state: accumulation.State, superbatch: Tree) -> Tree:
      # State such as BatchNorm's must see whole micro-batches.
      stateful = jax.tree.leaves(state.model_state)
      return (automatic if stateful else local)(state, superbatch)

    return update

  return build


def _own_rows(x: jax.Array) -> jax.Array:
  shares = x.reshape(jax.device_count(), -1, *x.shape[1:])
  return shares[jax.lax.axis_index(_AXIS)]
