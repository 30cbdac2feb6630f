"""What an update needs in memory on one device, by the compiler's estimate."""

from functools import cache, partial
from pathlib import Path
from typing import Any

from flax import nnx
import jax
import psutil

import input_pipeline
from support import InputError, nbytes


class Sizes:
  """Sizes the updates of one model, under any of train.py's strategies."""

  def __init__(
    self, config: Any, model: Any, tx: Any, strategies: Any, split: Any
  ) -> None:
    self.config, self.strategies, self._tx = config, cache(strategies), tx
    self._model, self.of = model, cache(self._of)
    free = psutil.virtual_memory().available
    for cap in Path('/sys/fs/cgroup').glob('memory.max'):  # A container's.
      free = min(free, float(cap.read_text().replace('max', 'inf')))
    device = jax.local_devices()[0].memory_stats() or {'bytes_limit': free}
    self.room = config.memory_limit_mb * 2**20 or device['bytes_limit']
    example = nbytes(next(input_pipeline.batches(split, 1)))
    if 3 * config.batch_size * example > free:  # It is copied twice.
      raise InputError(f'batch_size={config.batch_size} is too large to hold.')
    self.batch = next(input_pipeline.batches(split, config.batch_size))
    weights, state = nnx.state(self._model, nnx.Param, ...)
    self.held = {
      'params': nbytes(weights),
      'model_state': nbytes(state),
      'optimizer_state': nbytes(jax.eval_shape(tx.init, weights)),
    }
    self.accumulator = sum(4 * x.size for x in jax.tree.leaves(weights))

  def choose_k(self) -> int:
    """Returns `accum_steps` or, under a limit, the smallest k that fits it."""
    name, limit = self.config.accumulation, self.config.memory_limit_mb
    if not limit or name not in self.strategies(self._tx, 1):
      return self.config.accum_steps
    rows = 1 if name == 'none' else self.config.batch_size // jax.device_count()
    held = sum(self.held.values())
    ks = [k for k in range(1, rows + 1) if rows % k == 0 and held < self.room]
    for k in ks:
      if self.of(name, k)['peak'] <= self.room:
        return k
    floor = min((self.of(name, k)['peak'] for k in ks[::-1]), default=held)
    raise InputError(
      f'No k fits memory_limit_mb={limit:g}: an update needs at '
      f'least {floor / 2**20 + 0.005:.2f} MiB.'
    )

  def require_room(self, name: str, k: int) -> None:
    """Raises unless a replay fits. We guess that it needs twice the peak."""
    if jax.process_count() > 1 or not 2 * self.of(name, k)['peak'] < self.room:
      raise MemoryError('it needs one host, and memory to spare.')

  def _of(self, name: str, k: int) -> dict[str, int]:
    model, batch = self._model, input_pipeline.cut(self.batch, k)
    update, tx = self.strategies(self._tx, k)[name]
    optimizer = nnx.eval_shape(lambda: nnx.Optimizer(model, tx, wrt=nnx.Param))
    graphdef, state = nnx.split((model, optimizer))
    trace = jax.make_jaxpr(lambda x: update(*nnx.merge(graphdef, x), batch))
    calls = {x.params.get('jaxpr'): x for x in trace(state).eqns}  # No repeats.
    working = [_working_memory(call) for body, call in calls.items() if body]
    parts = dict(self.held, accumulator=self.accumulator, batch=nbytes(batch))
    if len(working) > 1:
      parts['batch'] //= k
    elif k > 1:  # A scan keeps its accumulator in its working memory.
      working[0] -= self.accumulator
    else:
      parts['accumulator'] = 0
    rest = sum(parts.values())
    return parts | {
      'temporaries': max(working),
      'peak': rest + max(working),
      'micro_step_peak': rest + working[0],
    }


def _working_memory(call: Any) -> Any:
  """Returns what one compiled call needs beside its arguments."""
  donated = [i for i, x in enumerate(call.params['donated_invars']) if x]
  step = jax.jit(
    partial(call.primitive.bind, **call.params), donate_argnums=donated
  ).lower(
    *(jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in call.invars)
  )
  try:
    x = step.compile({'xla_backend_optimization_level': 0}).memory_analysis()
  except jax.errors.JaxRuntimeError:  # A TPU refuses a call that won't fit.
    return float('nan')
  return x.temp_size_in_bytes + x.output_size_in_bytes - x.alias_size_in_bytes
