"""Observes the traced updates, and gathers what the printed ones show."""

from collections.abc import Callable
import operator
from typing import Any, NamedTuple

from flax import nnx
import jax
from jax.tree_util import Partial
import optax

from gradaccum import checks
from gradaccum import gradient
from gradaccum import parallel
from gradaccum.measure import memory
from gradaccum.measure import record
from gradaccum.measure import replay as _replay
from gradaccum.measure import report as _report
from gradaccum.measure import room
from gradaccum.measure.memory import Tree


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


class Tracer:
  """Follows one weight of a model, and the norms of all its gradients.

  Attributes:
    weight: its name.
    compares: whether all the gradient is kept, to compare with the whole batch.
    notes: what was skipped, and why.
  """

  def __init__(self, model: nnx.Module, num_classes: int) -> None:
    self._model = model
    self.weight = record.by_shape(self._weights(), num_classes)
    self.compares = False
    self.notes: list[str] = []

  def observe(self, model: nnx.Module, grads: Tree, accumulator: Tree) -> Tree:
    """What a traced update calls in each micro-step.

    Args:
      model: the model.
      grads: the gradient of the micro-batch's summed loss.
      accumulator: the sum so far, this gradient included; or MultiSteps' state,
        before it is given this gradient.
    """
    held, counters = accumulator, {}
    if isinstance(held, optax.MultiStepsState):
      # Or XLA may share this sum with MultiSteps' own, and round it otherwise.
      sums = jax.lax.optimization_barrier(record.named(held.acc_grads))
      accumulator = optax.tree.add(sums, record.named(grads))
      counters = {'before': _counters(held)}
    grads, accumulator = parallel.sum_over_devices((grads, accumulator))
    weights = nnx.state(model, nnx.Param)
    return record.observe(weights, grads, accumulator, self.weight) | counters

  def blanks(self) -> dict[str, Any]:
    """Returns the arrays whose gradients the optimizer is to record."""
    return {
        name: x for name, x in self._weights().items()
        if self.compares or name == self.weight.partition('[')[0]}

  def rows(
      self, result: Tree, optimizer: nnx.Optimizer, update: int,
      given: dict[str, Any],
  ) -> list[record.Row]:
    """Returns a row per micro-step of the update that gave `result`."""
    steps = jax.device_get(result) if isinstance(result, list) else (
        record.unstack(result))
    if any(seen is None for _, seen in steps):
      raise TypeError('An update must return what `observe` gave it, beside '
                      'the scores of each micro-step. See docs/forking.md.')
    seen = [x | {'loss': scores[0], 'count': scores[1]} for scores, x in steps]

    after = self.value()
    if 'before' in seen[0]:  # What one micro-step left, the next one found.
      found = [x.pop('before') | {'value': x['value']} for x in seen]
      last = jax.device_get(_counters(optimizer.opt_state))
      seen = list(map(operator.or_, seen, [*found[1:], last]))
    rows = record.rows(seen, update, after)
    if given:  # Our own division would hide a mistake in the step's.
      mean = float(record.read(given, self.weight))
      rows[-1]['watched_mean'] = record.ratio(mean, 1)
    return rows

  def rehearse(
      self, loss_fn: Callable, superbatch: Tree, k: int,
      size: memory.Parts, limit_mb: float, explain: bool,
  ) -> Callable[[list[record.Row], Tree], _report.Report]:
    """Call it before an update, and its result with its rows and gradient."""
    parts: Any = nnx.split(self._model, nnx.Param, ...)
    graphdef, weights, state = parts
    replay = _replay.Replay(
        Partial(_forward, Partial(loss_fn), graphdef), weights, state,
        size.resident - size.accumulator, limit_mb)
    batches = gradient.split(superbatch, k)
    before, notes = self.value(), self.notes
    split = whole = verdict = None

    if jax.process_count() == 1:
      with room.if_it_fits('observing the memory', notes):
        split = replay.run(
            [jax.tree.map(operator.itemgetter(i), batches) for i in range(k)],
            accumulates=bool(size.accumulator))
        split = split._replace(grads=jax.device_get(split.grads))
    if self.compares:
      with room.if_it_fits('the whole batch', notes):
        whole = replay.run([superbatch])
        whole = whole._replace(grads=jax.device_get(whole.grads))
    if explain and split and whole:  # While the weights are still unchanged.
      mean = jax.tree.map(lambda x: x / (split.counted or 1), split.grads)
      gap = _replay.difference(mean, whole.grads, whole.counted)
      if (gap or 0) > checks.FLOAT32:
        rows = len(jax.tree.leaves(superbatch)[0]) // k
        verdict = replay.explain(superbatch, [rows] * k, notes)
    sizes = split.sizes if split else []

    def report(rows: list[record.Row], given: Tree) -> _report.Report:
      for row, observed in zip(rows, sizes, strict=False):
        row.update(observed)
      if whole and given:
        sums = whole._replace(grads=record.named(whole.grads))
        rows[-1].update(_replay.compare(given, sums, sums.counted, self.weight))
      return _report.Report(
          rows, self.weight, before, None, optax.tree.size(given), verdict)

    return report

  def value(self) -> float:
    return float(record.read(self._weights(), self.weight))

  def _weights(self) -> dict[str, Any]:
    return record.named(nnx.state(self._model, nnx.Param))


def _counters(state: optax.MultiStepsState) -> dict[str, Any]:
  return {'mini_step': state.mini_step[...],
          'gradient_step': state.gradient_step[...]}


def _forward(
    loss_fn: Callable, graphdef: Any, weights: Tree, state: Tree, batch: Tree
) -> Tree:
  model = nnx.merge(graphdef, weights, state, copy=True)
  return loss_fn(model, batch), nnx.state(model, nnx.Not(nnx.Param))
