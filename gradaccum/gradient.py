"""Gradient accumulation as one function: the README's scan, with edge cases.

A *superbatch* is cut into k *micro-batches*. A *micro-step* takes the gradient
of one, and adds it to a running sum, the *accumulator*. One rule makes the
result the whole batch's: sum the loss, sum the count, divide once.

Each call traces a micro-step anew, to see the current values that `loss_fn`
closes over, and which arrays it writes. Only a new program is compiled.
"""

from collections.abc import Callable, Iterator
import functools
from typing import Any, NamedTuple
import warnings

from flax import nnx
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np
import optax

from gradaccum.core import cache, devices, guards, jaxprs
from gradaccum.core import program as programs
from gradaccum.core.flat import Flat, replace


def value_and_grad(
  loss_fn: Callable,
  k: int | None = None,
  *,
  wrt: Any = nnx.Param,
  axis_name: Any = None,
  in_place: bool = False,
  observe: Callable | None = None,
) -> Callable:
  """Returns `f(model, superbatch, *args)`, which gives `(loss, aux), grads`.

  `loss` and `grads` are the whole batch's means. `aux` comes back stacked.
  Every micro-step gets all of `args`. Every random key that `loss_fn` gets from
  outside the batch, even by closing over it, gives new draws in each
  micro-step. To share a draw, make it outside and pass the value.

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
      'In place, a micro-step has no gradient of its own for '
      '`observe` to see. Leave one of the two out.'
    )
  axes = frozenset(() if axis_name is None else jax.tree.leaves(axis_name))

  def accumulate(model: Any, superbatch: Any, *args: Any) -> Any:
    flat = Flat(model, args, wrt)

    # With replicated weights, JAX would all-reduce in every backward pass.
    weights = [devices.vary(w, axes) for w in flat.arrays[: flat.trained]]
    arrays = weights + flat.arrays[flat.trained :]

    step = functools.partial(_step, loss_fn, flat, axes, in_place, observe)
    params = {i: arrays[i] for i in flat.params}
    trace = functools.partial(programs.trace, step, flat, axes, params)
    if k is None:
      written, total, aux = _loop(trace, arrays, zeros(weights), superbatch)
    else:
      written, total, aux = _scan(trace, arrays, zeros(weights), superbatch, k)

    if axes:
      total = lax.psum(total, axis_name)
      written = {
        i: devices.average(x, flat.arrays[i]) for i, x in written.items()
      }
    flat.write_back(written)

    # Divide once. A plain `x / count` could cost a copy of the weights.
    scale = jnp.where(total.count == 0, 0, 1 / total.count)
    loss, (grads, *count_grads) = jax.tree.map(
      lambda x: x * scale.astype(x.dtype), (total.loss, total.grads)
    )
    if count_grads:  # The quotient rule.
      grads = optax.tree.add_scale(grads, -loss, *count_grads)
    return (loss, aux), flat.like_model(optax.tree.cast_like(grads, weights))

  return accumulate


def split(superbatch: Any, k: int) -> Any:
  """Reshapes each array from `[examples, ...]` to `[k, examples / k, ...]`."""
  shapes = {
    f'superbatch{jax.tree_util.keystr(path)}': np.shape(x)
    for path, x in jax.tree.leaves_with_path(superbatch)
  }
  sizes = {shape[0] if shape else 0 for shape in shapes.values()}
  if len(sizes) != 1 or not 0 < k <= min(sizes) or min(sizes) % k:
    raise ValueError(
      f'Cannot split {shapes} into k = {k}. Every array must have the '
      'examples on its first axis, padded to a multiple of k. If time comes '
      "first, swap the axes. Keep each example's own data, such as its first "
      'state, in the superbatch. Only what all examples share, such as a '
      'table, is an extra argument. So is one random key, which then gives '
      'new draws in each micro-step.'
    )

  def reshape(x: Any) -> Any:
    shape, layout = (k, len(x) // k, *x.shape[1:]), jax.typeof(x).sharding
    if any(layout.spec):  # On an Explicit mesh, shard each micro-batch.
      layout = layout.update(spec=jax.P(None, *layout.spec))
      return jnp.reshape(x, shape, out_sharding=layout)
    return x.reshape(shape)

  return jax.tree.map(reshape, superbatch)


def stream(superbatch: Any) -> Iterator[Any]:
  """Yields the micro-batches of a list or iterator, which must have some."""
  batch = None
  for batch in superbatch if isinstance(superbatch, list | Iterator) else ():
    yield batch
  if batch is None:
    raise ValueError(
      'Without k, the superbatch must be a list or iterator of '
      'at least one micro-batch. To split one batch, give k.'
    )


# One micro-step.


class _Total(NamedTuple):
  loss: Any
  count: Any
  grads: list  # The loss's and, if it depends on the weights, the count's.


def zeros(weights: list, gradients: int = 1) -> _Total:
  axes = frozenset.intersection(*map(devices.varying, weights))
  loss, count = (devices.vary(jnp.zeros((), float), axes) for _ in range(2))
  grads = [
    [jnp.zeros_like(w, jnp.result_type(w, jnp.float32)) for w in weights]
    for _ in range(gradients)
  ]
  return _Total(loss, count, grads)


def _step(
  loss_fn: Callable,
  flat: Flat,
  axes: frozenset,
  in_place: bool,
  observe: Callable | None,
  arrays: list,
  total: _Total,
  batch: Any,
) -> Any:
  """Returns the arrays as `loss_fn` left them, `is_real`, the total and aux."""
  weights, others = arrays[: flat.trained], arrays[flat.trained :]

  def forward(weights: list) -> Any:
    result, after = flat.call(loss_fn, weights + others, batch)
    guards.check_result(result)
    loss, count, aux = result
    sums = [loss, count] if _has_gradient(count) else [loss]
    return sums, (count, aux, after)

  backward: Any
  sums, backward, (count, aux, after) = jax.vjp(forward, weights, has_aux=True)
  loss = sums[0]
  guards.check_sums(loss, count, devices.varying(total.loss), axes)
  guards.check_weights(weights, flat.paths, backward, in_place)

  # Padding counts 0, and its loss is 0 or not finite. A loss of 0 can also have
  # a real gradient, so of such a micro-batch we drop only what is not finite.
  is_real = (count != 0) | (jnp.isfinite(loss) & (loss != 0))

  def add(seeds: list, grads: list) -> tuple[Any, list]:
    if in_place:
      return None, _add_in_place(backward, seeds, grads, is_real)
    new = [
      jnp.where(is_real | jnp.isfinite(x), x, jnp.zeros_like(x))
      for x in widen(*backward(seeds))
    ]
    return new, optax.tree.add(grads, new)

  grads = total.grads + zeros(weights, len(sums) - len(total.grads)).grads
  for i in range(len(sums)):
    seeds = [jnp.full_like(x, i == j) for j, x in enumerate(sums)]
    new, grads[i] = add(seeds, grads[i])
    if observe and i == 0:
      aux = aux, observe(flat.like_model(new), flat.like_model(grads[0]))

  loss, count = widen((jnp.where(is_real, loss, 0), count))
  total = _Total(total.loss + loss, total.count + count, grads)
  return after, is_real, total, aux


def _add_in_place(
  backward: Any, seeds: list, grads: list, is_real: Any
) -> list:
  """Skips padding, since a NaN that has been added can't be taken out again."""

  def has_gradient() -> Any:  # Tests only small arrays, to save memory.
    [new], most = backward(seeds), max(2**14, min(x.size for x in grads))
    size = sum(abs(x).sum() for x in new if x.size <= most)
    size = devices.average(size, is_real)
    return is_real | (jnp.isfinite(size) & (size > 0))

  def add(grads: list) -> list:
    refs = [jax.new_ref(x) for x in grads]
    backward.with_refs(refs)(seeds)
    return [jax.freeze(ref) for ref in refs]

  adds = lax.cond(is_real, lambda: is_real, has_gradient)
  return lax.cond(adds, add, lambda grads: grads, grads)


def _has_gradient(x: Any) -> bool:
  """Whether `x` depends on the weights: only then does JAX call its JVP."""
  calls = []
  probe = jax.custom_jvp(lambda x: x)

  @probe.defjvp
  def rule(inputs: Any, changes: Any) -> Any:
    calls.append(True)
    return inputs[0], changes[0]

  if jnp.issubdtype(jnp.result_type(x), jnp.inexact):
    probe(x)
  return bool(calls)


def widen(tree: Any) -> Any:
  """Sums need float32 at least: in bfloat16, 256 + 1 is 256."""
  return jax.tree.map(
    lambda x: jnp.asarray(x, jnp.result_type(x, jnp.float32)), tree
  )


# The two loops.


def _scan(
  trace: Callable, arrays: list, total: _Total, superbatch: Any, k: int
) -> Any:
  """Accumulates over k slices, in one compiled loop."""
  superbatch = jax.tree.map(
    lambda x: x.copy() if isinstance(x, np.ndarray) else x, superbatch
  )
  batch = jax.eval_shape(
    lambda x: jax.tree.map(lambda x: x[0], split(x, k)), superbatch
  )
  if k == 1:
    return _loop(trace, arrays, total, [superbatch])

  # A scan's carry can't change type, so widen it until it stops changing.
  while True:
    program, fixed = trace(arrays, total, batch)
    after, _, new_total, _ = program.outputs.unflatten(
      x.aval for x in program.jaxpr.outvars
    )
    start = {
      i: _promote(arrays[i], after[i])
      for i in program.written
      if i not in program.replaced
    }
    start |= {i: jnp.zeros_like(after[i]) for i in program.replaced}
    if len(new_total.grads) > len(total.grads):
      total = zeros(total.grads[0], len(new_total.grads))
    elif all(x is arrays[i] for i, x in start.items()):
      return cache.jit(_add_all, program, k)(fixed, arrays, total, superbatch)
    arrays = replace(arrays, start)


def _add_all(
  program: programs.Program,
  k: int,
  fixed: tuple,
  arrays: list,
  total: _Total,
  superbatch: Any,
) -> Any:
  if jax.default_backend() == 'cpu' and jaxprs.has_slow_conv(program.jaxpr):
    warnings.warn(
      "On a CPU, a convolution's gradient can be many times slower inside a "
      'scan. Use `gradaccum.quick_conv` as its `conv_general_dilated`, or '
      'leave out k and pass a list of micro-batches.',
      RuntimeWarning,
      stacklevel=1,
    )

  # The gradient is taken inside the loop, so activations last only one turn.
  def turn(carry: Any, inputs: Any) -> Any:
    (written, total), (batch, index) = carry, inputs
    pinned, unwritten = _keep_in_loop((fixed, arrays), index)
    written, total, aux = programs.run(
      program, pinned, replace(unwritten, written), total, batch, index
    )
    return (written, total), aux

  batches = jax.tree.map(devices.spread, split(superbatch, k), superbatch)
  start = {i: arrays[i] for i in program.written}
  (written, total), aux = lax.scan(
    turn, (start, total), (batches, jnp.arange(k))
  )
  return written, total, aux


def _keep_in_loop(tree: Any, index: Any) -> Any:
  """On a CPU, stops XLA from casting all weights ahead, and keeping them."""
  return jax.tree.map(lambda x: lax.optimization_barrier((x, index))[0], tree)


def _promote(x: Any, new: Any) -> Any:
  """Returns `x` in a type that can also hold `new`; `x` itself if it can."""
  old = jax.typeof(x)
  if old.dtype != new.dtype and jnp.result_type(x, new.dtype) != old.dtype:
    x = jnp.asarray(x, jnp.result_type(x, new.dtype))
  if old.shape != new.shape:
    x = jnp.broadcast_to(x, new.shape)
  return devices.vary(x, devices.axes_of(new))


def _loop(trace: Callable, arrays: list, total: _Total, superbatch: Any) -> Any:
  """Accumulates over a stream, in a Python loop."""
  steps: dict[Any, Any] = {}
  written: dict[int, Any] = {}
  batches, auxes = stream(superbatch), list[Any]()
  while (batch := _read(batches)) is not None:
    inputs = replace(arrays, written), total, batch
    leaves, structure = jax.tree.flatten(inputs)
    types = structure, *map(jax.typeof, leaves)
    if types not in steps:
      program, fixed = trace(*inputs)
      steps[types] = functools.partial(cache.jit(programs.run, program), fixed)

    changes, total, aux = steps[types](*inputs, len(auxes))
    written |= changes
    auxes.append(aux)

  return written, total, jax.tree.map(lambda *xs: jnp.stack(xs), *auxes)


def _read(batches: Iterator) -> Any:
  """Runs the loader at once: `jit` would put off even its `device_put`."""
  with jax.ensure_compile_time_eval():
    return jax.tree.map(_snapshot, next(batches, None))


def _snapshot(x: Any) -> Any:
  """Copies `x`, since a loader may refill its buffer before JAX reads it."""
  is_array = isinstance(x, jax.Array) and not cache.is_traced(x)
  if is_array and jax.default_backend() == 'cpu':  # It may share that buffer.
    return jax.block_until_ready(jax.device_put(x, may_alias=False))
  return x.copy() if isinstance(x, np.ndarray) else x
