"""`gradaccum.measure.trace`: what the released strategies take as `observe`."""

import jax
import optax

from gradaccum._released.accumulation import State
from gradaccum._released.accumulation import Sums
from gradaccum._released.accumulation import Tree
from gradaccum.measure import _trace
from gradaccum.measure._trace import NoiseScale as NoiseScale
from gradaccum.measure._trace import Row as Row


def whole_trees(_: State, micro: Sums, total: Sums) -> dict[str, Tree]:
  """Keeps every gradient and accumulator, as sums: 2k copies of the weights."""
  return {
      'gradient': micro.grads, 'count': micro.count,
      'accumulator': total.grads, 'count_so_far': total.count}


def observe(
    state: State, micro: Sums, total: Sums, weight: str | None = None
) -> dict[str, Tree]:
  """Keeps a few scalars per layer, and of one weight, such as 'a.bias[3]'."""
  weight = weight or _trace.by_shape(state.params)
  seen = _trace.observe(state.params, micro.grads, total.grads, weight)
  return seen | {'count': micro.count, 'loss': micro.loss} | counters(state)


def counters(state: State) -> dict[str, Tree]:
  if not isinstance(held := state.opt_state, optax.MultiStepsState):
    return {}
  return {'mini_step': held.mini_step, 'gradient_step': held.gradient_step}


def rows(seen: Tree, state: State, weight: str | None = None) -> list[Row]:
  """Turns what `observe` saw into a row per micro-step.

  Args:
    seen: the third result of an update.
    state: the first, which alone has the weights after the last micro-step.
    weight: the one that `observe` was given.
  """
  after = _trace.read(state.params, weight or _trace.by_shape(state.params))
  update, after = jax.device_get((state.updates, after))
  return _trace.rows(_trace.unstack(seen), int(update), float(after))
