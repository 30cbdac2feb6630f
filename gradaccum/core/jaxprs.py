"""Reads a jaxpr: its random keys, what it passes on, and its convolutions."""

import functools
from typing import Any

import jax
from jax.extend import core
import jax.numpy as jnp
import numpy as np

_RAW = (2,), (4,)  # The shapes of a key as uint32, from `PRNGKey`.
# Which operands are data, in the operations that also take indices.
_DATA = {
  'gather': slice(1),
  'dynamic_slice': slice(1),
  'dynamic_update_slice': slice(2),
  'scatter': slice(0, 3, 2),
}
_INLINE = getattr(getattr(jax, 'Inline', None), 'JAX_EARLY', True)


def is_key(x: Any) -> bool:
  return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def keys(jaxpr: Any) -> list[int]:
  """Returns the keys' positions among the constants and then the inputs."""
  raw = _raw_keys(jaxpr, set())
  return [
    i
    for i, x in enumerate([*jaxpr.constvars, *jaxpr.invars])
    if is_key(x.aval) or (id(x) in raw and x.aval.shape[-1:] in _RAW)
  ]


def expose_keys(closed: Any, inputs: list) -> Any:
  """Inlines each `jit` that closes over a key, so that `keys` finds it."""
  for _ in range(_key_depth(closed.jaxpr.eqns)):
    inlined = closed.jaxpr.replace(
      eqns=[
        eqn.replace(params={**eqn.params, 'inline': _INLINE})
        if eqn.primitive.name == 'jit' and _key_depth([eqn])
        else eqn
        for eqn in closed.jaxpr.eqns
      ]
    )
    closed = jax.make_jaxpr(
      functools.partial(jax.core.eval_jaxpr, inlined, closed.consts)
    )(*inputs)

  if _key_depth(closed.jaxpr.eqns):
    raise ValueError(
      'A jitted function inside loss_fn closes over a random key, where each '
      'micro-step cannot get its own. Pass the key to it as an argument.'
    )
  return closed


def _key_depth(eqns: list) -> int:
  """Returns how deep a body that closes over a key lies; 0 if none does."""
  depth = 0
  for body in (x for eqn in eqns for x in _bodies(eqn)):
    inner = _key_depth(body.eqns)
    if inner or (
      body.constvars and any(i < len(body.constvars) for i in keys(body))
    ):
      depth = max(depth, inner + 1)
  return depth


def _bodies(eqn: Any) -> list:
  """Returns the jaxprs inside an equation, such as a loop's body."""
  return [
    getattr(x, 'jaxpr', x)
    for x in jax.tree.leaves(eqn.params)
    if isinstance(x, core.Jaxpr | core.ClosedJaxpr)
  ]


def _raw_keys(jaxpr: Any, keys: set[int]) -> set[int]:
  """Adds to `keys` the ids of the uint32 variables that flow into a key."""

  def matching(these: list, those: list, ids: set[int]) -> set[int]:
    pairs = zip(these[::-1], those[::-1], strict=False)  # Constants come first.
    return {id(this) for this, that in pairs if id(that) in ids}

  for eqn in reversed(jaxpr.eqns):
    for body in (bodies := _bodies(eqn)):
      inner = _raw_keys(body, matching(body.outvars, eqn.outvars, keys))
      keys |= matching(eqn.invars, body.invars, inner)
    if eqn.primitive.name == 'random_wrap' or (
      not bodies and keys.intersection(map(id, eqn.outvars))
    ):
      data = eqn.invars[_DATA.get(eqn.primitive.name, slice(None))]
      keys |= {id(x) for x in data if x.aval.dtype == np.uint32}
  return keys


def has_slow_conv(jaxpr: Any) -> bool:
  """Finds a kernel's gradient: a convolution whose batch axis is not first."""
  return any(
    eqn.params['dimension_numbers'].lhs_spec[0] != 0
    if eqn.primitive.name == 'conv_general_dilated'
    else any(map(has_slow_conv, _bodies(eqn)))
    for eqn in jaxpr.eqns
    if not eqn.params.get('branches_platforms')
  )


def sources(jaxpr: Any) -> list[int | None]:
  """For each output, returns the input that it merely passes on, if any.

  NNX's transforms return all the weights, whether they were written or not.
  """
  known: dict[int, Any] = {id(x): i for i, x in enumerate(jaxpr.invars)}
  for eqn in jaxpr.eqns:
    name = eqn.primitive.name
    if name not in ('jit', 'remat2', 'scan', 'cond'):
      continue

    bodies = _bodies(eqn)
    operands = eqn.invars[1:] if name == 'cond' else eqn.invars
    for out, inner, i, *others in zip(
      eqn.outvars, bodies[0].outvars, *map(sources, bodies), strict=True
    ):
      if i is None or any(other != i for other in others):
        continue
      is_carry = name == 'scan' and inner.aval.shape == out.aval.shape
      if not is_carry and operands[i].aval.shape == out.aval.shape:
        known[id(out)] = known.get(id(operands[i]))

  return [known.get(id(x)) for x in jaxpr.outvars]
