"""Reads the data and the results of any framework, without importing it."""

from collections.abc import Callable, Iterator, Mapping, ValuesView
import functools
import sys
import textwrap
from typing import Any

import numpy as np


def _map(f: Callable, tree: Any, path: tuple = ()) -> Any:
  """Rebuilds a pytree from `f(name, leaf)`."""
  # Only a program that has imported JAX can hold one of its registered types.
  jax = sys.modules.get('jax')
  if jax and type(tree) not in (dict, list, tuple):
    pairs, structure = jax.tree_util.tree_flatten_with_path(tree)
    if not (pairs and pairs[0][1] is tree):
      name = functools.partial(jax.tree_util.keystr, simple=True, separator='.')
      return structure.unflatten(
        _map(f, x, (*path, name(keys))) for keys, x in pairs
      )

  if isinstance(tree, Mapping):
    items = {key: _map(f, x, (*path, key)) for key, x in tree.items()}
    kind: Any = dict if hasattr(tree, 'default_factory') else type(tree)
    return kind(items)
  if isinstance(tree, list | tuple):
    children = [_map(f, x, (*path, i)) for i, x in enumerate(tree)]
    return getattr(tree, '_make', type(tree))(children)  # Named tuples too.
  return None if tree is None else f('.'.join(map(str, path)), tree)


def _leaves(tree: Any) -> dict[str, Any]:
  found: dict[str, Any] = {}

  def note(name: str, leaf: Any) -> Any:
    name = name.removesuffix('.value')  # NNX keeps each array in a box.
    found[f'{name} ({len(found)})' if name in found else name] = leaf
    return leaf

  _map(note, list(tree) if isinstance(tree, Iterator | ValuesView) else tree)
  return found


def examples(data: Any) -> tuple[int, Callable[[np.ndarray], Any]]:
  """Returns the number of examples, and a function that selects by position."""
  is_list = isinstance(data, list)
  shapes = {
    name: tuple(getattr(x, 'shape', ()))
    for name, x in _leaves(data[:8] if is_list else data).items()
  }
  lengths = {shape[:1] for shape in shapes.values()}
  aligned = len(lengths) == 1 and lengths != {()}

  # A list holds examples, unless it looks like [images, labels]: arrays of one
  # length, which are fewer than four or differ in shape.
  if is_list:
    kinds = {
      str([getattr(x, 'shape', ()) for x in _leaves(item).values()])
      for item in data[:8]
    }
    if not aligned or (len(data) >= 4 and len(kinds) == 1):
      return len(data), lambda chosen: [data[i] for i in chosen]
  if not aligned:
    raise ValueError(
      f'Cannot split {textwrap.shorten(str(shapes), 400)}. Each must be an '
      'array with the examples on its first axis. Keep anything else out.'
    )
  return lengths.pop()[0], lambda chosen: _map(lambda _, x: x[chosen], data)


def arrays(tree: Any) -> Iterator[tuple[str, np.ndarray]]:
  """Yields each array, flat and by name. It avoids copies where it can."""
  for name, x in _leaves(tree).items():
    if hasattr(x, 'detach'):  # PyTorch's, which may be sparse or on a GPU.
      x = x.detach().cpu().to_dense()
      x = x.float() if x.element_size() < 4 else x  # NumPy has no bfloat16.
    if not str(getattr(x, 'dtype', '')).startswith('key'):  # JAX's random keys.
      x = np.asarray(x).ravel()
      yield name, x.view(x.real.dtype) if np.iscomplexobj(x) else x


@np.errstate(invalid='ignore')
def nudged(tree: Any) -> Any:
  """Changes float32's last bits, except in whole numbers such as a mask's."""

  def nudge(_: str, x: Any) -> Any:
    is_float = hasattr(x, 'round') and 'float' in str(getattr(x, 'dtype', ''))
    return x + x * (x != x.round()) * 2**-22 if is_float else x

  return _map(nudge, tree)
