"""`optax.MultiSteps` that weights by count.

This file needs only JAX and Optax, and can be copied out alone. Start reading
at `_Accumulation.update`, which is one micro-step.
"""

from collections.abc import Callable, Hashable
import dataclasses
import numbers
from typing import Any, NamedTuple

import jax
from jax import lax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jax.typing import DTypeLike
import optax

PyTree = Any
AxisName = Hashable | tuple[Hashable, ...]
Schedule = Callable[[jax.Array], ArrayLike]  # From the updates so far to k.
# `should_skip(grads, gradient_step, params)` gives a boolean, and any state.
ShouldSkip = Callable[[PyTree, jax.Array, PyTree], tuple[ArrayLike, PyTree]]


class _StateFields(NamedTuple):
  # Optax's fields.
  mini_step: jax.Array  # Micro-batches since the last update.
  gradient_step: jax.Array  # Updates so far.
  inner_opt_state: optax.OptState
  acc_grads: optax.Updates  # The accumulator: their mean gradient, by count.
  skip_state: PyTree = ()
  # Our own. The defaults are for a state that comes from Optax.
  acc_count: ArrayLike = 0.0  # The sum of those micro-batches' counts.
  empty_steps: ArrayLike = 0  # How many of them counted 0.
  acc_value: ArrayLike = 0.0  # The mean of their `value`s.
  value_count: ArrayLike = 0.0  # The sum of the counts behind that mean.


class MultiStepsState(_StateFields, optax.MultiStepsState):
  """Optax's state with four more scalars, and an instance of Optax's class."""

  __slots__ = ()


_NUM_OPTAX_FIELDS = len(optax.MultiStepsState._fields)


class MultiSteps(optax.GradientTransformationExtraArgs):
  """Accumulates k gradients, then runs an optimizer once, on their mean.

  Its `update` takes the gradient of a micro-batch's mean loss, and also:

  * `count`: that micro-batch's examples or tokens; by default 1.
  * `flush`: true to end the update early.
  * `axis_name`: under `pmap` or `shard_map`, the axes whose devices each give
    their own gradient and count; or `()`, if there is nothing to add.
  * `value`: the mean loss. `opt` gets it accumulated as the gradients are, and
    any other argument from the update's last call.

  Args:
    opt: the inner optimizer.
    every_k_schedule: k, or a function from the number of updates so far to k.
      Its result is rounded. Under `jit`, a result below 1 acts as 1.
    use_grad_mean: if false, `opt` gets the sum of `count * grads`.
    should_skip_update_fn: as in Optax. A skipped micro-batch adds nothing, and
      is not one of the k.
    accumulator_dtype: by default, float32 or the weights' type if it is wider.
  """

  # `optax.chain` drops `count` unless this is an instance of its base class,
  # which is the named tuple `(init, update)`. A tuple is built in `__new__`.
  def __new__(
    cls,
    opt: optax.GradientTransformation,
    every_k_schedule: int | Schedule,
    use_grad_mean: bool = True,
    should_skip_update_fn: ShouldSkip | None = None,
    accumulator_dtype: DTypeLike | None = None,
  ) -> 'MultiSteps':
    k = every_k_schedule
    is_positive_integer = isinstance(k, numbers.Integral) and k >= 1
    if not is_positive_integer and not callable(k):
      raise ValueError(f'k must be an integer of at least 1, not {k!r}.')

    accumulation = _Accumulation(
      opt=optax.with_extra_args_support(opt),
      k=k,
      use_mean=use_grad_mean,
      should_skip=should_skip_update_fn or _never_skip,
      dtype=accumulator_dtype,
    )
    tuple_class = _CopyableMultiSteps if cls is MultiSteps else cls
    return super().__new__(tuple_class, accumulation.init, accumulation.update)

  @property
  def inner_opt(self) -> optax.GradientTransformationExtraArgs:
    accumulation = self.init.__self__
    return accumulation.opt

  def has_updated(self, state: MultiStepsState) -> jax.Array:
    """Whether the last micro-batch that was not skipped ended an update."""
    # `[...]` reads an array, and also the variable that NNX wraps one in.
    return (state.mini_step[...] == 0) & (state.gradient_step[...] > 0)

  def gradient_transformation(self) -> optax.GradientTransformationExtraArgs:
    return optax.GradientTransformationExtraArgs(self.init, self.update)


@jax.tree_util.register_static
class _CopyableMultiSteps(MultiSteps):
  """A `MultiSteps` whose constructor takes `(init, update)` again.

  Pickle, dataclasses and Linen copy a named tuple by calling its class with its
  fields, which `MultiSteps.__new__` would take for an optimizer and a k.
  """

  __new__ = optax.GradientTransformationExtraArgs.__new__


class _MicroBatch(NamedTuple):
  """What `update` is told about one micro-batch."""

  grads: optax.Updates  # Of its mean loss.
  value: ArrayLike | None  # Its mean loss, if that was given.
  count: jax.Array  # type: ignore[assignment]  # It hides `tuple.count`.
  flush: jax.Array


class _Applied(NamedTuple):
  change: optax.Updates  # Zeros, unless an update was due.
  opt_state: optax.OptState
  accumulator: optax.Updates  # Zeros, if an update was due.


@dataclasses.dataclass(eq=False)
class _Accumulation:
  """The settings of a `MultiSteps`, and its two functions."""

  opt: optax.GradientTransformationExtraArgs
  k: int | Schedule
  use_mean: bool
  should_skip: ShouldSkip
  dtype: DTypeLike | None

  def init(self, params: optax.Params) -> MultiStepsState:
    with jax.ensure_compile_time_eval():  # Checks the first k, even if jitted.
      self._k_at(jnp.int32(0))

    zero_grads = optax.tree.zeros_like(params)
    _, skip_state = self.should_skip(zero_grads, jnp.int32(0), params)
    return MultiStepsState(
      mini_step=jnp.int32(0),
      gradient_step=jnp.int32(0),
      inner_opt_state=self.opt.init(params),
      acc_grads=jax.tree.map(self._empty_accumulator, params),
      skip_state=skip_state,
      acc_count=jnp.zeros(()),
      empty_steps=jnp.int32(0),
      acc_value=jnp.zeros(()),
      value_count=jnp.zeros(()),
    )

  def update(
    self,
    updates: optax.Updates,
    state: optax.MultiStepsState,
    params: optax.Params | None = None,
    *,
    count: ArrayLike | None = None,
    flush: ArrayLike = False,
    axis_name: AxisName | None = None,
    **extra: Any,
  ) -> tuple[optax.Updates, optax.MultiStepsState]:
    """Adds one micro-batch, and runs the optimizer if an update is due."""
    old = MultiStepsState(*state)  # It may be Optax's.
    value = extra.get('value')
    batch = _read_micro_batch(updates, value, count, flush, axis_name)

    skip, skip_state = self.should_skip(batch.grads, old.gradient_step, params)
    skip = _scalar("should_skip_update_fn's result", skip, bool)
    batch = batch._replace(count=jnp.where(skip, 0, batch.count))

    added = self._add(old, batch, skip)
    if batch.value is not None:
      value_dtype = jnp.result_type(batch.value, 0.0)
      extra['value'] = jnp.asarray(added.acc_value).astype(value_dtype)

    def run_opt(
      accumulator: optax.Updates, opt_state: optax.OptState
    ) -> tuple[optax.Updates, optax.OptState]:
      grads = optax.tree.cast_like(accumulator, batch.grads)
      return self.opt.update(grads, opt_state, params, **extra)

    mini_step = old.mini_step + ~skip  # One more, unless it is skipped.
    is_full = mini_step >= self._k_at(old.gradient_step)
    due = (mini_step > 0) & (batch.flush | is_full)
    applied = _apply_if(due, run_opt, added.acc_grads, old.inner_opt_state)

    is_empty = (batch.count == 0) & ~skip
    empty_steps = jnp.int32(old.empty_steps) + is_empty
    mini_step = _zero_if(due, mini_step)
    gradient_step = old.gradient_step + due
    acc_count, empty_steps, acc_value, value_count = _zero_if(
      due, (added.acc_count, empty_steps, added.acc_value, added.value_count)
    )
    new = MultiStepsState(
      mini_step=mini_step,
      gradient_step=gradient_step,
      inner_opt_state=applied.opt_state,
      acc_grads=applied.accumulator,
      skip_state=skip_state,
      acc_count=acc_count,
      empty_steps=empty_steps,
      acc_value=acc_value,
      value_count=value_count,
    )

    # Optax's state keeps its type, as a scan requires, unless we have more to
    # store in it.
    if len(state) == _NUM_OPTAX_FIELDS and count is None and value is None:
      return applied.change, type(state)(*new[:_NUM_OPTAX_FIELDS])
    return applied.change, new

  def _add(
    self, state: MultiStepsState, batch: _MicroBatch, skip: jax.Array
  ) -> MultiStepsState:
    """Adds a micro-batch to the accumulated gradient, value and counts."""

    def add(old: jax.Array, new: jax.Array, total: ArrayLike) -> jax.Array:
      if self.use_mean:  # A running mean, weighted by count.
        increment = _share(batch.count, total) * (new - old)
      else:
        increment = batch.count * new
      return jnp.where(skip, old, (old + increment).astype(old.dtype))

    # Micro-batches that left no count, yet were not empty, were added by
    # Optax's MultiSteps. Take each of them to be as large as this one.
    has_no_count = state.acc_count == 0
    added_by_optax = has_no_count * (state.mini_step - state.empty_steps)
    acc_count = state.acc_count + (added_by_optax + 1) * batch.count
    acc_grads = jax.tree.map(
      lambda old, new: add(old, new, acc_count), state.acc_grads, batch.grads
    )

    acc_value = jnp.asarray(state.acc_value, float)
    value_count = state.value_count
    if batch.value is not None:
      value_count = value_count + batch.count
      value = _scalar('value', batch.value, float)
      acc_value = add(acc_value, value, value_count)

    return state._replace(
      acc_grads=acc_grads,
      acc_count=acc_count,
      acc_value=acc_value,
      value_count=value_count,
    )

  def _empty_accumulator(self, param: jax.Array) -> jax.Array:
    if self.dtype is not None:
      return jnp.zeros_like(param, self.dtype)
    if jnp.issubdtype(jax.typeof(param).dtype, jnp.inexact):
      return jnp.zeros_like(param, jnp.result_type(param, jnp.float32))
    return jnp.zeros_like(param, jnp.float32)  # For an integer, or a key.

  def _k_at(self, gradient_step: jax.Array) -> int | jax.Array:
    if not callable(self.k):
      return self.k
    k = jnp.round(self.k(gradient_step))
    if not isinstance(k, jax.core.Tracer) and not k >= 1:
      raise ValueError(f'k must be at least 1, but its schedule gave {k}.')
    return k


def _never_skip(
  grads: optax.Updates, gradient_step: jax.Array, params: optax.Params
) -> tuple[bool, PyTree]:
  return False, ()


# Running the optimizer, with no second copy of its state.


def _apply_if(
  due: jax.Array,
  run_opt: Callable[[PyTree, PyTree], tuple[optax.Updates, optax.OptState]],
  accumulator: optax.Updates,
  opt_state: optax.OptState,
) -> _Applied:
  """If an update is due, runs the optimizer and empties the accumulator."""
  change_types, _ = jax.eval_shape(run_opt, accumulator, opt_state)

  # The change needs a buffer. If the accumulator can hold it, that saves a copy
  # of the weights.
  overwrites = _can_hold(accumulator, change_types)
  buffer = accumulator if overwrites else optax.tree.zeros_like(change_types)

  def turn(carry: PyTree) -> PyTree:
    buffer, opt_state = carry
    grads = buffer if overwrites else accumulator
    return optax.tree.cast_like(run_opt(grads, opt_state), carry)

  buffer, opt_state = _run_if(due, turn, (buffer, opt_state))
  if overwrites:
    accumulator = buffer

  # Out here, XLA fuses the zeroing into its readers. In the loop it is a copy.
  change = optax.tree.cast_like(_zero_if(~due, buffer), change_types)
  return _Applied(change, opt_state, _zero_if(due, accumulator))


def _can_hold(accumulator: optax.Updates, change_types: PyTree) -> bool:
  """Whether the optimizer's change can be stored in the accumulator."""
  arrays = jax.tree.leaves(accumulator)
  changes = jax.tree.leaves(change_types)
  for array, change in zip(arrays, changes, strict=True):
    if jnp.promote_types(array.dtype, change.dtype) != array.dtype:
      return False  # The change would be rounded.
    if _varying(array) != _varying(change):
      return False  # As when the optimizer averages over devices.
  return True


def _run_if(
  due: jax.Array, function: Callable[[PyTree], PyTree], carry: PyTree
) -> PyTree:
  """Returns `function(carry)` if `due`, and otherwise `carry`.

  This is a loop of 0 or 1 turns. XLA updates a loop's carry in place, whereas
  it may give a `cond` a second copy, above all on a GPU. But a `while_loop` has
  no reverse mode, so its derivative is that of a `cond`.
  """
  # A custom derivative must get all its arrays as arguments. Tracing turns what
  # `function` closes over into `traced.consts`.
  traced = jax.make_jaxpr(function)(carry)
  arrays, structure = jax.tree.flatten(carry)

  def run(arrays: PyTree, constants: PyTree) -> PyTree:
    return jax.core.eval_jaxpr(traced.jaxpr, constants, *arrays)

  def skip(arrays: PyTree, constants: PyTree) -> PyTree:
    return arrays

  @jax.custom_jvp
  def as_loop(due: jax.Array, arrays: PyTree, constants: PyTree) -> PyTree:
    def is_still_due(loop_state: PyTree) -> jax.Array:
      due, _ = loop_state
      return due

    def run_once(loop_state: PyTree) -> PyTree:
      due, arrays = loop_state
      no_longer_due = jnp.zeros_like(due)
      return no_longer_due, run(arrays, constants)

    _, arrays = lax.while_loop(is_still_due, run_once, (due, arrays))
    return arrays

  @as_loop.defjvp
  def derivative(inputs: PyTree, tangents: PyTree) -> PyTree:
    due, *operands = inputs
    _, *operand_tangents = tangents

    def as_cond(arrays: PyTree, constants: PyTree) -> PyTree:
      return lax.cond(due, run, skip, arrays, constants)

    return jax.jvp(as_cond, operands, operand_tangents)

  return jax.tree.unflatten(structure, as_loop(due, arrays, traced.consts))


# Reading `update`'s arguments, on one device or on several.


def _read_micro_batch(
  grads: optax.Updates,
  value: ArrayLike | None,
  count: ArrayLike | None,
  flush: ArrayLike,
  axis_name: AxisName | None,
) -> _MicroBatch:
  """Checks the arguments, and merges the devices' micro-batches into one."""
  if count is None:
    count = 1
  if isinstance(count, numbers.Real) and count < 0:
    raise ValueError(f'count must be at least 0, not {count}.')
  if axis_name is None:
    _require_shared_count(count)
  batch = _MicroBatch(
    grads, value, _scalar('count', count, float), _scalar('flush', flush, bool)
  )

  # The mean loss of a micro-batch that counts 0 is 0 / 0. Drop its NaNs.
  clean_grads, clean_value = _zero_if(batch.count == 0, (grads, value))
  batch = batch._replace(grads=clean_grads, value=clean_value)

  axes = tuple(jax.tree.leaves(axis_name))
  if not axes:
    return batch
  _require_own_gradients(grads, axes)
  return _merge_devices(batch, axes)


def _merge_devices(
  batch: _MicroBatch, axes: tuple[Hashable, ...]
) -> _MicroBatch:
  """Averages over devices, by count. One device's flush holds for all."""
  count = lax.psum(batch.count, axes)
  share = _share(batch.count, count)

  means = batch.grads, batch.value
  weighted = jax.tree.map(lambda mean: share * mean, means)
  grads, value = optax.tree.cast_like(lax.psum(weighted, axes), means)

  flush = lax.psum(batch.flush.astype(int), axes) > 0
  return _MicroBatch(grads, value, count, flush)


def _require_shared_count(count: ArrayLike) -> None:
  """A count that differs between devices would let their weights drift."""
  if not isinstance(count, jax.core.Tracer):
    return

  if jax.__version_info__ >= (0, 8):
    device_axes = jax.sharding.get_abstract_mesh().manual_axes
  else:  # This JAX's `pmap` has no mesh to ask.
    device_axes = jax.core.unsafe_get_axis_names_DO_NOT_USE()

  axes = tuple(axis for axis in device_axes if not _is_shared(count, axis))
  if axes:
    axis_name = axes[0] if len(axes) == 1 else axes
    raise ValueError(
      "count may differ between devices. Give `update` each device's own "
      f'gradient and count, with no pmean, and axis_name={axis_name!r}. If '
      'every device has the same count, or trains a model of its own, write '
      'axis_name=().'
    )


def _require_own_gradients(
  grads: optax.Updates, axes: tuple[Hashable, ...]
) -> None:
  for axis in axes:
    if any(_is_shared(grad, axis) for grad in jax.tree.leaves(grads)):
      raise ValueError(
        f'The gradients are already summed over {axis!r}, as `shard_map` '
        'does for replicated weights. Add no pmean, and differentiate at '
        f"jax.lax.pcast(weights, {axis!r}, to='varying'), which in JAX 0.7 "
        f'is jax.lax.pvary(weights, {axis!r}).'
      )


def _is_shared(array: ArrayLike, axis: Hashable) -> bool:
  """Whether an array is known to be the same on all devices along an axis."""
  # A device's index always differs. If JAX doesn't say so, as under `pmap`,
  # then it keeps no track of what differs.
  is_tracked = axis in _varying(lax.axis_index(axis))
  return is_tracked and axis not in _varying(array)


def _varying(array: ArrayLike) -> frozenset[Hashable]:
  """Returns the axes of a `shard_map` along which an array may differ."""
  array_type = jax.typeof(array)
  if hasattr(array_type, 'manual_axis_type'):
    return array_type.manual_axis_type.varying
  return array_type.vma  # In older JAX.


def _scalar(name: str, value: ArrayLike, dtype: DTypeLike) -> jax.Array:
  value = jnp.asarray(value, dtype)
  if value.shape:
    raise ValueError(f'{name} must be a scalar, but has shape {value.shape}.')
  return value


# Arithmetic that makes no NaNs, and keeps none.


def _share(count: jax.Array, total: ArrayLike) -> jax.Array:
  """Returns `count / total`, where 0 / 0 is 0."""
  return count / jnp.where(total == 0, 1, total)


def _zero_if(condition: jax.Array, tree: PyTree) -> PyTree:
  """Selects zeros, since multiplying by 0 would keep a NaN."""
  # This is 0 wherever it is selected. XLA would merge a constant 0 with the
  # zeros that an embedding's gradient starts from, and keep that whole array.
  zero = ~condition

  def select(array: jax.Array) -> jax.Array:
    return jnp.where(condition, zero.astype(jnp.result_type(array)), array)

  return jax.tree.map(select, tree)
