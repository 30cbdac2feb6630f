"""The run, as train.py sees it: told what happened, it trains nothing."""

from collections.abc import Callable, Iterator, Mapping
import contextlib
import functools
import os
import pathlib
from typing import Any

from flax import nnx
import jax
from ml_collections import ConfigDict
import optax

from gradaccum.errors import choose
from gradaccum.measure import memory
from gradaccum.measure import replay as _replay
from gradaccum.measure import report as _report
from gradaccum.measure import room
from gradaccum.measure import sizing
from gradaccum.measure import tables
from gradaccum.measure.memory import Tree
from gradaccum.mnist import data
from gradaccum.run import budget
from gradaccum.run import diagnostics
from gradaccum.run import interrupts
from gradaccum.run import journal as _journal
from gradaccum.run import snapshot as _snapshot
from gradaccum.run import validation
from gradaccum.run import workdir as _workdir
from gradaccum.run.logs import say


@contextlib.contextmanager
def begin(
    config: ConfigDict, workdir: str | os.PathLike[str], defaults: ConfigDict
) -> Iterator['Run']:
  """Checks the config and loads the data; at the end, sums the run up."""
  config = validation.check(config, workdir, defaults)
  path = pathlib.Path(workdir).expanduser()
  with _workdir.full_disk_explained(path), contextlib.ExitStack() as stack:
    run = Run(config, path, defaults, stack)
    yield run
    run._finish()


class Run:
  """Sees to tables, logs, checkpoints and Ctrl-C. docs/forking.md has more.

  Attributes:
    config: the checked config.
    image_shape: that of the data.
    num_classes: likewise.
    test_set: the examples to evaluate on.
    updates_per_epoch: the last of them may have fewer examples.
  """

  def __init__(
      self, config: ConfigDict, path: pathlib.Path, defaults: ConfigDict,
      stack: contextlib.ExitStack,
  ) -> None:
    self.config, self._path = config, path
    self._defaults, self._stack = defaults, stack
    self._splits = self._train_set, self.test_set = budget.load_data(config)
    self.image_shape, self.num_classes = _workdir.sizes_of(self._splits)
    self._plan = data.Plan(config, len(self._train_set))
    self.updates_per_epoch = self._plan.per_epoch
    self._compiled: set[bool] = set()  # Which programs ran: traced, or not.
    self._report: Callable | None = None

  def choose_k(
      self, model: nnx.Module, tx: optax.GradientTransformation,
      strategies: Callable,
  ) -> int:
    """Returns `accum_steps` or, under a limit, the smallest k that fits it.

    The run remembers the arguments, to size the whole batch at its end.
    """
    config = self.config
    self._model, self._tx, self._strategies = model, tx, strategies
    self._tracer = diagnostics.Tracer(model, self.num_classes)

    def size(k: int, traced: bool) -> memory.Parts:
      update, tx = strategies(self.watched(self._tx), k)[config.accumulation]
      optimizer = sizing.abstract_optimizer(model, tx)
      return self._size(update, optimizer, k, traced)

    choose(config, 'accumulation', **strategies(tx, 1))
    if config.memory_limit_mb:
      held = memory.nbytes((model, sizing.abstract_optimizer(model, tx)))
      weights = nnx.state(model, nnx.Param)
      config.accum_steps = budget.choose_k(config, size, weights, held)
    return config.accum_steps

  def watched(self, tx: optax.GradientTransformation) -> Any:
    """Returns the same optimizer. The table shows the gradient it was given."""
    return diagnostics.watched(tx)

  def start(
      self, model: nnx.Module, optimizer: nnx.Optimizer, update: Callable,
      loss_fn: Callable, schedule: optax.Schedule,
  ) -> None:
    """Opens the workdir. If the run resumes, fills the model and optimizer."""
    self._model, self._optimizer, self._update = model, optimizer, update
    self._loss_fn, self._schedule = loss_fn, jax.jit(schedule)
    config, enter = self.config, self._stack.enter_context

    # Nothing was written up to here, so a refusal leaves no trace.
    self._interrupted = enter(interrupts.deferred())
    self._folder = enter(_workdir.open_folder(
        self._path, config, self._splits, self._defaults, model, optimizer))
    first = self._folder.restore(_snapshot.take(model, optimizer, 0))
    _snapshot.put_back(first, model, optimizer, config.accum_steps)
    # What no checkpoint holds, such as an accumulator, goes to the devices too.
    nnx.update(optimizer, _snapshot.replicate(nnx.state(optimizer)))
    batchnorm = bool(nnx.state(model, nnx.BatchStat))
    self._journal = _journal.Journal(self._folder, first, batchnorm)
    self._stack.callback(self._journal.close)

    self._footprint = self._size(update, optimizer, config.accum_steps)
    self._tracing = bool(config.trace_every) and self._make_room_to_trace()

  def epochs(self) -> Iterator[Iterator[data.Batch]]:
    """Yields each epoch's superbatches. A stop cuts the last epoch short."""
    yield self._epoch()
    while not self._should_stop():
      yield self._epoch()

  def observer(self, superbatch: data.Batch) -> Callable:
    """Returns the `observe` for the next update, which takes this batch."""
    tracer, config = self._tracer, self.config
    n, self._report = self._journal.updates + 1, None
    traced = self._is_traced(n)
    if traced and self._plan.is_printed(n):
      self._pause()
      self._report = tracer.rehearse(
          self._loss_fn, superbatch, config.accum_steps, self._footprint,
          config.memory_limit_mb, explain=n == 1)
    if traced:
      diagnostics.swap(self._optimizer, _replay.zeros(tracer.blanks()))

    if traced in self._compiled:
      self._journal.sums.start_clock()
    else:  # The call will compile first, so `log` starts the clock.
      self._pause()
      self._compiled.add(traced)
    return tracer.observe if traced else budget.unobserved

  def log(self, result: Tree) -> None:
    """Takes what an update returned: `(scores, seen)` for each micro-step.

    That is a list of such pairs, or one pair of arrays with a row for each.
    """
    journal, optimizer = self._journal, self._optimizer
    journal.sums.start_clock()
    traced = self._is_traced(journal.updates + 1)
    given = diagnostics.swap(optimizer, {}) if traced else {}
    scores = [x for x, _ in result] if isinstance(result, list) else result[0]
    journal.add(scores, (self._model, optimizer))
    if not traced:
      return

    if self._report:  # Reading a table's figures is no part of training.
      self._pause()
    rows = self._tracer.rows(result, optimizer, journal.updates, given)
    self._add_memory(rows, unrelated=memory.nbytes(given))
    if self._report:
      say(f'\n{self._report(rows, given)}')
      self._report = None  # It holds the whole batch's gradient.
      self._say_notes()
    journal.trace(rows, float(self._schedule(journal.updates - 1)))

  def end_epoch(self, test: Mapping[str, Any]) -> None:
    """Logs the epoch with its test scores, and saves a checkpoint."""
    self._journal.tested(test)
    self._folder.save(
        _snapshot.take(self._model, self._optimizer, self._journal.updates))

  def _epoch(self) -> Iterator[data.Batch]:
    for superbatch in data.rest_of_epoch(
        self._train_set, self.config, self._journal.updates):
      if self._should_stop():
        break
      yield superbatch
    self._pause()

  def _pause(self) -> None:
    self._journal.catch_up((self._model, self._optimizer))
    self._journal.sums.stop_clock()

  def _should_stop(self) -> bool:
    return self._journal.updates >= self._plan.last or self._interrupted()

  def _is_traced(self, update: int) -> bool:
    return self._tracing and self._plan.is_traced(update)

  def _size(
      self, update: Callable, optimizer: nnx.Optimizer, k: int,
      traced: bool = False, rows: int = 0,
  ) -> memory.Parts:
    batch = data.blank_batch(rows or self.config.batch_size, self.image_shape)
    observe: Callable = budget.unobserved
    if traced:
      optimizer, observe = nnx.clone(optimizer), self._tracer.observe
      diagnostics.swap(optimizer, jax.eval_shape(
          _replay.zeros, self._tracer.blanks()))
    return budget.size(update, self._model, optimizer, batch, k, observe)

  @functools.cached_property
  def _traced_footprint(self) -> memory.Parts:
    return self._size(
        self._update, self._optimizer, self.config.accum_steps, traced=True)

  def _make_room_to_trace(self) -> bool:
    """Decides what the tracer does without. False if it can't run at all."""
    tracer, limit = self._tracer, self.config.memory_limit_mb
    # Tracing adds a few copies of the weights: only near the edge is it sized.
    most = (self._footprint.peak or 0) + 4 * self._footprint.params
    tight = most > room.available(limit)

    if jax.process_count() > 1:  # They could disagree about what fits.
      tracer.notes.append('Skipped observing the memory, and the whole batch: '
                          'the run has several hosts.')
      return True
    if self.config.accum_steps == 1:
      tracer.notes.append('With k = 1, the micro-batch is the whole batch.')
    elif limit or tight:
      bound = 'memory_limit_mb' if limit else 'the memory that is free'
      tracer.notes.append(f'Skipped the whole batch: it is over {bound}.')
    else:
      tracer.compares = True

    with room.if_it_fits('tracing', tracer.notes):
      room.require((self._traced_footprint.peak or 0) if tight else 0, limit)
      return True
    say(tables.prose(tracer.notes[-1]))
    return False

  def _add_memory(self, rows: list[dict[str, Any]], unrelated: int) -> None:
    size, peak = self._footprint, self._footprint.micro_step_peak
    for row in rows:
      row.update(
          rows=self.config.batch_size // len(rows), sampled_bytes=None,
          resident_bytes=size.resident, accumulator_bytes=size.accumulator,
          temporary_bytes=peak and peak - size.resident, peak_bytes=peak)
    # Only now is the run told anything, so only the last can be sampled.
    rows[-1]['sampled_bytes'] = memory.bytes_in_use() - unrelated

  def _say_notes(self) -> None:
    notes, size = self._tracer.notes, self._footprint
    if self._journal.updates == 1 and size.peak and size.micro_step_peak:
      extra = size.micro_step_peak - size.resident
      text = (
          f'{_report.MEMORY_NOTE} Here the temporaries take '
          f'{tables.mib(extra)}, {extra / size.params:.1f} times the weights.')
      if isinstance(self._optimizer.opt_state, optax.MultiStepsState):
        text += (' In every micro-step, MultiSteps computes a new optimizer '
                 'state among them, beside the old.')
      if size.peak > size.micro_step_peak:
        text += f' Applying the update peaks at {tables.mib(size.peak)}.'
      notes.append(text)
    while notes:
      say(tables.prose(notes.pop(0)))

  def _finish(self) -> None:
    config, ours = self.config, self._footprint

    @functools.cache
    def baseline(rows: int) -> memory.Parts:
      options = self._strategies(self._tx, 1)
      if config.accumulation == 'none':
        return ours
      if 'none' in options:
        with room.if_it_fits('a baseline', []):  # It reads "unavailable".
          update, tx = options['none']
          optimizer = sizing.abstract_optimizer(self._model, tx)
          return self._size(update, optimizer, 1, rows=rows)
      return budget.unknown(ours)

    self._journal.finish(*budget.summary(
        config, ours, baseline(config.batch_size),
        baseline(config.batch_size // config.accum_steps),
        self._traced_footprint if self._tracing else None))
