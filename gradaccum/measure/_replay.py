"""An update in slow motion, so that its memory can be measured anywhere.

A compiled micro-step hides its activations. Here the forward pass returns them
as real arrays, and the backward pass is a second call.
"""

from collections.abc import Sequence
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradaccum import _state
from gradaccum import gradient
from gradaccum.accumulation import Tree
from gradaccum.measure import _abstract
from gradaccum.measure import _compile
from gradaccum.measure import _room
from gradaccum.measure import memory

FIELDS = 'bytes_before', 'bytes_after_forward', 'bytes_after_backward'


class Result(NamedTuple):
  grads: Tree  # The mean gradient, on the host.
  loss: float
  sizes: list[dict[str, int]]  # `FIELDS`, for each micro-step.


@dataclasses.dataclass
class Replay:
  """Replays a `forward`, such as `gradient.micro_step` takes.

  Attributes:
    forward: a `jax.tree_util.Partial`.
    resident: the bytes of the caller's arrays that count as in use. Whatever
      else the process holds is left out of the measurements.
    limit_mb: the most that it may need; 0 for whatever the device has.
  """

  forward: Any
  resident: int
  limit_mb: float
  _jobs: dict[tuple, list] = dataclasses.field(default_factory=dict)

  def size_up(self, weights: Tree, state: Tree, batch: Tree) -> Tree:
    """Returns the activations' shapes, or raises if they alone can't fit."""
    inputs = self.forward, weights, state, batch
    shapes = _compile.hasty(_forward_pass).eval_shape(inputs)
    _room.require(self.resident + memory.nbytes(shapes), self.limit_mb)
    return _abstract.on_mesh_of(shapes[0], weights)

  def compile(self, weights: Tree, state: Tree, batch: Tree) -> list:
    """Starts compiling both passes."""
    key = tuple(map(jax.typeof, jax.tree.leaves(batch)))
    if key not in self._jobs:
      inputs = self.forward, weights, state, batch
      activations = self.size_up(weights, state, batch)
      forward, backward = map(_compile.hasty, (_forward_pass, _backward_pass))
      self._jobs[key] = [
          _compile.start(forward.lower(inputs)),
          _compile.start(backward.lower(inputs, activations))]
    return self._jobs[key]

  def run(self, weights: Tree, state: Tree, batches: Sequence[Tree]) -> Result:
    """Accumulates over the batches, and measures after each pass."""
    # Holding the other arrays keeps their share of the measurements constant.
    others = jax.live_arrays()
    unrelated = memory.bytes_in_use() - self.resident
    total = zeros(weights) if len(batches) > 1 else None
    sizes, loss_sum, count_sum = [], 0.0, 0.0

    def in_use(*results: Tree) -> int:
      jax.block_until_ready(results)
      return memory.bytes_in_use() - unrelated

    for batch in batches:
      self._require_room(weights, state, batch, memory.nbytes(total))
      inputs = self.forward, weights, state, batch
      before = in_use(total)
      backward, new_state, sums = _compile.hasty(_forward_pass)(inputs)
      loss, count = map(float, sums)
      del sums
      after_forward = in_use(backward)
      grads = _compile.hasty(_backward_pass)(inputs, backward)
      del backward  # It held the activations.
      after_backward = in_use(grads)
      sizes.append(dict(zip(
          FIELDS, (before, after_forward, after_backward), strict=True)))
      if count:  # Padding alone adds nothing.
        add = _compile.hasty(optax.tree.add, donate_argnums=0)
        total = grads if total is None else add(total, grads)
        state = _resolve(new_state, inputs)
        loss_sum, count_sum = loss_sum + loss, count_sum + count
      del grads, new_state
    del others
    total = jax.device_get(zeros(weights) if total is None else total)
    count_sum = count_sum or 1.0
    return Result(
        jax.tree.map(lambda x: x / count_sum, total), loss_sum / count_sum,
        sizes)

  def _require_room(
      self, weights: Tree, state: Tree, batch: Tree, accumulator: int
  ) -> None:
    forward, backward = (
        job.result().memory_analysis()
        for job in self.compile(weights, state, batch))
    if forward and backward:
      working = max(
          forward.temp_size_in_bytes,
          backward.temp_size_in_bytes + backward.output_size_in_bytes)
      _room.require(
          self.resident + accumulator + forward.output_size_in_bytes + working,
          self.limit_mb)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Input:
  """Stands for an input. Returning it would copy it: a weight, say."""

  position: int


def _forward_pass(inputs: Tree) -> Tree:
  forward, weights, state, batch = inputs

  def summed_loss(weights: Tree) -> Tree:
    (loss, count, _), new_state = forward(weights, state, batch)
    return loss.astype(float), (new_state, count)

  loss, backward, (state, count) = jax.vjp(summed_loss, weights, has_aux=True)
  known = {id(x): _Input(i) for i, x in enumerate(jax.tree.leaves(inputs))}
  return jax.tree.map(
      lambda x: known.get(id(x), x), (backward, state)) + ((loss, count),)


def _backward_pass(inputs: Tree, backward: Any) -> Tree:
  return gradient._widen(_resolve(backward, inputs)(jnp.ones(()))[0])


def _resolve(tree: Tree, inputs: Tree) -> Tree:
  leaves = jax.tree.leaves(inputs)
  return jax.tree.map(
      lambda x: leaves[x.position] if isinstance(x, _Input) else x, tree,
      is_leaf=lambda x: isinstance(x, _Input))


def zeros(weights: Tree) -> Tree:
  """Returns an empty accumulator."""
  return _compile.hasty(_zeros)(weights)


def _zeros(weights: Tree) -> Tree:
  return _state.sharded_zeros(weights, float)
