"""A micro-step, traced once: what it writes, and which keys it draws from."""

from collections.abc import Callable
from typing import Any, NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from gradaccum.core import devices, jaxprs
from gradaccum.core.flat import Flat, replace


class Program(NamedTuple):
  """A traced micro-step. Its last three fields are positions in `Flat`."""

  jaxpr: Any
  outputs: Any  # The structure of what the micro-step returns.
  keys: tuple[int, ...]  # The keys to renew, among its constants and inputs.
  written: tuple[int, ...]  # The arrays that it changes.
  guarded: tuple[int, ...]  # The written ones that padding must not change.
  replaced: tuple[int, ...]  # The written ones that get a new shape, unread.


def trace(
  step: Callable,
  flat: Flat,
  axes: frozenset,
  params: dict,
  arrays: list,
  *others: Any,
) -> tuple[Program, tuple]:
  """Returns the program, and the arrays that are fixed for the whole update."""
  inputs = replace(arrays, params), *others
  closed, shapes = jax.make_jaxpr(  # A fresh lambda bypasses JAX's trace cache.
    lambda *inputs: step(*inputs), return_shape=True
  )(*inputs)
  closed = jaxprs.expose_keys(closed, jax.tree.leaves(inputs))
  jaxpr, outputs = closed.jaxpr, jax.tree.structure(shapes)
  after, is_real, _, _ = jax.tree.unflatten(outputs, closed.out_avals)

  sources = jaxprs.sources(jaxpr)
  read = {id(x) for eqn in jaxpr.eqns for x in eqn.invars}
  written, guarded, replaced = [], [], []
  for i, (old, new) in enumerate(zip(jaxpr.invars, after, strict=False)):
    if sources[i] == i:
      continue
    written.append(i)

    # Weights and keys must stay equal on all devices, even if one has padding.
    is_statistic = i not in params and jnp.issubdtype(new.dtype, jnp.inexact)
    can_guard = devices.axes_of(is_real) <= devices.axes_of(new)
    if np.shape(arrays[i]) != new.shape and id(old) not in read:
      replaced.append(i)
    elif (is_statistic or not axes) and can_guard:
      guarded.append(i)

  keys = _shared_keys(jaxpr, flat, written)
  program = Program(
    jaxpr, outputs, *map(tuple, (keys, written, guarded, replaced))
  )
  return program, (closed.consts, params)


def run(
  program: Program,
  fixed: tuple,
  arrays: list,
  total: Any,
  batch: Any,
  index: Any,
) -> Any:
  """Runs micro-step `index`. Returns what it wrote, the new total and aux."""
  consts, params = fixed  # No micro-step sees the weights that another wrote.
  inputs = [*consts, *jax.tree.leaves((replace(arrays, params), total, batch))]
  for i in program.keys:
    inputs[i] = _fold_key(inputs[i], index)
  after, is_real, total, aux = program.outputs.unflatten(
    jax.core.eval_jaxpr(
      program.jaxpr, inputs[: len(consts)], *inputs[len(consts) :]
    )
  )

  written = {i: after[i] for i in program.written}
  for i in program.guarded:
    written[i] = jnp.where(is_real, after[i], arrays[i])
  return written, total, aux


def _shared_keys(jaxpr: Any, flat: Flat, written: list[int]) -> list[int]:
  """Finds the keys that every micro-step would get alike.

  Those are all but the batch's, and those that `loss_fn` advances by itself.
  """
  streams = {
    flat.paths[i][:-1]
    for i in written
    if isinstance(flat.nodes[flat.paths[i]], nnx.RngCount)
  }
  first = len(jaxpr.constvars)
  advancing = {
    first + i
    for i, path in enumerate(flat.paths)
    if i in written or path[:-1] in streams
  }
  return [
    i
    for i in jaxprs.keys(jaxpr)
    if i < first + len(flat.paths) and i not in advancing
  ]


def _fold_key(key: Any, index: Any) -> Any:
  """Returns the key of micro-step `index`. The first gets `key` itself."""
  if not jaxprs.is_key(key):  # Any kind of raw key is made of such pairs.
    pairs = jax.random.wrap_key_data(key.reshape(-1, 2), impl='threefry2x32')
    return jax.random.key_data(_fold_key(pairs, index)).reshape(key.shape)
  if key.ndim:
    return jax.vmap(_fold_key, (0, None))(key, index)
  # Negative, since `fold_in(key, 1)` equals `split(key)[1]`, which may be used.
  return jnp.where(index == 0, key, jax.random.fold_in(key, -jnp.int32(index)))
