"""The training step that three benchmarks size and time."""

from collections.abc import Callable
import functools
import random
import time
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import gpt2
import gradaccum
from gradaccum.measure import gpus, memory

ADAMW = optax.adamw(1e-4)


def images(rows: int) -> tuple:
  rng = np.random.default_rng(0)
  return (
    rng.random((rows, 28, 28, 1), np.float32),
    rng.integers(10, size=rows),
    np.ones(rows, bool),
  )


def text(rows: int, length: int) -> tuple:
  rng = np.random.default_rng(0)
  tokens = rng.integers(gpt2.WORDS, size=(rows, length + 1))
  mask = np.greater.outer(rng.integers(1, length, size=rows), range(length))
  return tokens[:, :-1], tokens[:, 1:], mask


def loss_fn(model: Any, batch: tuple) -> tuple:
  x, labels, mask = batch
  losses = optax.softmax_cross_entropy_with_integer_labels(
    model(x).astype(jnp.float32), labels
  )
  return losses.sum(where=mask), mask.sum(), ()


def whole(model: Any, batch: tuple) -> Any:
  """The gradient of the mean loss, from one pass."""
  count = batch[2].sum()
  return nnx.grad(lambda model: loss_fn(model, batch)[0] / count)(model)


def scan(k: int, **options: Any) -> Callable:
  accumulate = gradaccum.value_and_grad(loss_fn, k, **options)
  return lambda model, batch: accumulate(model, batch)[1]


def build(
  model: Any,
  tx: Any,
  gradient: Callable = whole,
  donate: bool = True,
  wrt: Any = nnx.Param,
) -> tuple[Callable, Callable]:
  """Returns a jitted step, and a function that makes its first state."""
  parts: Any = nnx.split(model, wrt, ...)
  graphdef, weights, frozen = parts

  def step(state: tuple, batch: tuple) -> tuple:
    weights, frozen, opt_state = state
    grads = gradient(nnx.merge(graphdef, weights, frozen, copy=True), batch)
    change, opt_state = tx.update(grads, opt_state, weights)
    return optax.apply_updates(weights, change), frozen, opt_state

  def start() -> tuple:
    return jax.tree.map(jnp.array, (weights, frozen, tx.init(weights)))

  return jax.jit(step, donate_argnums=0 if donate else ()), start


def peak(
  device: str, model: Any, batch: tuple, *how: Any, **options: Any
) -> float:
  """Returns XLA's peak in MiB for a step from `build`."""
  step, start = build(model, *how, **options)
  gpu = None if device == 'cpu' else device
  size = memory.peak_of(step, jax.eval_shape(start), batch, gpu=gpu)
  return (size or np.nan) / memory.MIB


def copies(device: str, model: Any, *how: Any, **options: Any) -> float:
  """Returns that peak in copies of the weights."""
  weights = memory.nbytes(nnx.state(model, nnx.Param)) / memory.MIB
  return peak(device, model, *how, **options) / weights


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
  steps: dict[str, tuple], batch: tuple, rounds: int, calls: int = 1
) -> dict[str, list[float]]:
  """Returns calls per second in each round. Each round has a new order."""
  states = {name: start() for name, (_, start) in steps.items()}
  rates: dict[str, list[float]] = {name: [] for name in steps}
  for i in range(1 + rounds):
    for name in random.Random(i).sample(list(steps), len(steps)):
      began = time.perf_counter()
      for _ in range(calls):
        states[name] = steps[name][0](states[name], batch)
      jax.block_until_ready(states[name])
      if i:  # The first round compiles.
        rates[name].append(calls / (time.perf_counter() - began))
  return rates
