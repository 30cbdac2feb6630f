"""Any model, and the loss's extra arguments, as one list of arrays."""

from collections.abc import Callable
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np


class Flat:
  """The `arrays` of a model and its arguments. The first `trained` train."""

  def __init__(self, model: Any, args: tuple, wrt: Any) -> None:
    shapes = {}

    def stand_in(x: Any) -> Any:
      """NNX would take a bare shape for a constant, so show it an array."""
      if isinstance(x, jax.ShapeDtypeStruct):
        shapes[id(array := jnp.zeros(0))] = x
        return array
      return x

    model, args = jax.tree.map(stand_in, (model, args), is_leaf=_is_node)
    self.is_nnx = any(map(_is_node, jax.tree.leaves(model, _is_node)))
    if not self.is_nnx:  # Every array in a plain pytree is a weight.
      model = jax.tree.map(jnp.asarray, model)
      wrt = nnx.Everything() if wrt is nnx.Param else nnx.Nothing()

    chosen = nnx.filterlib.to_predicate(wrt)
    self.objects = model, args
    parts: Any = nnx.split(
      self.objects,
      lambda path, x: path[0] == 0 and chosen(path[1:], x),
      (nnx.Variable, jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct),
      ...,
    )
    self.graphdef, self.weights, others, self.static = parts
    self.trained = len(jax.tree.leaves(self.weights))
    if not self.trained:
      raise ValueError(
        'Nothing to train: `wrt` matches no NNX variable. Name '
        'their type; for a plain pytree, leave wrt out.'
      )

    self.nodes = dict(
      [*nnx.to_flat_state(self.weights), *nnx.to_flat_state(others)]
    )
    leaves, self.structure = jax.tree.flatten(list(self.nodes.values()))
    self.arrays = [shapes.get(id(x), x) for x in leaves]
    self.paths = [
      path for path, x in self.nodes.items() for _ in jax.tree.leaves(x)
    ]

    self.params = [
      i
      for i, path in enumerate(self.paths)
      if i < self.trained or isinstance(self.nodes[path], nnx.Param)
    ]

  def merge(self, arrays: list) -> tuple[Any, tuple]:
    """Returns a new model and new arguments that hold `arrays`."""
    return nnx.merge(self.graphdef, self._state(arrays), self.static)

  def call(self, loss_fn: Callable, arrays: list, batch: Any) -> Any:
    """Returns the result of `loss_fn`, and the arrays as it left them."""
    objects = self.merge(arrays)
    # As under `nnx.grad`, a write to a plain dict or list stays in `loss_fn`.
    model, args = jax.tree.map(lambda x: x, objects, is_leaf=_is_node)
    result = loss_fn(model, batch, *args)

    now, after = dict(nnx.to_flat_state(nnx.state(objects))), []
    for path, old in zip(
      self.nodes, jax.tree.unflatten(self.structure, arrays), strict=True
    ):
      new = jax.tree.leaves(now.get(path, old))
      if len(new) != len(jax.tree.leaves(old)):
        raise ValueError(
          f'loss_fn changes how many arrays {dotted(path)} holds, and a loop '
          'cannot carry that. Return them in aux.'
        )
      after += new
    return result, after

  def write_back(self, written: dict) -> None:
    state = self._state(
      replace(self.arrays, written), {self.paths[i] for i in written}
    )
    nnx.update(self.objects, state)

  def like_model(self, grads: list) -> Any:
    """Returns an `nnx.State` for a module, or the pytree that came in."""
    # NNX's reference cycles would keep the arrays alive, so give it positions.
    places = list(range(len(self.arrays)))
    trained = dict(nnx.to_flat_state(self.weights))
    tree = self._state(places, trained) if self.is_nnx else self.merge(places)
    return jax.tree.map(grads.__getitem__, tree[0])

  def _state(self, arrays: list, only: Any = None) -> Any:
    values = jax.tree.unflatten(self.structure, arrays)
    nodes = zip(self.nodes, values, strict=True)
    return nnx.from_flat_state(
      {path: x for path, x in nodes if only is None or path in only}
    )


def _is_node(x: Any) -> bool:
  return isinstance(x, nnx.Pytree | nnx.Variable)


def dotted(path: tuple) -> str:
  return '.'.join(map(str, ['args' if path[0] else 'model', *path[1:]]))


def replace(arrays: list, written: dict) -> list:
  return [written.get(i, x) for i, x in enumerate(arrays)]
