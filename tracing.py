"""Observes a micro-step: its gradients, and its memory pass by pass.

The gradients are observed inside the compiled calls that train. Memory can't be
measured there, so `replay` runs each forward and backward pass by itself.
"""

import copy
import functools
from typing import NamedTuple

from flax import nnx
import jax
from ml_collections import ConfigDict
import numpy as np
import optax

import input_pipeline
from support import arrays, console, memory, sizes, trees, watched
from support.types import (
  Batch,
  Comparison,
  LossFn,
  MemoryReading,
  Observation,
  PyTree,
  Record,
  Replay,
  ScoreFn,
  Strategy,
  Switch,
)

# An optimizer whose state is the last gradient that it received. We use it to
# read that gradient back.
KEEP_GRADIENT = optax.trace(decay=0)


class Passes(NamedTuple):
  """The results of one forward and one backward pass."""

  memory: MemoryReading
  loss: float  # The mean over the batch.
  grads: nnx.State  # Of that mean.


def observe(
  model: nnx.Module, grads: PyTree, accumulator: PyTree
) -> Observation:
  """Returns what the log keeps of a micro-step. It changes nothing."""
  return Observation(
    weights=watched.sample(nnx.state(model, nnx.Param)),
    grads=watched.sample(grads),
    accumulator=watched.sample(accumulator),
    grad_norm=optax.tree.norm(optax.tree.cast(grads, float)),
    accumulator_norm=optax.tree.norm(accumulator),
  )


def observe_multisteps(
  model: nnx.Module,
  grads: nnx.State,
  optimizer: nnx.Optimizer,
  count: jax.Array,
) -> Observation:
  """Like `observe`, where the sum is in the state of an `optax.MultiSteps`."""
  # MultiSteps holds the earlier gradients, each divided by `count`. Undo that
  # division, and add this gradient.
  earlier = trees.by_name(optimizer.opt_state.acc_grads)
  earlier = optax.tree.scale(count, earlier)
  accumulator = optax.tree.add(earlier, trees.by_name(grads))
  return observe(model, grads, accumulator)


def passes(
  score: ScoreFn, model: nnx.Module, batch: Batch, held: int
) -> Passes:
  """Runs a forward and a backward pass, and reads the memory after each.

  Args:
    score: `train.score`.
    model: The model, which is left as it is.
    batch: One micro-batch, or a whole superbatch.
    held: The bytes that an update holds throughout, such as the weights. Each
      reading is this, plus the arrays that the passes have left alive.

  Returns:
    The readings, in bytes, and the mean loss and its gradient.
  """
  graphdef = nnx.graphdef(model)
  weights = nnx.state(model, nnx.Param)
  state = nnx.state(model, nnx.Not(nnx.Param))

  def forward(weights: nnx.State) -> tuple[jax.Array, jax.Array]:
    model_copy = nnx.merge(graphdef, weights, state, copy=True)
    loss, record = jax.jit(score)(model_copy, batch)
    return loss, record['count']

  # Keep these alive. If one were freed now, the readings would be too low.
  earlier_arrays = jax.live_arrays()

  def new_bytes() -> int:
    return trees.nbytes(jax.live_arrays()) - trees.nbytes(earlier_arrays)

  # `backward` is a function, and the arrays that it keeps are the activations.
  loss, backward, count = jax.vjp(forward, weights, has_aux=True)
  activation_bytes = new_bytes()

  (grads,) = backward(np.ones((), loss.dtype))  # d loss / d loss is 1.
  del backward  # Frees the activations.
  gradient_bytes = new_bytes()

  reading = MemoryReading(
    bytes_before=held,
    bytes_after_forward=held + activation_bytes,
    bytes_after_backward=held + gradient_bytes,
  )
  divisor = float(count) or 1.0  # A batch of padding counts 0.
  mean_grads = jax.tree.map(lambda grad: np.asarray(grad) / divisor, grads)
  return Passes(reading, float(loss) / divisor, mean_grads)


def replay(
  config: ConfigDict,
  loss_fn: LossFn,
  score: ScoreFn,
  switch: Switch,
  model: nnx.Module,
  micro_batches: Batch,
  estimator: sizes.Estimator,
) -> Replay:
  """Measures the coming update. Skips any measurement that would not fit."""
  batches = input_pipeline.unstack(micro_batches)
  k = len(batches)
  if jax.process_count() > 1:
    console.say('Skipped the replay: it runs on one host only.')
    return Replay(readings=[], comparison=None)

  readings: list[MemoryReading] = []
  with memory.skip_if_it_runs_out('the replay'):
    require_room(config, estimator.sizes(config.accumulation, k)['peak'])
    held = estimator.held_bytes(k)
    readings = [
      read_one_device(loss_fn, model, batch, held) for batch in batches
    ]

  comparison = None
  if readings and k > 1:
    with memory.skip_if_it_runs_out('the whole batch'):
      require_room(config, estimator.sizes('none', k=1)['peak'])
      superbatch = jax.tree.map(np.concatenate, micro_batches)
      held = estimator.held_bytes(k=1)
      whole = passes(score, model, superbatch, held)
      if jax.device_count() > 1:  # That reading was of all the devices.
        reading = read_one_device(loss_fn, model, superbatch, held)
        whole = whole._replace(memory=reading)

      strategy = switch(config.accumulation, KEEP_GRADIENT, k)
      accumulated = received_gradient(strategy, model, micro_batches)
      comparison = compare(accumulated, whole)

  return Replay(readings, comparison)


def read_one_device(
  loss_fn: LossFn, model: nnx.Module, batch: Batch, held: int
) -> MemoryReading:
  """Reads the memory of the passes over one device's share of the batch."""
  share = input_pipeline.one_devices_share(batch)
  return passes(without_sharding(loss_fn), model, share, held).memory


@functools.cache  # A new function would have to be compiled anew.
def without_sharding(loss_fn: LossFn) -> ScoreFn:
  """Returns a `train.score` that doesn't spread the batch over the devices."""

  def score(model: nnx.Module, batch: Batch) -> tuple[jax.Array, Record]:
    loss, count, metrics = loss_fn(model, batch)
    return loss, Record(loss=loss, count=count, metrics=metrics)

  return score


def require_room(config: ConfigDict, peak: int | None) -> None:
  """Raises a `MemoryError` unless the replay of such an update should fit."""
  if peak is None:
    raise MemoryError('the compiler gives no estimate of its memory')

  needed = 2 * peak  # A guess: a replay copies the model, and reuses nothing.
  allowed = memory.allowed_bytes(config.memory_limit_mb)
  if needed > allowed:
    raise MemoryError(
      f'it may need {needed / memory.MIB:,.2f} MiB, and there is room for '
      f'{allowed / memory.MIB:,.2f}'
    )


def received_gradient(
  strategy: Strategy, model: nnx.Module, micro_batches: Batch
) -> list[np.ndarray]:
  """Updates a copy of the model, and returns the gradient that `tx` got."""
  model = copy.deepcopy(model)
  optimizer = nnx.Optimizer(model, strategy.tx, wrt=nnx.Param)
  strategy.update(model, optimizer, micro_batches)
  return jax.device_get(jax.tree.leaves(arrays.optimizer_state(optimizer)))


def compare(accumulated: list[np.ndarray], whole: Passes) -> Comparison:
  """Compares an accumulated gradient with the whole batch's, the true one."""
  gradient = flatten(accumulated)
  true_gradient = flatten(whole.grads)
  error = np.linalg.norm(gradient - true_gradient)
  true_norm = np.linalg.norm(true_gradient)
  return Comparison(
    difference=float(error / true_norm) if true_norm else None,
    memory=whole.memory,
    loss=whole.loss,
    grad_norm=float(true_norm),
    grads=jax.jit(watched.sample)(whole.grads),
  )


def flatten(tree: PyTree) -> np.ndarray:
  """Returns all the numbers in a tree of arrays as one vector."""
  return np.concatenate(jax.tree.leaves(tree), axis=None, dtype=float)


def possible_causes(model: nnx.Module) -> list[str]:
  """Lists what could make a trained model's updates depend on k."""
  causes = []
  if nnx.state(model, nnx.BatchStat):
    causes.append('BatchNorm, which sees one micro-batch at a time')

  keys_drawn = jax.tree.leaves(nnx.state(model, nnx.RngCount))
  if any(count.any() for count in keys_drawn):
    causes.append('dropout, whose masks depend on the split')

  if not causes:
    causes.append(
      'a mistake, 16-bit sums, or a loss that is no sum over examples'
    )

  if jax.default_backend() != 'cpu':
    causes.append(
      'reduced precision in matrix products, unless you have set '
      'JAX_DEFAULT_MATMUL_PRECISION=highest'
    )
  return causes
