"""The training state that all strategies share, and a micro-step on it."""

from collections.abc import Callable
import functools
from typing import Any, NamedTuple, TypeAlias

from flax import nnx
from flax import traverse_util
import jax
import jax.numpy as jnp
import optax

from gradaccum import gradient
from gradaccum.run._snapshot import arrays

Tree = Any  # Arrays in dicts, lists, tuples, ...
Optimizer: TypeAlias = optax.GradientTransformation
LossFn = Callable[[Any, Tree], tuple[Any, Any, Tree]]


class State(NamedTuple):
  """What lasts from one update to the next, under any strategy."""

  graphdef: nnx.GraphDef  # The model's structure.
  params: Tree  # The weights that are trained.
  model_state: Tree  # BatchNorm's averages, dropout's key, ...
  opt_state: Tree
  updates: jax.Array


class Sums(NamedTuple):
  """Sums over some examples. Those of two batches simply add."""

  grads: Tree  # Summed over micro-steps, this is the accumulator.
  loss: jax.Array
  count: jax.Array  # type: ignore[assignment]
  metrics: Tree


def init(model: nnx.Module, tx: Optimizer) -> State:
  """Returns the first state. It is a copy, so donation spares `model`."""
  graphdef, *variables = nnx.split(model, nnx.Param, ...)
  params, model_state = map(arrays, variables)
  if not params:
    raise ValueError(
        'Nothing to train: the model has no nnx.Param. For Linen or another '
        'pytree of arrays, use gradaccum.value_and_grad.')
  # Not under `jit`, which would forget how the weights are sharded.
  state = State(graphdef, params, model_state, tx.init(params), jnp.int32(0))
  return jax.tree.map(jnp.copy, state)


def to_model(state: State) -> Any:
  """Returns the model. It shares the state's arrays, until the next update."""
  return nnx.merge(state.graphdef, state.params, state.model_state)


@functools.partial(jax.jit, static_argnums=0)  # Traced once, however called.
def micro_step(
    loss_fn: LossFn, state: State, batch: Tree
) -> tuple[State, Sums]:
  """`gradient.micro_step`, on a `State`."""
  model = functools.partial(forward, loss_fn, state.graphdef)
  model_state, (grads, loss, count), metrics = gradient.micro_step(
      model, state.params, state.model_state, batch)
  # Metrics are sums too: they need float32, and padding adds nothing.
  metrics = jax.tree.map(
      lambda x: jnp.where(count != 0, x, jnp.float32(0)), metrics)
  micro = Sums(grads, loss, count, metrics)
  return state._replace(model_state=model_state), micro


def forward(
    loss_fn: LossFn, graphdef: Any, params: Tree, model_state: Tree, batch: Tree
) -> Tree:
  """Returns what the loss does, and the model's state afterwards."""
  model = nnx.merge(graphdef, params, model_state)
  result = loss_fn(model, batch)
  trained = traverse_util.flatten_dict(params)
  return result, arrays(nnx.state(model, lambda path, _: path not in trained))


def empty_sums(loss_fn: LossFn, state: State, batch: Tree) -> Sums:
  """Returns an empty accumulator, without running the model."""
  _, shapes = micro_step.eval_shape(loss_fn, state, batch)
  zeros = optax.tree.zeros_like(shapes)
  grads = jax.tree.map(sharded_zeros, state.params, zeros.grads)
  return zeros._replace(grads=grads)


def sharded_zeros(params: Tree, dtype: Any) -> Tree:
  """Unlike plain zeros, these are sharded like the weights, even in `jit`."""
  dtype = jnp.result_type(dtype)
  return jax.tree.map(lambda w: jnp.where(False, w, 0).astype(dtype), params)
