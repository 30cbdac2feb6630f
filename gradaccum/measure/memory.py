"""Bytes on one device: those in use, and those that XLA says a step needs."""

import dataclasses
import math
from typing import Any

from absl import logging
from flax import nnx
import jax
import numpy as np

MIB = 2**20
Tree = Any


@dataclasses.dataclass(frozen=True)
class Parts:
  """Bytes on one device. None means that the back end does not say."""

  params: int
  model_state: int  # Frozen weights too.
  optimizer_state: int
  accumulator: int
  batch: int
  temporaries: int | None  # Activations, and the gradient being computed.
  peak: int | None  # The sum of the above.
  micro_step_peak: int | None  # Less than `peak` if applying needs more.

  @property
  def resident(self) -> int:
    """What stays between micro-steps."""
    return (self.params + self.model_state + self.optimizer_state
            + self.accumulator + self.batch)


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
  """The bytes that one call of a jitted function holds on one device."""

  arguments: int
  results: int  # Without those that overwrite a donated argument.
  temporaries: int

  @property
  def peak(self) -> int:
    return self.arguments + self.results + self.temporaries


def peak_of(program: Any, *args: Tree) -> int | None:
  """Returns the bytes that one call of a jitted function holds at once.

  This is XLA's estimate. It compiles the function, but doesn't run it. The
  answer is None if XLA gives no sizes, or seems to lack the memory to compile.
  """
  try:
    call = size(lower(program, *args), args)
  except jax.errors.JaxRuntimeError as error:
    if not is_out_of_memory(error):
      raise
    # A GPU runs kernels to choose among them, so a smaller step may compile.
    logging.warning('XLA could not compile a step to size it: %s', error)
    return None
  return call.peak if call else None


def lower(step: Any, /, *args: Tree, **kwargs: Tree) -> jax.stages.Lowered:
  """Traces a step from `jax.jit`, `nnx.jit` or Equinox's `filter_jit`."""
  if not callable(step) or not hasattr(step, 'lower'):
    raise TypeError(
        f'{getattr(step, "__name__", type(step).__name__)} is not a jitted '
        'function. Pass what jax.jit, nnx.jit or eqx.filter_jit returned, '
        'and then all of its arguments.')
  if type(step).__module__.startswith('equinox'):
    return _lower_equinox(step, (args, kwargs))
  lowered = step.lower(*args, **kwargs)
  return getattr(lowered, 'lowered', lowered)  # NNX wraps JAX's object.


def _lower_equinox(step: Any, inputs: tuple) -> jax.stages.Lowered:
  """Equinox takes a shape for a static argument, so this gives it tracers."""
  leaves, structure = jax.tree.flatten(inputs)
  shapes = {i: x for i, x in enumerate(leaves)
            if isinstance(x, jax.ShapeDtypeStruct)}
  if any(x.sharding and x.sharding.num_devices > 1 for x in shapes.values()):
    raise ValueError('eqx.filter_jit cannot take sharded shapes. Pass real '
                     'arrays, or use jax.jit.')
  found = []

  def trace(tracers: dict) -> None:
    args, kwargs = jax.tree.unflatten(
        structure, [tracers.get(i, x) for i, x in enumerate(leaves)])
    found.append(step.lower(*args, **kwargs).lowered)

  jax.eval_shape(trace, shapes)
  return found[0]


def size(lowered: jax.stages.Lowered, args: Tree, **flags: Any) -> Call | None:
  """Compiles a step, with any XLA flags, and returns XLA's sizes for it."""
  # Machine code that is not optimised comes sooner, with the same buffers.
  flags['xla_backend_optimization_level'] = 0
  compiled = lowered.compile(flags)
  sizes: Any = compiled.memory_analysis()
  if sizes is None:
    return None

  # An argument that the step never reads is hidden from XLA, but takes memory.
  unread = jax.tree.leaves(jax.tree.map(
      lambda x, sharding: x if sharding is None else None,
      compiled.args_info, compiled.input_shardings))
  return Call(
      sizes.argument_size_in_bytes + nbytes_like(unread, args),
      sizes.output_size_in_bytes - sizes.alias_size_in_bytes,
      sizes.temp_size_in_bytes)


def nbytes_like(shapes: list, args: Tree) -> int:
  """Returns their bytes, if each is sharded like an argument of its type."""
  known = {(x.shape, x.dtype): x
           for x in jax.tree.leaves(args) if hasattr(x, 'sharding')}
  return nbytes([known.get((x.shape, x.dtype), x) for x in shapes])


def nbytes(tree: Tree) -> int:
  """Returns the bytes that the arrays take on one device."""
  return sum(
      math.prod(shard_shape(x)) * getattr(x, 'dtype', np.dtype('f')).itemsize
      for x in arrays(tree))


def arrays(tree: Tree) -> list:
  """Returns the leaves; only once for a variable that has two names."""
  nodes = jax.tree.leaves(tree, lambda x: isinstance(x, nnx.Variable))
  distinct = {
      id(x) if isinstance(x, nnx.Variable) else -i: x
      for i, x in enumerate(nodes)}
  return jax.tree.leaves(list(distinct.values()))


def shard_shape(x: Any) -> tuple[int, ...]:
  sharding = getattr(x, 'sharding', None)
  return sharding.shard_shape(x.shape) if sharding else np.shape(x)


def device_stat(name: str) -> int | None:
  """Returns one of the allocator's figures. The CPU keeps none."""
  return (jax.local_devices()[0].memory_stats() or {}).get(name)


def bytes_in_use() -> int:
  """Adds up JAX's live arrays. A GPU's allocator would count much else."""
  return nbytes(jax.live_arrays())


def is_out_of_memory(error: Exception) -> bool:
  """Whether memory may have run out. Callers must show the error's own text."""
  # A GPU's compiler gives the last two for lack of memory, or for a bad driver.
  signs = (
      'RESOURCE_EXHAUSTED', 'Out of memory', 'No valid config found',
      'Autotuning failed')
  return any(sign in str(error) for sign in signs)
