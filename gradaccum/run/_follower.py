"""Follows a run's updates: adds them up, judges them, has them reported."""

from collections.abc import Mapping
import itertools
import math
from typing import Any

from gradaccum.accumulation import State
from gradaccum.accumulation import Sums
from gradaccum.errors import DivergedError
from gradaccum.measure.tables import prose
from gradaccum.mnist._plan import Plan
from gradaccum.run import _health
from gradaccum.run import _metrics
from gradaccum.run import _reporter
from gradaccum.run import budget
from gradaccum.run import logs
from gradaccum.run import workdir
from gradaccum.run._blueprint import has_batchnorm

_MOST_PENDING = 20  # Updates between two waits for the device.


class Follower:
  """Keeps the run's one count of updates on the host, in `updates`."""

  def __init__(self, run: workdir.Run, state: State) -> None:
    self._run, self._plan = run, Plan(run.config, run.examples)
    self.updates = int(state.updates)
    self.sums = _metrics.EpochSums(run.epoch_sums)
    self.reporter = _reporter.Reporter(run.path, self._plan)
    self.reporter.start(state.params, self.updates)
    first = itertools.islice(logs.read_lines(run.path / 'trace.jsonl'), 1)
    epochs = logs.read_lines(run.path / 'metrics.jsonl')
    self._collapse = _health.Collapse([
        *(row['loss'] for row in first if row['loss'] is not None),
        *(line['train_loss'] for line in epochs)], has_batchnorm(state))
    self._warned = False

  def add(self, state: State, totals: Sums) -> None:
    self.updates += 1
    if self.sums.add(totals) >= _MOST_PENDING:
      self.catch_up(state)

  def catch_up(self, state: State) -> None:
    """Waits for the device, and stops a run that has diverged."""
    if pending := self.sums.catch_up():
      _health.require_finite(pending, state, self.updates)
      self._collapse.add(pending)
      loss = sum(float(totals.loss) for totals in pending)
      count = sum(float(totals.count) for totals in pending)
      self.reporter.progress(self.updates, loss / (count or 1))

  def tested(self, test: Mapping[str, Any]) -> None:
    """Takes the test scores. At an epoch's end, has the epoch logged."""
    if not math.isfinite(test['loss']):
      raise DivergedError('the test loss is', self.updates)
    self._test, sums = test, self.sums
    if self.updates % self._plan.per_epoch == 0 and sums.examples:
      self.reporter.epoch(
          self.updates, sums.examples, sums.seconds, sums.means(), test)
      self.sums = _metrics.EpochSums({})
      warning = self._collapse.warning(self._run.config)
      # At the last epoch, `finish` is about to say it.
      if warning and not self._warned and self.updates < self._plan.last:
        self._warned = True
        logs.say(prose(warning))
    self._run.epoch_sums = self.sums.to_store()

  def finish(self, account: budget.Account) -> None:
    self.reporter.finish(
        self.updates, self._test, account,
        self._collapse.warning(self._run.config))
