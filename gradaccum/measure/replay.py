"""An update in slow motion, so that its activations can be observed anywhere.

A compiled micro-step hides them. Here the forward pass returns them as real
arrays, and the backward pass is a second call.
"""

from collections.abc import Callable, Iterator, Sequence
import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradaccum import checks
from gradaccum import gradient
from gradaccum.measure import memory
from gradaccum.measure import record
from gradaccum.measure import room
from gradaccum.measure import sizing
from gradaccum.measure.memory import Tree

FIELDS = 'bytes_before', 'bytes_after_forward', 'bytes_after_backward'
# A replay runs once or twice, so optimising its machine code would not pay.
_jit_once = functools.partial(
    jax.jit, compiler_options={'xla_backend_optimization_level': 0})


class Sums(NamedTuple):
  grads: Tree
  loss: float
  counted: float
  sizes: list[dict[str, int]]  # `FIELDS`, for each micro-step.


@dataclasses.dataclass
class Replay:
  """Replays micro-batches, or raises `MemoryError` if they won't fit.

  Attributes:
    forward: a `jax.tree_util.Partial`, such as `gradient.micro_step` takes.
    weights: its first argument.
    state: its second.
    resident: the bytes of the caller's arrays that count as in use. Whatever
      else the process holds is left out of the measurements.
    limit_mb: the most that it may need; 0 for whatever the device has.
  """

  forward: Any
  weights: Tree
  state: Tree
  resident: int
  limit_mb: float

  def run(
      self, batches: Sequence[Tree], accumulates: bool = False, beside: int = 0
  ) -> Sums:
    """Accumulates over the batches, and measures after each pass.

    Args:
      batches: the micro-batches.
      accumulates: whether even a single one has an accumulator.
      beside: bytes that take room meanwhile, but are not to be measured.
    """
    accumulates = accumulates or len(batches) > 1
    held = accumulates * sizing.accumulator_bytes(self.weights)
    for batch in {_shapes(batch): batch for batch in batches}.values():
      self._require_room(batch, held + beside)

    # Holding the other arrays keeps their share of the measurements constant.
    others = jax.live_arrays()
    unrelated = memory.bytes_in_use() - self.resident
    total = zeros(self.weights) if accumulates else None
    state, sizes, loss_sum, count_sum = self.state, [], 0.0, 0.0

    def in_use(*results: Tree) -> int:
      jax.block_until_ready(results)
      return memory.bytes_in_use() - unrelated

    for batch in batches:
      inputs = self.forward, self.weights, state, batch
      before = in_use(total)
      backward, new_state, sums = _forward_pass(inputs)
      loss, count = map(float, sums)
      del sums
      after_forward = in_use(backward)
      grads = _backward_pass(inputs, backward)
      del backward  # It held the activations.
      sizes.append(dict(zip(
          FIELDS, (before, after_forward, in_use(grads)), strict=True)))

      if count:  # Padding alone adds nothing.
        total = grads if total is None else _add(total, grads)
        state = _resolve(new_state, inputs)
        loss_sum, count_sum = loss_sum + loss, count_sum + count
      del grads, new_state
    del others

    total = zeros(self.weights) if total is None else total
    return Sums(total, loss_sum, count_sum, sizes)

  def explain(
      self, superbatch: Tree, rows: Sequence[int], notes: list[str]
  ) -> checks.Verdict | None:
    """Seeks why micro-batches of so many rows don't add up to the whole."""

    def run(groups: Sequence[np.ndarray]) -> Tree:
      sums = self.run([checks.take(superbatch, group) for group in groups])
      return gradient.divide(sums.grads, jnp.asarray(sums.counted))

    with room.if_it_fits('the search for a cause', notes):
      need = checks.bytes_to_diagnose(optax.tree.size(self.weights), len(rows))
      if need > min(
          room.free_on_host(), self.limit_mb * memory.MIB or math.inf):
        raise MemoryError(f'it needs about {need / memory.MIB:,.0f} MiB')
      ends = np.cumsum(rows)
      return checks.diagnose(run, np.split(np.arange(ends[-1]), ends[:-1]))
    return None

  def _require_room(self, batch: Tree, beside: int) -> None:
    inputs = self.forward, self.weights, self.state, batch
    outputs = _forward_pass.eval_shape(inputs)
    held = self.resident + beside + memory.nbytes(outputs)
    grads = sizing.accumulator_bytes(self.weights)
    room.require(held + grads, self.limit_mb)  # Before anything compiles.

    # Both calls below reuse these compilations.
    forward = _forward_pass.lower(inputs).compile()
    activations = jax.tree.map(
        lambda x, layout: jax.ShapeDtypeStruct(
            x.shape, x.dtype, weak_type=x.weak_type,
            sharding=layout if len(layout.device_set) > 1 else None),
        outputs[0], forward.output_shardings[0])
    backward = _backward_pass.lower(inputs, activations).compile()
    if sizes := [x for x in (
        forward.memory_analysis(), backward.memory_analysis()) if x]:
      working = max(x.temp_size_in_bytes for x in sizes)
      room.require(held + grads + working, self.limit_mb)


def difference(grads: Tree, whole: Tree, count: float) -> float | None:
  """Returns how far a mean gradient is from `whole / count`, over its norm."""
  pairs = zip(*map(_on_host, (grads, whole)), strict=True)
  gap = _norm(ours - theirs / (count or 1) for ours, theirs in pairs)
  return record.ratio(gap * abs(count), _norm(_on_host(whole)))


def compare(grads: Tree, whole: Sums, count: float, weight: str) -> record.Row:
  """Returns what the last row of a trace says of the whole batch."""
  watched = float(record.read(whole.grads, weight))
  return {
      'difference': difference(grads, whole.grads, count),
      'whole_batch': {
          'loss': record.ratio(whole.loss, count),
          'grad_norm': record.ratio(_norm(_on_host(whole.grads)), count),
          'watched_grad': record.ratio(watched, count), **whole.sizes[0]}}


@jax.jit
def zeros(weights: Tree) -> Tree:
  """Returns an empty accumulator. Plain zeros would forget the sharding."""
  return jax.tree.map(lambda w: jnp.where(False, _widen(w), 0), weights)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Input:
  """Stands for an input. Returning it would copy it: a weight, say."""

  position: int


@_jit_once
def _forward_pass(inputs: Tree) -> Tree:
  forward, weights, state, batch = inputs

  def summed_loss(weights: Tree) -> Tree:
    (loss, count, _), new_state = forward(weights, state, batch)
    return loss.astype(float), (new_state, count)

  loss, backward, (state, count) = jax.vjp(summed_loss, weights, has_aux=True)
  known = {id(x): _Input(i) for i, x in enumerate(jax.tree.leaves(inputs))}
  return jax.tree.map(
      lambda x: known.get(id(x), x), (backward, state)) + ((loss, count),)


@_jit_once
def _backward_pass(inputs: Tree, backward: Callable) -> Tree:
  [grads] = _resolve(backward, inputs)(jnp.ones(()))
  return jax.tree.map(_widen, grads)


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: Tree, grads: Tree) -> Tree:
  return optax.tree.add(total, grads)


def _resolve(tree: Tree, inputs: Tree) -> Tree:
  leaves = jax.tree.leaves(inputs)
  return jax.tree.map(
      lambda x: leaves[x.position] if isinstance(x, _Input) else x, tree,
      is_leaf=lambda x: isinstance(x, _Input))


def _widen(x: jax.Array) -> jax.Array:
  return x.astype(jnp.result_type(x, jnp.float32))


def _shapes(batch: Tree) -> tuple:
  return tuple(map(np.shape, jax.tree.leaves(batch)))


def _on_host(tree: Tree) -> Iterator[np.ndarray]:
  """An array at a time, since all of a large model may not fit again."""
  return map(np.asarray, jax.tree.leaves(tree))


def _norm(arrays: Iterator[np.ndarray]) -> float:
  return math.sqrt(sum(np.square(x, dtype=float).sum() for x in arrays))
