"""Any model, and the loss's extra arguments, as one list of arrays."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

from flax import nnx
from flax.typing import PathParts
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
import numpy as np

PyTree = Any
Model = Any  # An NNX module, or any pytree of weights.
ArrayType = Any  # An array's shape, dtype and sharding, as from `jax.typeof`.
Arrays = list[jax.Array]
ArraysAt = dict[int, jax.Array]  # Some of `Flat.arrays`, by their positions.
# Where an array lies in `(model, args)`. So a path in the model starts with 0.
Path = PathParts
# `loss_fn(model, batch, *args)` gives the summed loss, the count and aux.
LossFn = Callable[..., tuple[ArrayLike, ArrayLike, PyTree]]

_HOLDS_ARRAYS = (
  nnx.Variable,
  jax.Array,
  np.ndarray,
  np.generic,
  jax.ShapeDtypeStruct,
)


class Call(NamedTuple):
  result: PyTree  # What `loss_fn` returned.
  arrays: Arrays  # `Flat.arrays`, as it left them.


class Flat:
  """Takes a model and its arguments apart, and puts them together again.

  Attributes:
    objects: the pair `(model, args)`.
    is_nnx: whether the model has NNX modules or variables in it.
    arrays: all their arrays, with the ones to train first.
    trained: how many of those are to be trained.
    params: the positions of the weights, whether trained or frozen.
    paths: the path of each array.
    nodes: the variable or bare array at each path. A variable may hold several
      arrays, which then share a path.
  """

  def __init__(
    self, model: Model, args: tuple[PyTree, ...], wrt: nnx.filterlib.Filter
  ) -> None:
    shapes_by_id = {}

    def stand_in(leaf: PyTree) -> PyTree:
      """NNX would take a bare shape for a constant, so show it an array."""
      if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
      array = jnp.zeros(0)
      shapes_by_id[id(array)] = leaf
      return array

    model, args = jax.tree.map(stand_in, (model, args), is_leaf=_is_nnx)
    self.is_nnx = any(map(_is_nnx, jax.tree.leaves(model, _is_nnx)))
    if not self.is_nnx:
      # Every leaf of a plain pytree is a weight, so `wrt` has none to choose.
      model = jax.tree.map(jnp.asarray, model)
      wrt = nnx.Everything() if wrt is nnx.Param else nnx.Nothing()
    self.objects = model, args

    matches_wrt = nnx.filterlib.to_predicate(wrt)

    def is_trained(path: Path, node: PyTree) -> bool:
      return path[0] == 0 and matches_wrt(path[1:], node)

    parts: PyTree = nnx.split(self.objects, is_trained, _HOLDS_ARRAYS, ...)
    self._graphdef, weights, others, self._static = parts
    self.trained = len(jax.tree.leaves(weights))
    if not self.trained:
      raise ValueError(
        'Nothing to train: `wrt` matches no NNX variable. Name their type; '
        'for a plain pytree, leave wrt out.'
      )

    self.nodes = dict(nnx.to_flat_state(weights))
    self._trained_paths = set(self.nodes)
    self.nodes.update(nnx.to_flat_state(others))
    leaves, self._structure = jax.tree.flatten(list(self.nodes.values()))
    leaves = [shapes_by_id.get(id(leaf), leaf) for leaf in leaves]
    self.arrays: Arrays = leaves

    self.paths: list[Path] = []
    for path, node in self.nodes.items():
      self.paths += [path] * len(jax.tree.leaves(node))

    self.params = [
      i
      for i, path in enumerate(self.paths)
      if i < self.trained or isinstance(self.nodes[path], nnx.Param)
    ]

  def merge(self, arrays: list[PyTree]) -> tuple[Model, tuple[PyTree, ...]]:
    """Returns a new model and new arguments that hold `arrays`."""
    state = nnx.from_flat_state(self._nodes_holding(arrays))
    return nnx.merge(self._graphdef, state, self._static)

  def call(self, loss_fn: LossFn, arrays: Arrays, batch: PyTree) -> Call:
    """Calls `loss_fn` on a new model and new arguments that hold `arrays`."""
    objects = self.merge(arrays)
    # This copies plain dicts and lists. As under `nnx.grad`, what `loss_fn`
    # writes to them is then not kept.
    model, args = jax.tree.map(lambda leaf: leaf, objects, is_leaf=_is_nnx)
    result = loss_fn(model, batch, *args)

    new_nodes = dict(nnx.to_flat_state(nnx.state(objects)))
    new_arrays = []
    for path, old_node in self._nodes_holding(arrays).items():
      leaves = jax.tree.leaves(new_nodes.get(path, old_node))
      if len(leaves) != len(jax.tree.leaves(old_node)):
        raise ValueError(
          f'loss_fn changes how many arrays {dotted(path)} holds, and a loop '
          'cannot carry that. Return them in aux.'
        )
      new_arrays += leaves
    return Call(result, new_arrays)

  def write_back(self, written: ArraysAt) -> None:
    """Stores these arrays in the caller's own model and arguments."""
    paths = {self.paths[i] for i in written}
    state = self._state_at(paths, replace(self.arrays, written))
    nnx.update(self.objects, state)

  def like_model(self, grads: list[PyTree]) -> PyTree:
    """Returns an `nnx.State` for a module, or the pytree that came in."""
    # NNX's reference cycles would keep arrays alive. So it builds a tree of
    # positions, and we put the arrays in afterwards.
    positions = list(range(len(self.arrays)))
    if self.is_nnx:
      model = self._state_at(self._trained_paths, positions)[0]
    else:
      model, _ = self.merge(positions)
    return jax.tree.map(lambda i: grads[i], model)

  def _nodes_holding(self, arrays: list[PyTree]) -> dict[Path, PyTree]:
    """Returns new `nodes`, with `arrays` in them."""
    nodes = jax.tree.unflatten(self._structure, arrays)
    return dict(zip(self.nodes, nodes, strict=True))

  def _state_at(
    self, paths: Container[Path], arrays: list[PyTree]
  ) -> nnx.State:
    nodes = self._nodes_holding(arrays)
    chosen = {path: node for path, node in nodes.items() if path in paths}
    return nnx.from_flat_state(chosen)


def _is_nnx(node: PyTree) -> bool:
  return isinstance(node, nnx.Pytree | nnx.Variable)


def dotted(path: Path) -> str:
  """Returns a name such as 'model.linear.kernel' or 'args.0.count'."""
  root = 'model' if path[0] == 0 else 'args'
  return '.'.join([root, *map(str, path[1:])])


def replace(arrays: Arrays, replacements: ArraysAt) -> Arrays:
  return [replacements.get(i, array) for i, array in enumerate(arrays)]
