"""Gradient accumulation as one function: the README's scan, with edge cases.

A *superbatch* is cut into k *micro-batches*. A *micro-step* takes the gradient
of one, and adds it to a running sum, the *accumulator*. One rule makes the
result the whole batch's: sum the loss, sum the count, divide once.

This file cuts the superbatch, loops over it, and divides. The micro-step is in
core/micro_step.py. Each call traces it anew, to see the current values that
`loss_fn` closes over, and which arrays it writes. Only a new program is
compiled.
"""

from collections.abc import Callable, Hashable, Iterator
import functools
import warnings

from flax import nnx
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np
import optax

from gradaccum.core import cache, devices, jaxprs
from gradaccum.core import program as programs
from gradaccum.core.flat import (
  Arrays,
  ArraysAt,
  ArrayType,
  Flat,
  LossFn,
  Model,
  PyTree,
  replace,
)
from gradaccum.core.micro_step import MicroStep
from gradaccum.core.micro_step import Observer
from gradaccum.core.micro_step import Total
from gradaccum.core.micro_step import zeros
from gradaccum.core.program import Accumulated

# `(loss, aux), grads`. These are plain tuples, so that the result is the same
# pytree as `jax.value_and_grad`'s, and the same `out_specs` fit it.
ValueAndGrad = tuple[tuple[jax.Array, PyTree], PyTree]
_Carry = tuple[ArraysAt, Total]  # What a scan passes from turn to turn.


def value_and_grad(
  loss_fn: LossFn,
  k: int | None = None,
  *,
  wrt: nnx.filterlib.Filter = nnx.Param,
  axis_name: Hashable | tuple[Hashable, ...] | None = None,
  in_place: bool = False,
  observe: Observer | None = None,
) -> Callable[..., ValueAndGrad]:
  """Returns `f(model, superbatch, *args)`, which gives `(loss, aux), grads`.

  `loss` and `grads` are the whole batch's means. `aux` comes back stacked.
  Every micro-step gets all of `args`. Every random key that `loss_fn` gets from
  outside the batch, even by closing over it, gives new draws in each
  micro-step. If all micro-batches need the same random numbers, draw them
  before the call, and pass the array.

  Args:
    loss_fn: `loss_fn(model, batch, *args)` returns the *summed* loss, the count
      of what it sums (examples or tokens; padding counts 0), and any `aux`.
    k: how many micro-batches to cut the superbatch into. Without it, the
      superbatch is a list or iterator of micro-batches of any shapes.
    wrt: which variables of an NNX module to train. In a plain pytree, all the
      arrays are trained.
    axis_name: inside `shard_map` or `pmap`, the axis or axes that share out the
      batch. The devices' sums are added up once, after the loop.
    in_place: whether the backward pass adds straight into the accumulator. That
      saves up to a copy of the weights, if layers are stacked under a scan.
    observe: `observe(grads, accumulator)` runs in each micro-step, on the
      gradient of its summed loss and the sum so far, which includes it. `aux`
      then comes back as `(aux, seen)`, where `seen` is what it returned.
  """
  if in_place and observe:
    raise ValueError(
      'In place, a micro-step has no gradient of its own for `observe` to see. '
      'Leave one of the two out.'
    )
  axes = frozenset(jax.tree.leaves(axis_name))

  def accumulate(
    model: Model, superbatch: PyTree, *args: PyTree
  ) -> ValueAndGrad:
    flat = Flat(model, args, wrt)

    # With replicated weights, JAX would all-reduce in every backward pass.
    weights = flat.arrays[: flat.trained]
    weights = [devices.vary(weight, axes) for weight in weights]
    arrays = weights + flat.arrays[flat.trained :]

    params = {i: arrays[i] for i in flat.params}
    step = MicroStep(loss_fn, flat, params, axes, in_place, observe)
    if k is None:
      written, total, aux = _loop(step, arrays, zeros(weights), superbatch)
    else:
      written, total, aux = _scan(step, arrays, zeros(weights), superbatch, k)

    if axes:
      total = lax.psum(total, axis_name)
      written = {
        i: devices.average(array, like=flat.arrays[i])
        for i, array in written.items()
      }
    flat.write_back(written)

    loss, grads = _divide_by_count(total)
    grads = optax.tree.cast_like(grads, weights)
    return (loss, aux), flat.like_model(grads)

  return accumulate


def _divide_by_count(total: Total) -> tuple[jax.Array, Arrays]:
  """Returns the mean loss and its gradient, or zeros if nothing was counted."""
  # A plain `array / count` could cost a copy of the weights.
  scale = jnp.where(total.count == 0, 0, 1 / total.count)

  def divide(array: jax.Array) -> jax.Array:
    return array * scale.astype(array.dtype)

  loss = divide(total.loss)
  grads = jax.tree.map(divide, total.grads)
  if total.count_grads is not None:  # The quotient rule.
    count_grads = jax.tree.map(divide, total.count_grads)
    grads = optax.tree.add_scale(grads, -loss, count_grads)
  return loss, grads


# With k: one compiled loop over the slices of a superbatch.


def split(superbatch: PyTree, k: int) -> PyTree:
  """Reshapes each array from `[examples, ...]` to `[k, examples / k, ...]`."""
  shapes = {
    f'superbatch{jax.tree_util.keystr(path)}': np.shape(array)
    for path, array in jax.tree.leaves_with_path(superbatch)
  }
  lengths = {shape[0] if shape else 0 for shape in shapes.values()}
  examples = min(lengths, default=0)
  if len(lengths) != 1 or not 0 < k <= examples or examples % k != 0:
    if len(lengths) == 1:
      cause = f'k = {k} does not divide {examples} examples'
    else:
      cause = 'The first axes differ'
    raise ValueError(
      f'{cause}. Cannot split {shapes} into k = {k}. Every array must have the '
      'examples on its first axis, padded to a multiple of k. If time comes '
      "first, swap the axes. Keep each example's own data, such as its first "
      'state, in the superbatch. Only what all examples share, such as a '
      'table, is an extra argument. So is one random key, which then gives '
      'new draws in each micro-step.'
    )

  def reshape(array: jax.Array) -> jax.Array:
    shape = (k, examples // k, *array.shape[1:])
    sharding = jax.typeof(array).sharding
    if any(sharding.spec):  # On an Explicit mesh, shard each micro-batch.
      sharding = sharding.update(spec=jax.P(None, *sharding.spec))
      return jnp.reshape(array, shape, out_sharding=sharding)
    return array.reshape(shape)

  return jax.tree.map(reshape, superbatch)


def _scan(
  step: MicroStep, arrays: Arrays, total: Total, superbatch: PyTree, k: int
) -> Accumulated:
  """Traces the micro-step, and runs it k times in `_run_scan`."""

  def first_micro_batch(superbatch: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array[0], split(superbatch, k))

  superbatch = jax.tree.map(_copy_if_numpy, superbatch)
  batch = jax.eval_shape(first_micro_batch, superbatch)  # This checks k, too.
  if k == 1:
    return _loop(step, arrays, total, [superbatch])

  # A scan's carry must keep its type, but a micro-step may return a wider one.
  # So widen the carry and trace again, until it stays the same.
  while True:
    program, fixed = programs.trace(step, arrays, total, batch)
    outputs = programs.output_types(program.jaxpr, program.output_structure)

    widened = _widened_arrays(program, arrays, outputs.arrays)
    arrays = replace(arrays, widened)
    if total.count_grads is None and outputs.total.count_grads is not None:
      total = total._replace(count_grads=zeros(total.grads).grads)
    elif not widened:
      break

  return cache.jit(_run_scan, program, k)(fixed, arrays, total, superbatch)


def _widened_arrays(
  program: programs.Program,
  arrays: Arrays,
  new_types: list[ArrayType],
) -> ArraysAt:
  """Returns a replacement for each array that can't hold what it will get."""
  widened = {}
  for i in program.written:
    if i in program.reshaped:
      widened[i] = jnp.zeros_like(new_types[i])
    else:
      promoted = _promote(arrays[i], new_types[i])
      if promoted is not arrays[i]:
        widened[i] = promoted
  return widened


def _promote(array: jax.Array, new_type: ArrayType) -> jax.Array:
  """Returns the array itself if it can hold `new_type`, or else a wider one."""
  old_type = jax.typeof(array)
  if old_type.dtype != new_type.dtype:
    common_dtype = jnp.result_type(array, new_type.dtype)
    if common_dtype != old_type.dtype:
      array = jnp.asarray(array, common_dtype)
  if old_type.shape != new_type.shape:
    array = jnp.broadcast_to(array, new_type.shape)
  return devices.vary(array, devices.varying_in_type(new_type))


def _run_scan(
  program: programs.Program,
  k: int,
  fixed: programs.Fixed,
  arrays: Arrays,
  total: Total,
  superbatch: PyTree,
) -> Accumulated:
  if jax.default_backend() == 'cpu' and jaxprs.has_slow_conv(program.jaxpr):
    warnings.warn(
      "On a CPU, a convolution's gradient can be many times slower inside a "
      'scan. Use `gradaccum.quick_conv` as its `conv_general_dilated`, or '
      'leave out k and pass a list of micro-batches.',
      RuntimeWarning,
      stacklevel=1,
    )

  # The gradient is taken inside the loop, so activations last only one turn.
  def turn(
    carry: _Carry, inputs: tuple[PyTree, jax.Array]
  ) -> tuple[_Carry, PyTree]:
    written, total = carry
    batch, index = inputs
    fixed_now = _keep_in_loop(fixed, index)
    arrays_now = replace(_keep_in_loop(arrays, index), written)
    result = programs.run(program, fixed_now, arrays_now, total, batch, index)
    return (result.written, result.total), result.aux

  batches = split(superbatch, k)
  batches = jax.tree.map(devices.shard_like, batches, superbatch)
  written = {i: arrays[i] for i in program.written}
  carry, aux = lax.scan(turn, (written, total), (batches, jnp.arange(k)))
  written, total = carry
  return Accumulated(written, total, aux)


def _keep_in_loop(tree: PyTree, index: jax.Array) -> PyTree:
  """Makes each array seem to depend on the loop's index.

  Otherwise, on a CPU, XLA casts all the weights to a narrower type ahead of the
  loop, and keeps those copies throughout.
  """

  def tie_to_index(array: jax.Array) -> jax.Array:
    array, _ = lax.optimization_barrier((array, index))
    return array

  return jax.tree.map(tie_to_index, tree)


# Without k: a Python loop over a list or iterator.


def stream(superbatch: PyTree) -> Iterator[PyTree]:
  """Yields the micro-batches of a list or iterator, which must have some."""
  is_empty = True
  if isinstance(superbatch, list | Iterator):
    for batch in superbatch:
      is_empty = False
      yield batch
  if is_empty:
    raise ValueError(
      'Without k, the superbatch must be a list or iterator of at least one '
      'micro-batch. To split one batch, give k.'
    )


def _loop(
  step: MicroStep, arrays: Arrays, total: Total, superbatch: PyTree
) -> Accumulated:
  """Runs a micro-step on each micro-batch, and traces each new shape once."""
  runners: dict[Hashable, Callable[..., Accumulated]] = {}
  written: ArraysAt = {}
  auxes = []
  for index, batch in enumerate(_snapshots(stream(superbatch))):
    leaves, structure = jax.tree.flatten((arrays, total, batch))
    signature = structure, tuple(map(jax.typeof, leaves))
    if signature not in runners:
      program, fixed = programs.trace(step, arrays, total, batch)
      run = cache.jit(programs.run, program)
      runners[signature] = functools.partial(run, fixed)

    result = runners[signature](arrays, total, batch, index)
    arrays = replace(arrays, result.written)
    written |= result.written
    total = result.total
    auxes.append(result.aux)

  aux = jax.tree.map(lambda *values: jnp.stack(values), *auxes)
  return Accumulated(written, total, aux)


def _snapshots(batches: Iterator[PyTree]) -> Iterator[PyTree]:
  """Copies each batch: a loader may refill its buffer before JAX reads it."""
  while True:
    # Run the loader at once. An outer `jit` would put off even a `device_put`.
    with jax.ensure_compile_time_eval():
      try:
        batch = next(batches)
      except StopIteration:
        return
      batch = jax.tree.map(_snapshot, batch)
    yield batch


def _snapshot(array: jax.typing.ArrayLike) -> jax.typing.ArrayLike:
  is_on_device = isinstance(array, jax.Array) and not cache.is_traced(array)
  # On a CPU, even a JAX array may share its memory with the loader's buffer.
  if is_on_device and jax.default_backend() == 'cpu':
    return jax.block_until_ready(jax.device_put(array, may_alias=False))
  return _copy_if_numpy(array)


def _copy_if_numpy(array: jax.typing.ArrayLike) -> jax.typing.ArrayLike:
  return array.copy() if isinstance(array, np.ndarray) else array
