"""Runs a forward and a backward pass apart, to observe the memory between them.

A compiled micro-step hides its activations. Here the forward pass returns them
as real arrays, and the backward pass is a second call.
"""

from collections.abc import Callable
import dataclasses
from typing import Any, NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp

from gradaccum import gradient
from gradaccum.measure import memory
from gradaccum.measure import record
from gradaccum.measure import room
from gradaccum.measure import sizing
from gradaccum.measure.memory import Tree

# A replay runs only a few times, so optimising its machine code would not pay.
_UNOPTIMISED = {'xla_backend_optimization_level': 0}


class Result(NamedTuple):
  grads: list  # Of the mean loss, times the count.
  loss: float
  examples: float  # The count.
  state: dict[int, Any]  # As the forward pass left it; see `Replay.state`.
  sizes: dict[str, int]  # The bytes in use, under the names in `record.BYTES`.


@dataclasses.dataclass
class Replay:
  """Replays a loss on any batch, or raises `MemoryError` if it won't fit.

  Attributes:
    loss_fn: as for `value_and_grad`.
    flat: the model and the extra arguments.
    wrt: which variables are trained.
    resident: the bytes of the caller's arrays that count as in use. Whatever
      else the process holds is left out of the measurements.
    limit_mb: the most that it may need; 0 for whatever the device has.
  """

  loss_fn: Callable
  flat: gradient.Flat
  wrt: Any
  resident: int
  limit_mb: float

  def __post_init__(self) -> None:
    self._forward = jax.jit(self._forward_pass, compiler_options=_UNOPTIMISED)
    self._backward = jax.jit(_backward_pass, compiler_options=_UNOPTIMISED)

  def state(self, arrays: list) -> dict[int, Any]:
    """Picks out the variables that are neither weights nor random streams."""
    nodes = [self.flat.nodes[path] for path in self.flat.paths]
    return {
        i: arrays[i] for i in range(self.flat.trained, len(arrays))
        if isinstance(nodes[i], nnx.Variable)
        and not isinstance(nodes[i], nnx.Param | nnx.RngState)}

  def accumulate(self, arrays: list, batches: list[Tree],
                 observe: Callable | None = None) -> tuple[dict, list, Tree]:
    """Runs `value_and_grad` on a copy of the model.

    Returns:
      The mean gradient by name, the arrays afterwards, and the loss and count
      of each micro-step, with what `observe` saw.
    """
    def loss_fn(*args: Any) -> Any:
      result = self.loss_fn(*args)
      if isinstance(result, tuple) and len(result) == 3:  # Or it is refused.
        return *result[:2], result[:2]
      return result

    model, args = self.flat.merge(arrays)
    (_, outputs), grads = gradient.value_and_grad(
        loss_fn, wrt=self.wrt, observe=observe)(model, batches, *args)
    after = gradient.Flat(model, args, self.wrt).arrays
    return record.named(grads), after, outputs

  def observe_memory(self, arrays: list, batches: list[Tree], rows: list[dict],
                     notes: list[str], beside: int) -> None:
    """Adds each micro-batch's memory to its row, or notes that it won't fit."""
    with room.if_it_fits('observing the memory', notes):
      for row, batch in zip(rows, batches, strict=True):
        row.update(self.run(arrays, batch, row['accumulator_bytes'] > 0,
                            beside).sizes)

  def run(self, arrays: list, batch: Tree, accumulates: bool = False,
          beside: int = 0) -> Result:
    """Takes one batch's gradient, and measures after each pass.

    Args:
      arrays: values for `flat.arrays`.
      batch: what the loss takes.
      accumulates: whether to hold an accumulator meanwhile.
      beside: bytes that take room meanwhile, but are not to be measured.
    """
    inputs, weights = (arrays, batch), arrays[:self.flat.trained]
    one_gradient = sizing.accumulator_bytes(weights)
    self._require_room(inputs, beside + (1 + accumulates) * one_gradient)

    # Holding the other arrays keeps their share of the measurements constant.
    others = jax.live_arrays()
    unrelated = memory.bytes_in_use() - self.resident

    def in_use(results: Tree) -> int:
      jax.block_until_ready(results)
      return memory.bytes_in_use() - unrelated

    accumulator = zeros(weights) if accumulates else None
    before = in_use(accumulator)
    backward, state, sums = self._forward(inputs)
    loss, count = map(float, sums)
    del sums
    after_forward = in_use(backward)
    grads = self._backward(inputs, backward)
    del backward  # It held the activations.
    sizes = before, after_forward, in_use(grads)
    del others
    return Result(grads, loss, count, _resolve(state, inputs),
                  dict(zip(record.BYTES, sizes, strict=True)))

  def _forward_pass(self, inputs: tuple) -> tuple:
    (arrays, batch), trained = inputs, self.flat.trained

    def objective(weights: list) -> tuple:
      (loss, count, _), after = self.flat.call(
          self.loss_fn, weights + arrays[trained:], batch)
      # The second term matters only if the count depends on the weights.
      mean = jax.lax.stop_gradient(loss / jnp.where(count == 0, 1, count))
      return (loss - mean * count).astype(float), (after, (loss, count))

    passes: Any = jax.vjp(objective, arrays[:trained], has_aux=True)
    _, backward, (after, sums) = passes
    known = {id(x): _Input(i) for i, x in enumerate(jax.tree.leaves(inputs))}
    return *jax.tree.map(
        lambda x: known.get(id(x), x), (backward, self.state(after))), sums

  def _require_room(self, inputs: tuple, extra: int) -> None:
    outputs = self._forward.eval_shape(inputs)
    held = self.resident + extra + memory.nbytes(outputs)
    room.require(held, self.limit_mb)  # Before anything compiles.

    # `run` reuses both of these compilations.
    forward = self._forward.lower(inputs).compile()
    activations = jax.tree.map(
        lambda x, layout: jax.ShapeDtypeStruct(
            x.shape, x.dtype, weak_type=x.weak_type,
            sharding=layout if len(layout.device_set) > 1 else None),
        outputs[0], forward.output_shardings[0])
    backward = self._backward.lower(inputs, activations).compile()
    for program in forward, backward:
      if sizes := program.memory_analysis():
        room.require(held + sizes.temp_size_in_bytes, self.limit_mb)


@jax.jit
def zeros(weights: Tree) -> Tree:
  """Returns an empty accumulator. Plain zeros would forget the sharding."""
  return jax.tree.map(lambda w: jnp.where(False, w, 0), gradient.widen(weights))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Input:
  """Refers to an input, such as a weight. Returning the array would copy it."""

  position: int


def _backward_pass(inputs: tuple, backward: Callable) -> list:
  [grads] = _resolve(backward, inputs)(jnp.ones(()))
  return gradient.widen(grads)


def _resolve(tree: Tree, inputs: tuple) -> Tree:
  leaves = jax.tree.leaves(inputs)
  return jax.tree.map(
      lambda x: leaves[x.position] if isinstance(x, _Input) else x, tree,
      is_leaf=lambda x: isinstance(x, _Input))
