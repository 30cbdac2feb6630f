"""Runs the traced updates, and gathers what the printed ones show."""

from collections.abc import Callable
import functools
from typing import Any

import jax
from jax.tree_util import Partial
import optax

from gradaccum import _state
from gradaccum import accumulation
from gradaccum import parallel
from gradaccum.accumulation import State
from gradaccum.accumulation import Sums
from gradaccum.accumulation import Tree
from gradaccum.measure import _replay
from gradaccum.measure import _report
from gradaccum.measure import _room
from gradaccum.measure import _weight
from gradaccum.measure import memory
from gradaccum.measure import trace
from gradaccum.mnist import data
from gradaccum.run._blueprint import Blueprint


def observer(blueprint: Blueprint) -> functools.partial:
  """Returns `trace.observe`, for a weight of this model."""
  weight = _weight.by_shape(blueprint.shapes.params, blueprint.num_classes)
  return functools.partial(trace.observe, weight=weight)


class Tracer:
  """Does without whatever fails or doesn't fit, and says so in `notes`.

  Attributes:
    update: the traced program; None if even that is skipped.
  """

  def __init__(
      self, blueprint: Blueprint, strategy: accumulation.Strategy,
      loss_fn: accumulation.LossFn,
  ) -> None:
    config, shapes = blueprint.config, blueprint.shapes
    k, limit = config.accum_steps, config.memory_limit_mb
    superbatch = data.blank_batch(config.batch_size, blueprint.image_shape)
    observe = observer(blueprint)
    self.notes: list[str] = []
    self.update: memory.Metered | None = None
    self._weight = observe.keywords['weight']
    self._replay = _replay.Replay(
        Partial(
            _state.forward, Partial(parallel.shared(loss_fn)), shapes.graphdef),
        memory.nbytes((shapes, superbatch)), limit)
    first = next(accumulation._slices(superbatch, k))

    def prepare(kind: type[memory.Metered], *batches: Tree) -> memory.Metered:
      update = kind(strategy, loss_fn, blueprint.tx, k, observe)
      size = update._start_footprint(shapes, superbatch)
      if jax.process_count() == 1:
        with _room.optional('a head start', []):  # The replay will say why.
          for batch in batches:
            self._replay.compile(shapes.params, shapes.model_state, batch)
        _room.require(size().peak or 0, limit)
      return update

    if jax.process_count() > 1:  # They could disagree about what fits.
      self.notes.append('Skipped measuring the memory, and the whole batch: '
                        'the run has several hosts.')
    elif k == 1:
      self.notes.append('With k = 1, the micro-batch is the whole batch.')
    elif limit:  # Or else k would be 1.
      self.notes.append('Skipped the whole batch: it is over memory_limit_mb.')
    else:
      with _room.optional('the whole batch', self.notes):
        self._replay.size_up(shapes.params, shapes.model_state, superbatch)
        self.update = prepare(_Recording, first, superbatch)
    if not self.update:
      with _room.optional('tracing', self.notes):
        self.update = prepare(memory.Metered, first)

  def rehearse(
      self, state: State, superbatch: Tree, explain: bool
  ) -> Callable[[list[trace.Row], float | None], _report.Report]:
    """Call it before an update, and its result with that update's rows."""
    update: Any = self.update
    compares = isinstance(update, _Recording)
    before = float(_weight.read(state.params, self._weight))
    rehearsal = _report.Rehearsal(
        self._replay if jax.process_count() == 1 else None, state.params,
        state.model_state, list(accumulation._slices(superbatch, update.k)),
        (lambda: superbatch) if compares else None, explain)
    update.keep = compares

    def report(rows: list[trace.Row], rate: float | None) -> _report.Report:
      grads = update.gradient if compares else None
      update.keep, update.gradient = False, None
      return rehearsal.report(rows, grads, self._weight, before, rate)

    return report

  def __call__(
      self, state: State, superbatch: Tree
  ) -> tuple[State, Sums, list[trace.Row]]:
    assert self.update
    state, totals, seen = self.update(state, superbatch)
    return state, totals, trace.rows(seen, state, self._weight)


class _Recording(memory.Metered):
  """Also returns what the optimizer was given, at the cost of one more copy.

  Attributes:
    gradient: that of the latest update, if `keep` was set.
  """

  keep, gradient = False, None

  def __init__(
      self, strategy: accumulation.Strategy, loss_fn: accumulation.LossFn,
      tx: optax.GradientTransformation, k: int, observe: accumulation.Observe,
  ) -> None:
    def update(grads: Tree, opt_state: Tree, params: Tree) -> Tree:
      change, inner = tx.update(grads, opt_state[0], params)
      return change, (inner, grads)

    recording = optax.GradientTransformation(tx.init, update)
    super().__init__(strategy, loss_fn, recording, k, observe)

  def __call__(self, state: State, superbatch: Tree) -> accumulation.Result:
    blank = _replay.zeros(state.params)
    state, totals, seen = super().__call__(
        state._replace(opt_state=(state.opt_state, blank)), superbatch)
    opt_state, grads = state.opt_state
    self.gradient = grads if self.keep else None
    return state._replace(opt_state=opt_state), totals, seen

  def _start_footprint(
      self, state: State, superbatch: Tree, **options: Any
  ) -> Callable[[], memory.Footprint]:
    blank = parallel.replicate_shapes(
        jax.eval_shape(_replay._zeros, state.params))
    state = state._replace(opt_state=(state.opt_state, blank))
    return super()._start_footprint(state, superbatch, **options)
