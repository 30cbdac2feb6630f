"""Bytes on one device: those in use, and those that XLA says a step needs."""

import dataclasses
import math
from typing import Any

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


def peak_of(program: Any, *args: Tree) -> int | None:
  """Returns the bytes that one call of a jitted function holds at once.

  This is XLA's estimate. It compiles the function, but doesn't run it.
  """
  try:
    # Machine code that is not optimised comes sooner, with the same buffers.
    sizes = program.lower(*args).compile(
        {'xla_backend_optimization_level': 0}).memory_analysis()
  except jax.errors.JaxRuntimeError as error:
    if not is_out_of_memory(error):
      raise
    return None  # Accelerators may refuse even to compile what can't fit.
  if sizes is None:
    return None
  fresh_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
  return nbytes(args) + sizes.temp_size_in_bytes + fresh_outputs


def nbytes(tree: Tree) -> int:
  """Returns the bytes that the arrays take on one device."""
  nodes = jax.tree.leaves(tree, lambda x: isinstance(x, nnx.Variable))
  # A variable that a model holds under two names takes room once.
  distinct = {
      id(x) if isinstance(x, nnx.Variable) else -i: x
      for i, x in enumerate(nodes)}

  total = 0
  for x in jax.tree.leaves(list(distinct.values())):
    sharding = getattr(x, 'sharding', None)
    shape = sharding.shard_shape(x.shape) if sharding else np.shape(x)
    total += math.prod(shape) * getattr(x, 'dtype', np.dtype('f')).itemsize
  return total


def device_stat(name: str) -> int | None:
  """Returns one of the allocator's figures. The CPU keeps none."""
  return (jax.local_devices()[0].memory_stats() or {}).get(name)


def bytes_in_use() -> int:
  """Adds up JAX's live arrays. A GPU's allocator would count much else."""
  return nbytes(jax.live_arrays())


def is_out_of_memory(error: Exception) -> bool:
  # A GPU's compiler tries kernels out, and says only that none of them worked.
  signs = (
      'RESOURCE_EXHAUSTED', 'Out of memory', 'No valid config found',
      'Autotuning failed')
  return any(sign in str(error) for sign in signs)
