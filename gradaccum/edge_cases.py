"""What train.py's steps do about padding, NaNs and models that write weights.

None of it changes an ordinary model's update on an ordinary batch.
"""

from collections.abc import Callable
import functools
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import optax

from gradaccum import parallel


def guard_micro_step(micro_step: Callable) -> Callable:
  """Keeps padding's NaNs out of the sums, and casts the gradient to float32.

  A micro-batch of padding alone may compute 0 / 0, in BatchNorm for instance.
  """

  @functools.wraps(micro_step)
  def guarded(model: nnx.Module, batch: Any) -> tuple:
    weights, state = shallow_copy(nnx.state(model, nnx.Param, ...))
    grads, scores = micro_step(model, batch)
    # A count of 0 may still come with a real loss, as in object detection.
    has_loss = jnp.isfinite(scores.loss) & (scores.loss != 0)
    real = has_loss | (scores.count != 0)

    def unless_nan(x: Any, fallback: Any) -> Any:
      return jnp.where(real | jnp.isfinite(x), x, fallback)

    new_weights, new_state = nnx.state(model, nnx.Param, ...)
    nnx.update(model, where_written(unless_nan, new_weights, weights),
               optax.tree.where(real, new_state, state))
    sums = optax.tree.cast(grads, float), scores
    return jax.tree.map(unless_nan, sums, optax.tree.zeros_like(sums))

  return guarded


def guard_multisteps(turn: Callable) -> Callable:
  """Freezes the weights on calls 1 to k - 1. Resets the accumulator on call k.

  `optax.MultiSteps` does both by multiplying by 0, which keeps a NaN for good.
  """

  @functools.wraps(turn)
  def guarded(model: nnx.Module, optimizer: nnx.Optimizer, *args: Any,
              **kwargs: Any) -> Any:
    before = shallow_copy(nnx.state(model, nnx.Param))
    result = turn(model, optimizer, *args, **kwargs)

    applied = optimizer.opt_state.mini_step[...] == 0  # It wraps around at k.
    after, sums = nnx.state(model, nnx.Param), optimizer.opt_state.acc_grads
    nnx.update(model, optax.tree.where(applied, after, before))
    zeros = optax.tree.zeros_like(sums)
    nnx.update(sums, optax.tree.where(applied, zeros, sums))
    return result

  return guarded


def keep_written_weights(
    loss_fn: Callable, model: nnx.Module, batches: Any) -> None:
  """Keeps, once, what a forward pass writes to the weights, as WeightNorm does.

  The scan drops such writes, so that every micro-step starts from the same
  weights. XLA deletes whatever part of this forward pass writes none.
  """
  copy = nnx.merge(*nnx.split(model), copy=True)
  loss_fn(copy, jax.tree.map(lambda x: x[0], batches))
  nnx.update(model, where_written(
      lambda new, _: parallel.mean_over_devices(new),
      nnx.state(copy, nnx.Param), nnx.state(model, nnx.Param)))


def shallow_copy(state: Any) -> Any:
  """Returns new variables that hold the same arrays."""
  return jax.tree.map(lambda x: x, state)


def where_written(f: Callable, new: Any, old: Any) -> Any:
  """Applies `f(new, old)` to the arrays that the forward pass replaced."""
  return jax.tree.map(lambda x, y: x if x is y else f(x, y), new, old)
