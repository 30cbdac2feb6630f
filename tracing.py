"""Observes a micro-step: its gradients, and its memory pass by pass.

The gradients are observed inside the compiled calls that train. The memory
can't be, so `replay` runs each forward and backward pass again, by itself.
"""

import copy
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
  MemoryReading,
  Observation,
  PyTree,
  Replay,
  ScoreFn,
  Strategy,
  Switch,
)

# Momentum that decays at once. Its state is just the last gradient that it got.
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
  # That sum lacks this micro-step's gradient, and is already divided by count.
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
    The readings, in bytes on one device, and the mean loss and its gradient.
  """
  graphdef = nnx.graphdef(model)
  weights = nnx.state(model, nnx.Param)
  state = nnx.state(model, nnx.Not(nnx.Param))

  def forward(weights: nnx.State) -> tuple[jax.Array, jax.Array]:
    model_copy = nnx.merge(graphdef, weights, state, copy=True)
    loss, record = jax.jit(score)(model_copy, batch)
    return loss, record['count']

  # While this list exists, none of its arrays can be freed and spoil a reading.
  earlier_arrays = jax.live_arrays()

  def new_bytes() -> int:
    alive = memory.bytes_per_device(jax.live_arrays())
    return alive - memory.bytes_per_device(earlier_arrays)

  # `backward` is a function, and the arrays that it keeps are the activations.
  loss, backward, count = jax.vjp(forward, weights, has_aux=True)
  activation_bytes = new_bytes()

  (grads,) = backward(np.ones((), loss.dtype))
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
  score: ScoreFn,
  switch: Switch,
  model: nnx.Module,
  micro_batches: Batch,
  estimator: sizes.Estimator,
) -> Replay:
  """Measures the update that is about to be made, as far as memory allows."""
  batches = input_pipeline.unstack(micro_batches)
  k = len(batches)
  if jax.process_count() > 1:
    console.say('Skipped the replay: it runs on one host only.')
    return Replay(readings=[], comparison=None)

  readings: list[MemoryReading] = []
  with memory.skip_if_it_runs_out('the replay'):
    require_room(config, estimator.sizes(config.accumulation, k)['peak'])
    held = estimator.held_bytes(k)
    readings = [passes(score, model, batch, held).memory for batch in batches]

  comparison = None
  if readings and k > 1:
    with memory.skip_if_it_runs_out('the whole batch'):
      require_room(config, estimator.sizes('none', k=1)['peak'])
      superbatch = jax.tree.map(np.concatenate, micro_batches)
      whole = passes(score, model, superbatch, estimator.held_bytes(k=1))
      strategy = switch(config.accumulation, KEEP_GRADIENT, k)
      accumulated = received_gradient(strategy, model, micro_batches)
      comparison = compare(accumulated, whole)

  return Replay(readings, comparison)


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
  """Updates a copy of the model. Returns what `KEEP_GRADIENT` was given."""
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
      "an accelerator's coarse matrix products, unless you have set "
      'JAX_DEFAULT_MATMUL_PRECISION=highest'
    )
  return causes
