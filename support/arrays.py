"""Turns a model and its optimizer into named arrays, and back."""

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from support import InputError, trees
from support.types import NamedArrays, PyTree


def extract(
  model: nnx.Module, optimizer: nnx.Optimizer | None = None
) -> NamedArrays:
  """Returns copies on the host, under names such as `params.dense2.bias`."""
  arrays = {}
  for name, array in trees.by_name(_parts(model, optimizer)).items():
    if _is_random_key(array):
      array = jax.random.key_data(array)
    arrays[name] = np.array(array)
  return arrays


def restore(
  arrays: NamedArrays, model: nnx.Module, optimizer: nnx.Optimizer | None = None
) -> None:
  """Undoes `extract`. It refuses the arrays of another model or optimizer."""
  _require_same_shapes(arrays, extract(model, optimizer))

  parts = _parts(model, optimizer)
  values = []
  for name, present_value in trees.by_name(parts).items():
    value = jax.device_put(arrays[name])
    if _is_random_key(present_value):
      kind_of_key = jax.random.key_impl(present_value)
      value = jax.random.wrap_key_data(value, impl=kind_of_key)
    values.append(value)
  restored = jax.tree.unflatten(jax.tree.structure(parts), values)

  nnx.update(model, restored['params'], restored['model_state'])
  for variable, new in zip(
    parts['opt_state'], restored['opt_state'], strict=True
  ):
    variable.update_from_state(new)


def optimizer_state(optimizer: nnx.Optimizer) -> list[nnx.Variable]:
  """Returns an optimizer's variables, without any that MultiSteps adds.

  Those hold nothing between updates. Without them, a run can resume under
  another strategy.
  """
  state = getattr(optimizer.opt_state, 'inner_opt_state', optimizer.opt_state)
  return jax.tree.leaves(
    state, is_leaf=lambda node: isinstance(node, nnx.Variable)
  )


def _parts(
  model: nnx.Module, optimizer: nnx.Optimizer | None
) -> dict[str, PyTree]:
  return {
    'params': nnx.state(model, nnx.Param),
    'model_state': nnx.state(model, nnx.Not(nnx.Param)),
    'opt_state': [] if optimizer is None else optimizer_state(optimizer),
  }


def _require_same_shapes(stored: NamedArrays, needed: NamedArrays) -> None:
  # A checkpoint may hold more than we need, but not more of the model.
  of_the_model = [
    name for name in stored if name.startswith(('params', 'model_state'))
  ]
  for name in [*needed, *of_the_model]:
    is_in_both = name in stored and name in needed
    if not is_in_both or stored[name].shape != needed[name].shape:
      raise InputError(f'The checkpoint is of another model: {name} differs.')


def _is_random_key(array: jax.Array) -> bool:
  return jax.dtypes.issubdtype(jnp.result_type(array), jax.dtypes.prng_key)
