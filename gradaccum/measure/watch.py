"""`gradaccum.watch`: the table and the picture of one update, for any model."""

from collections.abc import Callable
import functools
import math
import operator
import os
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
import numpy as np
import optax

from gradaccum import checks
from gradaccum import gradient
from gradaccum.measure import memory
from gradaccum.measure import record
from gradaccum.measure import replay as _replay
from gradaccum.measure import report as _report
from gradaccum.measure import room
from gradaccum.measure import sizing
from gradaccum.measure.memory import Tree

# Compiling takes more than this, so a smaller excess is not worth avoiding.
_SLACK = 32 * memory.MIB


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
  batches = _micro_batches(superbatch, k)
  replay = _prepare(loss_fn, model, batches, args, wrt, memory_limit_mb)
  notes = [*_frozen(model), f'The loss received {_describe(batches[0])}.']

  sizes: list[Any] = [dict.fromkeys(_replay.FIELDS)] * len(batches)
  with room.if_it_fits('observing the memory', notes):
    split = replay.run(batches)
    sizes, weight = split.sizes, weight or record.by_gradient(split.grads)
    del split
    notes.append(f"{_report.MEMORY_NOTE} No optimizer's state is counted.")
  weight = weight or _choose_weight(replay, batches[0], notes)
  before = float(record.read(replay.weights, weight))

  rows, grads = _accumulate(replay, batches, weight, learning_rate, notes)
  for row, size in zip(rows, sizes, strict=True):
    row.update(size)
  report = _report.Report(
      rows, weight, before, learning_rate, optax.tree.size(replay.weights),
      notes=notes)

  if len({tuple(np.shape(x)[1:] for x in jax.tree.leaves(batch))
          for batch in batches}) > 1:
    notes.append(
        'Skipped the whole batch: micro-batches of different lengths make no '
        'one array, and only you know how to pad them. To compare, pad them to '
        'one length and mask the padding.')
  elif grads is not None:
    with room.if_it_fits('the whole batch', notes):
      whole = superbatch if k else jax.tree.map(
          lambda *xs: jnp.concatenate(xs), *batches)
      _compare(report, replay, whole, grads)
    if not report.rows[-1].get('whole_batch'):
      notes.append('To compare with a whole batch, pass fewer rows.')

  if picture:
    report.plot().savefig(picture)
  return report


def _micro_batches(superbatch: Tree, k: int | None) -> list[Tree]:
  if k is None:  # Copies, since a loader may refill its arrays.
    return [jax.tree.map(jnp.array, x) for x in gradient.stream(superbatch)]
  batches = gradient.split(superbatch, k)
  return [jax.tree.map(operator.itemgetter(i), batches) for i in range(k)]


def _prepare(
    loss_fn: Callable, model: Any, batches: list[Tree], args: tuple, wrt: Any,
    limit_mb: float,
) -> _replay.Replay:
  """Recasts the loss as a function of weights by name, state and a batch."""
  weights = sizing.trained(model, wrt)
  names, structure = list(record.named(weights)), jax.tree.structure(weights)
  module = model if sizing.is_nnx(model) else None
  chosen = nnx.filterlib.to_predicate(wrt)
  parts: Any = nnx.split(
      (module, args), lambda path, x: path[0] == 0 and chosen(path[1:], x),
      nnx.All(nnx.Variable, nnx.Not(nnx.Param)),
      lambda _, x: isinstance(x, nnx.Variable | jax.Array | np.ndarray), ...)
  graphdef, _, state, frozen, constants = parts
  paths = dict(nnx.to_flat_state(state))

  def forward(frozen: Tree, weights: Tree, state: Tree, batch: Tree) -> Tree:
    weights = jax.tree.unflatten(structure, [weights[name] for name in names])
    variables = nnx.State({} if module is None else {0: weights.raw_mapping})
    pair = nnx.merge(graphdef, variables, state, frozen, constants, copy=True)
    result = loss_fn(weights if module is None else pair[0], batch, *pair[1])
    return result, nnx.state(pair, lambda path, _: path in paths)

  return _replay.Replay(
      Partial(forward, frozen), record.named(weights), state,
      memory.nbytes((weights, state, frozen, batches)), limit_mb)


def _gradients_fit(replay: _replay.Replay) -> bool:
  """Says whether there is room for a gradient and an accumulator."""
  need = replay.resident + 2 * sizing.accumulator_bytes(replay.weights)
  return need <= room.available(replay.limit_mb) + _SLACK


def _choose_weight(
    replay: _replay.Replay, batch: Tree, notes: list[str]
) -> str:
  """Returns the weight with the largest gradient in this micro-batch."""
  if not _gradients_fit(replay):
    notes.append('The weight shown is a guess. Choose another with weight=.')
    return record.by_shape(replay.weights)
  _, (grads, _, _), _ = jax.jit(gradient.micro_step)(
      replay.forward, replay.weights, replay.state, batch)
  return record.by_gradient(grads)


def _accumulate(
    replay: _replay.Replay, batches: list[Tree], weight: str, rate: float,
    notes: list[str],
) -> tuple[list[record.Row], Tree]:
  """Runs the update. Returns its rows, and the mean of all the gradients."""
  name, weights, others = weight.partition('[')[0], replay.weights, {}
  if not _gradients_fit(replay):
    notes.append(
        f'Skipped the whole batch, and all gradients but those of {name}: two '
        'more copies of the weights are over the limit.')
    weights = {name: weights[name]}
    others = {key: x for key, x in replay.weights.items() if key != name}

  total, state = _replay.zeros(weights), replay.state
  fixed = replay.forward, weights, others
  seen, peaks, known = [], [], {}
  step = jax.jit(functools.partial(_micro_step, weight), donate_argnums=0)
  for batch in batches:
    if (shapes := _describe(batch)) not in known:
      known[shapes] = memory.peak_of(step, total, fixed, state, batch)
    total, state, row = step(total, fixed, state, batch)
    seen.append(jax.device_get(row))
    peaks.append(known[shapes])

  count = sum(row['count'] for row in seen)
  grads = jax.jit(gradient.divide, donate_argnums=0)(total, count)
  moved = {name: optax.apply_updates(weights[name], -rate * grads[name])}
  rows = record.rows(seen, 1, float(record.read(moved, weight)))
  for row, batch, peak in zip(rows, batches, peaks, strict=True):
    row.update(
        rows=_rows(batch), accumulator_bytes=memory.nbytes(grads),
        peak_bytes=None if others else peak)
    if others:
      row.update({key: None for key in row if 'norm' in key}, cosine=None)
  return rows, None if others else grads


def _micro_step(
    weight: str, total: Tree, fixed: Tree, state: Tree, batch: Tree
) -> Tree:
  forward, weights, others = fixed
  state, (grads, loss, count), _ = gradient.micro_step(
      lambda weights, *rest: forward(weights | others, *rest),
      weights, state, batch)
  total = optax.tree.add(total, grads)
  seen = record.observe(weights, grads, total, weight)
  return total, state, seen | {'loss': loss, 'count': count}


def _compare(
    report: _report.Report, replay: _replay.Replay, superbatch: Tree,
    grads: Tree,
) -> None:
  """Adds the whole batch to the report and, if it differs, the cause."""
  whole = replay.run([superbatch], beside=memory.nbytes(grads))
  count, ours = whole.counted, sum(row['examples'] for row in report.rows)
  if not math.isclose(count, ours, rel_tol=1e-4):
    note = (f"The micro-batches' counts add up to {ours:g}, but the whole "
            f"batch's is {count:g}. ")
    if math.isclose(ours, 1, rel_tol=1e-4):
      count = ours
      note += ('That suits a loss that is divided already, so the whole '
               "batch's was not divided again.")
    else:
      note += 'The count should be of what the loss sums over.'
    report.notes.append(note)

  report.rows[-1].update(_replay.compare(grads, whole, count, report.weight))
  if count == whole.counted and (report.difference or 0) > checks.FLOAT32:
    report.verdict = replay.explain(
        superbatch, [row['rows'] for row in report.rows], report.notes)


def _frozen(model: Any) -> list[str]:
  """Says so if the comparison leaves out what BatchNorm does in training."""
  if not (sizing.is_nnx(model) and any(
      getattr(node, 'use_running_average', False)
      for _, node in nnx.iter_graph(model))):
    return []
  return [
      'BatchNorm was frozen here, as after model.eval(). In training it takes '
      "its statistics from each micro-batch, so the gradient won't be the "
      "whole batch's. To see by how much, call model.train() and watch again."]


def _describe(batch: Tree) -> str:
  """Lists the shapes, each after its place in the batch."""
  return ', '.join(
      f'batch{jax.tree_util.keystr(path)} of shape {list(np.shape(x))}'
      for path, x in jax.tree.leaves_with_path(batch))


def _rows(batch: Tree) -> int:
  return max(np.shape(x)[:1] or (1,) for x in jax.tree.leaves(batch))[0]
