"""`gradaccum.watch`: the table and the picture of one update, for any model."""

from collections.abc import Callable
import functools
import os
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
import optax

from gradaccum import _state
from gradaccum import accumulation
from gradaccum import gradient
from gradaccum.accumulation import State
from gradaccum.accumulation import Sums
from gradaccum.accumulation import Tree
from gradaccum.measure import _replay
from gradaccum.measure import _report
from gradaccum.measure import _table
from gradaccum.measure import _weight
from gradaccum.measure import memory
from gradaccum.measure import tables
from gradaccum.measure import trace


def watch(
    loss_fn: Callable, model: Any, superbatch: Tree, k: int | None = None,
    *args: Any, wrt: Any = nnx.Param, weight: str | None = None,
    learning_rate: float = 0.1, memory_limit_mb: float = 0,
    picture: str | os.PathLike[str] | None = None,
) -> _report.Report:
  """Shows one update, micro-step by micro-step. It changes nothing.

  Args:
    loss_fn: as for `value_and_grad`; so are the next four.
    model: an NNX module or any pytree of arrays.
    superbatch: arrays to split or, without k, a list of micro-batches.
    k: the number of micro-batches.
    *args: what `loss_fn` takes after the batch.
    wrt: which variables are trained.
    weight: the one to follow, such as 'dense.bias[3]'. By default, the one with
      the largest gradient.
    learning_rate: of the SGD update that is shown, and then thrown away.
    memory_limit_mb: measurements that need more than this are skipped.
    picture: a file in which to save the picture.

  Returns:
    A report that prints as the table. A notebook shows the picture too.
  """
  graphdef, variables, state, frozen = gradient._take_apart(model, args, wrt)
  weights = _state.arrays(variables)[0]
  if k is None:
    batches = list(gradient.stream(superbatch))
    whole = functools.partial(_join, batches)
  else:
    batches = list(accumulation._slices(superbatch, k))
    whole = functools.partial(_join, [superbatch])

  forward = Partial(_forward, Partial(loss_fn), graphdef, frozen)
  resident = memory.nbytes((weights, state, frozen, batches))
  rehearsal = _report.Rehearsal(
      _replay.Replay(forward, resident, memory_limit_mb),
      weights, state, batches, whole)
  if weight is None:
    weight = (_weight.by_gradient(rehearsal.split.grads) if rehearsal.split
              else _weight.by_shape(weights))
  value_before = float(_weight.read(weights, weight))

  seen, grads, peak = _accumulate(
      loss_fn, (graphdef, {0: weights}, frozen), state, batches, weight)
  name = weight.partition('[')[0]  # Only this array is moved, to spare memory.
  change = -learning_rate * _weight.named(grads)[name]
  moved = {name: optax.apply_updates(_weight.named(weights)[name], change)}
  rows = trace.rows(seen, _as_state(moved), weight)
  for row in rows:
    row['accumulator_bytes'] = memory.nbytes(grads)
  report = rehearsal.report(rows, grads, weight, value_before, learning_rate)
  if rehearsal.split:
    report.notes.append(
        f"{_table.MEMORY_NOTE} By XLA's figure, its micro-step peaks at "
        f"{tables.mib(peak)}. Neither figure counts an optimizer's state.")
  if picture:
    report.plot().savefig(picture)
  return report


def _accumulate(
    loss_fn: Callable, fixed: Tree, state: Tree, batches: list[Tree],
    weight: str,
) -> tuple[Tree, Tree, int | None]:
  """Runs `value_and_grad`'s own micro-step, one call at a time.

  Returns what was observed, the mean gradient, and XLA's figure for the peak.
  """
  weights = fixed[1][0]
  total, state = _zeros(weights), jax.tree.map(jnp.copy, state)
  seen, peak = [], 0
  for batch in batches:
    inputs = fixed, (state, _zeros(fixed[1])[:3]), batch
    program = gradient._add.lower(loss_fn, *inputs)
    peak = max(peak, memory._peak(program.compile, inputs) or 0)
    (state, (grads, loss, count)), _ = gradient._add(loss_fn, *inputs)
    micro = Sums(grads[0], loss, count, ())
    total, row = _observe(weights, micro, total, weight)
    seen.append(row)
  grads = gradient.divide(total.grads, total.count)
  return accumulation._stack(seen), grads, peak or None


def _forward(
    loss_fn: Callable, graphdef: Any, frozen: Tree, weights: Tree, state: Tree,
    batch: Tree,
) -> Tree:
  weights = {0: weights}  # The model's, in the pair (model, args).
  return gradient._forward(loss_fn, graphdef, frozen, weights, state, batch)


def _zeros(weights: Tree) -> Sums:
  loss = count = jnp.zeros((), float)
  sums = gradient._widen(Sums(weights, loss, count, ()))
  return optax.tree.zeros_like(sums)


@functools.partial(jax.jit, static_argnames='weight', donate_argnames='total')
def _observe(weights: Tree, micro: Sums, total: Sums, weight: str) -> Tree:
  total = optax.tree.add(total, micro)
  return total, trace.observe(_as_state(weights), micro, total, weight)


def _as_state(weights: Tree) -> State:
  nothing: Any = None
  return State(nothing, weights, nothing, nothing, updates=jnp.int32(1))


def _join(batches: list[Tree]) -> Tree:
  if len(batches) == 1:
    return batches[0]
  shapes = {tuple(x.shape[1:] for x in jax.tree.leaves(b)) for b in batches}
  if len(shapes) > 1:
    raise ValueError('micro-batches of different lengths make no one batch')
  return jax.tree.map(lambda *xs: jnp.concatenate(xs), *batches)
