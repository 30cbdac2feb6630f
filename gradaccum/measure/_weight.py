"""Names, chooses and reads one weight to watch, such as `layer.bias[3]`."""

import re
from typing import Any

import jax
import numpy as np

from gradaccum.accumulation import Tree


def named(tree: Tree) -> dict[str, Any]:
  """Returns the arrays by their dotted paths."""
  return {
      jax.tree_util.keystr(path, simple=True, separator='.') or 'weights': x
      for path, x in jax.tree.leaves_with_path(tree)}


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
  sizes = {name: abs(x) for name, x in named(jax.device_get(grads)).items()}
  name = max(sizes, key=lambda name: sizes[name].max(initial=0))
  return _name(name, sizes[name], sizes[name].argmax())


def by_shape(weights: Tree, outputs: int = 0) -> str:
  """Guesses before any gradient is known: the last layer's bias, if it can.

  That is the smallest array, of those as wide as `outputs` if there are any.
  """
  name, x = min(
      named(weights).items(),
      key=lambda item: (item[1].shape[-1:] != (outputs,), item[1].size))
  width = x.shape[-1] if x.ndim else 1
  row = x.size // width * 13 // 25  # Mid-image: the edges are often blank.
  return _name(name, x, row * width + min(3, width - 1))


def _name(name: str, x: Any, position: int) -> str:
  index = ', '.join(map(str, np.unravel_index(position, x.shape)))
  return f'{name}[{index}]' if index else name
