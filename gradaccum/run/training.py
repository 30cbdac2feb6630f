"""The `run` of train.py: it validates, prints, logs and saves."""

from collections.abc import Callable, Iterator, Mapping
import contextlib
import functools
import itertools
import math
import os
import pathlib
from typing import Any

from clu import parameter_overview
from clu import platform
from flax import nnx
import jax
from ml_collections import ConfigDict
import optax

from gradaccum import parallel
from gradaccum.errors import choose
from gradaccum.errors import DivergedError
from gradaccum.measure import comparison
from gradaccum.measure import memory
from gradaccum.measure import record
from gradaccum.measure.memory import Tree
from gradaccum.measure.tables import prose
from gradaccum.mnist import data
from gradaccum.mnist import models
from gradaccum.run import budget
from gradaccum.run import console
from gradaccum.run import diagnostics
from gradaccum.run import health
from gradaccum.run import interrupts
from gradaccum.run import logs
from gradaccum.run import scores
from gradaccum.run import sizes
from gradaccum.run import snapshot
from gradaccum.run import validation
from gradaccum.run import workdir as workdirs
from gradaccum.run.console import say

_MOST_PENDING = 20  # Updates between two waits for the device.


@contextlib.contextmanager
def begin(
    config: ConfigDict, workdir: str | os.PathLike[str], defaults: ConfigDict
) -> Iterator['Run']:
  """Checks the config and loads the data; at the end, sums the run up."""
  config = validation.check(config, workdir, defaults)
  path = pathlib.Path(workdir).expanduser()
  with workdirs.full_disk_explained(path), contextlib.ExitStack() as stack:
    run = Run(config, path, defaults, stack)
    yield run
    run._finish()


class Run:
  """Is told what train.py does. docs/forking.md lists its methods.

  Attributes:
    config: the checked config.
    image_shape: that of the data.
    num_classes: likewise.
    test_set: the examples to evaluate on.
    updates_per_epoch: the last of them may have fewer examples.
  """

  watched = staticmethod(diagnostics.watched)

  def __init__(self, config: ConfigDict, path: pathlib.Path,
               defaults: ConfigDict, stack: contextlib.ExitStack) -> None:
    self.config, self._path = config, path
    self._defaults, self._stack = defaults, stack
    self._splits = self._train_set, self.test_set = budget.load_data(config)
    self.image_shape, self.num_classes = workdirs.sizes_of(self._splits)
    self._timetable = data.Timetable(config, len(self._train_set))
    self.updates_per_epoch = self._timetable.per_epoch
    self._budget = budget.Budget(config, self.image_shape)

  # Before training.

  def choose_k(self, model: nnx.Module, tx: optax.GradientTransformation,
               strategies: Callable) -> int:
    """Returns `accum_steps` or, under a limit, the smallest k that fits it.

    The run remembers the strategies, for its closing table.
    """
    config = self.config
    self._budget.strategies = functools.partial(strategies, self.watched(tx))
    choose(config, 'accumulation', **self._budget.strategies(1))
    if config.memory_limit_mb:
      models.use_quick_conv(model)
      recorder = diagnostics.Recorder(model, self.num_classes)
      config.accum_steps = self._budget.choose_k(recorder, tx)
    return config.accum_steps

  def start(self, model: nnx.Module, optimizer: nnx.Optimizer, update: Callable,
            loss_fn: Callable, schedule: optax.Schedule) -> None:
    """Opens the workdir. If the run resumes, fills the model and optimizer."""
    config, self._model, self._optimizer = self.config, model, optimizer
    self._loss_fn, self._schedule = loss_fn, jax.jit(schedule)
    models.use_quick_conv(model)
    self._recorder = diagnostics.Recorder(model, self.num_classes)
    self._budget.adopt(self._recorder, update, optimizer)

    # Nothing was written up to here, so a refusal leaves the disk as it was.
    self._interrupted = self._stack.enter_context(interrupts.deferred())
    self._divergence = health.Divergence((model, optimizer))
    self._folder = self._stack.enter_context(workdirs.open_folder(
        self._path, config, self._splits, self._defaults, model, optimizer))
    self._updates, self._sums = self._folder.restore(model, optimizer)

    weights = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    say(console.describe_run(
        self._timetable, optax.tree.size(weights), self._budget.calls,
        snapshot.accumulates(optimizer)))
    if self._updates:
      say(f'Resuming after update {self._updates}.')
    logs.write_text(self._path / 'parameters.txt', (
        parameter_overview.get_parameter_overview(weights, include_stats=False)
        + '\n'))
    self._open_logs()
    self._tracing = bool(config.trace_every) and self._budget.fit_diagnostics()

  def _open_logs(self) -> None:
    """Opens the logs, and recalls from them what a resumed run had seen."""
    self._logs = logs.Logs(self._path, self._updates)
    self._progress = console.Progress('update', self._timetable.total)
    self._precision = self._stack.enter_context(contextlib.ExitStack())
    self._stack.callback(self._logs.close)
    self._stack.callback(self._progress.close)
    platform.work_unit().create_artifact(
        platform.ArtifactType.DIRECTORY, str(self._path), 'workdir')

    steps, epochs = (logs.read(self._path, x) for x in ('trace', 'metrics'))
    self._noise = record.NoiseScale()
    for _, rows in itertools.groupby(steps, lambda row: row['update']):
      self._noise.add(list(rows))
    losses = [row['loss'] for row in steps[:1] if row['loss'] is not None]
    self._collapse = health.Collapse(
        losses + [line['train_loss'] for line in epochs],
        batchnorm=bool(nnx.state(self._model, nnx.BatchStat)))
    self._warned = False

  # While training.

  def epochs(self) -> Iterator[Iterator[data.Batch]]:
    """Yields each epoch's superbatches. A stop cuts the last epoch short."""
    yield self._epoch()
    while not self._should_stop():
      yield self._epoch()

  def observer(self, superbatch: data.Batch) -> Callable:
    """Returns the `observe` for the next update, which takes this batch."""
    update, observe = self._updates + 1, sizes.unobserved
    if self._is_traced(update):
      if self._timetable.is_printed(update):
        self._pause()
        self._recorder.prepare_report(superbatch)
      diagnostics.swap(self._optimizer, self._recorder.blanks())
      self._precision.enter_context(comparison.highest_precision())  # To `log`.
      observe = self._recorder.observe
    self._sums.start_clock()
    return observe

  def log(self, result: Tree) -> None:
    """Takes what an update returned: `(scores, seen)` for each micro-step.

    That is one pair of stacked arrays, or a list of pairs.
    """
    self._updates += 1
    traced = self._is_traced(self._updates)
    given = diagnostics.swap(self._optimizer, {}) if traced else {}
    self._precision.close()
    pending = self._sums.add(
        [x for x, _ in result] if isinstance(result, list) else result[0])
    if pending >= _MOST_PENDING:
      self._catch_up()
    if traced:
      self._log_traced(result, given)

  def end_epoch(self, test: Mapping[str, Any]) -> None:
    """Logs the epoch with its test scores, and saves a checkpoint."""
    if not math.isfinite(test['loss']):
      raise DivergedError('the test loss is', self._updates)
    self._test = test
    if self._updates % self.updates_per_epoch == 0 and self._sums.examples:
      self._log_epoch()
      self._sums = scores.EpochSums({})
      if self._updates < self._timetable.last and not self._warned:
        self._warned = self._warn_of_collapse()
    self._folder.save(self._model, self._optimizer, self._updates, self._sums)

  def _epoch(self) -> Iterator[data.Batch]:
    for superbatch in data.rest_of_epoch(
        self._train_set, self.config, self._updates):
      if self._should_stop():
        break
      yield superbatch
    self._pause()

  def _should_stop(self) -> bool:
    return self._updates >= self._timetable.last or self._interrupted()

  def _is_traced(self, update: int) -> bool:
    return self._tracing and self._timetable.is_traced(update)

  def _catch_up(self) -> None:
    """Waits for the device, and stops a run that has diverged."""
    if pending := self._sums.catch_up():
      self._divergence.check(
          pending, (self._model, self._optimizer), self._updates)
      self._collapse.add(pending)
      loss, count = map(sum, zip(*pending, strict=True))
      self._progress.show(self._updates, f'loss {loss / (count or 1):.4f}')

  def _pause(self) -> None:
    self._catch_up()
    self._sums.stop_clock()

  def _log_traced(self, result: Tree, given: dict[str, Any]) -> None:
    update, size = self._updates, self._budget.size
    printed = self._timetable.is_printed(update)
    if printed:  # Making the table is no part of training.
      jax.block_until_ready(result)
      self._sums.stop_clock()
    rows = self._recorder.rows(result, self._optimizer, update, given)
    seen, peak = self._timetable.examples_before(update), size.micro_step_peak
    for row in rows:
      seen += row['examples']
      row.update(
          rows=self.config.batch_size // len(rows), examples_seen=seen,
          resident_bytes=size.resident, accumulator_bytes=size.accumulator,
          temporary_bytes=peak and peak - size.resident, peak_bytes=peak,
          sampled_bytes=None)
    rate = float(self._schedule(update - 1))
    rows[-1].update(
        learning_rate=rate, noise_scale=self._noise.add(rows),
        sampled_bytes=memory.bytes_in_use() - memory.nbytes(
            (given, self._recorder.before)))

    if printed:
      with comparison.highest_precision():
        report = self._recorder.report(
            self._loss_fn, rows, rate, given, self.config.memory_limit_mb)
      say(f'\n{report.table(explained=update == 1)}\n{report.summary()}\n')
    self._logs.append('trace', rows)

  def _log_epoch(self) -> None:
    epoch, sums = self._updates // self.updates_per_epoch, self._sums
    line = {
        'epoch': epoch, 'updates': self._updates,
        'examples': int(sums.examples),
        'examples_seen': epoch * len(self._train_set),
        **{f'train_{name}': x for name, x in sums.means().items()},
        **{f'test_{name}': x for name, x in self._test.items()},
        'examples_per_second': len(self._train_set) / sums.seconds}
    text = console.describe_epoch(line, self.config.num_epochs)
    say(text)
    platform.work_unit().set_notes(text)
    self._logs.append('metrics', [line])

  def _warn_of_collapse(self) -> bool:
    if warning := self._collapse.warning(self.config):
      say(prose(warning))
    return bool(warning)

  # After training.

  def _finish(self) -> None:
    self._progress.close()
    columns, figures = self._budget.summarise(self._tracing)
    logs.write_json(self._path / 'memory.json', figures)
    if parallel.is_first_host():
      from gradaccum.run import plots  # Matplotlib is slow to import.

      plots.save_run(self._path, self.config.accumulation, columns)

    self._warn_of_collapse()
    if self._updates < (total := self._timetable.total):
      say(f'Stopped and saved at update {self._updates} of {total}. Continue '
          'with --config.resume=True.')
    say(f'Test accuracy: {self._test["accuracy"]:.2%}'
        if isinstance(self._test.get('accuracy'), float) else
        f'Test loss: {self._test["loss"]:.4f}')
    say(f'The files are in {self._path}')
