"""What a whole update needs in memory, over all of its compiled calls."""

from collections.abc import Callable, Iterator, Sequence
import dataclasses
import functools
from typing import Any

from flax import nnx
import jax
from jax.extend import core

from gradaccum import parallel
from gradaccum.measure import memory
from gradaccum.measure import sizing
from gradaccum.measure.memory import Tree
from gradaccum.run import snapshot


def unobserved(*_: Any) -> None:
  """The `observe` of an update that is not traced."""


def of_update(
    update: Callable, model: nnx.Module, optimizer: nnx.Optimizer,
    superbatch: Tree, k: int, observe: Callable = unobserved,
) -> tuple[memory.Parts, int]:
  """Returns what one device needs, and the number of compiled calls.

  It takes an update, such as train.py's `scan_update`, and its arguments. It
  runs nothing, so the model and the optimizer may be shapes.
  """
  graphdef, state = nnx.split((model, optimizer))

  def run(state: Tree) -> Tree:
    pair = nnx.merge(graphdef, state, copy=True)
    update(*pair, superbatch, k, observe)
    return nnx.state(pair)

  program = jax.make_jaxpr(run)(parallel.replicate_shapes(state))
  calls = list(_calls(program.jaxpr))
  peaks = [peak for peak, _ in calls]
  micro_step_peaks = [peak for peak, batch in calls if batch] or peaks

  weights = nnx.state(model, nnx.Param)
  # XLA drops a loop of one turn, and its accumulator with it.
  accumulates = k > 1 or len(calls) > 1 or snapshot.accumulates(optimizer)
  parts = {
      'params': memory.nbytes(weights),
      'model_state': memory.nbytes(nnx.state(model, nnx.Not(nnx.Param))),
      'optimizer_state': memory.nbytes(snapshot.inner_state(optimizer)),
      'accumulator': sizing.accumulator_bytes(weights) if accumulates else 0,
      'batch': max(batch for _, batch in calls)}
  largest = (None if None in x else max(x) for x in (peaks, micro_step_peaks))
  return sizing.with_peak(parts, *largest), len(calls)


def unknown(size: memory.Parts) -> memory.Parts:
  """Stands for another update of the same model, which can't be sized."""
  nothing: Any = None
  return dataclasses.replace(
      size, accumulator=0, batch=nothing, temporaries=None, peak=None,
      micro_step_peak=None)


def _calls(program: core.Jaxpr) -> Iterator[tuple[Any, int]]:
  """Yields each compiled call's peak, and the bytes that the host hands it."""
  last_use = {
      x: i for i, operation in enumerate(program.eqns)
      for x in _variables(operation.invars)}
  last_use |= dict.fromkeys(_variables(program.outvars), len(program.eqns))
  alive, sized = set(program.invars), dict[int, Any]()

  for i, operation in enumerate(program.eqns):
    if 'jaxpr' in operation.params:
      if (body := id(operation.params['jaxpr'])) not in sized:
        sized[body] = _peak_of_call(operation)
      # Arrays that this call doesn't take, such as the optimizer's, count too.
      waiting = _bytes(alive - set(_variables(operation.invars)))
      inputs: list[Any] = operation.invars
      from_host = [x for x in inputs if x.aval.ndim
                   and not (isinstance(x, core.Var) and x in alive)]
      yield sized[body] and sized[body] + waiting, _bytes(from_host)
    alive = {x for x in (*alive, *operation.outvars) if last_use.get(x, 0) > i}


def _peak_of_call(call: core.JaxprEqn) -> int | None:
  donated = call.params.get('donated_invars', ())
  program = jax.jit(
      functools.partial(call.primitive.bind, **call.params),
      donate_argnums=[i for i, is_donated in enumerate(donated) if is_donated])
  shapes = parallel.replicate_shapes([x.aval for x in call.invars])
  return memory.peak_of(program, *shapes)


def _variables(atoms: Sequence[Any]) -> list[core.Var]:
  return [x for x in atoms if isinstance(x, core.Var)]


def _bytes(atoms: Any) -> int:
  return sum(x.aval.size * x.aval.dtype.itemsize for x in atoms)
