"""What is recorded of a micro-step: two norms, and one chosen weight.

`observe` runs inside the compiled update, so it sees the gradients that train.
A weight is named like `layer.bias[3]`.
"""

import math
import re
from typing import Any

from flax import nnx
import jax
import numpy as np
import optax

Tree = Any
Row = dict[str, Any]  # Of one micro-step. None is "undefined".
BYTES = 'bytes_before', 'bytes_after_forward', 'bytes_after_backward'


def observe(grads: Tree, accumulator: Tree, weight: str) -> list[tuple]:
  """Keeps the norm, and the one weight's value, of each of the two."""
  return [(optax.tree.norm(x), read(x, weight)) for x in (grads, accumulator)]


def rows(outputs: Tree, value: float) -> list[Row]:
  """Turns the stacked `(loss, count), seen` into a row per micro-step."""
  outputs, result, so_far = jax.device_get(outputs), [], 0.0
  for i in range(len(outputs[0][0])):
    (loss, count), ((norm, grad), (total, accumulator)) = jax.tree.map(
      lambda x, i=i: float(x[i]), outputs
    )
    so_far += count
    result.append(
      {
        'update': 1,
        'micro_step': i + 1,
        'applied': False,
        'examples': int(count) if count.is_integer() else count,
        'loss': ratio(loss, count),
        'loss_sum': finite(loss),
        'grad_norm': ratio(norm, count),
        'accum_norm': ratio(total, so_far),
        'watched_grad': ratio(grad, count),
        'watched_grad_sum': finite(grad),
        'watched_mean': ratio(accumulator, so_far),
        'watched_accumulator': finite(accumulator),
        'watched_value': finite(value),
        **dict.fromkeys(BYTES),
      }
    )
  return result


def named(tree: Tree) -> dict[str, Any]:
  """Returns the arrays by their dotted paths."""
  leaves = jax.tree.leaves_with_path(
    tree, lambda x: isinstance(x, nnx.Variable)
  )
  return {
    jax.tree_util.keystr(path, simple=True, separator='.')
    or 'weights': jax.tree.leaves(x)[0]
    for path, x in leaves
  }


def read(tree: Tree, weight: str) -> Any:
  arrays = named(tree)
  name, _, where = weight.partition('[')
  if name not in arrays:
    raise ValueError(
      f'weight={weight!r} is not trained. Choose among {", ".join(arrays)}.'
    )
  x, index = arrays[name], tuple(map(int, re.findall(r'-?\d+', where)))
  if len(index) != x.ndim or not all(
    0 <= i < n for i, n in zip(index, x.shape, strict=True)
  ):
    raise ValueError(
      f'weight={weight!r} is not one number: {name} has shape '
      f'{x.shape}. Write it like {_name(name, x, 0)!r}.'
    )
  layout = jax.typeof(x).sharding
  if any(layout.spec):  # On an Explicit mesh, say where the number is to go.
    index = tuple(np.array([index]).T)
    return x.at[index].get(out_sharding=layout.update(spec=jax.P(None)))[0]
  return x[index]


def by_gradient(grads: dict[str, Any]) -> str:
  """Returns the weight with the largest gradient. `abs` would make a copy."""
  peaks = [
    (abs(x.flat[i]), name, i)
    for name, x in jax.device_get(grads).items()
    if x.size
    for i in (x.argmin(), x.argmax())
  ]
  _, name, position = max(peaks, key=lambda peak: peak[0])
  return _name(name, grads[name], position)


def finite(x: float) -> float | None:
  """JSON can't hold a NaN or an infinity."""
  return float(x) if math.isfinite(x) else None


def ratio(a: float, b: float) -> float | None:
  return finite(a / b) if b else None


def _name(name: str, x: Any, position: int) -> str:
  index = ', '.join(map(str, np.unravel_index(position, x.shape)))
  return f'{name}[{index}]' if index else name
