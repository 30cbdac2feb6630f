"""Runs a forward and a backward pass apart, to observe the memory between them.

A compiled micro-step hides its activations. Here the forward pass returns them
as real arrays, and the backward pass is a second call.
"""

from collections.abc import Callable
import dataclasses
import functools
import math
from typing import Any, NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp
import optax

from gradaccum import gradient
from gradaccum.checks import trees
from gradaccum.core import guards
from gradaccum.core.flat import Flat
from gradaccum.core.jaxprs import is_key
from gradaccum.measure import memory, record, room, sizing
from gradaccum.measure.memory import Tree

# A replay runs only a few times, so optimising its machine code would not pay.
_UNOPTIMISED = {'xla_backend_optimization_level': 0}


class Result(NamedTuple):
  grads: dict[str, Any]  # Of the mean loss, by name.
  loss: float  # The summed one.
  divisor: float
  state: dict[int, Any]  # As the forward pass left it, by position in `Flat`.
  sizes: dict[str, int]  # The bytes in use, under the names in `record.BYTES`.


@dataclasses.dataclass
class Replay:
  """Replays a loss on any batch, or raises `MemoryError` if it won't fit."""

  loss_fn: Callable
  flat: Flat  # The model and the extra arguments.
  wrt: Any
  batches: list[Tree]  # The update's micro-batches.
  limit_mb: float  # The most that it may need; 0 for whatever the device has.

  def __post_init__(self) -> None:
    # Whatever else the process holds is left out of the measurements.
    self.resident = memory.nbytes((self.flat.arrays, self.batches))
    self._forward = jax.jit(self._forward_pass, compiler_options=_UNOPTIMISED)
    self._backward = jax.jit(_backward_pass, compiler_options=_UNOPTIMISED)

  def accumulate(
    self,
    batches: list[Tree],
    observe: Callable | None = None,
    arrays: list | None = None,
  ) -> tuple[dict, list, Tree]:
    """Runs `value_and_grad` on a copy of the model.

    Returns:
      The mean gradient by name, the arrays afterwards, and the loss and count
      of each micro-step, with what `observe` saw.
    """

    def loss_fn(*args: Any) -> Any:
      guards.check_result(result := self.loss_fn(*args))
      return *result[:2], result[:2]

    room.give_back()
    model, args = self.flat.merge(arrays or self.flat.arrays)
    (_, outputs), grads = gradient.value_and_grad(
      loss_fn, wrt=self.wrt, observe=observe
    )(model, batches, *args)
    return record.named(grads), Flat(model, args, self.wrt).arrays, outputs

  def run(
    self,
    batch: Tree,
    count: float | None = None,
    beside: int = 0,
    accumulates: bool = False,
    nudge: bool = False,
  ) -> Result:
    """Takes one batch's gradient, and measures after each pass.

    Args:
      batch: what the loss takes.
      count: what to divide by, if not the batch's own count.
      beside: bytes that take room meanwhile, but are not to be measured.
      accumulates: whether to hold an accumulator meanwhile.
      nudge: whether to change the weights' last bits first.
    """
    arrays = self.flat.arrays
    weights = arrays[: self.flat.trained]
    copies = (1 + accumulates + nudge) * sizing.accumulator_bytes(weights)
    self._require_room((arrays, batch), beside + copies)
    if nudge:
      arrays = jax.jit(trees.nudged)(weights) + arrays[len(weights) :]
    inputs = arrays, batch

    # Holding the other arrays keeps their share of the measurements constant.
    others = jax.live_arrays()
    unrelated = memory.nbytes(others) - self.resident

    def in_use(results: Tree) -> int:
      jax.block_until_ready(results)
      return memory.nbytes(jax.live_arrays()) - unrelated

    accumulator = gradient.zeros(weights).grads if accumulates else None
    before = in_use(accumulator)
    backward, state, sums = self._forward(inputs)
    loss, count = float(sums[0]), float(sums[1] if count is None else count)
    del sums
    after_forward = in_use(backward)
    grads = _divide(self._backward(inputs, backward), count or math.inf)
    del backward  # It held the activations.
    sizes = before, after_forward, in_use(grads)
    del others
    grads = optax.tree.cast_like(grads, weights)  # As `value_and_grad` rounds.
    return Result(
      record.named(self.flat.like_model(grads)),
      loss,
      count,
      _resolve(state, inputs),
      dict(zip(record.BYTES, sizes, strict=True)),
    )

  def draws(self) -> bool:
    """Whether the loss draws random numbers."""
    traced = self._forward.trace((self.flat.arrays, self.batches[0]))
    return 'random_bits' in str(traced.jaxpr)

  def _forward_pass(self, inputs: tuple) -> tuple:
    (arrays, batch), trained = inputs, self.flat.trained

    def objective(weights: list) -> tuple:
      (loss, count, _), after = self.flat.call(
        self.loss_fn, weights + arrays[trained:], batch
      )
      # The second term matters only if the count depends on the weights.
      mean = jax.lax.stop_gradient(loss / jnp.where(count == 0, 1, count))
      return (loss - mean * count).astype(float), (after, (loss, count))

    passes: Any = jax.vjp(objective, arrays[:trained], has_aux=True)
    _, backward, (after, sums) = passes
    known = {id(x): _Input(i) for i, x in enumerate(jax.tree.leaves(inputs))}
    nodes = map(self.flat.nodes.get, self.flat.paths)
    state = {
      i: after[i]
      for i, node in enumerate(nodes)
      if isinstance(node, nnx.Variable)
      and i not in self.flat.params
      and not isinstance(node, nnx.RngState)
      and not is_key(after[i])
    }
    return *jax.tree.map(lambda x: known.get(id(x), x), (backward, state)), sums

  def _require_room(self, inputs: tuple, extra: int) -> None:
    room.give_back()
    outputs = self._forward.eval_shape(inputs)
    held = self.resident + extra + memory.nbytes(outputs)
    room.require(held, self.limit_mb)  # Before anything compiles.

    # `run` reuses both of these compilations.
    forward = self._forward.lower(inputs).compile()
    activations = jax.tree.map(
      lambda x, layout: jax.ShapeDtypeStruct(
        x.shape,
        x.dtype,
        weak_type=x.weak_type,
        sharding=layout if len(layout.device_set) > 1 else None,
      ),
      outputs[0],
      forward.output_shardings[0],
    )
    backward = self._backward.lower(inputs, activations).compile()
    for program in forward, backward:
      if sizes := program.memory_analysis():
        room.require(held + sizes.temp_size_in_bytes, self.limit_mb)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Input:
  """Refers to an input, such as a weight. Returning the array would copy it."""

  position: int


def _backward_pass(inputs: tuple, backward: Callable) -> list:
  [grads] = _resolve(backward, inputs)(jnp.ones(()))
  return gradient.widen(grads)


@functools.partial(jax.jit, donate_argnums=0)
def _divide(grads: list, count: float) -> list:
  return [x * (1 / count) for x in grads]


def _resolve(tree: Tree, inputs: tuple) -> Tree:
  leaves = jax.tree.leaves(inputs)
  return jax.tree.map(
    lambda x: leaves[x.position] if isinstance(x, _Input) else x,
    tree,
    is_leaf=lambda x: isinstance(x, _Input),
  )
