"""What an update needs in memory on one device, by the compiler's estimate."""

import math
from typing import Any, cast

from flax import nnx
import jax
from ml_collections import ConfigDict
import optax

from support import InputError, memory, trees
from support.types import Batch, PyTree, Sizes, Switch

# Without the last optimizations, it compiles faster and gives the same sizes.
_QUICKLY: dict[str, Any] = {'xla_backend_optimization_level': 0}


class Estimator:
  """Sizes one model's updates, under any strategy and k. It runs nothing."""

  def __init__(
    self,
    switch: Switch,
    model: nnx.Module,
    tx: optax.GradientTransformation,
    example: Batch,
    batch_size: int,
  ) -> None:
    self._switch = switch
    self._model = nnx.eval_shape(lambda model: model, model)  # Only shapes.
    self._tx = tx
    self._example = example
    self._batch_size = batch_size
    self._known: dict[tuple[str, int], Sizes] = {}

    self._superbatch_bytes = batch_size * trees.nbytes(example)
    # The host copies a superbatch twice on its way to the device.
    if 3 * self._superbatch_bytes > memory.free_on_host():
      raise InputError(f'batch_size={batch_size} is too large to hold.')

    weights = nnx.state(model, nnx.Param)
    self._accumulator = jax.eval_shape(
      lambda weights: optax.tree.zeros_like(weights, float), weights
    )
    self._weight_bytes = trees.nbytes(weights)
    self._state_bytes = trees.nbytes(nnx.state(model, nnx.Not(nnx.Param)))
    self._optimizer_bytes = trees.nbytes(jax.eval_shape(tx.init, weights))

  def held_bytes(self, k: int) -> int:
    """Returns what exists throughout an update, even between its passes."""
    held = self._weight_bytes + self._state_bytes + self._optimizer_bytes
    held += self._superbatch_bytes
    if k > 1:
      held += trees.nbytes(self._accumulator)
    return held

  def sizes(self, accumulation: str, k: int) -> Sizes:
    """Returns the peak and its parts. It compiles each update only once."""
    if (accumulation, k) not in self._known:
      self._known[accumulation, k] = self._estimate(accumulation, k)
    return self._known[accumulation, k]

  def _estimate(self, accumulation: str, k: int) -> Sizes:
    calls = self._lower(accumulation, k)
    accumulator_bytes = trees.nbytes(self._accumulator)
    batch_bytes = self._superbatch_bytes
    already_counted = 0
    if accumulation in ('multisteps', 'loop'):
      batch_bytes //= k  # A call gets one micro-batch.
    elif k > 1:
      already_counted = accumulator_bytes  # It is in a scan's working memory.
    else:
      accumulator_bytes = 0

    sizes = Sizes(
      params=self._weight_bytes,
      model_state=self._state_bytes,
      optimizer_state=self._optimizer_bytes,
      accumulator=accumulator_bytes,
      batch=batch_bytes,
      temporaries=None,
      peak=None,
      micro_step_peak=None,
    )
    temporaries = []
    for call in calls:
      working_bytes = _working_bytes(call)
      if working_bytes is None:
        return sizes
      temporaries.append(working_bytes - already_counted)

    sizes['temporaries'] = max(temporaries)
    sizes['peak'] = held_in(sizes) + max(temporaries)
    sizes['micro_step_peak'] = held_in(sizes) + temporaries[0]
    return sizes

  def _lower(self, accumulation: str, k: int) -> list[jax.stages.Lowered]:
    """Readies an update's jitted functions, for the arguments that it gives."""
    strategy = self._switch(accumulation, self._tx, k)
    model = self._model
    optimizer = nnx.eval_shape(
      lambda model: nnx.Optimizer(model, strategy.tx, wrt=nnx.Param), model
    )
    rows = self._batch_size // k
    # `nnx.jit` has the same `lower` as `jax.jit`.
    compiled = cast(list[jax.stages.Wrapped], strategy.compiled)

    if accumulation == 'multisteps':
      (turn,) = compiled
      count = jax.ShapeDtypeStruct((), jax.numpy.result_type(float))
      return [turn.lower(model, optimizer, self._batch(rows), count)]

    if accumulation == 'loop':
      turn, end = compiled
      counts = jax.ShapeDtypeStruct((k,), 'int32')
      return [
        turn.lower(model, self._accumulator, self._batch(rows)),
        end.lower(model, optimizer, self._accumulator, counts),
      ]

    (scan,) = compiled
    return [scan.lower(model, optimizer, self._batch(k, rows))]

  def _batch(self, *leading_axes: int) -> PyTree:
    """Returns the shapes of a batch with these leading axes."""

    def resize(array: jax.Array) -> jax.ShapeDtypeStruct:
      return jax.ShapeDtypeStruct(leading_axes + array.shape[1:], array.dtype)

    return jax.tree.map(resize, self._example)


def held_in(sizes: Sizes) -> int:
  """Returns the part of a peak that isn't temporary."""
  return (
    sizes['params']
    + sizes['model_state']
    + sizes['optimizer_state']
    + sizes['accumulator']
    + sizes['batch']
  )


def _working_bytes(call: jax.stages.Lowered) -> int | None:
  """Returns what one call needs beside its arguments, if the compiler says."""
  try:
    analysis = call.compile(_QUICKLY).memory_analysis()
  except jax.errors.JaxRuntimeError as error:
    if memory.is_out_of_memory(error):  # A TPU refuses a call that won't fit.
      return None
    raise
  if analysis is None:
    return None

  # A result that overwrites a donated argument is an *alias*, and is free.
  new_results = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
  return analysis.temp_size_in_bytes + new_results


def possible_ks(batch_size: int) -> list[int]:
  """Returns each k that gives all devices equal shares of a micro-batch."""
  rows_per_device = batch_size // jax.device_count()
  return [k for k in range(1, rows_per_device + 1) if rows_per_device % k == 0]


def choose_k(config: ConfigDict, estimator: Estimator) -> int:
  """Returns `accum_steps` or, under a limit, the smallest k that fits it."""
  if not config.memory_limit_mb:
    return 1 if config.accumulation == 'none' else config.accum_steps

  ks = [1] if config.accumulation == 'none' else possible_ks(config.batch_size)
  peaks = []
  for k in ks:
    peak = estimator.sizes(config.accumulation, k)['peak']
    if peak is None:
      continue
    if peak <= config.memory_limit_mb * memory.MIB:
      return k
    peaks.append(peak)

  if not peaks:
    raise InputError(
      'The compiler gives no estimate for any k, so memory_limit_mb cannot '
      'choose one. Leave it out, and set accum_steps.'
    )
  least_mib = math.ceil(100 * min(peaks) / memory.MIB) / 100  # Rounded up.
  raise InputError(
    f'No k fits memory_limit_mb={config.memory_limit_mb:g}: an update needs at '
    f'least {least_mib:.2f} MiB.'
  )
