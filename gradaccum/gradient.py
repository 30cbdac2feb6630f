"""Gradient accumulation as one function. This file can be copied out alone.

A *superbatch* is cut into k *micro-batches*. A *micro-step* takes the gradient
of one, and adds it to a running sum, the *accumulator*. One rule makes the
result the whole batch's: sum the loss, sum the count, divide once.
The method is in `micro_step`, `divide`, `_scan` and `_add`; the rest unpacks.
"""

from collections.abc import Callable, Iterator
import functools
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax


def value_and_grad(
    loss_fn: Callable, k: int | None = None, *, wrt: Any = nnx.Param
) -> Callable:
  """Returns `f(model, superbatch, *args)`, which gives `(loss, aux), grads`.

  `loss_fn(model, batch, *args)` returns the *summed* loss, the count of what it
  sums (examples or tokens; padding counts 0), and any `aux`. The model is a
  pytree of arrays, or an NNX module whose `wrt` variables are trained. Without
  k, the superbatch is a list or iterator of micro-batches of any shapes.
  `loss` and `grads` are the whole batch's means. `aux` comes back stacked.
  `loss_fn` is compiled, so pass it whatever changes in `args`, not by closure.
  """
  def accumulate(model: Any, superbatch: Any, *args: Any) -> Any:
    graphdef, weights, state, frozen = _take_apart(model, args, wrt)
    fixed = graphdef, weights, frozen  # The same in every micro-step.
    loss = count = jnp.zeros((), float)
    total = optax.tree.zeros_like(_widen((weights, loss, count)))
    carry = jax.tree.map(jnp.copy, state), total  # The loop overwrites these.
    if k is None:
      rows = []
      for batch in stream(superbatch):
        carry, row = _add(loss_fn, fixed, carry, batch)
        rows.append(row)
      aux = jax.tree.map(lambda *xs: jnp.stack(xs), *rows)
    else:
      carry, aux = _scan(loss_fn, fixed, carry, split(superbatch, k))
    state, (grads, loss, count) = carry
    grads = optax.tree.cast_like(divide(grads, count), weights)
    nnx.update((model, args), state)
    if not _is_nnx(model):  # Give back the kind of pytree that came in.
      grads = nnx.merge(graphdef, grads, state, frozen)
    return (divide(loss, count), aux), grads[0]  # 0 in (model, args).
  return accumulate


def micro_step(forward: Callable, weights: Any, state: Any, batch: Any) -> Any:
  """Runs forward and backward. Returns state, (grads, loss, count) and aux."""
  def summed_loss(weights: Any) -> Any:
    result, new_state = forward(weights, state, batch)
    if not isinstance(result, tuple) or len(result) != 3 or jnp.ndim(result[1]):
      raise TypeError('loss_fn must return the summed loss, the count (one '
                      'number) and aux: `return losses.sum(), len(losses), {}`')
    return result[0], (*result, new_state)
  grads, (loss, count, aux, new) = jax.grad(summed_loss, has_aux=True)(weights)
  sums = _widen((grads, loss, count))
  # Padding alone may give NaNs, so select: multiplying by 0 would keep them.
  sums = optax.tree.where(count != 0, sums, optax.tree.zeros_like(sums))
  return optax.tree.where(count != 0, new, state), sums, aux


def divide(sums: Any, count: jax.Array) -> Any:
  """Turns sums into means. `x / count` could cost a copy of the weights."""
  scale = jnp.where(count == 0, 0, 1 / jnp.asarray(count, float))
  return jax.tree.map(lambda x: x * scale.astype(x.dtype), sums)


@functools.partial(jax.jit, static_argnums=0, donate_argnames='carry')
def _scan(loss_fn: Callable, fixed: Any, carry: Any, batches: Any) -> Any:
  # The gradient is taken inside the loop, so activations last only one turn.
  return jax.lax.scan(functools.partial(_add, loss_fn, fixed), carry, batches)


@functools.partial(jax.jit, static_argnums=0, donate_argnames='carry')
def _add(loss_fn: Callable, fixed: Any, carry: Any, batch: Any) -> Any:
  graphdef, weights, frozen = fixed
  state, total = carry
  forward = functools.partial(_forward, loss_fn, graphdef, frozen)
  state, sums, aux = micro_step(forward, weights, state, batch)
  return (state, optax.tree.add(total, sums)), aux


def _widen(tree: Any) -> Any:
  """Sums need float32 at least: in bfloat16, 256 + 1 is 256."""
  return jax.tree.map(
      lambda x: jnp.asarray(x, jnp.result_type(x, jnp.float32)), tree)


def split(superbatch: Any, k: int) -> Any:
  """Reshapes each array from `[examples, ...]` to `[k, examples / k, ...]`."""
  shapes = {f'superbatch{jax.tree_util.keystr(path)}': np.shape(x)
            for path, x in jax.tree.leaves_with_path(superbatch)}
  sizes = {shape[0] if shape else 0 for shape in shapes.values()}
  if len(sizes) != 1 or not 0 < k <= min(sizes) or min(sizes) % k:
    raise ValueError(
        f'Cannot split {shapes} into k = {k}. Each needs a row per example, '
        'padded to a multiple of k. Pass anything else as an extra argument.')
  def reshape(x: Any) -> Any:
    shape, layout = (k, len(x) // k, *x.shape[1:]), jax.typeof(x).sharding
    if any(layout.spec):  # On an Explicit mesh, shard each micro-batch.
      layout = layout.update(spec=jax.P(None, *layout.spec))
      return jnp.reshape(x, shape, out_sharding=layout)
    return x.reshape(shape)
  return jax.tree.map(reshape, superbatch)


def stream(superbatch: Any) -> Iterator[Any]:
  """Yields the micro-batches of a list or iterator, which must have some."""
  batch = None
  for batch in superbatch if isinstance(superbatch, list | Iterator) else ():
    yield batch
  if batch is None:
    raise ValueError('Without k, the superbatch must be a list or iterator of '
                     'at least one micro-batch. To split one batch, give k.')


def _take_apart(model: Any, args: tuple, wrt: Any) -> Any:
  """Splits (model, args) into structure, weights, state and what is frozen."""
  if not _is_nnx(model):  # Every array in a plain pytree is a weight.
    model = jax.tree.map(jnp.asarray, model)
    wrt = nnx.Everything() if wrt is nnx.Param else nnx.Nothing()
  chosen = nnx.filterlib.to_predicate(wrt)
  parts = nnx.split(
      (model, args), lambda path, x: path[0] == 0 and chosen(path[1:], x),
      nnx.All(nnx.Variable, nnx.Not(nnx.Param)), ...)  # Such as BatchNorm's.
  if not jax.tree.leaves(parts[1]):
    raise ValueError('Nothing to train: `wrt` matches no NNX variable. Name '
                     'their type; for a plain pytree, leave wrt out.')
  return parts


def _forward(loss_fn: Callable, graphdef: Any, frozen: Any, weights: Any,
             state: Any, batch: Any) -> Any:
  model, args = nnx.merge(graphdef, weights, state, frozen, copy=True)
  result, paths = loss_fn(model, batch, *args), dict(nnx.to_flat_state(state))
  return result, nnx.state((model, args), lambda path, _: path in paths)


def _is_nnx(model: Any) -> bool:
  def is_node(x: Any) -> bool:
    return isinstance(x, nnx.Module | nnx.Variable)
  return any(map(is_node, jax.tree.leaves(model, is_node)))
