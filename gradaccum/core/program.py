"""A micro-step, traced once: what it writes, and which keys it draws from.

A loop carries only the arrays that a micro-step writes, such as BatchNorm's
averages. Carrying the others too would cost a copy of the weights.
"""

from typing import NamedTuple

from flax import nnx
import jax
from jax.extend import core
import jax.numpy as jnp
import numpy as np

from gradaccum.core import devices, jaxprs, keys
from gradaccum.core.flat import Arrays, ArraysAt, Flat, PyTree, replace
from gradaccum.core.micro_step import MicroStep
from gradaccum.core.micro_step import Outputs
from gradaccum.core.micro_step import Total


class Program(NamedTuple):
  """A traced micro-step."""

  jaxpr: core.Jaxpr
  output_structure: jax.tree_util.PyTreeDef
  # The keys to renew, by position among the jaxpr's constants and inputs.
  shared_keys: tuple[int, ...]
  # The rest are positions in `Flat.arrays`.
  written: tuple[int, ...]  # The arrays that the micro-step changes.
  guarded: tuple[int, ...]  # Those of them that padding must not change.
  reshaped: tuple[int, ...]  # Those that it gives a new shape, and never reads.


class Fixed(NamedTuple):
  """The arrays that every micro-step of an update gets alike."""

  constants: Arrays  # What `loss_fn` closes over.
  params: ArraysAt  # No micro-step sees the weights that another one wrote.


class Accumulated(NamedTuple):
  """The result of one micro-step, or of a loop over them."""

  written: ArraysAt
  total: Total
  aux: PyTree


def trace(
  step: MicroStep, arrays: Arrays, total: Total, batch: PyTree
) -> tuple[Program, Fixed]:
  """Traces a micro-step, and reads from its jaxpr what `run` needs to know."""
  inputs = replace(arrays, step.params), total, batch
  # The new lambda bypasses JAX's cache of traces.
  tracer = jax.make_jaxpr(lambda *inputs: step(*inputs), return_shape=True)
  closed, output_shapes = tracer(*inputs)
  closed = keys.expose(closed, jax.tree.leaves(inputs))
  jaxpr = closed.jaxpr
  output_structure = jax.tree.structure(output_shapes)
  outputs = output_types(jaxpr, output_structure)

  # The arrays come first both among the jaxpr's inputs and among its outputs.
  sources = jaxprs.sources(jaxpr)
  written = [i for i in range(len(arrays)) if sources[i] != i]

  read_ids = {id(operand) for eqn in jaxpr.eqns for operand in eqn.invars}
  guarded = []
  reshaped = []
  for i in written:
    is_read = id(jaxpr.invars[i]) in read_ids
    if outputs.arrays[i].shape != np.shape(arrays[i]) and not is_read:
      reshaped.append(i)
    elif _can_guard(step, outputs, i):
      guarded.append(i)

  program = Program(
    jaxpr,
    output_structure,
    shared_keys=_shared_keys(jaxpr, step.flat, written),
    written=tuple(written),
    guarded=tuple(guarded),
    reshaped=tuple(reshaped),
  )
  return program, Fixed(closed.consts, step.params)


def output_types(
  jaxpr: core.Jaxpr, structure: jax.tree_util.PyTreeDef
) -> Outputs:
  """Returns a micro-step's outputs, with each array's type in its place."""
  types = [variable.aval for variable in jaxpr.outvars]
  return jax.tree.unflatten(structure, types)


def run(
  program: Program,
  fixed: Fixed,
  arrays: Arrays,
  total: Total,
  batch: PyTree,
  index: jax.typing.ArrayLike,
) -> Accumulated:
  """Runs micro-step `index`."""
  inputs = replace(arrays, fixed.params), total, batch
  values = [*fixed.constants, *jax.tree.leaves(inputs)]
  for i in program.shared_keys:
    values[i] = keys.for_micro_step(values[i], index)

  constants = values[: len(fixed.constants)]
  arguments = values[len(fixed.constants) :]
  results = jax.core.eval_jaxpr(program.jaxpr, constants, *arguments)
  outputs: Outputs = jax.tree.unflatten(program.output_structure, results)

  written = {i: outputs.arrays[i] for i in program.written}
  for i in program.guarded:
    written[i] = jnp.where(outputs.is_real, written[i], arrays[i])
  return Accumulated(written, outputs.total, outputs.aux)


def _can_guard(step: MicroStep, outputs: Outputs, position: int) -> bool:
  """Whether an array may keep its old value when a micro-batch is padding.

  One device may have padding where another has not. An array that must be the
  same on both can't then be kept on only one.
  """
  array_type = outputs.arrays[position]
  padding_axes = devices.varying_in_type(outputs.is_real)
  if not padding_axes <= devices.varying_in_type(array_type):
    return False
  if not step.axes:
    return True

  # Statistics are averaged after the loop. Weights and keys must stay equal.
  is_float = jnp.issubdtype(array_type.dtype, jnp.inexact)
  return is_float and position not in step.params


def _shared_keys(
  jaxpr: core.Jaxpr, flat: Flat, written: list[int]
) -> tuple[int, ...]:
  """Finds the keys that every micro-step would get alike.

  Those are all but the batch's, and those that `loss_fn` advances by itself.
  """
  # An NNX stream advances its count, and leaves the key beside it as it is.
  advancing_streams = set()
  for i in written:
    path = flat.paths[i]
    if isinstance(flat.nodes[path], nnx.RngCount):
      advancing_streams.add(path[:-1])

  shared = []
  for position in keys.positions(jaxpr):
    i = position - len(jaxpr.constvars)  # The position in `flat.arrays`.
    if i < 0:  # `loss_fn` closes over it.
      shared.append(position)
    elif i < len(flat.arrays):  # It is not from the batch.
      advances = i in written or flat.paths[i][:-1] in advancing_streams
      if not advances:
        shared.append(position)
  return tuple(shared)
