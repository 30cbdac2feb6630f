"""A stock model and optimizer, seen as the arrays that a checkpoint holds."""

from typing import Any, NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp

from gradaccum import parallel
from gradaccum.gradient import is_key
from gradaccum.measure.memory import Tree


class Snapshot(NamedTuple):
  """The same under every strategy. Its fields name a checkpoint's arrays."""

  params: Tree
  model_state: Tree
  opt_state: Tree
  updates: Any


def take(
    model: nnx.Module, optimizer: nnx.Optimizer | None, updates: int
) -> Snapshot:
  """Returns a view of the arrays, which lasts until the next update."""
  weights, state = nnx.state(model, nnx.Param, ...)
  opt_state = optimizer and jax.tree.leaves(inner_state(optimizer))
  return Snapshot(
      _arrays(weights), _arrays(state), opt_state, jnp.int32(updates))


def put_back(
    snapshot: Snapshot, model: nnx.Module, optimizer: nnx.Optimizer | None,
    k: int = 1,
) -> None:
  """Gives the model and the optimizer the snapshot's arrays."""
  _, *variables = nnx.split(model, nnx.Param, ...)
  nnx.update(model, *_like(variables, [snapshot.params, snapshot.model_state]))
  if optimizer is None:
    return

  state = _like(inner_state(optimizer), snapshot.opt_state)
  steps = snapshot.updates
  if accumulates(optimizer):
    held = optimizer.opt_state
    updates = _like(held.gradient_step, snapshot.updates)
    state = held._replace(inner_opt_state=state, gradient_step=updates)
    steps = k * steps  # It counts micro-steps.
  optimizer.opt_state = state
  optimizer.step = _like(optimizer.step, steps.astype('uint32'))


def accumulates(optimizer: nnx.Optimizer) -> bool:
  """Whether it is a MultiSteps, be it Optax's or ours."""
  return hasattr(optimizer.opt_state, 'acc_grads')


def inner_state(optimizer: nnx.Optimizer) -> Tree:
  """Returns the optimizer's state, less what MultiSteps adds to it."""
  return getattr(optimizer.opt_state, 'inner_opt_state', optimizer.opt_state)


def replicate(tree: Tree) -> Tree:
  """Like `parallel.replicate`, but takes random keys too."""
  return wrap_keys(parallel.replicate(unwrap_keys(tree)), tree)


def _arrays(variables: Any) -> Tree:
  """Returns the values as stored, without a variable's `get_value` hook."""

  def stored(x: Any) -> Any:
    return jax.tree.leaves(x, lambda child: child is not x)[0]

  return nnx.to_pure_dict(variables, stored)


def unwrap_keys(tree: Tree) -> Tree:
  """Turns random keys into plain numbers, for whatever can't take keys."""
  return jax.tree.map(
      lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def wrap_keys(tree: Tree, like: Tree) -> Tree:
  def wrap_one(x: Any, key: Any) -> Any:
    if not is_key(key):
      return x
    impl = jax.random.key_impl(jnp.zeros((), key.dtype))
    return jax.random.wrap_key_data(x, impl=impl)

  return jax.tree.map(wrap_one, tree, like)


def _like(tree: Tree, values: Tree) -> Tree:
  return jax.tree.unflatten(jax.tree.structure(tree), jax.tree.leaves(values))
