"""Compiles each traced program once, for calls that are outside any `jit`.

`jax.jit` knows a function by its identity, so it would miss a change in what
the function closes over. Here a program is known by what it computes.
"""

from collections.abc import Callable, Hashable
import functools
import hashlib

import jax
from jax.extend import core
import numpy as np

from gradaccum.core import jaxprs
from gradaccum.core.flat import PyTree
from gradaccum.core.program import Accumulated
from gradaccum.core.program import Program

# One program's compiled code, for each type and sharding of its inputs.
Executables = dict[Hashable, jax.stages.Compiled]

_LARGEST_CONSTANT = 256  # How many numbers a constant in cached code may have.
_HAVE_DERIVATIVE_RULES = 'custom_jvp_call', 'custom_vjp_call', 'remat2'


class _Uncacheable(Exception):
  """A `jit` inside the program closes over an array that we must not keep."""


def jit(
  function: Callable[..., Accumulated], program: Program, *static: Hashable
) -> Callable[..., Accumulated]:
  """Jits `function(program, *static, ...)`, and donates its argument `total`.

  Unlike with `jax.jit`, equal programs share their compiled code.
  """
  try:
    _, *other_fields = program
    fingerprint = _fingerprint(program.jaxpr)
    executables = _executables(function, static, fingerprint, *other_fields)
  except _Uncacheable:
    executables = {}

  function = functools.partial(function, program, *static)
  jitted = jax.jit(function)

  def call(*inputs: PyTree) -> Accumulated:
    if is_traced(inputs):  # An outer transform needs current derivative rules.
      return jitted(*inputs)

    leaves, structure = jax.tree.flatten(inputs)
    types = tuple(map(jax.typeof, leaves))
    shardings = tuple([getattr(leaf, 'sharding', None) for leaf in leaves])
    signature = structure, types, shardings

    # Keep only the compiled code. A jitted function would keep the program,
    # whose derivative rules hold on to the caller's arrays.
    if signature not in executables:
      donating = jax.jit(function, donate_argnames='total')
      executables[signature] = donating.lower(*inputs).compile()
    return executables[signature](*inputs)

  return call


def is_traced(tree: PyTree) -> bool:
  leaves = jax.tree.leaves(tree)
  return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


@functools.lru_cache(maxsize=1024)
def _executables(*key: Hashable) -> Executables:
  """Returns the same dict for an equal key. The caller fills it."""
  return {}


def _fingerprint(jaxpr: core.Jaxpr) -> Hashable:
  """Returns all that decides what a jaxpr computes, in a hashable form.

  Its text would not do, as that leaves out inner constants and callbacks.
  """
  numbers: dict[int, int] = {}  # For each variable's id, in order of first use.

  def describe(part: PyTree) -> Hashable:
    if isinstance(part, core.Var):
      number = numbers.setdefault(id(part), len(numbers))
      return number, part.aval
    if isinstance(part, core.Literal):
      return _digest(np.asarray(part.val)), part.aval
    if isinstance(part, jaxprs.AnyJaxpr):
      body = jaxprs.unwrap(part)
      constants = getattr(part, 'consts', ())
      return _fingerprint(body), tuple(map(_describe_constant, constants))
    if isinstance(part, np.ndarray):
      return _digest(part)
    if type(part) in (tuple, list):
      return tuple(map(describe, part))
    return part

  parts: list[PyTree] = [jaxpr.constvars, jaxpr.invars]
  for eqn in jaxpr.eqns:
    params = list(eqn.params.items())
    # Derivative rules are new in each trace, and have been applied by now. Keep
    # only the body, and remat's `prevent_cse`.
    if eqn.primitive.name in _HAVE_DERIVATIVE_RULES:
      params = [
        (name, param)
        for name, param in params
        if name.endswith(('jaxpr', 'prevent_cse'))
      ]
    parts.append([eqn.primitive, params, eqn.invars, eqn.outvars])
  parts.append(jaxpr.outvars)
  return describe(parts)


def _describe_constant(constant: jax.typing.ArrayLike) -> Hashable:
  """Describes an array that an inner `jit` closes over."""
  if np.size(constant) > _LARGEST_CONSTANT:
    raise _Uncacheable  # The cached code would keep it alive.
  if isinstance(constant, jax.Array) and (
    jaxprs.is_key(constant) or is_traced(constant)
  ):
    raise _Uncacheable  # NumPy can't read its value.
  return _digest(np.asarray(constant))


def _digest(array: np.ndarray) -> Hashable:
  return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
