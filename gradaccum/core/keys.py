"""Finds the random keys in a jaxpr, and makes new ones for each micro-step.

A *typed* key, from `jax.random.key`, is known by its dtype. A *raw* key, from
`jax.random.PRNGKey`, is a plain uint32 array, known only by how it is used.
"""

from collections.abc import Sequence
import functools

import jax
from jax.extend import core
import jax.numpy as jnp
import numpy as np

from gradaccum.core import jaxprs
from gradaccum.core.flat import Arrays

_RAW_KEY_SHAPES = (2,), (4,)  # The last axis, for each kind of generator.
# These operations also take indices, which may be uint32 but are not keys.
_DATA_OPERANDS = {
  'gather': [0],
  'dynamic_slice': [0],
  'dynamic_update_slice': [0, 1],
  'scatter': [0, 2],
}
# How to say that a `jit` is to be inlined. Older JAX takes a boolean.
_INLINE = getattr(getattr(jax, 'Inline', None), 'JAX_EARLY', True)


def for_micro_step(key: jax.Array, index: jax.typing.ArrayLike) -> jax.Array:
  """Returns the key of micro-step `index`. The first gets `key` itself."""
  if not jaxprs.is_key(key):
    # A raw key of any kind is made of pairs, and a pair is a Threefry key.
    pairs = jax.random.wrap_key_data(key.reshape(-1, 2), impl='threefry2x32')
    new_pairs = for_micro_step(pairs, index)
    return jax.random.key_data(new_pairs).reshape(key.shape)
  if key.ndim > 0:
    return jax.vmap(for_micro_step, in_axes=(0, None))(key, index)

  is_first = index == 0
  # Negative, since `fold_in(key, 1)` equals `split(key)[1]`, which may be used.
  new_key = jax.random.fold_in(key, -jnp.int32(index))
  return jnp.where(is_first, key, new_key)


def positions(jaxpr: core.Jaxpr) -> list[int]:
  """Returns the keys' positions among the constants and then the inputs."""
  key_data_ids = _key_data_ids(jaxpr, set())

  found = []
  for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars]):
    array_type = jaxprs.type_of(variable)
    is_raw_key = (
      id(variable) in key_data_ids and array_type.shape[-1:] in _RAW_KEY_SHAPES
    )
    if is_raw_key or jaxprs.is_key(array_type):
      found.append(i)
  return found


def _key_data_ids(jaxpr: core.Jaxpr, output_ids: set[int]) -> set[int]:
  """Returns the ids of the uint32 variables that flow into a key.

  It walks backwards from each `random_wrap`, which makes a typed key of a raw
  one, and from `output_ids`: the outputs that become keys outside this jaxpr.
  """
  ids = set(output_ids)
  for eqn in reversed(jaxpr.eqns):
    bodies = jaxprs.bodies(eqn)
    if bodies:
      for body in bodies:
        body_output_ids = _counterparts(ids, eqn.outvars, body.outvars)
        body_ids = _key_data_ids(body, body_output_ids)
        ids |= _counterparts(body_ids, body.invars, eqn.invars)
      continue

    name = eqn.primitive.name
    if name == 'random_wrap' or not ids.isdisjoint(map(id, eqn.outvars)):
      operands = eqn.invars
      if name in _DATA_OPERANDS:
        operands = [operands[i] for i in _DATA_OPERANDS[name]]
      for operand in operands:
        if jaxprs.type_of(operand).dtype == np.uint32:
          ids.add(id(operand))
  return ids


def _counterparts(
  ids: set[int], here: Sequence[jaxprs.Operand], there: Sequence[jaxprs.Operand]
) -> set[int]:
  """Follows some variables into a body, or out of it, and returns their ids.

  The two lists line up at their ends, since any extra operands come first.
  """
  pairs = zip(reversed(here), reversed(there), strict=False)
  return {id(partner) for variable, partner in pairs if id(variable) in ids}


def expose(closed: core.ClosedJaxpr, inputs: Arrays) -> core.ClosedJaxpr:
  """Inlines each `jit` that closes over a key, so that `positions` finds it."""
  # Each round inlines the outermost ones, by tracing the jaxpr again.
  for _ in range(_hidden_key_depth(closed.jaxpr.eqns)):
    eqns = [_inline_if_it_hides_a_key(eqn) for eqn in closed.jaxpr.eqns]
    jaxpr = closed.jaxpr.replace(eqns=eqns)
    evaluate = functools.partial(jax.core.eval_jaxpr, jaxpr, closed.consts)
    closed = jax.make_jaxpr(evaluate)(*inputs)

  if _hidden_key_depth(closed.jaxpr.eqns) > 0:
    raise ValueError(
      'A jitted function inside loss_fn closes over a random key, where each '
      'micro-step cannot get its own. Pass the key to it as an argument.'
    )
  return closed


def _inline_if_it_hides_a_key(eqn: core.JaxprEqn) -> core.JaxprEqn:
  if eqn.primitive.name == 'jit' and _hidden_key_depth([eqn]) > 0:
    return eqn.replace(params={**eqn.params, 'inline': _INLINE})
  return eqn


def _hidden_key_depth(eqns: Sequence[core.JaxprEqn]) -> int:
  """Returns how deep a body that closes over a key lies; 0 if none does."""
  depth = 0
  for eqn in eqns:
    for body in jaxprs.bodies(eqn):
      inner_depth = _hidden_key_depth(body.eqns)
      if inner_depth > 0 or _closes_over_a_key(body):
        depth = max(depth, inner_depth + 1)
  return depth


def _closes_over_a_key(jaxpr: core.Jaxpr) -> bool:
  num_constants = len(jaxpr.constvars)
  return num_constants > 0 and any(i < num_constants for i in positions(jaxpr))
