"""What train.py's two steps are compared with: a Python loop, and no loop.

Each takes train.py's `micro_step`, and then what `scan_update` takes. Each
returns a list, with the scores of each micro-step and what `observe` saw.
"""

from collections.abc import Callable
import operator
from typing import Any

from flax import nnx
import jax
import optax

from gradaccum import edge_cases
from gradaccum import gradient


@nnx.jit(static_argnums=(0, 4, 5), donate_argnums=(1, 2))
def whole_update(
    micro_step: Callable, model: nnx.Module, optimizer: nnx.Optimizer,
    superbatch: Any, k: int, observe: Callable,
) -> list:
  """No accumulation: the whole superbatch at once, whatever k is."""
  grads, scores = micro_step(model, superbatch)
  grads = optax.tree.cast(grads, float)
  seen = observe(model, grads, grads)

  _, count, _ = scores
  _optimize(model, optimizer, grads, count)
  return [(scores, seen)]


def loop_update(
    micro_step: Callable, model: nnx.Module, optimizer: nnx.Optimizer,
    superbatch: Any, k: int, observe: Callable,
) -> list:
  """The PyTorch habit: zero the gradients, add k times, then apply."""
  batches, outputs = gradient.split(superbatch, k), []
  sums = _zeros_like((nnx.state(model, nnx.Param), 0))  # Accumulator and count.
  for i in range(k):
    batch = jax.tree.map(operator.itemgetter(i), batches)
    sums, output = _add(micro_step, model, sums, batch, observe, i == k - 1)
    outputs.append(output)

  _apply(model, optimizer, *sums)
  return outputs


@jax.jit
def _zeros_like(tree: Any) -> Any:
  return optax.tree.zeros_like(tree, float)


@nnx.jit(static_argnums=(0, 4), donate_argnums=(1, 2))
def _add(
    micro_step: Callable, model: nnx.Module, sums: tuple, batch: Any,
    observe: Callable, is_last: Any,
) -> tuple:
  before = edge_cases.shallow_copy(nnx.state(model, nnx.Param))
  grads, scores = micro_step(model, batch)
  # If the forward pass writes to the weights, keep only the last write.
  nnx.update(model, edge_cases.where_written(
      lambda new, old: jax.lax.select(is_last, new, old),
      nnx.state(model, nnx.Param), before))

  _, count, _ = scores
  accumulator, count = optax.tree.add(sums, (grads, count))
  return (accumulator, count), (scores, observe(model, grads, accumulator))


def _optimize(
    model: nnx.Module, optimizer: nnx.Optimizer, accumulator: Any, count: Any
) -> None:
  mean = gradient.divide(accumulator, count)
  weights = nnx.state(model, nnx.Param)
  optimizer.update(model, optax.tree.cast_like(mean, weights))


_apply = nnx.jit(_optimize, donate_argnums=(0, 1))
