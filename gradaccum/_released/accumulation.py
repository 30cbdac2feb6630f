"""`gradaccum.accumulation`: four ways to make the same update, on a `State`.

  state = init(model, tx)
  update = scan(loss_fn, tx, k)  # Or multisteps, loop or none.
  state, totals, seen = update(state, superbatch)  # Deletes the old state.
  model = to_model(state)

A `State` holds the weights (`params`) and the model's and optimizer's state.
`Sums` holds `grads`, `loss`, `count` and `metrics`, summed over some examples.
`loss_fn(model, batch)` returns the last three; `totals` are the superbatch's.

`observe(state, micro, total)` runs in each micro-step, and `seen` stacks its
results. `jit` and `axis_name` serve to measure the compiled programs, and to
run them on several devices.
"""

from collections.abc import Callable, Iterator
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradaccum import gradient
from gradaccum._released import _state
from gradaccum._released._state import init as init
from gradaccum._released._state import LossFn
from gradaccum._released._state import Optimizer
from gradaccum._released._state import State
from gradaccum._released._state import Sums
from gradaccum._released._state import to_model as to_model
from gradaccum._released._state import Tree

Observe = Callable[[State, Sums, Sums], Tree] | None
Result = tuple[State, Sums, Tree]
Update = Callable[[State, Tree], Result]

# Donating lets the compiler write the new state over the old, not beside it.
donating_jit = functools.partial(jax.jit, donate_argnums=0)


def scan(
    loss_fn: LossFn, tx: Optimizer, k: int, observe: Observe = None,
    jit: Callable = donating_jit, axis_name: str | None = None,
) -> Update:
  """One compiled call per superbatch, which loops over the micro-batches."""
  add_gradient = functools.partial(_add_gradient, loss_fn, observe)

  @jit
  def update(state: State, superbatch: Tree) -> Result:
    batches = gradient.split(superbatch, k)  # [k, examples / k, ...]
    first = jax.tree.map(lambda x: x[0], batches)
    total = _state.empty_sums(loss_fn, state, first)
    (state, total), seen = jax.lax.scan(add_gradient, (state, total), batches)
    if axis_name:  # Several devices add up their sums once, after the loop.
      total = jax.lax.psum(total, axis_name)
    return _apply(tx, state, total), total._replace(grads=None), seen

  return update


def _add_gradient(
    loss_fn: LossFn, observe: Observe, carry: tuple[State, Sums], batch: Tree
) -> Tree:
  state, total = carry
  state, micro = _state.micro_step(loss_fn, state, batch)
  total = optax.tree.add(total, micro)
  seen = observe(state, micro, total) if observe else None
  return (state, total), seen


def _apply(tx: Optimizer, state: State, total: Sums) -> State:
  """Divides once and runs the optimizer, unless there were no examples."""

  def run(state: State) -> State:
    mean = gradient.divide(total.grads, total.count)
    mean = optax.tree.cast_like(mean, state.params)
    change, opt_state = tx.update(mean, state.opt_state, state.params)
    return state._replace(
        params=optax.apply_updates(state.params, change),
        opt_state=optax.tree.cast_like(opt_state, state.opt_state),
        updates=state.updates + 1)

  # Here `where` would keep the old state beside the new; `cond` doesn't.
  return jax.lax.cond(total.count != 0, run, lambda state: state, state)


def multisteps(
    loss_fn: LossFn, tx: Optimizer, k: int, observe: Observe = None,
    jit: Callable = donating_jit,
) -> Update:
  """One compiled call per micro-batch; the optimizer holds the accumulator."""
  reset, add = exact_multisteps(tx, k)

  @jit
  def start(state: State, batch: Tree) -> tuple[State, Sums]:
    total = _state.empty_sums(loss_fn, state, batch)
    return reset(state), total._replace(grads=None)

  @jit
  def micro_step(carry: tuple[State, Sums], batch: Tree) -> Tree:
    state, total = carry
    state, micro = _state.micro_step(loss_fn, state, batch)
    total = total._replace(grads=state.opt_state.acc_grads)  # For `observe`.
    total = optax.tree.add(total, micro)
    state = add(state, micro.grads, total.count)  # The k-th call also applies.
    seen = observe(state, micro, total) if observe else None
    return (state, total._replace(grads=None)), seen

  def update(state: State, superbatch: Tree) -> Result:
    (state, total), seen = _drive(start, micro_step, state, superbatch, k)
    state = state._replace(opt_state=state.opt_state.inner_opt_state)
    return state, total, seen

  return update


def exact_multisteps(
    tx: Optimizer, k: int
) -> tuple[Callable[[State], State], Callable[[State, Tree, Any], State]]:
  """Returns `reset` and `add`, which drive `optax.MultiSteps` exactly.

  Alone, it is exact if every micro-batch has the same count, every superbatch
  is full, and no gradient is a NaN. Four repairs make it exact always.
  """
  # Repair 1: add up sums, not a mean of means, and in `float`: 32 bits or more.
  multi = optax.MultiSteps(tx, k, use_grad_mean=False, accumulator_dtype=float)

  def reset(state: State) -> State:
    # Repair 2: start from real zeros. It multiplies by 0, which keeps a NaN.
    return state._replace(opt_state=multi.init(state.params)._replace(
        acc_grads=_state.sharded_zeros(state.params, float),
        inner_opt_state=state.opt_state, gradient_step=state.updates))

  def add(state: State, grads: Tree, count_so_far: Any) -> State:
    held = state.opt_state
    is_last = held.mini_step == k - 1

    # Repair 3: divide once, by the true count. On the last micro-step, take the
    # sum out of its accumulator, and hand it the finished mean instead.
    mean = gradient.divide(optax.tree.add(held.acc_grads, grads), count_so_far)
    empty = optax.tree.zeros_like(held.acc_grads)
    grads = optax.tree.where(is_last, mean, grads)
    grads = optax.tree.cast_like(grads, state.params)  # What `tx` expects.
    acc_grads = optax.tree.where(is_last, empty, held.acc_grads)

    # Repair 4: with no examples at all, don't apply. From -1, it counts to 0.
    applies = is_last & (count_so_far != 0)
    mini_step = jnp.where(is_last & ~applies, -1, held.mini_step)

    held = held._replace(acc_grads=acc_grads, mini_step=mini_step)
    change, held = multi.update(grads, held, state.params)
    # Repair 2 again: its "no change" while it waits is also a product with 0.
    change = optax.tree.where(applies, change, optax.tree.zeros_like(change))
    return state._replace(
        params=optax.apply_updates(state.params, change),
        opt_state=held, updates=held.gradient_step)

  return reset, add


def loop(
    loss_fn: LossFn, tx: Optimizer, k: int | None, observe: Observe = None,
    jit: Callable = donating_jit,
) -> Update:
  """The PyTorch habit: zero the gradients, add k times, then apply.

  With k = None, a superbatch is a list or iterator of micro-batches.
  """

  @jit
  def start(state: State, batch: Tree) -> tuple[State, Sums]:
    return state, _state.empty_sums(loss_fn, state, batch)

  @jit
  def micro_step(carry: tuple[State, Sums], batch: Tree) -> Tree:
    return _add_gradient(loss_fn, observe, carry, batch)

  @jit
  def apply(state: State, total: Sums) -> State:
    return _apply(tx, state, total)

  def update(state: State, superbatch: Tree) -> Result:
    (state, total), seen = _drive(start, micro_step, state, superbatch, k)
    return apply(state, total), total._replace(grads=None), seen

  return update


def none(
    loss_fn: LossFn, tx: Optimizer, k: int = 1, observe: Observe = None,
    jit: Callable = donating_jit,
) -> Update:
  """The reference: the whole superbatch at once, whatever k is."""

  @jit
  def update(state: State, superbatch: Tree) -> Result:
    state, total = _state.micro_step(loss_fn, state, superbatch)
    seen = _stack([observe(state, total, total)]) if observe else None
    return _apply(tx, state, total), total._replace(grads=None), seen

  return update


Strategy = Callable[..., Update]
STRATEGIES: dict[str, Strategy] = {
    'none': none, 'loop': loop, 'multisteps': multisteps, 'scan': scan}


def _drive(
    start: Callable, micro_step: Callable, state: State, superbatch: Tree,
    k: int | None,
) -> Tree:
  """What `lax.scan` does, but in Python: one call per micro-batch."""
  batches = gradient.stream(superbatch) if k is None else _slices(superbatch, k)
  first = next(batches)
  carry, seen = start(state, first), []
  for batch in itertools.chain([first], batches):
    carry, row = micro_step(carry, batch)
    seen.append(row)
  return carry, _stack(seen)


def _slices(superbatch: Tree, k: int) -> Iterator[Tree]:
  batches = gradient.split(superbatch, k)  # NumPy arrays stay on the host.
  for i in range(k):
    yield jax.tree.map(lambda x, i=i: x[i], batches)


def _stack(rows: list[Tree]) -> Tree:
  def stack(*xs: Any) -> jax.Array:  # In pieces: a long stack compiles slowly.
    pieces = [jnp.stack(xs[i:i + 32]) for i in range(0, len(xs), 32)]
    return jnp.concatenate(pieces)

  return jax.tree.map(stack, *rows)
