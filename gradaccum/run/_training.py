"""What train.py hands over: checks, tracing, logs, checkpoints and Ctrl-C."""

from collections.abc import Callable, Iterator, Mapping
import contextlib
import os
import pathlib
from typing import Any

import jax
from ml_collections import ConfigDict
import optax

from gradaccum import accumulation
from gradaccum import parallel
from gradaccum.accumulation import State
from gradaccum.measure import _table
from gradaccum.measure import memory
from gradaccum.measure.tables import mib
from gradaccum.measure.tables import prose
from gradaccum.mnist import data
from gradaccum.mnist._plan import Plan
from gradaccum.run import _blueprint
from gradaccum.run import _disk
from gradaccum.run import _tracer
from gradaccum.run import budget
from gradaccum.run import interrupts
from gradaccum.run import validation
from gradaccum.run._follower import Follower
from gradaccum.run.logs import say
from gradaccum.run.workdir import open_run


@contextlib.contextmanager
def start_run(
    config: ConfigDict, workdir: str | os.PathLike[str], defaults: ConfigDict
) -> Iterator['Training']:
  """Checks the config and loads the data; at the end, sums the run up."""
  config = validation.check(config, workdir, defaults)
  path = pathlib.Path(workdir).expanduser()
  with _disk.explained(path), contextlib.ExitStack() as stack:
    training = Training(config, path, defaults, stack)
    yield training
    training._follower.finish(training._account)


class Training:
  """A run, as train.py sees it.

  Attributes:
    config: the checked config. `prepare` may choose its `accum_steps`.
    test_set: the examples to evaluate on.
    updates_per_epoch: the last of them may have fewer examples.
  """

  def __init__(
      self, config: ConfigDict, path: pathlib.Path, defaults: ConfigDict,
      stack: contextlib.ExitStack,
  ) -> None:
    self.config, self._path = config, path
    self._defaults, self._stack = defaults, stack
    self._train_set, self.test_set = _blueprint.load_data(config)
    self._plan = Plan(config, len(self._train_set))
    self.updates_per_epoch = self._plan.per_epoch

  def prepare(
      self, create_model: Callable, strategy: accumulation.Strategy,
      loss_fn: accumulation.LossFn, tx: optax.GradientTransformation,
      schedule: optax.Schedule,
  ) -> tuple[State, Callable[[State, data.Batch], State]]:
    """Returns the first or resumed state, and the function that updates it.

    That function is `strategy(loss_fn, tx, k)`, on all devices, and watched.
    """
    config, splits = self.config, (self._train_set, self.test_set)
    blueprint = _blueprint.Blueprint.for_data(create_model, config, tx, *splits)
    compiling = blueprint.start_compiling()
    strategy = parallel.spread(strategy)
    config.accum_steps = budget.choose_k(
        config, strategy, loss_fn, tx, blueprint.shapes, blueprint.image_shape,
        _tracer.observer(blueprint))
    self._plain = memory.Metered(strategy, loss_fn, tx, config.accum_steps)
    self._schedule = jax.jit(schedule)

    # Nothing was written up to here, so a refusal leaves no trace.
    self._interrupted = self._stack.enter_context(interrupts.deferred())
    self._run = self._stack.enter_context(
        open_run(self._path, config, *splits, self._defaults, blueprint))
    self._tracer, traced = None, None
    if config.trace_every:
      self._tracer = _tracer.Tracer(blueprint, strategy, loss_fn)
      traced = self._tracer.update
    compiling.result()
    self._state = self._run.restore(blueprint.first_state())
    self._follower = Follower(self._run, self._state)
    self._stack.callback(self._follower.reporter.close)
    self._account = budget.Account(
        config, self._plain, traced, blueprint.image_shape)
    self._account.start(self._state)
    if self._follower.updates or not traced or not self._plan.last:
      self._get_ready()  # Otherwise the first table need not wait for it.
    return self._state, self._update

  def epochs(self) -> Iterator[Iterator[data.Batch]]:
    """Yields each epoch's superbatches. A stop cuts the last epoch short."""
    yield self._superbatches()
    while not self._should_stop():
      yield self._superbatches()

  def end_epoch(self, state: State, test: Mapping[str, Any]) -> None:
    """Logs the epoch with its test scores, and saves a checkpoint."""
    self._follower.tested(test)
    self._run.save(state)
    self._follower.reporter.memory(self._account)

  def _superbatches(self) -> Iterator[data.Batch]:
    follower = self._follower
    for superbatch in data.rest_of_epoch(
        self._train_set, self.config, follower.updates):
      if self._should_stop():
        break
      yield superbatch
    follower.catch_up(self._state)
    follower.sums.stop_clock()

  def _should_stop(self) -> bool:
    return self._follower.updates >= self._plan.last or self._interrupted()

  def _update(self, state: State, superbatch: data.Batch) -> State:
    follower, tracer = self._follower, self._tracer
    n = follower.updates + 1
    if tracer and tracer.update and self._plan.is_traced(n):
      self._state = self._traced_update(tracer, state, superbatch, n)
    else:
      follower.sums.start_clock()
      self._state, totals, _ = self._plain(state, superbatch)
      follower.add(self._state, totals)
    return self._state

  def _traced_update(
      self, tracer: _tracer.Tracer, state: State, superbatch: data.Batch, n: int
  ) -> State:
    follower, report = self._follower, None
    if self._plan.is_printed(n):
      follower.catch_up(state)
      follower.sums.stop_clock()
      report = tracer.rehearse(state, superbatch, explain=n == 1)
    follower.sums.start_clock()
    state, totals, rows = tracer(state, superbatch)
    follower.add(state, totals)
    rate = float(self._schedule(n - 1))
    if report:
      follower.sums.stop_clock()
      table = report(rows, rate if self._is_plain_sgd(n) else None)
      say(f'\n{table}')
    follower.reporter.trace(rows, self._account, rate)
    if n == 1:
      self._get_ready()
    elif report:
      say('')
    return state

  def _is_plain_sgd(self, n: int) -> bool:
    """Whether update n moves a weight by just the rate times its gradient."""
    config = self.config
    return config.optimizer == 'sgd' and not (
        config.clip_norm or config.weight_decay or (n > 1 and config.momentum))

  def _get_ready(self) -> None:
    """Compiles the untraced update, and says what XLA makes of its memory."""
    self._account._start_compiling()
    self._follower.reporter.open_events()
    peak = self._account._own_size().peak
    notes = self._tracer.notes if self._tracer else []
    for note in notes:
      say(prose(note))
    if self._tracer and self._tracer.update and self._follower.updates == 1:
      say(prose(f"{_table.MEMORY_NOTE} By XLA's figure, it peaks at "
                f'{mib(peak)}.'))
    say('')
