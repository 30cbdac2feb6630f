"""What a whole update needs in memory, and whether there is room for it."""

import bisect
from collections.abc import Callable, Iterator, Sequence
import contextlib
import functools
import math
from typing import Any

from flax import nnx
import jax
from jax.extend import core
import jax.numpy as jnp
import optax
import psutil

from gradaccum.measure import memory
from gradaccum.measure.memory import Tree


def footprint(
    update: Callable, model: nnx.Module, optimizer: nnx.Optimizer,
    superbatch: Tree, k: int, observe: Callable, place: Callable,
) -> memory.Footprint:
  """Sizes each jitted call that an update makes, without running any.

  Args:
    update: a function of the next five, such as train.py's `scan_update`.
    model: real, or shapes.
    optimizer: likewise.
    superbatch: NumPy arrays, which stay on the host until a call takes them.
    k: the number of micro-batches.
    observe: what the update calls in each micro-step.
    place: turns arrays into shapes, as they would lie on the devices.
  """
  graphdef, state = nnx.split((model, optimizer))

  def run(state: Tree) -> Tree:
    pair = nnx.merge(graphdef, state, copy=True)
    update(*pair, superbatch, k, observe)
    return nnx.state(pair)

  calls = list(_calls(jax.make_jaxpr(run)(place(state)).jaxpr, place))
  peaks = [peak for peak, _ in calls]
  micro_step_peaks = [peak for peak, batch in calls if batch] or peaks

  weights = nnx.state(model, nnx.Param)
  inner = own_state(optimizer)
  # XLA drops a loop of one turn, and its accumulator with it.
  accumulates = k > 1 or len(calls) > 1 or inner is not optimizer.opt_state
  parts = {
      'params': memory.nbytes(weights),
      'model_state': memory.nbytes(nnx.state(model, nnx.Not(nnx.Param))),
      'optimizer_state': memory.nbytes(inner),
      'accumulator': accumulator_bytes(weights) if accumulates else 0,
      'batch': max(batch for _, batch in calls)}
  return with_peak(parts, _largest(peaks), _largest(micro_step_peaks))


def with_peak(
    parts: dict[str, int], peak: int | None, micro_step_peak: int | None
) -> memory.Footprint:
  """Whatever a peak has beyond the named parts is XLA's temporaries."""
  if peak is None or micro_step_peak is None:
    return memory.Footprint(
        **parts, temporaries=None, peak=None, micro_step_peak=None)
  held = sum(parts.values())
  return memory.Footprint(
      **parts, temporaries=max(peak - held, 0), peak=max(peak, held),
      micro_step_peak=max(micro_step_peak, held))


def is_nnx(model: Any) -> bool:
  def is_node(x: Any) -> bool:
    return isinstance(x, nnx.Module | nnx.Variable)

  return any(map(is_node, jax.tree.leaves(model, is_node)))


def trained(model: Any, wrt: Any) -> Tree:
  """Returns the weights to train, of any model that `value_and_grad` takes."""
  if is_nnx(model):
    weights = nnx.state(model, wrt)
  else:  # Every number in a plain pytree is a weight.
    weights = jax.tree.map(
        lambda x: x if hasattr(x, 'dtype') else jnp.asarray(x),
        model if wrt is nnx.Param else None)
  if not jax.tree.leaves(weights):
    raise ValueError(
        'Nothing to train: `wrt` matches no NNX variable. Name their type; '
        'for a plain pytree, leave wrt out.')
  return weights


def sharded_like(tree: Tree, *sources: Tree) -> Tree:
  """Returns shapes, each sharded like the source whose path ends its own.

  So `mu.dense.kernel` follows `dense.kernel`. The others are replicated.
  """
  known = {
      jax.tree_util.keystr(path): x for source in sources
      for path, x in jax.tree.leaves_with_path(source)
      if isinstance(getattr(x, 'sharding', None), jax.NamedSharding)}
  mesh = next((x.sharding.mesh for x in known.values()), None)

  def place(path: tuple, x: Any) -> jax.ShapeDtypeStruct:
    layout = jax.NamedSharding(mesh, jax.P()) if mesh else None
    for start in range(len(path), -1, -1):
      source = known.get(jax.tree_util.keystr(path[start:]))
      # Only the first axis may differ, as in a slice of the superbatch.
      if source is not None and (source.ndim, source.shape[1:]) == (
          x.ndim, x.shape[1:]):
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


def own_state(optimizer: nnx.Optimizer) -> Tree:
  """Returns the optimizer's state, less what MultiSteps adds to it."""
  state = optimizer.opt_state
  return state.inner_opt_state if isinstance(
      state, optax.MultiStepsState) else state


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


def free_on_host() -> int:
  """Returns the bytes that this process may still allocate."""
  free = psutil.virtual_memory().available
  if hasattr(psutil, 'RLIMIT_AS'):  # `ulimit -v`, where the system has it.
    process = psutil.Process()
    cap = process.rlimit(psutil.RLIMIT_AS)[0]
    if cap != psutil.RLIM_INFINITY:
      free = min(free, cap - process.memory_info().vms)
  return free


def room(limit_mb: float) -> float:
  """Returns the bytes that one device may use: the limit, or all there is."""
  return (limit_mb * memory.MIB or memory.device_stat('bytes_limit')
          or free_on_host() / jax.local_device_count())


def require(size: float, limit_mb: float) -> None:
  if size > (available := room(limit_mb)):
    bound = 'memory_limit_mb is' if limit_mb else 'there is room for'
    raise MemoryError(
        f'it needs {size / memory.MIB:,.1f} MiB or more, and {bound} '
        f'{available / memory.MIB:,.1f}')


@contextlib.contextmanager
def if_it_fits(what: str, notes: list[str]) -> Iterator[None]:
  """Skips the rest of the block for lack of memory, and notes that."""
  try:
    yield
  except (MemoryError, RuntimeError, ValueError) as error:  # JAX raises both.
    if not (isinstance(error, MemoryError) or memory.is_out_of_memory(error)):
      raise
    cause = str(error).partition('\n')[0][:200].rstrip('.') or 'out of memory'
    notes.append(f'Skipped {what}: {cause}.')


def _calls(
    program: core.Jaxpr, place: Callable
) -> Iterator[tuple[int | None, int]]:
  """Yields each compiled call's peak, and the bytes that the host hands it."""
  last_use = {
      x: i for i, operation in enumerate(program.eqns)
      for x in _variables(operation.invars)}
  last_use |= dict.fromkeys(_variables(program.outvars), len(program.eqns))
  alive, sized = set(program.invars), {}

  for i, operation in enumerate(program.eqns):
    if 'jaxpr' in operation.params:
      if (body := id(operation.params['jaxpr'])) not in sized:
        sized[body] = _peak_of_call(operation, place)
      taken = set(_variables(operation.invars))
      # What this call doesn't take waits beside it, as an optimizer may.
      waiting = _bytes(alive - taken)
      from_host = [
          x for x in operation.invars
          if _ndim(x) and not (isinstance(x, core.Var) and x in alive)]
      peak = sized[body]
      yield peak and peak + waiting, _bytes(from_host)
    alive = {x for x in (*alive, *operation.outvars) if last_use.get(x, 0) > i}


def _peak_of_call(call: core.JaxprEqn, place: Callable) -> int | None:
  donated = call.params.get('donated_invars', ())
  program = jax.jit(
      functools.partial(call.primitive.bind, **call.params),
      donate_argnums=[i for i, is_donated in enumerate(donated) if is_donated])
  return memory.peak_of(program, *place([x.aval for x in call.invars]))


def _variables(atoms: Sequence[Any]) -> list[core.Var]:
  return [x for x in atoms if isinstance(x, core.Var)]


def _ndim(atom: Any) -> int:
  return atom.aval.ndim


def _bytes(atoms: Any) -> int:
  return sum(x.aval.size * x.aval.dtype.itemsize for x in atoms)


def _largest(peaks: list[Any]) -> int | None:
  return None if None in peaks else max(peaks)
