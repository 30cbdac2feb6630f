"""What is recorded of a micro-step.

`observe` and `whole_trees` run inside the compiled update, so they see the very
gradients that train. Pass either to a strategy.
"""

from collections.abc import Sequence
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradaccum.accumulation import State
from gradaccum.accumulation import Sums
from gradaccum.accumulation import Tree
from gradaccum.measure import _weight

Row = dict[str, Any]  # A line of trace.jsonl; None is "undefined".


def whole_trees(_: State, micro: Sums, total: Sums) -> dict[str, Tree]:
  """Keeps every gradient and accumulator, as sums: 2k copies of the weights."""
  return {
      'gradient': micro.grads, 'count': micro.count,
      'accumulator': total.grads, 'count_so_far': total.count}


def observe(
    state: State, micro: Sums, total: Sums, weight: str | None = None
) -> dict[str, Tree]:
  """Keeps a few scalars per layer, and of one weight, such as 'a.bias[3]'."""
  weight = weight or _weight.by_shape(state.params)
  seen = {
      'count': micro.count, 'loss': micro.loss,
      'grad_grad': _squares_by_layer(micro.grads),
      'accum_accum': _squares_by_layer(total.grads),
      'grad': _weight.read(micro.grads, weight),
      'accum': _weight.read(total.grads, weight),
      'value': _weight.read(state.params, weight)}
  if isinstance(state.opt_state, optax.MultiStepsState):
    seen['mini_step'] = state.opt_state.mini_step
    seen['gradient_step'] = state.opt_state.gradient_step
  return seen


def rows(seen: Tree, state: State, weight: str | None = None) -> list[Row]:
  """Turns what `observe` saw into a row per micro-step.

  Args:
    seen: the third result of an update.
    state: the first, which alone has the weights after the last micro-step.
    weight: the one that `observe` was given.
  """
  after = _weight.read(state.params, weight or _weight.by_shape(state.params))
  seen, update, after = jax.device_get((seen, state.updates, after))
  result, so_far, before = [], 0.0, 0.0
  for i in range(len(seen['count'])):
    now = jax.tree.map(lambda x, i=i: x[i].item(), seen)
    count, so_far = now['count'], so_far + now['count']
    grad, accum = (sum(now[x].values()) for x in ('grad_grad', 'accum_accum'))
    overlap = (accum - before - grad) / 2  # |a + g|^2 = |a|^2 + 2 a.g + |g|^2
    cosine = _ratio(overlap, math.sqrt(grad * before))
    before = accum
    applied = i == len(seen['count']) - 1
    result.append({
        'update': int(update), 'micro_step': i + 1,
        'examples': int(count) if count.is_integer() else count,
        'loss': _ratio(now['loss'], count),
        'grad_norm': _ratio(math.sqrt(grad), count),
        'accum_norm': _ratio(math.sqrt(accum), so_far),
        'cosine': None if cosine is None else float(np.clip(cosine, -1, 1)),
        'applied': applied,
        'layer_grad_norms': _norms(now['grad_grad'], count),
        'layer_accum_norms': _norms(now['accum_accum'], so_far),
        'watched_grad': _ratio(now['grad'], count),
        'watched_mean': _ratio(now['accum'], so_far),
        'watched_grad_sum': _ratio(now['grad'], 1),
        'watched_accumulator': _ratio(now['accum'], 1),
        'watched_value': _ratio(after.item() if applied else now['value'], 1),
        **{x: now[x] for x in ('mini_step', 'gradient_step') if x in now}})
  return result


class NoiseScale:
  """B_simple of McCandlish et al. 2018 (arXiv 1812.06162), in examples.

  The mean gradient of b examples has E|g|^2 = |G|^2 + S / b, so micro-batches
  and their superbatch give estimates of both S and |G|^2. Each is too noisy to
  divide by, so each is smoothed first. B_simple is S / |G|^2.
  """

  def __init__(self, decay: float = 0.9) -> None:
    self._decay, self._noise, self._signal = decay, 0.0, 0.0

  def add(self, update: Sequence[Row]) -> float | None:
    """Takes one update's rows; returns the estimate so far, if there is one."""
    micro = [row for row in update if row['grad_norm'] is not None]
    if len(micro) > 1 and update[-1]['accum_norm'] is not None:
      size = sum(row['examples'] for row in micro)
      whole = update[-1]['accum_norm']**2
      parts = sum(row['examples'] * row['grad_norm']**2 for row in micro)
      noise = (parts - size * whole) / (len(micro) - 1)
      self._noise = self._decay * self._noise + noise
      self._signal = self._decay * self._signal + whole - noise / size
    return self.value

  @property
  def value(self) -> float | None:
    return max(self._noise, 0) / self._signal if self._signal > 0 else None


def _squares_by_layer(grads: Tree) -> dict[str, Any]:
  sums: dict[str, Any] = {}
  for name, x in _weight.named(grads).items():
    layer = name.partition('.')[0]
    # Not `vdot`, whose float32 sum can be off in the fourth digit.
    sums[layer] = sums.get(layer, 0) + jnp.sum(x * x)
  return sums


def _norms(squares: dict[str, float], count: float) -> dict[str, float | None]:
  return {name: _ratio(math.sqrt(x), count) for name, x in squares.items()}


def _ratio(a: float, b: float) -> float | None:
  return a / b if b and math.isfinite(a / b) else None
