"""The training step that three benchmarks size and time."""

from collections.abc import Callable
import functools
import random
import time
from typing import Any, NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import gpt2
import gradaccum
from gradaccum.measure import gpus, memory

ADAMW = optax.adamw(1e-4)

Model = Any  # An NNX module that can be called on a batch's inputs.


class Batch(NamedTuple):
  inputs: np.ndarray
  labels: np.ndarray
  mask: np.ndarray  # Which labels are real.


class State(NamedTuple):
  weights: nnx.State
  others: nnx.State  # The model's other variables.
  opt_state: optax.OptState


class Trainer(NamedTuple):
  step: Callable[[State, Batch], State]  # Jitted.
  first_state: Callable[[], State]


# Returns the gradient of a batch's mean loss.
Gradient = Callable[[Model, Batch], nnx.State]


def images(rows: int) -> Batch:
  rng = np.random.default_rng(0)
  return Batch(
    inputs=rng.random((rows, 28, 28, 1), np.float32),
    labels=rng.integers(10, size=rows),
    mask=np.ones(rows, bool),
  )


def text(rows: int, length: int) -> Batch:
  """Returns random sentences, which are padded to `length`."""
  rng = np.random.default_rng(0)
  tokens = rng.integers(gpt2.WORDS, size=(rows, length + 1))
  real_lengths = rng.integers(1, length, size=rows)
  mask = np.arange(length) < real_lengths[:, None]
  return Batch(inputs=tokens[:, :-1], labels=tokens[:, 1:], mask=mask)


def loss_fn(
  model: Model, batch: Batch
) -> tuple[jax.Array, jax.Array, tuple[()]]:
  """Returns the summed loss, the count, and no aux."""
  inputs, labels, mask = batch
  logits = model(inputs).astype(jnp.float32)
  losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
  return losses.sum(where=mask), mask.sum(), ()


def whole(model: Model, batch: Batch) -> nnx.State:
  """The gradient of the mean loss, from one pass."""
  count = batch.mask.sum()

  def mean_loss(model: Model) -> jax.Array:
    loss, _, _ = loss_fn(model, batch)
    return loss / count

  return nnx.grad(mean_loss)(model)


def scan(k: int, in_place: bool = False) -> Gradient:
  """The same gradient, from `value_and_grad`."""
  accumulate = gradaccum.value_and_grad(loss_fn, k, in_place=in_place)

  def gradient(model: Model, batch: Batch) -> nnx.State:
    _, grads = accumulate(model, batch)
    return grads

  return gradient


def build(
  model: Model,
  tx: optax.GradientTransformation,
  gradient: Gradient = whole,
  donate: bool = True,
) -> Trainer:
  parts: Any = nnx.split(model, nnx.Param, ...)
  graphdef, weights, others = parts

  def step(state: State, batch: Batch) -> State:
    model = nnx.merge(graphdef, state.weights, state.others, copy=True)
    grads = gradient(model, batch)
    change, opt_state = tx.update(grads, state.opt_state, state.weights)
    weights = optax.apply_updates(state.weights, change)
    return State(weights, state.others, opt_state)

  def first_state() -> State:
    state = State(weights, others, tx.init(weights))
    return jax.tree.map(jnp.array, state)  # A copy, which a step may donate.

  return Trainer(jax.jit(step, donate_argnums=0 if donate else ()), first_state)


def peak(
  device: str,
  model: Model,
  batch: Batch,
  tx: optax.GradientTransformation,
  gradient: Gradient = whole,
  donate: bool = True,
) -> float:
  """Returns XLA's peak in MiB for a step from `build`, or else NaN."""
  trainer = build(model, tx, gradient, donate)
  state = jax.eval_shape(trainer.first_state)
  gpu = None if device == 'cpu' else device
  peak_bytes = memory.peak_of(trainer.step, state, batch, gpu=gpu)
  return np.nan if peak_bytes is None else peak_bytes / memory.MIB


def copies(
  device: str,
  model: Model,
  batch: Batch,
  tx: optax.GradientTransformation,
  donate: bool = True,
) -> float:
  """Returns the peak of a plain step, in copies of the weights."""
  weights_mib = memory.nbytes(nnx.state(model, nnx.Param)) / memory.MIB
  return peak(device, model, batch, tx, donate=donate) / weights_mib


@functools.cache
def devices(*names: str) -> list[str]:
  """Returns those GPUs, if we can compile for them, and then the CPU."""
  try:
    for name in names:
      gpus.devices(name)
  except ImportError as error:
    print(error)
    return ['cpu']
  return [*names, 'cpu']


def race(
  trainers: dict[str, Trainer], batch: Batch, rounds: int, calls: int = 1
) -> dict[str, list[float]]:
  """Returns each trainer's steps per second in each round.

  In a round, each trainer makes `calls` steps. Each round has a new order.
  """
  states = {name: trainer.first_state() for name, trainer in trainers.items()}
  rates: dict[str, list[float]] = {name: [] for name in trainers}
  for round_number in range(1 + rounds):
    order = random.Random(round_number).sample(list(trainers), len(trainers))
    for name in order:
      start = time.perf_counter()
      for _ in range(calls):
        states[name] = trainers[name].step(states[name], batch)
      jax.block_until_ready(states[name])
      seconds = time.perf_counter() - start

      if round_number > 0:  # The first round compiles.
        rates[name].append(calls / seconds)
  return rates
