"""What is recorded of a micro-step: norms by layer, and one chosen weight.

`observe` runs inside the compiled update, so it sees the gradients that train.
A weight is named like `layer.bias[3]`.
"""

from collections.abc import Sequence
import math
import re
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

Tree = Any
Row = dict[str, Any]  # A line of trace.jsonl; None is "undefined".
BYTES = 'bytes_before', 'bytes_after_forward', 'bytes_after_backward'


def observe(weights: Tree, grads: Tree, accumulator: Tree, weight: str) -> Tree:
  """Keeps a few scalars per layer, and of the one weight."""
  return {
      'grad_grad': _squares_by_layer(grads),
      'accum_accum': _squares_by_layer(accumulator),
      'grad': read(grads, weight), 'accum': read(accumulator, weight),
      'value': read(weights, weight)}


def unstack(tree: Tree) -> list[Tree]:
  """Turns arrays that are stacked by micro-step into a list, on the host."""
  tree = jax.device_get(tree)
  return [jax.tree.map(lambda x, i=i: x[i], tree)
          for i in range(len(jax.tree.leaves(tree)[0]))]


def rows(outputs: Sequence[tuple], update: int, value_after: float,
         mean: float | None) -> list[Row]:
  """Turns what `observe` saw into a row per micro-step.

  Args:
    outputs: for each, its `(loss, count, ...)` and the result of `observe`.
    update: the number of the update.
    value_after: the weight, once the optimizer has moved it.
    mean: the gradient that the optimizer got for it, if that is known. Dividing
      here instead would hide a mistake in the update's own division.
  """
  result, so_far, before = [], 0.0, 0.0
  for i, (scores, seen) in enumerate(outputs):
    now = jax.tree.map(lambda x: x.item(), seen)
    loss, count = map(float, scores[:2])
    so_far += count
    grad, accum = (sum(now[x].values()) for x in ('grad_grad', 'accum_accum'))
    overlap = (accum - before - grad) / 2  # |a + g|^2 = |a|^2 + 2 a.g + |g|^2
    cosine = ratio(overlap, math.sqrt(grad * before))
    before = accum
    applied = i == len(outputs) - 1
    result.append({
        'update': update, 'micro_step': i + 1,
        'examples': int(count) if count.is_integer() else count,
        'loss': ratio(loss, count), 'loss_sum': finite(loss),
        'grad_norm': ratio(math.sqrt(grad), count),
        'accum_norm': ratio(math.sqrt(accum), so_far),
        'cosine': None if cosine is None else float(np.clip(cosine, -1, 1)),
        'applied': applied,
        'layer_grad_norms': _norms(now['grad_grad'], count),
        'layer_accum_norms': _norms(now['accum_accum'], so_far),
        'watched_grad': ratio(now['grad'], count),
        'watched_mean': ratio(now['accum'], so_far),
        'watched_grad_sum': finite(now['grad']),
        'watched_accumulator': finite(now['accum']),
        'watched_value': finite(value_after if applied else now['value']),
        **dict.fromkeys(BYTES),
        **{x: now[x] for x in ('mini_step', 'gradient_step') if x in now}})
  if mean is not None:
    result[-1]['watched_mean'] = finite(mean)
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
    return max(self._noise, 0) / self._signal if self._signal > 0 else None


def named(tree: Tree) -> dict[str, Any]:
  """Returns the arrays by their dotted paths."""
  leaves = jax.tree.leaves_with_path(
      tree, lambda x: isinstance(x, nnx.Variable))
  return {
      jax.tree_util.keystr(path, simple=True, separator='.') or 'weights':
          jax.tree.leaves(x)[0] for path, x in leaves}


def read(tree: Tree, weight: str) -> Any:
  arrays = named(tree)
  name, _, where = weight.partition('[')
  if name not in arrays:
    raise ValueError(
        f'weight={weight!r} is not trained. Choose among {", ".join(arrays)}.')
  x, index = arrays[name], tuple(map(int, re.findall(r'-?\d+', where)))
  if len(index) != x.ndim or not all(
      0 <= i < n for i, n in zip(index, x.shape, strict=True)):
    raise ValueError(
        f'weight={weight!r} is not one number: {name} has shape {x.shape}. '
        f'Write it like {_name(name, x, 0)!r}.')
  layout = jax.typeof(x).sharding
  if any(layout.spec):  # On an Explicit mesh, say where the number is to go.
    index = tuple(np.array([index]).T)
    return x.at[index].get(out_sharding=layout.update(spec=jax.P(None)))[0]
  return x[index]


def by_gradient(grads: Tree) -> str:
  """Returns the weight with the largest gradient."""
  arrays = named(jax.device_get(grads))
  name = max(arrays, key=lambda name: abs(arrays[name]).max(initial=0))
  return _name(name, arrays[name], abs(arrays[name]).argmax())


def by_shape(weights: Tree, outputs: int) -> str:
  """Guesses before any gradient is known: the last layer's bias, if it can.

  That is the smallest array, of those as wide as `outputs` if there are any.
  """
  name, x = min(
      named(weights).items(),
      key=lambda item: (item[1].shape[-1:] != (outputs,), item[1].size))
  width = x.shape[-1] if x.ndim else 1
  row = x.size // width * 13 // 25  # Mid-image: the edges are often blank.
  return _name(name, x, row * width + min(3, width - 1))


def finite(x: float) -> float | None:
  """JSON can't hold a NaN or an infinity."""
  return float(x) if math.isfinite(x) else None


def ratio(a: float, b: float) -> float | None:
  return finite(a / b) if b else None


def _name(name: str, x: Any, position: int) -> str:
  index = ', '.join(map(str, np.unravel_index(position, x.shape)))
  return f'{name}[{index}]' if index else name


def _squares_by_layer(grads: Tree) -> dict[str, Any]:
  """A layer is the module that holds an array, such as `layers.0`."""
  squares: dict[str, Any] = {}
  for name, x in named(grads).items():
    layer, x = name.rpartition('.')[0] or name, x.astype(float)
    # Not `vdot`, whose float32 sum can be off in the fourth digit.
    squares[layer] = squares.get(layer, 0) + jnp.sum(x * x)

  # A layer that is alone in a wrapper takes its name: `norm1.group` is `norm1`.
  tops = [re.sub(r'\.\D.*', '', layer) for layer in squares]
  return {
      top if tops.count(top) == 1 else layer: squares[layer]
      for top, layer in zip(tops, squares, strict=True)}


def _norms(squares: dict[str, float], count: float) -> dict[str, float | None]:
  return {name: ratio(math.sqrt(x), count) for name, x in squares.items()}
