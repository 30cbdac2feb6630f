"""What a strategy needs in memory, from XLA's analysis of compiled programs."""

from collections.abc import Callable
import dataclasses
import math
from typing import Any

from flax import nnx
import jax
import numpy as np
import optax

from gradaccum import accumulation
from gradaccum.accumulation import Tree

MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Footprint:
  """Bytes on one device. None means that the back end does not say."""

  params: int
  model_state: int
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


def estimate(
    model: nnx.Module, loss_fn: accumulation.LossFn,
    tx: optax.GradientTransformation, superbatch: Tree, k: int,
    strategy: str = 'scan',
) -> Footprint:
  """Returns the memory that one update needs. Compiles, but runs nothing.

  Args:
    model: any NNX model, real or from `nnx.eval_shape`.
    loss_fn: as for `gradaccum.accumulation`.
    tx: the optimizer.
    superbatch: arrays or `jax.ShapeDtypeStruct`s. NumPy arrays count as on the
      host, whence `loop` and `multisteps` fetch one micro-batch at a time;
      anything else counts as on the device.
    k: the number of micro-batches.
    strategy: 'scan', 'multisteps', 'loop' or 'none'.
  """
  if strategy not in accumulation.STRATEGIES:
    raise ValueError(
        f'strategy={strategy!r} is not one of {list(accumulation.STRATEGIES)}.')
  graphdef, variables = nnx.split(model)
  state = jax.eval_shape(
      lambda v: accumulation.init(nnx.merge(graphdef, v), tx), variables)
  update = Metered(accumulation.STRATEGIES[strategy], loss_fn, tx, k)
  return update.footprint(state, superbatch)


class Metered:
  """`strategy(loss_fn, tx, k, observe)`, able to say what memory it needs.

  Attributes:
    samples: `bytes_in_use()` after each compiled call of the latest update that
      ran a micro-step. Only taken with `observe`, as it waits for the device.
  """

  def __init__(
      self, strategy: accumulation.Strategy, loss_fn: accumulation.LossFn,
      tx: optax.GradientTransformation, k: int,
      observe: accumulation.Observe = None,
  ) -> None:
    self.name, self.loss_fn, self.tx, self.k = strategy.__name__, loss_fn, tx, k
    self.samples: list[int] = []
    self._observe = observe
    self._dry_run: dict[str, tuple[Any, Tree]] | None = None
    self._update = strategy(loss_fn, tx, k, observe, self._jit)

  def __call__(
      self, state: accumulation.State, superbatch: Tree
  ) -> accumulation.Result:
    self.samples = []
    return self._update(state, superbatch)

  def footprint(self, state: accumulation.State, superbatch: Tree) -> Footprint:
    """Compiles the update, as a first call would, and adds up its needs."""
    calls: dict[str, tuple[Any, Tree]] = {}
    self._dry_run = calls
    try:
      jax.eval_shape(lambda *args: self._update(*args), state, superbatch)
    finally:
      self._dry_run = None

    batch, waiting = nbytes(superbatch), 0
    if 'micro_step' in calls:  # It is handed a slice; where is the rest?
      waiting = nbytes([
          x for x in jax.tree.leaves(superbatch)
          if not isinstance(x, np.ndarray)])
      batch = waiting + batch // self.k
    # XLA drops a loop of one turn, and its accumulator with it.
    accumulates = 'micro_step' in calls or (self.name == 'scan' and self.k > 1)
    parts = Footprint(
        params=nbytes(state.params),
        model_state=nbytes(state.model_state),
        optimizer_state=nbytes(state.opt_state),
        accumulator=accumulates * sum(
            x.size * max(4, x.dtype.itemsize)
            for x in jax.tree.leaves(state.params)),
        batch=batch, temporaries=None, peak=None, micro_step_peak=None)

    # Each program takes all that is resident as arguments, so its own peak is
    # the whole truth while it runs.
    peaks, sharding = {}, state.updates.sharding
    for name, (program, (carry, *rest)) in calls.items():
      carry = jax.tree.map(lambda x: _shape(x, sharding), carry)
      size = peak_of(program, carry, *rest)
      if size is None:
        return parts
      peaks[name] = max(size + waiting, parts.resident)
    peak = max(peaks.values())
    return dataclasses.replace(
        parts, temporaries=peak - parts.resident, peak=peak,
        micro_step_peak=peaks.get('micro_step', peak))

  def _jit(self, function: Callable) -> Callable:
    program = accumulation.donating_jit(function)

    def call(*args: Tree) -> Tree:
      result = program(*args)
      if self._dry_run is not None:
        self._dry_run[function.__name__] = program, jax.tree.map(_shape, args)
      elif self._observe and function.__name__ in ('micro_step', 'update'):
        jax.block_until_ready(result)
        self.samples.append(bytes_in_use())
      return result

    return call


def peak_of(program: Any, *args: Tree) -> int | None:
  """Returns the bytes that one call of a jitted function holds at once."""
  try:
    sizes = program.lower(*args).compile().memory_analysis()
  except jax.errors.JaxRuntimeError as error:
    if not is_out_of_memory(error):
      raise
    return None  # Accelerators may refuse even to compile what can't fit.
  if sizes is None:
    return None
  fresh_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
  return nbytes(args) + sizes.temp_size_in_bytes + fresh_outputs


def nbytes(tree: Tree) -> int:
  return sum(
      math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def device_stat(name: str) -> int | None:
  """Returns one of the allocator's figures. The CPU keeps none."""
  return (jax.local_devices()[0].memory_stats() or {}).get(name)


def bytes_in_use() -> int:
  """Samples the device's allocator or, failing that, JAX's live arrays."""
  return device_stat('bytes_in_use') or nbytes(jax.live_arrays())


def is_out_of_memory(error: Exception) -> bool:
  return 'RESOURCE_EXHAUSTED' in str(error) or 'Out of memory' in str(error)


def _shape(x: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
  return jax.ShapeDtypeStruct(
      x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type)
