"""`gradaccum.report`, for a training loop that drives the reporter itself."""

from typing import Self

import optax

from gradaccum._released import tables
from gradaccum._released import trace
from gradaccum.accumulation import State
from gradaccum.accumulation import Sums
from gradaccum.accumulation import Tree
from gradaccum.measure import memory
from gradaccum.mnist._plan import Plan
from gradaccum.run import budget
from gradaccum.run import logs
from gradaccum.run import workdir
from gradaccum.run._follower import Follower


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
    if hasattr(self, '_follower'):
      self._follower.reporter.close()

  def start(self, state: State) -> None:
    self._follower = Follower(self._run, state)
    self._account.start(state)
    self._follower.reporter.memory(self._account)
    self._follower.reporter.open_events()

  def before_update(self) -> None:
    self._follower.sums.start_clock()

  def after_update(self, state: State, totals: Sums, seen: Tree) -> None:
    self._follower.add(state, totals)
    if seen:
      run, n, rows = self._run, self._follower.updates, trace.rows(seen, state)
      self._follower.catch_up(state)
      self._follower.reporter.trace(
          rows, self._account, float(self._schedule(n - 1)))
      if Plan(run.config, run.examples).is_printed(n):
        logs.say(f'\n{tables.micro_steps(rows, run.config)}\n')

  def before_test(self, state: State) -> None:
    self._follower.catch_up(state)
    self._follower.sums.stop_clock()
    self._run.epoch_sums = self._follower.sums.to_store()

  def after_test(self, test: dict[str, float]) -> None:
    self._follower.tested(test)

  def finish(self) -> None:
    self._follower.finish(self._account)
