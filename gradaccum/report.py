"""Follows a training run, and says and records what happens in it."""

import itertools
import math
import time
from typing import Self

from clu import parameter_overview
from clu import platform
import jax
import jax.numpy as jnp
import optax

from gradaccum import budget
from gradaccum import logs
from gradaccum import memory
from gradaccum import parallel
from gradaccum import tables
from gradaccum import trace
from gradaccum import workdir
from gradaccum.accumulation import State
from gradaccum.accumulation import Sums
from gradaccum.accumulation import Tree
from gradaccum.errors import DivergedError
from gradaccum.logs import say
from gradaccum.progress import Progress

_LOG_EVERY = 20  # The most updates between two waits for the device.
_NO_SUMS = dict.fromkeys(('loss', 'correct', 'examples', 'seconds'), 0.0)


class Reporter:
  """Takes all of a run's output off the training loop's hands."""

  def __init__(
      self, run: workdir.Run, schedule: optax.Schedule,
      plain: memory.Metered, traced: memory.Metered,
  ) -> None:
    self._run, self._config = run, run.config
    self._schedule = jax.jit(schedule)
    self._per_epoch = math.ceil(run.examples / run.config.batch_size)
    self._total = self._per_epoch * run.config.num_epochs
    self._memory = budget.Account(run.config, plain, traced)
    self._logs = logs.Logs(run.path)
    self._progress = Progress('update', self._total)
    self._noise = trace.NoiseScale()
    self._pending: list[Sums] = []
    self._clock: float | None = None

  def __enter__(self) -> Self:
    return self

  def __exit__(self, *_: object) -> None:
    self._progress.close()
    self._logs.close()

  def start(self, state: State) -> None:
    """Prints the plan, picks up a resumed run's logs, and compiles."""
    run, self._n = self._run, int(state.updates)
    say(tables.plan(self._config, run.examples, optax.tree.size(state.params)))
    if self._n:
      say(f'Resuming after update {self._n}.')
    run.epoch_sums = _NO_SUMS | run.epoch_sums
    self._logs.rewind(self._n)
    lines = logs.read_lines(run.path / 'trace.jsonl')
    for _, rows in itertools.groupby(lines, lambda row: row['update']):
      self._noise.add(list(rows))
    logs.write_text(
        run.path / 'parameters.txt', parameter_overview.get_parameter_overview(
            state.params, include_stats=False) + '\n')
    platform.work_unit().create_artifact(
        platform.ArtifactType.DIRECTORY, str(run.path), 'workdir')
    self._memory.start(state)
    if self._n or not self._config.trace_every or not self._config.max_updates:
      self._show_memory()  # Else the first table need not wait for it.

  def before_update(self) -> None:
    self._clock = self._clock or time.perf_counter()

  def after_update(self, state: State, totals: Sums, seen: Tree) -> None:
    """Takes an update's results. Waits for the device only at log points."""
    self._n += 1
    self._pending.append(totals)
    if seen:
      self._record_trace(trace.rows(seen, state))
    if seen or len(self._pending) == _LOG_EVERY:
      self._catch_up(state)

  def before_test(self, state: State) -> None:
    self._catch_up(state)
    self._stop_clock()

  def after_test(self, test: dict[str, float]) -> None:
    """Takes the test scores. At an epoch's end, logs the epoch."""
    if not math.isfinite(test['loss']):
      raise DivergedError('the test loss is', self._n)
    self._accuracy, sums = test['accuracy'], self._run.epoch_sums
    if self._n % self._per_epoch or not sums['examples']:
      return
    epoch = self._n // self._per_epoch
    line = {
        'epoch': epoch, 'updates': self._n, 'examples': int(sums['examples']),
        'examples_seen': epoch * self._run.examples,
        'train_loss': sums['loss'] / sums['examples'],
        'train_accuracy': sums['correct'] / sums['examples'],
        'test_loss': test['loss'], 'test_accuracy': test['accuracy'],
        'examples_per_second': sums['examples'] / sums['seconds']}
    say(tables.epoch(line, self._config.num_epochs))
    platform.work_unit().set_notes(tables.epoch(line, self._config.num_epochs))
    self._logs.append('metrics', [line])
    self._run.epoch_sums = dict(_NO_SUMS)

  def finish(self) -> None:
    """Draws the plots, and says how the run ended and where its files are."""
    self._progress.close()
    path = self._run.path
    logs.write_json(path / 'memory.json', self._memory.to_json())
    if parallel.is_first_host():
      from gradaccum import plots  # Matplotlib is slow to import.

      plots.save_run(path)
    say('\n' + tables.noise_scale(self._noise.value))
    if measured := memory.device_stat('peak_bytes_in_use'):
      say(f"The device's peak_bytes_in_use: {tables.mib(measured)}.")
    if self._n < self._total:
      say(f'Stopped and saved at update {self._n} of {self._total}. Continue '
          'with --config.resume=True.')
    say(f'Test accuracy: {self._accuracy:.2%}\nThe files are in {path}')

  def _catch_up(self, state: State) -> None:
    """Adds up the pending updates, and stops a run that has diverged."""
    if not self._pending:
      return
    pending, self._pending = jax.device_get(self._pending), []
    sums = self._run.epoch_sums
    for n, totals in enumerate(pending, self._n - len(pending) + 1):
      if not math.isfinite(totals.loss):
        raise DivergedError('the loss is', n)
      sums['loss'] += float(totals.loss)
      sums['examples'] += float(totals.count)
      sums['correct'] += float(totals.metrics.total)
    if not _all_finite(state):  # A ReLU can hide a NaN from the loss.
      raise DivergedError('the weights or state are', self._n)
    self._progress.show(self._n, f'loss {sums["loss"] / sums["examples"]:.4f}')

  def _record_trace(self, rows: list[trace.Row]) -> None:
    epoch, done = divmod(self._n - 1, self._per_epoch)
    examples = epoch * self._run.examples + done * self._config.batch_size
    for row, sizes in zip(rows, self._memory.micro_steps(), strict=True):
      examples += row['examples']
      row.update(sizes, examples_seen=examples)
    rows[-1]['learning_rate'] = float(self._schedule(self._n - 1))
    rows[-1]['noise_scale'] = self._noise.add(rows)
    if self._n == 1 or (
        self._n == self._per_epoch and examples % self._config.batch_size):
      say('\n' + tables.micro_steps(rows, self._config) + '\n' * (self._n > 1))
    if self._n == 1:
      self._stop_clock()
      self._show_memory()
    self._logs.append('trace', rows)

  def _show_memory(self) -> None:
    say(f'\n{self._memory.table()}\n')
    logs.write_json(self._run.path / 'memory.json', self._memory.to_json())
    self._logs.open_events()

  def _stop_clock(self) -> None:
    """Keeps compiling, testing and saving out of the examples per second."""
    if self._clock:
      self._run.epoch_sums['seconds'] += time.perf_counter() - self._clock
    self._clock = None


@jax.jit
def _all_finite(tree: Tree) -> jax.Array:
  return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()
