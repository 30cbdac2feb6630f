"""Runs a forward and a backward pass apart, to observe the memory between them.

A compiled micro-step hides its activations. Here the forward pass returns them
as real arrays, and the backward pass is a second call.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp
import optax

from gradaccum import gradient
from gradaccum.checks import trees
from gradaccum.checks.trees import Tree
from gradaccum.core import guards, micro_step
from gradaccum.core.flat import Flat, LossFn
from gradaccum.core.jaxprs import is_key
from gradaccum.measure import memory, record, room, sizing

# Variables that are neither weights nor random keys, by position in `Flat`.
State = dict[int, jax.Array]

# A replay runs only a few times, so optimising its machine code would not pay.
_UNOPTIMISED = {'xla_backend_optimization_level': 0}


class Sums(NamedTuple):
  loss: jax.Array
  examples: jax.Array  # The count.


class Accumulated(NamedTuple):
  """What one call of `value_and_grad` gave."""

  grads: record.NamedArrays  # Of the mean loss.
  arrays: list[jax.Array]  # Those of `Flat`, as the micro-steps left them.
  sums: Sums  # With a number for each micro-step.
  observations: record.Observation | None  # The same, if a weight was watched.


class Replayed(NamedTuple):
  """What one forward and one backward pass gave."""

  grads: record.NamedArrays  # Of the summed loss over `divisor`.
  loss_sum: float
  divisor: float
  state: State  # As the forward pass left it.
  reading: record.MemoryReading


class _Inputs(NamedTuple):
  arrays: list[jax.Array]  # Those of `Flat`.
  batch: Tree


class _Forward(NamedTuple):
  backward: Tree  # The function from `jax.vjp`, which holds the activations.
  state: State
  sums: Sums


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _InputReference:
  """Stands for an input, such as a weight. Returning that would copy it."""

  position: int  # Among the leaves of `_Inputs`.


class Replay:
  """Runs a loss on any batch, or raises `MemoryError` if that won't fit.

  Attributes:
    flat: the model and the loss's extra arguments. They are never changed.
    arrays: all their arrays.
    weights: the first of those, which are trained.
    batches: the update's micro-batches.
    limit_mb: the most that a run may need; 0 for whatever the device has.
  """

  def __init__(
    self,
    loss_fn: LossFn,
    flat: Flat,
    wrt: nnx.filterlib.Filter,
    batches: list[Tree],
    limit_mb: float,
  ) -> None:
    self._loss_fn = loss_fn
    self._wrt = wrt
    self.flat = flat
    self.arrays: list[Tree] = flat.arrays
    self.weights = self.arrays[: flat.trained]
    self.batches = batches
    self.limit_mb = limit_mb

    # Whatever else the process holds is left out of the measurements.
    self._resident_bytes = memory.nbytes((flat.arrays, batches))
    self._forward = jax.jit(self._forward_pass, compiler_options=_UNOPTIMISED)
    self._backward = jax.jit(_backward_pass, compiler_options=_UNOPTIMISED)

  def accumulate(
    self,
    batches: list[Tree],
    weight: str | None = None,
    arrays: list[jax.Array] | None = None,
  ) -> Accumulated:
    """Runs `value_and_grad` on a copy of the model.

    Args:
      batches: the micro-batches.
      weight: the weight to observe in each micro-step, if any.
      arrays: what to use in place of `self.arrays`, as under `jax.jit`.
    """

    def loss_with_sums_as_aux(*args: Tree) -> tuple[jax.Array, jax.Array, Sums]:
      result: Tree = self._loss_fn(*args)  # Anything, until it is checked.
      guards.check_result(result)
      loss, count, _ = result
      return loss, count, Sums(loss, count)

    observe = None
    if weight:
      observe = functools.partial(record.observe, weight=weight)
    value_and_grad = gradient.value_and_grad(
      loss_with_sums_as_aux, wrt=self._wrt, observe=observe
    )

    room.give_back()
    model, args = self.flat.merge(arrays or self.arrays)
    (_, aux), grads = value_and_grad(model, batches, *args)
    sums, observations = aux if observe else (aux, None)
    arrays_after: list[Tree] = Flat(model, args, self._wrt).arrays
    return Accumulated(record.named(grads), arrays_after, sums, observations)

  def run(
    self,
    batch: Tree,
    *,
    divisor: float | None = None,
    other_bytes: int = 0,
    with_accumulator: bool = False,
    nudge: bool = False,
  ) -> Replayed:
    """Takes one batch's gradient, and reads the memory after each pass.

    Args:
      batch: what the loss takes.
      divisor: what to divide by, if not the batch's own count.
      other_bytes: what takes room meanwhile, but is not to be measured.
      with_accumulator: whether to hold an accumulator meanwhile.
      nudge: whether to change the weights' last bits first.
    """
    arrays = self.arrays
    # The gradient, the accumulator and the nudged weights are a copy each.
    copies = 1 + int(with_accumulator) + int(nudge)
    copies_bytes = copies * sizing.accumulator_bytes(self.weights)
    self._require_room(_Inputs(arrays, batch), other_bytes + copies_bytes)
    if nudge:
      arrays = jax.jit(trees.nudged)(self.weights) + arrays[self.flat.trained :]
    inputs = _Inputs(arrays, batch)

    # Holding the arrays that are alive now keeps their share constant.
    already_alive = jax.live_arrays()
    unrelated_bytes = memory.nbytes(already_alive) - self._resident_bytes

    def bytes_in_use(awaited: Tree) -> int:
      jax.block_until_ready(awaited)
      return memory.nbytes(jax.live_arrays()) - unrelated_bytes

    accumulator = None
    if with_accumulator:
      accumulator = micro_step.zeros(self.weights).grads
    bytes_before = bytes_in_use(accumulator)

    backward, state, sums = self._forward(inputs)
    loss_sum = float(sums.loss)
    divisor = float(sums.examples if divisor is None else divisor)
    del sums
    bytes_after_forward = bytes_in_use(backward)

    # A batch that counts 0 gets a gradient of 0.
    grads = _divide(self._backward(inputs, backward), divisor or math.inf)
    del backward  # Frees the activations.
    bytes_after_backward = bytes_in_use(grads)
    del already_alive

    grads = optax.tree.cast_like(grads, self.weights)  # As `value_and_grad`.
    return Replayed(
      grads=record.named(self.flat.like_model(grads)),
      loss_sum=loss_sum,
      divisor=divisor,
      state=_resolve_references(state, inputs),
      reading=record.MemoryReading(
        bytes_before=bytes_before,
        bytes_after_forward=bytes_after_forward,
        bytes_after_backward=bytes_after_backward,
      ),
    )

  def draws_random_numbers(self) -> bool:
    traced = self._forward.trace(_Inputs(self.arrays, self.batches[0]))
    return 'random_bits' in str(traced.jaxpr)

  def _forward_pass(self, inputs: _Inputs) -> _Forward:
    weights = inputs.arrays[: self.flat.trained]
    untrained = inputs.arrays[self.flat.trained :]

    def objective(
      weights: list[jax.Array],
    ) -> tuple[jax.Array, tuple[State, Sums]]:
      (loss, count, _), arrays_after = self.flat.call(
        self._loss_fn, weights + untrained, inputs.batch
      )
      state = {i: arrays_after[i] for i in self._state_positions(arrays_after)}
      # The quotient rule. The second term has a gradient only if the count
      # depends on the weights.
      mean = jax.lax.stop_gradient(loss / jnp.where(count == 0, 1, count))
      return (loss - mean * count).astype(float), (state, Sums(loss, count))

    outputs = jax.vjp(objective, weights, has_aux=True)
    _, backward, (state, sums) = outputs
    return _Forward(
      _refer_to_inputs(backward, inputs), _refer_to_inputs(state, inputs), sums
    )

  def _state_positions(self, arrays: list[jax.Array]) -> list[int]:
    positions = []
    for i, path in enumerate(self.flat.paths):
      node = self.flat.nodes[path]
      is_weight = i in self.flat.params
      is_random = isinstance(node, nnx.RngState) or is_key(arrays[i])
      if isinstance(node, nnx.Variable) and not is_weight and not is_random:
        positions.append(i)
    return positions

  def _require_room(self, inputs: _Inputs, extra_bytes: int) -> None:
    """Raises `MemoryError` unless both passes fit."""
    room.give_back()
    outputs = self._forward.eval_shape(inputs)
    held_bytes = self._resident_bytes + extra_bytes + memory.nbytes(outputs)
    room.require(held_bytes, self.limit_mb)  # Before anything compiles.

    # `run` reuses both of these compilations.
    forward = self._forward.lower(inputs).compile()
    activations = jax.tree.map(
      _with_sharding, outputs.backward, forward.output_shardings.backward
    )
    backward = self._backward.lower(inputs, activations).compile()
    for program in forward, backward:
      if sizes := program.memory_analysis():
        room.require(held_bytes + sizes.temp_size_in_bytes, self.limit_mb)


def _backward_pass(inputs: _Inputs, backward: Tree) -> list[jax.Array]:
  backward = _resolve_references(backward, inputs)
  (grads,) = backward(jnp.ones(()))
  return micro_step.widen(grads)


@functools.partial(jax.jit, donate_argnums=0)
def _divide(grads: list[jax.Array], divisor: float) -> list[jax.Array]:
  return [grad * (1 / divisor) for grad in grads]


def _with_sharding(
  shape: jax.ShapeDtypeStruct, sharding: jax.sharding.Sharding
) -> jax.ShapeDtypeStruct:
  return jax.ShapeDtypeStruct(
    shape.shape,
    shape.dtype,
    weak_type=shape.weak_type,
    sharding=sharding if len(sharding.device_set) > 1 else None,
  )


def _refer_to_inputs(tree: Tree, inputs: _Inputs) -> Tree:
  """Replaces each leaf that is one of the inputs by a reference to it."""
  references = {
    id(leaf): _InputReference(position)
    for position, leaf in enumerate(jax.tree.leaves(inputs))
  }
  return jax.tree.map(lambda leaf: references.get(id(leaf), leaf), tree)


def _resolve_references(tree: Tree, inputs: _Inputs) -> Tree:
  """Undoes `_refer_to_inputs`."""
  leaves = jax.tree.leaves(inputs)

  def is_reference(node: Tree) -> bool:
    return isinstance(node, _InputReference)

  def resolve(node: Tree) -> jax.Array:
    return leaves[node.position] if is_reference(node) else node

  return jax.tree.map(resolve, tree, is_leaf=is_reference)
