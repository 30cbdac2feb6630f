"""What a whole update needs in memory."""

from collections.abc import Callable, Iterator, Sequence
import functools
from typing import Any

from flax import nnx
import jax
from jax.extend import core
import optax

from gradaccum.measure import memory
from gradaccum.measure import sizing
from gradaccum.measure.memory import Tree


def footprint(
    update: Callable, model: nnx.Module, optimizer: nnx.Optimizer,
    superbatch: Tree, k: int, observe: Callable, place: Callable,
) -> memory.Parts:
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
      'accumulator': sizing.accumulator_bytes(weights) if accumulates else 0,
      'batch': max(batch for _, batch in calls)}
  return sizing.with_peak(parts, _largest(peaks), _largest(micro_step_peaks))


def own_state(optimizer: nnx.Optimizer) -> Tree:
  """Returns the optimizer's state, less what MultiSteps adds to it."""
  state = optimizer.opt_state
  return state.inner_opt_state if isinstance(
      state, optax.MultiStepsState) else state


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
