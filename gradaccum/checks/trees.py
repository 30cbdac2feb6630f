"""Reads the data and the results of any framework, without importing it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, ValuesView
import sys
import textwrap
from typing import Any, NamedTuple

import numpy as np

Tree = Any  # Arrays in nested containers, of JAX, PyTorch or NumPy.
Leaf = Any  # One such array, or a number.
Arrays = dict[str, np.ndarray]  # Flat arrays, by their dotted paths.
Positions = np.ndarray  # Of examples in the data.

_INSPECTED = 8  # So many items of a list show what kind of list it is.


class Examples(NamedTuple):
  size: int  # How many there are.
  select: Callable[[Positions], Tree]  # Gives them in the form they came in.


def examples(data: Tree) -> Examples:
  """Takes a list of examples, or a pytree of arrays with the examples first."""
  if isinstance(data, list) and _holds_examples(data):
    return Examples(len(data), lambda positions: [data[i] for i in positions])

  shapes = _shapes(data)
  size = _common_length(shapes)
  if size is None:
    raise ValueError(
      f'Cannot split {textwrap.shorten(str(shapes), 400)}. Each must be an '
      'array with the examples on its first axis. Keep anything else out.'
    )

  def select(positions: Positions) -> Tree:
    return _map(lambda _, array: array[positions], data)

  return Examples(size, select)


def arrays(tree: Tree) -> Arrays:
  """Returns the arrays that hold numbers. It avoids copies where it can."""
  found = {}
  for name, leaf in _leaves(tree).items():
    if _dtype_name(leaf).startswith('key'):  # One of JAX's random keys.
      continue
    if hasattr(leaf, 'detach'):  # PyTorch's, which may be sparse or on a GPU.
      leaf = leaf.detach().cpu().to_dense()
      if leaf.element_size() < 4:  # NumPy has no bfloat16.
        leaf = leaf.float()

    array = np.asarray(leaf).ravel()
    if np.iscomplexobj(array):
      array = array.view(array.real.dtype)
    if array.size:
      found[name] = array
  return found


@np.errstate(invalid='ignore')
def nudged(tree: Tree) -> Tree:
  """Changes float32's last bits, except in whole numbers such as a mask's."""

  def nudge(_: str, leaf: Leaf) -> Leaf:
    if 'float' not in _dtype_name(leaf) or not hasattr(leaf, 'round'):
      return leaf
    is_fraction = leaf != leaf.round()
    return leaf + leaf * is_fraction * 2**-22

  return _map(nudge, tree)


def _holds_examples(data: list[Tree]) -> bool:
  """Tells a list of examples from a list such as `[images, labels]`."""
  items = data[:_INSPECTED]
  if _common_length(_shapes(items)) is None:
    return True
  layouts = {tuple(_shapes(item).values()) for item in items}
  return len(data) >= 4 and len(layouts) == 1


def _shapes(tree: Tree) -> dict[str, tuple[int, ...]]:
  return {
    name: tuple(getattr(leaf, 'shape', ()))
    for name, leaf in _leaves(tree).items()
  }


def _common_length(shapes: dict[str, tuple[int, ...]]) -> int | None:
  """Returns the length of the first axis, if all arrays have the same."""
  lengths = {shape[0] if shape else None for shape in shapes.values()}
  return lengths.pop() if len(lengths) == 1 else None


def _dtype_name(leaf: Leaf) -> str:
  return str(getattr(leaf, 'dtype', ''))


def _leaves(tree: Tree) -> dict[str, Leaf]:
  """Returns the leaves by their dotted paths."""
  if isinstance(tree, Iterator | ValuesView):  # Such as `model.parameters()`.
    tree = list(tree)
  found: dict[str, Leaf] = {}

  def collect(name: str, leaf: Leaf) -> Leaf:
    name = name.removesuffix('.value')  # NNX keeps each array in a box.
    if name in found:
      name = f'{name} ({len(found)})'
    found[name] = leaf
    return leaf

  _map(collect, tree)
  return found


def _map(
  change: Callable[[str, Leaf], Leaf], tree: Tree, path: tuple[str, ...] = ()
) -> Tree:
  """Rebuilds a pytree from `change(name, leaf)`."""
  if tree is None:
    return None

  def map_child(key: object, child: Tree) -> Tree:
    return _map(change, child, (*path, str(key)))

  # Only a program that has imported JAX can hold one of its registered types.
  jax = sys.modules.get('jax')
  if jax and type(tree) not in (dict, list, tuple):
    children, structure = jax.tree_util.tree_flatten_with_path(tree)
    is_leaf = len(children) == 1 and children[0][1] is tree
    if not is_leaf:
      return structure.unflatten(
        map_child(jax.tree_util.keystr(keys, simple=True, separator='.'), child)
        for keys, child in children
      )

  container: Any = type(tree)
  if isinstance(tree, Mapping):
    items = {key: map_child(key, child) for key, child in tree.items()}
    return items if isinstance(tree, defaultdict) else container(items)
  if isinstance(tree, list | tuple):
    values = [map_child(i, child) for i, child in enumerate(tree)]
    is_named_tuple = hasattr(tree, '_make')
    return container._make(values) if is_named_tuple else container(values)
  return change('.'.join(path), tree)
