"""`optax.MultiSteps` at the cost of one accumulator. Needs JAX and Optax."""

from collections.abc import Callable
from functools import partial
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

Tree = Any


class MultiStepsState(NamedTuple):
  """The fields of `optax.MultiStepsState`, and `count`."""

  mini_step: jax.Array  # Micro-batches since the last update.
  gradient_step: jax.Array  # Updates so far.
  inner_opt_state: Tree
  acc_grads: Tree  # The accumulator: their mean so far, weighted by count.
  skip_state: Tree
  count: jax.Array  # type: ignore[assignment]  # The sum of their counts.


@jax.tree_util.register_static
class MultiSteps(optax.GradientTransformationExtraArgs):
  """Accumulates k gradients, then runs an optimizer once, on their mean.

  `update(grads, state, params, *, count=1, flush=False, **extra)` takes the
  gradient of a micro-batch's mean loss, and that micro-batch's count of
  examples or tokens. `flush=True` ends the update early. `opt` gets the `extra`
  of the update's last call. Jit your step and donate the state, to save memory.

  Args:
    opt: the inner optimizer.
    every_k_schedule: k, or a function from the number of updates so far to k.
      Its result is rounded. Under `jit`, a result below 1 acts as 1.
    use_grad_mean: if false, `opt` gets the sum of `count * grads`.
    should_skip_update_fn: as in Optax. A skipped micro-batch adds nothing, and
      is not one of the k.
    accumulator_dtype: by default, float32 or the weights' type if it is wider.
  """

  inner_opt: optax.GradientTransformationExtraArgs
  _args: tuple

  # `optax.chain` drops `count` unless this is an instance of its base class,
  # which is the tuple `(init, update)`. A tuple is built in `__new__`.
  def __new__(cls, opt: optax.GradientTransformation,
              every_k_schedule: int | Callable, use_grad_mean: bool = True,
              should_skip_update_fn: Callable | None = None,
              accumulator_dtype: Any = None) -> 'MultiSteps':
    k, inner = every_k_schedule, optax.with_extra_args_support(opt)
    if not (callable(k) or isinstance(k, numbers.Integral) and k >= 1):
      raise ValueError(f'k must be an integer of at least 1, not {k!r}.')
    should_skip = should_skip_update_fn or (lambda *_: (False, ()))

    self = super().__new__(
        cls, partial(_init, inner, k, should_skip, accumulator_dtype),
        partial(_update, inner, k, should_skip, use_grad_mean))
    self.inner_opt = inner
    self._args = opt, k, use_grad_mean, should_skip_update_fn, accumulator_dtype
    return self

  def __reduce__(self) -> tuple:  # For `copy` and `pickle`.
    return type(self), self._args

  def has_updated(self, state: Tree) -> jax.Array:
    """Whether the last micro-batch that was not skipped ended an update."""
    return (state.mini_step[...] == 0) & (state.gradient_step[...] > 0)

  def gradient_transformation(self) -> optax.GradientTransformationExtraArgs:
    return optax.GradientTransformationExtraArgs(self.init, self.update)


def _k_at(k: int | Callable, step: jax.Array) -> Any:
  value = jnp.round(k(step)) if callable(k) else k
  if not isinstance(value, jax.core.Tracer) and not value >= 1:
    raise ValueError(f'k must be at least 1, but its schedule gave {value}.')
  return value


def _init(opt: Any, k: int | Callable, should_skip: Callable, dtype: Any,
          params: Tree) -> MultiStepsState:
  with jax.ensure_compile_time_eval():  # Checks the first k, even under `jit`.
    _k_at(k, jnp.int32(0))

  def zeros(x: jax.Array) -> jax.Array:
    wide = jnp.promote_types(jnp.result_type(x), jnp.float32)
    return jnp.zeros_like(x, wide if dtype is None else dtype)

  _, skip_state = should_skip(
      optax.tree.zeros_like(params), jnp.int32(0), params)
  return MultiStepsState(jnp.int32(0), jnp.int32(0), opt.init(params),
                         jax.tree.map(zeros, params), skip_state, jnp.zeros(()))


def _update(opt: Any, k: int | Callable, should_skip: Callable, use_mean: bool,
            grads: Tree, state: MultiStepsState, params: Tree = None, *,
            count: Any = 1, flush: Any = False,
            **extra: Any) -> tuple[Tree, MultiStepsState]:
  if isinstance(count, numbers.Real) and count < 0:
    raise ValueError(f'count must be at least 0, not {count}.')
  count = _scalar('count', count, state.count.dtype)
  flush = _scalar('flush', flush, bool)

  # The mean loss of a micro-batch that counts 0 is 0 / 0. Drop its NaNs.
  grads = _zero_if(count == 0, grads)
  skip, skip_state = should_skip(grads, state.gradient_step, params)
  skip = _scalar("should_skip_update_fn's result", skip, bool)

  total = state.count + jnp.where(skip, 0, count)
  share = jnp.where(count == 0, 0, count / total)

  def add(old: jax.Array, grad: jax.Array) -> jax.Array:
    new = old + (share * (grad - old) if use_mean else count * grad)
    return jnp.where(skip, old, new.astype(old.dtype))

  accumulator = jax.tree.map(add, state.acc_grads, grads)
  mini_step = state.mini_step + jnp.where(skip, 0, 1)
  due = (mini_step > 0) & (flush | (mini_step >= _k_at(k, state.gradient_step)))

  def run_opt(mean: Tree, opt_state: Tree) -> tuple:
    mean = optax.tree.cast_like(mean, grads)
    return opt.update(mean, opt_state, params, **extra)

  change, opt_state, accumulator = _run_if(
      due, run_opt, accumulator, state.inner_opt_state)
  return change, MultiStepsState(
      jnp.where(due, 0, mini_step), state.gradient_step + due, opt_state,
      accumulator, skip_state, jnp.where(due, 0, total))


def _run_if(due: jax.Array, run_opt: Callable, accumulator: Tree,
            opt_state: Tree) -> tuple:
  """Returns the change, the optimizer's state and the accumulator."""
  # One buffer holds the accumulator and then the change, so it must fit both.
  like_change, _ = jax.eval_shape(run_opt, accumulator, opt_state)
  buffer = jax.tree.map(
      lambda x, y: x.astype(jnp.promote_types(x.dtype, y.dtype)),
      accumulator, like_change)

  # The other branch is the identity, so XLA needs no new arrays for either.
  buffer, opt_state = jax.lax.cond(
      due, lambda pair: optax.tree.cast_like(run_opt(*pair), pair),
      lambda pair: pair, (buffer, opt_state))

  # Out here, XLA fuses the zeroing into its readers. In a branch it is a copy.
  change = optax.tree.cast_like(_zero_if(~due, buffer), like_change)
  accumulator = optax.tree.cast_like(_zero_if(due, buffer), accumulator)
  return change, opt_state, accumulator


def _zero_if(condition: jax.Array, tree: Tree) -> Tree:
  """Selects zeros, since multiplying by 0 would keep a NaN."""
  return optax.tree.where(condition, optax.tree.zeros_like(tree), tree)


def _scalar(name: str, value: Any, dtype: Any) -> jax.Array:
  value = jnp.asarray(value, dtype)
  if value.shape:
    raise ValueError(f'{name} must be a scalar, but has shape {value.shape}.')
  return value
