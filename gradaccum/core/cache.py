"""Compiles each traced program once, for calls that are outside any `jit`.

`jax.jit` knows a function by its identity, so it would miss a change in what
the function closes over. Here a program is known by what it computes.
"""

from collections.abc import Callable
import functools
import hashlib
from typing import Any

import jax
from jax.extend import core
import numpy as np

from gradaccum.core import jaxprs
from gradaccum.core.program import Program


def jit(function: Callable, program: Program, *static: Any) -> Callable:
  """Like `jax.jit`, but equal programs share their compiled code."""
  constants: list = []
  key = function, _fingerprint(program.jaxpr, constants), program[1:], static
  # Cached code would keep an inner `jit`'s large closed-over arrays alive.
  compiled = _cache(*key) if all(map(_is_small, constants)) else {}
  function = functools.partial(function, program, *static)
  traced = jax.jit(function)

  def run(*inputs: Any) -> Any:
    if is_traced(inputs):  # An outer transform needs current derivative rules.
      return traced(*inputs)
    leaves, structure = jax.tree.flatten(inputs)
    types = (
      structure,
      *((jax.typeof(x), getattr(x, 'sharding', None)) for x in leaves),
    )
    # Keep only the compiled code. A jitted function would keep the program,
    # whose derivative rules hold on to the caller's arrays.
    if types not in compiled:
      donating = jax.jit(function, donate_argnames='total')
      compiled[types] = donating.lower(*inputs).compile()
    return compiled[types](*inputs)

  return run


@functools.lru_cache(maxsize=1024)
def _cache(*key: Any) -> dict:
  return {}


def _is_small(x: Any) -> bool:
  is_opaque = isinstance(x, jax.Array) and (jaxprs.is_key(x) or is_traced(x))
  return np.size(x) <= 256 and not is_opaque


def is_traced(tree: Any) -> bool:
  return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def _fingerprint(jaxpr: Any, constants: list) -> tuple:
  """Returns all that decides what a program computes, in a hashable form.

  Its text would not do, as that leaves out inner constants and callbacks.
  It adds the former to `constants`, and covers the values of small ones only.
  """
  numbers: dict[int, int] = {}

  def describe(x: Any) -> Any:
    if isinstance(x, core.Var):
      return numbers.setdefault(id(x), len(numbers)), x.aval
    if isinstance(x, core.Literal):
      return describe(np.asarray(x.val)), x.aval
    if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
      constants.extend(own := getattr(x, 'consts', ()))
      values = [np.asarray(c) for c in own if _is_small(c)]
      return _fingerprint(getattr(x, 'jaxpr', x), constants), describe(values)
    if isinstance(x, np.ndarray):
      return x.dtype, x.shape, hashlib.sha256(x.tobytes()).digest()
    return tuple(map(describe, x)) if type(x) in (tuple, list) else x

  lines = [jaxpr.constvars, jaxpr.invars]
  for eqn in jaxpr.eqns:
    params = list(eqn.params.items())
    # Derivative rules are new in each trace, and have been applied by now.
    if eqn.primitive.name in ('custom_jvp_call', 'custom_vjp_call', 'remat2'):
      params = [(key, x) for key, x in params if key.endswith(('jaxpr', 'cse'))]
    lines.append([eqn.primitive, params, eqn.invars, eqn.outvars])
  return describe([*lines, jaxpr.outvars])
