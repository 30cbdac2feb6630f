"""The parts of an update's memory, and the search for a k that fits."""

import bisect
from collections.abc import Callable, Sequence
import math
from typing import Any

from flax import nnx
import jax
import optax

from gradaccum.measure import memory
from gradaccum.measure.memory import Tree


def with_peak(
    parts: dict[str, int], peak: int | None, micro_step_peak: int | None
) -> memory.Parts:
  """Whatever a peak has beyond the named parts is XLA's temporaries."""
  if peak is None or micro_step_peak is None:
    return memory.Parts(
        **parts, temporaries=None, peak=None, micro_step_peak=None)
  held = sum(parts.values())
  return memory.Parts(
      **parts, temporaries=max(peak - held, 0), peak=max(peak, held),
      micro_step_peak=max(micro_step_peak, held))


def sharded_like(tree: Tree, weights: Tree) -> Tree:
  """Returns shapes, each sharded like the weight whose path ends its own.

  So `mu.dense.kernel` follows `dense.kernel`. The others are replicated.
  """
  known = {
      jax.tree_util.keystr(path): x
      for path, x in jax.tree.leaves_with_path(weights)
      if isinstance(getattr(x, 'sharding', None), jax.NamedSharding)}
  mesh = next((x.sharding.mesh for x in known.values()), None)

  def place(path: tuple, x: Any) -> jax.ShapeDtypeStruct:
    layout = jax.NamedSharding(mesh, jax.P()) if mesh else None
    for start in range(len(path), -1, -1):
      source = known.get(jax.tree_util.keystr(path[start:]))
      if source is not None and source.shape == x.shape:
        layout = source.sharding
    return jax.ShapeDtypeStruct(
        x.shape, x.dtype, sharding=layout,
        weak_type=getattr(x, 'weak_type', False))

  return jax.tree.map_with_path(place, tree)


def abstract_optimizer(
    model: nnx.Module, tx: optax.GradientTransformation, wrt: Any = nnx.Param
) -> nnx.Optimizer:
  """Returns an optimizer that takes no memory, to be sized."""
  graphdef, state = nnx.split(model)
  return jax.eval_shape(
      lambda state: nnx.Optimizer(nnx.merge(graphdef, state), tx, wrt=wrt),
      state)


def accumulator_bytes(weights: Tree) -> int:
  """Sums take four bytes each, however narrow the weights are."""
  return sum(
      memory.nbytes(x) * max(1, 4 // x.dtype.itemsize)
      for x in jax.tree.leaves(weights))


def divisors(n: int) -> list[int]:
  small = [k for k in range(1, math.isqrt(n) + 1) if n % k == 0]
  return sorted({*small, *(n // k for k in small)})


def smallest_fit(
    ks: Sequence[int], peak: Callable[[int], float], limit: float,
    held: int, accumulator: int,
) -> int | None:
  """Returns the smallest k whose peak is within the limit, in few tries.

  The accumulator can make the peak rise from k = 1 to 2. After that it falls.

  Args:
    ks: those to choose among, rising from 1.
    peak: compiles the step for one of them.
    limit: in bytes.
    held: the bytes that every k needs, such as the weights.
    accumulator: those that k > 1 needs besides.
  """
  if held <= limit and peak(1) <= limit:
    return 1
  if held + accumulator > limit:
    return None
  found = bisect.bisect_left(ks, True, lo=1, key=lambda k: peak(k) <= limit)
  return ks[found] if found < len(ks) else None
