"""Records the traced updates, and makes the table of those that are printed."""

from collections.abc import Callable
import operator
from typing import Any, NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp
import optax

from gradaccum import gradient
from gradaccum import parallel
from gradaccum.measure import comparison
from gradaccum.measure import memory
from gradaccum.measure import record
from gradaccum.measure import replay
from gradaccum.measure import room
from gradaccum.measure import watch
from gradaccum.measure.memory import Tree
from gradaccum.measure.report import Report


class _Watched(NamedTuple):
  """An optimizer's state, and the gradients that it was last given, by name."""

  inner: Tree
  given: dict[str, Any]  # Empty, except during a traced update.


def watched(tx: optax.GradientTransformation) -> optax.GradientTransformation:
  """Returns the same optimizer, able to tell what gradient it was given."""

  def update(
      grads: Tree, state: _Watched, params: Tree = None, **extra: Any
  ) -> tuple[Tree, _Watched]:
    change, inner = tx.update(grads, state.inner, params, **extra)
    arrays = record.named(grads)
    given = {name: arrays[name].astype(x.dtype)
             for name, x in state.given.items()}
    return change, _Watched(inner, given)

  return optax.GradientTransformationExtraArgs(
      lambda weights: _Watched(tx.init(weights), {}), update)


def swap(optimizer: nnx.Optimizer, new: dict[str, Any]) -> dict[str, Any]:
  """Gives a watched optimizer arrays to record in; returns those it had."""
  old: dict[str, Any] = {}

  def replace(state: Any) -> Any:
    if not isinstance(state, _Watched):
      return state
    old.update({name: x[...] for name, x in state.given.items()})
    return state._replace(
        given={name: nnx.OptVariable(x) for name, x in new.items()})

  optimizer.opt_state = jax.tree.map(
      replace, optimizer.opt_state,
      is_leaf=lambda x: isinstance(x, _Watched | nnx.Variable))
  return old


class Recorder:
  """Follows one weight of a model, and the norms of all its gradients.

  Attributes:
    model: the model.
    weight: the name of the weight.
    skips_whole_batch: why the tables have no whole batch, or '' if they do.
    before: during a printed update, a copy of the arrays that it began with.
  """

  def __init__(self, model: nnx.Module, num_classes: int) -> None:
    self.model = model
    self.weight = record.by_shape(self._weights(), num_classes)
    self.skips_whole_batch = ''
    self.before: list | None = None
    self._replay: replay.Replay | None = None

  def observe(self, model: nnx.Module, grads: Tree, accumulator: Tree) -> Tree:
    """What a traced update calls in each micro-step.

    Args:
      model: the model.
      grads: the gradient of the micro-batch's summed loss.
      accumulator: the sum so far, this gradient included; or a MultiSteps'
        state, before it is given this gradient.
    """
    held, counters = accumulator, {}
    if hasattr(held, 'acc_grads'):
      # Without the barrier, observing could change how XLA rounds the real sum.
      sums = jax.lax.optimization_barrier(record.named(held.acc_grads))
      if 'count' in held._fields:  # `gradaccum.MultiSteps` holds a mean.
        sums = optax.tree.scale(held.count[...], sums)
      accumulator = optax.tree.add(sums, record.named(grads))
      counters = {'before': _counters(held)}
    grads, accumulator = parallel.sum_over_devices((grads, accumulator))
    weights = nnx.state(model, nnx.Param)
    return record.observe(weights, grads, accumulator, self.weight) | counters

  def blanks(self) -> dict[str, Any]:
    """Returns zeros, for the optimizer to record the gradient that it gets."""
    return replay.zeros({
        name: x for name, x in self._weights().items()
        if not self.skips_whole_batch or name == self.weight.partition('[')[0]})

  def rows(self, result: Tree, optimizer: nnx.Optimizer, update: int,
           given: dict[str, Any]) -> list[record.Row]:
    """Returns a row per micro-step of the update that gave `result`."""
    scores, seen = zip(*jax.device_get(result) if isinstance(result, list)
                       else record.unstack(result), strict=True)
    if None in seen:
      raise TypeError('An update must return what `observe` gave it, beside '
                      'the scores of each micro-step. See docs/forking.md.')

    if 'before' in seen[0]:
      # The counters are read before each step, so shift them by one.
      found = [x.pop('before') | {'value': x['value']} for x in seen]
      last = jax.device_get(_counters(optimizer.opt_state))
      seen = tuple(map(operator.or_, seen, [*found[1:], last]))
    mean = float(record.read(given, self.weight)) if given else None
    return record.rows(
        list(zip(scores, seen, strict=True)), update, self._value(), mean)

  def prepare_report(self, superbatch: Tree) -> None:
    """Keeps what a report will need from before its update."""
    self._superbatch, self._value_before = superbatch, self._value()
    if not self.skips_whole_batch:  # The update is about to overwrite them.
      self.before = jax.tree.map(jnp.copy, self._flat().arrays)

  def report(self, loss_fn: Callable, rows: list[record.Row], rate: float,
             given: dict[str, Any], limit_mb: float) -> Report:
    """Replays the update that has just been made, and adds that to its rows."""
    report = Report(rows, self.weight, self._value_before, rate)
    flat, first = self._flat(), rows[0]
    resident = first['resident_bytes'] - first['accumulator_bytes']
    self._replay = self._replay or replay.Replay(
        loss_fn, flat, nnx.Param, resident, limit_mb)
    batches = watch.micro_batches(self._superbatch, len(rows))
    before, self.before = self.before, None

    if jax.process_count() == 1:
      self._replay.observe_memory(flat.arrays, batches, rows, report.notes,
                                  memory.nbytes((given, before)))
    if before and given:
      with room.if_it_fits('the whole batch', report.notes):
        comparison.Update(self._replay, before, flat.arrays, batches,
                          self._superbatch, given).compare(report)
    else:
      why = self.skips_whole_batch or 'the optimizer is not `run.watched`'
      report.headline = f'Skipped the comparison with the whole batch: {why}.'
    return report

  def _flat(self) -> gradient.Flat:
    return gradient.Flat(self.model, (), nnx.Param)

  def _value(self) -> float:
    return float(record.read(self._weights(), self.weight))

  def _weights(self) -> dict[str, Any]:
    return record.named(nnx.state(self.model, nnx.Param))


def _counters(state: Any) -> dict[str, Any]:
  return {'mini_step': state.mini_step[...],
          'gradient_step': state.gradient_step[...]}
