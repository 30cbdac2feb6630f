"""`gradaccum.report`, for a training loop that drives the reporter itself."""

from typing import Any, Self

import optax

from gradaccum._released import budget
from gradaccum._released import memory
from gradaccum._released import tables
from gradaccum._released import trace
from gradaccum._released import workdir
from gradaccum._released.accumulation import State
from gradaccum._released.accumulation import Sums
from gradaccum._released.accumulation import Tree
from gradaccum.mnist.data import Plan
from gradaccum.run import _journal
from gradaccum.run import logs


class Reporter:
  """Takes all of a run's output off the training loop's hands."""

  def __init__(
      self, run: workdir.Run, schedule: optax.Schedule,
      plain: memory.Metered, traced: memory.Metered,
  ) -> None:
    self._run, self._schedule = run, schedule
    self._account = budget.Account(run.config, plain, traced)

  def __enter__(self) -> Self:
    return self

  def __exit__(self, *_: object) -> None:
    if hasattr(self, '_journal'):
      self._journal.close()

  def start(self, state: State) -> None:
    start: Any = state  # It has the fields of a snapshot.
    batchnorm = self._run.config.norm == 'batch'
    self._journal = _journal.Journal(self._run, start, batchnorm)
    self._account.start(state)
    logs.write_json(self._run.path / 'memory.json', self._account.to_json())

  def before_update(self) -> None:
    self._journal.sums.start_clock()

  def after_update(self, state: State, totals: Sums, seen: Tree) -> None:
    run, journal = self._run, self._journal
    journal.add([(totals.loss, totals.count, totals.metrics)], state)
    if seen:
      journal.catch_up(state)
      rows = trace.rows(seen, state)
      for row, sizes in zip(rows, self._account.micro_steps(), strict=True):
        row.update(sizes)
      journal.trace(rows, float(self._schedule(journal.updates - 1)))
      if Plan(run.config, run.examples).is_printed(journal.updates):
        logs.say(f'\n{tables.micro_steps(rows, run.config)}\n')

  def before_test(self, state: State) -> None:
    self._journal.catch_up(state)
    self._journal.sums.stop_clock()
    self._run.epoch_sums = self._journal.sums.to_store()

  def after_test(self, test: dict[str, float]) -> None:
    self._journal.tested(test)

  def finish(self) -> None:
    self._journal.finish(self._account.to_json(), self._account.table())
