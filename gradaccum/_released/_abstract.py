"""Arrays without values: shapes, types and shardings to compile with."""

from collections.abc import Callable
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import optax

from gradaccum._released.accumulation import State
from gradaccum._released.accumulation import Tree
from gradaccum.measure import _sizing
from gradaccum.run._snapshot import arrays as stored


def shape(x: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
  return jax.ShapeDtypeStruct(
      x.shape, x.dtype, sharding=sharding,
      weak_type=getattr(x, 'weak_type', False))


def as_state(
    loss_fn: Callable, tx: optax.GradientTransformation, model: Any, wrt: Any
) -> tuple[Callable, optax.GradientTransformation, State]:
  """Recasts whatever `value_and_grad` takes as what a strategy takes.

  It takes the pair `(model, args)` apart, so the weights lie under the key 0.
  """
  graphdef, variables, arrays = None, model, model
  if _sizing.is_nnx(model):
    graphdef, variables = nnx.split(model)
    arrays = stored(variables)

  def init(variables: Tree) -> State:
    model = nnx.merge(graphdef, variables) if graphdef else variables
    weights = _sizing.trained(model, wrt)
    chosen = nnx.filterlib.to_predicate(wrt if graphdef else ...)
    pair, *parts = nnx.split(
        (model if graphdef else weights, ()),
        lambda path, x: chosen(path[1:], x), ...)
    params, model_state = map(stored, parts)
    return State(pair, params, model_state, tx.init(params[0]), jnp.int32(0))

  def update(grads: Tree, opt_state: Tree, params: Tree) -> Tree:
    change, opt_state = tx.update(grads[0], opt_state, params[0])
    return {0: change}, opt_state

  return (
      lambda pair, batch: loss_fn(pair[0], batch),
      optax.GradientTransformation(lambda params: tx.init(params[0]), update),
      sharded_like(jax.eval_shape(init, variables), arrays))


def sharded_like(tree: Tree, *sources: Tree) -> Tree:
  """Shards each array like the source whose path ends its own.

  So `mu.dense.kernel` follows `dense.kernel`. The others are replicated.
  """
  known = {
      _names(path): x for source in sources
      for path, x in jax.tree.leaves_with_path(source)
      if isinstance(getattr(x, 'sharding', None), jax.NamedSharding)}
  mesh = next((x.sharding.mesh for x in known.values()), None)

  def place(path: tuple, x: Any) -> jax.ShapeDtypeStruct:
    names = _names(path)
    for start in range(len(names) + 1):
      source = known.get(names[start:])
      # Only the first axis may differ, as in a slice of the superbatch.
      if source is not None and (source.ndim, source.shape[1:]) == (
          x.ndim, x.shape[1:]):
        return shape(x, source.sharding)
    return shape(x, jax.NamedSharding(mesh, jax.P()) if mesh else None)

  return jax.tree.map_with_path(place, tree)


def _names(path: tuple) -> tuple[str, ...]:
  return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
