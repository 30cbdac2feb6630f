"""Questions about a jaxpr, which is JAX's record of a traced function.

A jaxpr has constants (`constvars`), inputs (`invars`), equations (`eqns`) and
outputs (`outvars`). An equation such as a `jit` or a loop has jaxprs inside it,
its *bodies*. We know a variable by its `id`, as a literal can't be hashed.
"""

import jax
from jax.extend import core
import jax.numpy as jnp

from gradaccum.core.flat import ArrayType

AnyJaxpr = core.Jaxpr | core.ClosedJaxpr
Operand = core.Var | core.Literal


def type_of(operand: Operand) -> ArrayType:
  return operand.aval


def is_key(array: jax.Array | ArrayType) -> bool:
  """Whether this is a typed random key, as from `jax.random.key`."""
  return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def bodies(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
  params = jax.tree.leaves(eqn.params)
  return [unwrap(param) for param in params if isinstance(param, AnyJaxpr)]


def unwrap(jaxpr: AnyJaxpr) -> core.Jaxpr:
  """Drops the values of the constants, which a closed jaxpr comes with."""
  return getattr(jaxpr, 'jaxpr', jaxpr)  # type: ignore[arg-type]


def has_slow_conv(jaxpr: core.Jaxpr) -> bool:
  """Whether it takes the gradient of a stock convolution's kernel."""
  for eqn in jaxpr.eqns:
    if eqn.params.get('branches_platforms'):
      continue  # As in `quick_conv`, whose stock branch is not for a CPU.

    if eqn.primitive.name == 'conv_general_dilated':
      # That gradient is a convolution whose batch axis is not the first.
      batch_axis = eqn.params['dimension_numbers'].lhs_spec[0]
      if batch_axis != 0:
        return True
    elif any(map(has_slow_conv, bodies(eqn))):
      return True
  return False


def sources(jaxpr: core.Jaxpr) -> list[int | None]:
  """For each output, the position of the input that it merely passes on.

  That is None for an output that is computed. We must look inside `jit`, `scan`
  and the like, since NNX's transforms return all the weights, written or not.
  """
  source_by_id: dict[int, int | None] = {
    id(variable): i for i, variable in enumerate(jaxpr.invars)
  }
  for eqn in jaxpr.eqns:
    if eqn.primitive.name in ('jit', 'remat2', 'scan', 'cond'):
      for output_id, operand_id in _passed_on(eqn).items():
        source_by_id[output_id] = source_by_id.get(operand_id)
  return [source_by_id.get(id(variable)) for variable in jaxpr.outvars]


def _passed_on(eqn: core.JaxprEqn) -> dict[int, int]:
  """Maps the id of each output that is just an operand to that operand's id."""
  name = eqn.primitive.name
  # The first operand of a `cond` chooses the branch, which gets the others.
  operands = eqn.invars[1:] if name == 'cond' else eqn.invars
  body, *other_branches = bodies(eqn)
  other_sources = [sources(branch) for branch in other_branches]

  passed_on = {}
  for i, source in enumerate(sources(body)):
    if source is None or any(other[i] != source for other in other_sources):
      continue
    output = eqn.outvars[i]
    operand = operands[source]

    # A scan's carry may move from place to place, so follow only what the scan
    # slices and stacks again. That has one more axis outside than in the body.
    shape = type_of(output).shape
    is_carry = name == 'scan' and type_of(body.outvars[i]).shape == shape
    if not is_carry and type_of(operand).shape == shape:
      passed_on[id(output)] = id(operand)
  return passed_on
