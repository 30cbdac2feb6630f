"""The steps that `plan` sizes, the parts of their memory, and the search."""

import bisect
from collections.abc import Callable
import math
from typing import Any

from flax import nnx
import jax
import numpy as np
import optax

from gradaccum import gradient
from gradaccum import multisteps
from gradaccum.core.flat import Flat
from gradaccum.measure import memory
from gradaccum.measure.memory import Tree

Row = dict[str, Any]
OURS = 'gradaccum.MultiSteps'
WRAPPERS: Row = {OURS: multisteps.MultiSteps, 'multisteps': optax.MultiSteps}


class Steps:
  """The steps that a reader would write, and the shapes to compile them for."""

  def __init__(
    self,
    loss_fn: Callable,
    model: Any,
    tx: Any,
    superbatch: Tree,
    args: tuple,
    wrt: Any,
    gpu: str | None,
  ) -> None:
    flat = Flat(model, (), wrt)
    self.weights = flat.like_model(flat.arrays[: flat.trained])
    self.model = model if flat.is_nnx else self.weights
    self._loss_fn, self._tx, self._wrt = loss_fn, tx, wrt
    self._is_nnx, self._superbatch, self._args = flat.is_nnx, superbatch, args
    self.gpu, self._peaks = gpu, dict[tuple, int | None]()

    self.arg_arrays = {
      i: x for i, x in enumerate(jax.tree.leaves(args)) if hasattr(x, 'dtype')
    }
    self.state = self.optimizer(tx)
    if any(
      'acc_grads' in jax.tree_util.keystr(path)
      for path, _ in jax.tree.leaves_with_path(self.state)
    ):
      raise ValueError(
        'tx has a MultiSteps inside it, and `plan` adds its '
        'own. Pass the optimizer without it.'
      )

    shapes = [np.shape(x) for x in jax.tree.leaves(superbatch)]
    sizes = {shape[0] if shape else 0 for shape in shapes}
    if len(sizes) != 1 or 0 in sizes:
      raise ValueError(
        f"The superbatch's arrays have the shapes {shapes}, but each needs "
        'the examples on its first axis. Pass others as extra arguments.'
      )
    (self.examples,) = sizes
    # Each device needs a whole number of examples in every micro-batch.
    on_device = memory.shard_shape(jax.tree.leaves(superbatch)[0])[0]
    self.ks = [k for k in range(1, on_device + 1) if on_device % k == 0]
    self.device = memory.device_name(
      [
        getattr(x, 'sharding', None)
        for x in jax.tree.leaves((self.weights, superbatch))
      ],
      gpu,
    )

  def optimizer(self, tx: Any) -> Tree:
    """Returns an `nnx.Optimizer` or, for a plain pytree, Optax's state."""
    if self._is_nnx:
      graphdef, state = nnx.split(self.model)
      shapes = jax.eval_shape(
        lambda x: nnx.Optimizer(nnx.merge(graphdef, x), tx, wrt=self._wrt),
        state,
      )
    else:
      shapes = jax.eval_shape(tx.init, self.weights)
    return _sharded_like(shapes, self.weights)

  def parts(self, method: str, k: int) -> dict[str, int]:
    """Returns the bytes that stay while the step runs."""
    weights, state = memory.nbytes(self.weights), memory.nbytes(self.state)
    accumulator = accumulator_bytes(self.weights) if k > 1 else 0
    if method in WRAPPERS:
      wrapped = self.optimizer(WRAPPERS[method](self._tx, k))
      accumulator = memory.nbytes(wrapped) - state
    return {
      'params': weights,
      'model_state': memory.nbytes((self.model, self.arg_arrays)) - weights,
      'optimizer_state': state,
      'accumulator': accumulator,
      'batch': memory.nbytes(self._batch(method, k)),
    }

  def peak(self, method: str, k: int, donate: bool = True) -> int | None:
    key = method if k > 1 else 'none', k, donate
    if key not in self._peaks:
      self._peaks[key] = memory.peak_of(*self.build(*key), gpu=self.gpu)
    return self._peaks[key]

  def fits(self, method: str, k: int, limit: float) -> bool:
    """Compiles the step, unless its shapes alone exceed the limit."""
    return (
      sum(self.parts(method, k).values()) <= limit
      and (self.peak(method, k) or math.inf) <= limit
    )

  def smallest_k(self, method: str, ks: list[int], limit: float) -> int | None:
    """Searches by halves, since from k = 2 on, the peak falls as k rises."""
    i = bisect.bisect_left(ks, True, key=lambda k: self.fits(method, k, limit))
    return ks[i] if i < len(ks) else None

  def rows(self, ks: list[int]) -> list[Row]:
    """Sizes the whole batch, the scan at each k, and both `MultiSteps`."""
    ks, rows = [k for k in ks if k > 1], []
    for method, k in [
      ('none', 1),
      *(('scan', k) for k in ks),
      *((name, k) for name in WRAPPERS for k in ks[:1]),
    ]:
      peak, parts = self.peak(method, k), self.parts(method, k)
      if peak:  # XLA keeps no accumulator for a weight that is never used.
        parts['accumulator'] -= max(0, sum(parts.values()) - peak)
      rows.append(
        {
          'method': method,
          'k': k,
          'examples': self.examples // k,
          **parts,
          'temporaries': peak and peak - sum(parts.values()),
          'peak': peak,
          'peak_not_donated': self.peak(method, k, donate=False),
        }
      )
    return rows

  def build(self, method: str, k: int, donate: bool = True) -> tuple:
    """Returns the jitted step, followed by its arguments."""
    tx = WRAPPERS[method](self._tx, k) if method in WRAPPERS else self._tx
    leaves, structure = jax.tree.flatten(self._args)
    accumulate = gradient.value_and_grad(
      self._loss_fn, k if method == 'scan' else 1, wrt=self._wrt
    )

    def step(model: Any, optimizer: Any, batch: Tree, arrays: dict) -> Tree:
      args = jax.tree.unflatten(
        structure, [arrays.get(i, x) for i, x in enumerate(leaves)]
      )
      (loss, aux), grads = accumulate(model, batch, *args)
      try:
        if self._is_nnx:
          optimizer.update(model, grads, value=loss)
          return loss, aux
        change, opt_state = tx.update(grads, optimizer, model, value=loss)
      except TypeError as error:
        error.add_note(
          '`plan` gives the optimizer `value=` and nothing else. '
          'If it needs more, size your own step with `footprint`.'
        )
        raise
      return optax.apply_updates(model, change), opt_state, loss, aux

    return (
      nnx.jit(step, donate_argnums=(0, 1) if donate else ()),
      self.model,
      self.optimizer(tx),
      self._batch(method, k),
      self.arg_arrays,
    )

  def _batch(self, method: str, k: int) -> Tree:
    examples = self.examples // (k if method in WRAPPERS else 1)
    return jax.tree.map(
      lambda x: jax.ShapeDtypeStruct(
        (examples, *x.shape[1:]),
        memory.dtype(x),
        sharding=getattr(x, 'sharding', None),
      ),
      self._superbatch,
    )


def _sharded_like(tree: Tree, weights: Tree) -> Tree:
  """Returns shapes, each sharded like the weight whose path ends its own.

  So `mu.dense.kernel` follows `dense.kernel`. The others are replicated.
  """
  known = {
    jax.tree_util.keystr(path): x
    for path, x in jax.tree.leaves_with_path(weights)
    if isinstance(getattr(x, 'sharding', None), jax.NamedSharding)
  }
  mesh = next((x.sharding.mesh for x in known.values()), None)

  def place(path: tuple, x: Any) -> jax.ShapeDtypeStruct:
    layout = jax.NamedSharding(mesh, jax.P()) if mesh else None
    for start in range(len(path), -1, -1):
      source = known.get(jax.tree_util.keystr(path[start:]))
      if source is not None and source.shape == x.shape:
        layout = source.sharding
    return jax.ShapeDtypeStruct(
      x.shape,
      x.dtype,
      sharding=layout,
      weak_type=getattr(x, 'weak_type', False),
    )

  return jax.tree.map_with_path(place, tree)


def accumulator_bytes(weights: Tree) -> int:
  """Sums take four bytes each, however narrow the weights are."""
  return sum(
    memory.nbytes(x) * max(1, 4 // x.dtype.itemsize)
    for x in jax.tree.leaves(weights)
  )
