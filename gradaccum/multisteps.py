"""`optax.MultiSteps` that weights by count. It needs only JAX and Optax."""

from collections.abc import Callable
import dataclasses
import numbers
from typing import Any, NamedTuple

import jax
from jax import lax
import jax.numpy as jnp
import optax

Tree = Any


class _Fields(NamedTuple):
  mini_step: jax.Array  # Micro-batches since the last update.
  gradient_step: jax.Array  # Updates so far.
  inner_opt_state: Tree
  acc_grads: Tree  # The accumulator: their mean gradient, weighted by count.
  skip_state: Tree = ()
  acc_count: Any = 0.0  # The sum of their counts.
  empty_steps: Any = 0  # How many of them counted 0.
  acc_value: Any = 0.0  # The mean of their `value`s,
  value_count: Any = 0.0  # and the sum of the counts behind that mean.


class MultiStepsState(_Fields, optax.MultiStepsState):
  """Optax's state, and four scalars. For a state of Optax's, 0 suits them."""

  __slots__ = ()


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
    every_k_schedule: int | Callable,
    use_grad_mean: bool = True,
    should_skip_update_fn: Callable | None = None,
    accumulator_dtype: Any = None,
  ) -> 'MultiSteps':
    k = every_k_schedule
    if not (callable(k) or isinstance(k, numbers.Integral) and k >= 1):
      raise ValueError(f'k must be an integer of at least 1, not {k!r}.')
    steps = _Steps(
      optax.with_extra_args_support(opt),
      k,
      use_grad_mean,
      should_skip_update_fn or _never_skip,
      accumulator_dtype,
    )
    return super().__new__(
      _Pair if cls is MultiSteps else cls, steps.init, steps.update
    )

  @property
  def inner_opt(self) -> optax.GradientTransformationExtraArgs:
    return self.init.__self__.opt

  def has_updated(self, state: Tree) -> jax.Array:
    """Whether the last micro-batch that was not skipped ended an update."""
    return (state.mini_step[...] == 0) & (state.gradient_step[...] > 0)

  def gradient_transformation(self) -> optax.GradientTransformationExtraArgs:
    return optax.GradientTransformationExtraArgs(self.init, self.update)


@jax.tree_util.register_static
class _Pair(MultiSteps):
  """Pickle, dataclasses and Linen rebuild a named tuple from its fields."""

  __new__ = optax.GradientTransformationExtraArgs.__new__


@dataclasses.dataclass(eq=False)
class _Steps:
  opt: optax.GradientTransformationExtraArgs
  k: int | Callable
  use_mean: bool
  should_skip: Callable
  dtype: Any

  def init(self, params: Tree) -> MultiStepsState:
    with jax.ensure_compile_time_eval():  # Checks the first k, even if jitted.
      _k_at(self.k, jnp.int32(0))

    def zeros(x: jax.Array) -> jax.Array:
      is_float = jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)
      wide = jnp.result_type(x, jnp.float32) if is_float else jnp.float32
      return jnp.zeros_like(x, wide if self.dtype is None else self.dtype)

    _, skip_state = self.should_skip(
      optax.tree.zeros_like(params), jnp.int32(0), params
    )
    return MultiStepsState(
      jnp.int32(0),
      jnp.int32(0),
      self.opt.init(params),
      jax.tree.map(zeros, params),
      skip_state,
      jnp.zeros(()),
      jnp.int32(0),
      jnp.zeros(()),
      jnp.zeros(()),
    )

  def update(
    self,
    updates: Tree,
    state: Tree,
    params: Tree = None,
    *,
    count: Any = None,
    flush: Any = False,
    axis_name: Any = None,
    **extra: Any,
  ) -> tuple[Tree, Tree]:
    old, value = MultiStepsState(*state), extra.get('value')
    # Optax's state keeps its type, as a scan requires, unless we have more to
    # store in it.
    is_plain = len(state) == 5 and count is None and value is None
    count = _checked_count(1 if count is None else count, axis_name)
    flush = _scalar('flush', flush, bool)

    # The mean loss of a micro-batch that counts 0 is 0 / 0. Drop its NaNs.
    grads, value = _zero_if(count == 0, (updates, value))
    if axes := tuple(jax.tree.leaves(axis_name)):
      _require_own_gradients(updates, axes)
      (grads, value), count = _mean_over((grads, value), count, axes)
      flush = lax.psum(flush.astype(int), axes) > 0
    skip, skip_state = self.should_skip(grads, old.gradient_step, params)
    skip = _scalar("should_skip_update_fn's result", skip, bool)
    count = jnp.where(skip, 0, count)

    # Micro-batches that left no count, yet were not empty, are from Optax's
    # state. Take each of them to be as large as this one.
    from_optax = (old.acc_count == 0) * (old.mini_step - old.empty_steps)
    total = old.acc_count + (from_optax + 1) * count

    def add(acc: jax.Array, new: jax.Array, total: jax.Array) -> jax.Array:
      share = _share(count, total)
      more = share * (new - acc) if self.use_mean else count * new
      return jnp.where(skip, acc, (acc + more).astype(acc.dtype))

    accumulator = jax.tree.map(
      lambda acc, new: add(acc, new, total), old.acc_grads, grads
    )
    acc_value, value_count = jnp.asarray(old.acc_value, float), old.value_count
    if value is not None:
      value_count = value_count + count
      acc_value = add(acc_value, _scalar('value', value, float), value_count)
      extra['value'] = acc_value.astype(jnp.result_type(value, 0.0))

    def run_opt(mean: Tree, opt_state: Tree) -> tuple:
      mean = optax.tree.cast_like(mean, grads)
      return self.opt.update(mean, opt_state, params, **extra)

    mini_step = old.mini_step + ~skip
    is_full = mini_step >= _k_at(self.k, old.gradient_step)
    due = (mini_step > 0) & (flush | is_full)
    change, opt_state, accumulator = _apply_if(
      due, run_opt, accumulator, old.inner_opt_state
    )

    empty_steps = jnp.int32(old.empty_steps) + ((count == 0) & ~skip)
    new = MultiStepsState(
      _zero_if(due, mini_step),
      old.gradient_step + due,
      opt_state,
      accumulator,
      skip_state,
      *_zero_if(due, (total, empty_steps, acc_value, value_count)),
    )
    return change, type(state)(*new[:5]) if is_plain else new


def _apply_if(
  due: jax.Array, run_opt: Callable, accumulator: Tree, opt_state: Tree
) -> tuple:
  """Returns the change, the optimizer's state and the accumulator."""
  like_change, _ = jax.eval_shape(run_opt, accumulator, opt_state)
  pairs = zip(*map(jax.tree.leaves, (accumulator, like_change)), strict=True)
  # The change overwrites the accumulator, unless it has a wider type, or the
  # optimizer has made it the same on devices whose accumulators differ.
  overwrites = all(
    jnp.promote_types(x.dtype, y.dtype) == x.dtype
    and _varying(x) == _varying(y)
    for x, y in pairs
  )

  def turn(carry: tuple) -> tuple:
    result = run_opt(carry[0] if overwrites else accumulator, carry[1])
    return optax.tree.cast_like(result, carry)

  buffer = accumulator if overwrites else optax.tree.zeros_like(like_change)
  buffer, opt_state = _run_if(due, turn, (buffer, opt_state))

  # Out here, XLA fuses the zeroing into its readers. In the loop it is a copy.
  change = optax.tree.cast_like(_zero_if(~due, buffer), like_change)
  return change, opt_state, _zero_if(due, buffer if overwrites else accumulator)


def _run_if(due: jax.Array, function: Callable, carry: Tree) -> Tree:
  """Returns `function(carry)` if `due`, and otherwise `carry`.

  This is a loop of 0 or 1 turns. XLA updates a loop's carry in place, whereas
  it may give a `cond` a second copy, above all on a GPU.
  """
  traced = jax.make_jaxpr(function)(carry)  # Exposes what it closes over.
  leaves, structure = jax.tree.flatten(carry)

  def turn(leaves: list, consts: list) -> list:
    return jax.core.eval_jaxpr(traced.jaxpr, consts, *leaves)

  @jax.custom_jvp
  def loop(due: jax.Array, leaves: list, consts: list) -> list:
    return lax.while_loop(
      lambda pair: pair[0],
      lambda pair: (jnp.zeros_like(pair[0]), turn(pair[1], consts)),
      (due, leaves),
    )[1]

  @loop.defjvp  # A `while_loop` has no reverse mode, and a `cond` does.
  def _(primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(
      lambda *args: lax.cond(primals[0], turn, lambda x, _: x, *args),
      primals[1:],
      tangents[1:],
    )

  return jax.tree.unflatten(structure, loop(due, leaves, traced.consts))


def _checked_count(count: Any, axis_name: Any) -> jax.Array:
  """A count that differs between devices would let their weights drift."""
  if isinstance(count, numbers.Real) and count < 0:
    raise ValueError(f'count must be at least 0, not {count}.')
  if axis_name is None and isinstance(count, jax.core.Tracer):
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if jax.__version_info__ < (0, 8):  # Its `pmap` has no mesh to ask.
      axes = jax.core.unsafe_get_axis_names_DO_NOT_USE()
    if axes := tuple(x for x in axes if not _is_shared(count, x)):
      raise ValueError(
        "count may differ between devices. Give `update` each device's own "
        'gradient and count, with no pmean, and '
        f'axis_name={axes if axes[1:] else axes[0]!r}. If every device has '
        'the same count, or trains a model of its own, write axis_name=().'
      )
  return _scalar('count', count, float)


def _require_own_gradients(grads: Tree, axes: tuple) -> None:
  for axis in axes:
    if any(_is_shared(x, axis) for x in jax.tree.leaves(grads)):
      raise ValueError(
        f'The gradients are already summed over {axis!r}, as `shard_map` '
        'does for replicated weights. Add no pmean, and differentiate at '
        f"jax.lax.pcast(weights, {axis!r}, to='varying'), which in JAX 0.7 "
        f'is jax.lax.pvary(weights, {axis!r}).'
      )


def _is_shared(x: Any, axis: Any) -> bool:
  """Whether `x` is known to be the same along an axis. `pmap` never knows."""
  return axis in _varying(lax.axis_index(axis)) - _varying(x)


def _varying(x: Any) -> frozenset:
  aval = jax.typeof(x)
  if hasattr(aval, 'manual_axis_type'):
    return aval.manual_axis_type.varying
  return aval.vma  # In older JAX.


def _mean_over(tree: Tree, count: jax.Array, axes: tuple) -> tuple:
  """Returns the devices' mean, weighted by count, and their total count."""
  total = lax.psum(count, axes)
  share = _share(count, total)
  mean = lax.psum(jax.tree.map(lambda x: share * x, tree), axes)
  return optax.tree.cast_like(mean, tree), total


def _k_at(k: int | Callable, step: jax.Array) -> Any:
  value = jnp.round(k(step)) if callable(k) else k
  if not isinstance(value, jax.core.Tracer) and not value >= 1:
    raise ValueError(f'k must be at least 1, but its schedule gave {value}.')
  return value


def _never_skip(*_: Any) -> tuple:
  return False, ()


def _share(count: jax.Array, total: jax.Array) -> jax.Array:
  return count / jnp.where(total == 0, 1, total)


def _zero_if(condition: jax.Array, tree: Tree) -> Tree:
  """Selects zeros, since multiplying by 0 would keep a NaN."""
  # XLA would merge a constant 0 with those that an embedding's gradient starts
  # from, and keep that whole array. Where this is selected, it is 0 too.
  zero = ~condition
  return jax.tree.map(
    lambda x: jnp.where(condition, zero.astype(jnp.result_type(x)), x), tree
  )


def _scalar(name: str, value: Any, dtype: Any) -> jax.Array:
  value = jnp.asarray(value, dtype)
  if value.shape:
    raise ValueError(f'{name} must be a scalar, but has shape {value.shape}.')
  return value
