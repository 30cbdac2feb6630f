"""Gradient accumulation, four ways. This file can be copied out alone.

One *update* of the optimizer learns from a *superbatch*, cut into k
*micro-batches*; a *micro-step* takes the gradient of one of them. One rule
makes the update the same for every k: sum the loss, sum the count, divide once.

  state = init(model, tx)
  update = scan(loss_fn, tx, k)  # Or multisteps, loop or none.
  state, totals, seen = update(state, superbatch)  # Deletes the old state.
  model = to_model(state)

`loss_fn(model, batch)` returns the *summed* loss, the count that it sums over
(examples or tokens; padding counts 0) and a pytree of summed metrics. A
superbatch is a pytree of `[rows, ...]` arrays; pad a short one. `totals` holds
those three, summed over the superbatch.

Read `scan` first, then `_gradient` and `_apply`: they are the whole method. The
rest is other ways to drive it, and options. `observe(state, micro, total)`
watches: `seen` stacks what it returns, a row for each micro-step, or is None.
`jit` and `axis_name` let a caller inspect or shard the compiled programs.

Beware: on the CPU, XLA runs a stock convolution such as `nnx.Conv` many times
slower inside `scan`. Use `loop` there, or write the convolution as a matmul.
"""

from collections.abc import Callable, Iterator
import functools
from typing import Any, NamedTuple, TypeAlias

from flax import nnx
import jax
import jax.numpy as jnp
import optax

Tree = Any
Optimizer: TypeAlias = optax.GradientTransformation
LossFn = Callable[[Any, Tree], tuple[Any, Any, Tree]]


class State(NamedTuple):
  """What lasts from one update to the next, under any strategy."""

  graphdef: nnx.GraphDef
  params: Tree
  model_state: Tree  # BatchNorm statistics, RNG streams, ...
  opt_state: Tree
  updates: jax.Array


class Sums(NamedTuple):
  """Sums over some examples. Those of two batches simply add."""

  grads: Tree  # Summed over micro-steps, this is the accumulator.
  loss: jax.Array
  count: jax.Array  # type: ignore[assignment]
  metrics: Tree


Observe = Callable[[State, Sums, Sums], Tree] | None
Result = tuple[State, Sums, Tree]
Update = Callable[[State, Tree], Result]

# Donating lets XLA write the new state over the old one, not beside it.
donating_jit = functools.partial(jax.jit, donate_argnums=0)


def init(model: nnx.Module, tx: Optimizer) -> State:
  """Returns the first state. It is a copy, so donation spares `model`."""
  graphdef, *variables = nnx.split(model, nnx.Param, ...)
  params, model_state = map(nnx.to_pure_dict, variables)
  state = State(graphdef, params, model_state, None, jnp.int32(0))
  return jax.jit(lambda s: s._replace(opt_state=tx.init(s.params)))(state)


def to_model(state: State) -> Any:
  """Returns the model. It shares the state's arrays, until the next update."""
  return nnx.merge(state.graphdef, state.params, state.model_state)


def scan(
    loss_fn: LossFn, tx: Optimizer, k: int, observe: Observe = None,
    jit: Callable = donating_jit, axis_name: str | None = None,
) -> Update:
  """One compiled call per superbatch, which loops over the micro-batches."""

  def micro_step(carry: tuple[State, Sums], batch: Tree) -> Tree:
    state, total = carry
    # The gradient is taken inside the loop, so activations die with each turn.
    state, micro = _gradient(loss_fn, state, batch)
    total = optax.tree.add(total, micro)
    return (state, total), observe and observe(state, micro, total)

  @jit
  def update(state: State, superbatch: Tree) -> Result:
    total = _zeros(loss_fn, state, next(_split(superbatch, k)))
    batches = jax.tree.map(lambda x: x.reshape(k, -1, *x.shape[1:]), superbatch)
    (state, total), seen = jax.lax.scan(micro_step, (state, total), batches)
    if axis_name:  # Under `shard_map`, devices add up once, after the loop.
      total = jax.lax.psum(total, axis_name)
    return _apply(tx, state, total), total._replace(grads=None), seen

  return update


def exact_multisteps(
    tx: Optimizer, k: int
) -> tuple[Callable[[State], State], Callable[[State, Tree, Any], State]]:
  """Repairs `optax.MultiSteps`. Returns `reset` and `add`.

  Plain `optax.MultiSteps(tx, k)` is all you need if every micro-batch has the
  same count and every superbatch is full. Three repairs make it exact always.
  """

  def wrap(count: Any) -> optax.MultiSteps:
    def update(grads: Tree, opt_state: Tree, params: Tree) -> Tree:
      # 1. Divide by the true count, not by k.
      return tx.update(_mean(grads, count, params), opt_state, params)

    return optax.MultiSteps(
        optax.GradientTransformation(tx.init, update),
        lambda _: k + (count == 0),  # k; with no examples, never apply.
        use_grad_mean=False,  # 2. Accumulate sums, not a mean of means.
        accumulator_dtype=float)

  def reset(state: State) -> State:
    # 3. Start from real zeros. MultiSteps multiplies by 0, which keeps a NaN.
    return state._replace(opt_state=wrap(0).init(state.params)._replace(
        inner_opt_state=state.opt_state, gradient_step=state.updates))

  def add(state: State, grads: Tree, count_so_far: Any) -> State:
    change, multi = wrap(count_so_far).update(
        grads, state.opt_state, state.params)
    # Its "no change" between updates is also a product with 0.
    change = optax.tree.where(
        multi.mini_step == 0, change, optax.tree.zeros_like(change))
    return state._replace(
        params=optax.apply_updates(state.params, change),
        opt_state=multi, updates=multi.gradient_step)

  return reset, add


def multisteps(
    loss_fn: LossFn, tx: Optimizer, k: int, observe: Observe = None,
    jit: Callable = donating_jit,
) -> Update:
  """One compiled call per micro-batch; the optimizer holds the accumulator."""
  reset, add = exact_multisteps(tx, k)

  @jit
  def start(state: State, batch: Tree) -> tuple[State, Sums]:
    return reset(state), _zeros(loss_fn, state, batch)._replace(grads=None)

  @jit
  def micro_step(carry: tuple[State, Sums], batch: Tree) -> Tree:
    state, total = carry
    state, micro = _gradient(loss_fn, state, batch)
    total = total._replace(grads=state.opt_state.acc_grads)  # For `observe`.
    total = optax.tree.add(total, micro)
    state = add(state, micro.grads, total.count)  # The k-th call also applies.
    seen = observe and observe(state, micro, total)
    return (state, total._replace(grads=None)), seen

  def update(state: State, superbatch: Tree) -> Result:
    (state, total), seen = _drive(start, micro_step, state, superbatch, k)
    state = state._replace(opt_state=state.opt_state.inner_opt_state)
    return state, total, seen

  return update


def loop(
    loss_fn: LossFn, tx: Optimizer, k: int, observe: Observe = None,
    jit: Callable = donating_jit,
) -> Update:
  """The PyTorch habit: zero the gradients, add k times, then apply."""

  @jit
  def start(state: State, batch: Tree) -> tuple[State, Sums]:
    return state, _zeros(loss_fn, state, batch)

  @jit
  def micro_step(carry: tuple[State, Sums], batch: Tree) -> Tree:
    state, total = carry
    state, micro = _gradient(loss_fn, state, batch)
    total = optax.tree.add(total, micro)
    return (state, total), observe and observe(state, micro, total)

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
    state, total = _gradient(loss_fn, state, superbatch)
    seen = observe and _stack([observe(state, total, total)])
    return _apply(tx, state, total), total._replace(grads=None), seen

  return update


Strategy = Callable[..., Update]
STRATEGIES: dict[str, Strategy] = {
    'none': none, 'loop': loop, 'multisteps': multisteps, 'scan': scan}


@functools.partial(jax.jit, static_argnums=0)
def _gradient(loss_fn: LossFn, state: State, batch: Tree) -> tuple[State, Sums]:
  """Runs forward and backward; returns the model's new state and the sums."""

  def forward(params: Tree) -> Tree:
    model = to_model(state._replace(params=params))
    loss, count, metrics = loss_fn(model, batch)
    model_state = nnx.state(model, nnx.Not(nnx.Param))
    return loss, (nnx.to_pure_dict(model_state), (loss, count, metrics))

  grads, (model_state, sums) = jax.grad(forward, has_aux=True)(state.params)
  micro = jax.tree.map(  # In bfloat16, 256 + 1 is 256.
      lambda x: jnp.asarray(x, jnp.result_type(x, jnp.float32)),
      Sums(grads, *sums))
  # Padding alone may give NaNs, so select: multiplying by 0 would keep them.
  model_state, micro = optax.tree.where(
      micro.count != 0,
      (model_state, micro), (state.model_state, optax.tree.zeros_like(micro)))
  return state._replace(model_state=model_state), micro


def _apply(tx: Optimizer, state: State, total: Sums) -> State:
  """Divides once and runs the optimizer, unless there were no examples."""

  def run(state: State) -> State:
    mean = _mean(total.grads, total.count, state.params)
    change, opt_state = tx.update(mean, state.opt_state, state.params)
    return state._replace(
        params=optax.apply_updates(state.params, change),
        opt_state=optax.tree.cast_like(opt_state, state.opt_state),
        updates=state.updates + 1)

  # Here `where` would keep the old state beside the new; `cond` doesn't.
  return jax.lax.cond(total.count != 0, run, lambda state: state, state)


def _mean(grads: Tree, count: jax.Array, params: Tree) -> Tree:
  # `g / count` can cost one more copy of the parameters than this does.
  mean = jax.tree.map(lambda g: g * (1 / count.astype(g.dtype)), grads)
  return optax.tree.cast_like(mean, params)


def _zeros(loss_fn: LossFn, state: State, batch: Tree) -> Sums:
  """Returns an empty accumulator, without running the model."""
  return optax.tree.zeros_like(_gradient.eval_shape(loss_fn, state, batch)[1])


def _split(superbatch: Tree, k: int) -> Iterator[Tree]:
  """Yields k consecutive micro-batches. NumPy arrays stay on the host."""
  sizes = {len(x) if jnp.ndim(x) else 0 for x in jax.tree.leaves(superbatch)}
  size = max(sizes)
  if len(sizes) > 1 or not 0 < k <= size or size % k:
    raise ValueError(
        f'Cannot split arrays of {sorted(sizes)} rows into {k} micro-batches. '
        'Each needs a row per example, padded to one multiple of k.')
  for i in range(0, size, size // k):
    yield jax.tree.map(lambda x, i=i: x[i:i + size // k], superbatch)


def _drive(
    start: Callable, micro_step: Callable, state: State, superbatch: Tree,
    k: int,
) -> Tree:
  """What `lax.scan` does, but in Python: one call per micro-batch."""
  carry, seen = start(state, next(_split(superbatch, k))), []
  for batch in _split(superbatch, k):
    carry, row = micro_step(carry, batch)
    seen.append(row)
  return carry, _stack(seen)


@jax.jit
def _stack(rows: list[Tree]) -> Tree:
  return jax.tree.map(lambda *xs: jnp.stack(xs), *rows)
