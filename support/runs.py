"""A run's progress: it counts updates, logs epochs, saves, and can stop."""

import contextlib
import signal
import sys
import tempfile
import time
from typing import Any

import jax
from jax.experimental import multihost_utils as hosts
import numpy as np
from tqdm import tqdm

from support import checkpoints, InputError, named, say, workdirs

_STORED_AS = {'count': 'examples', 'metrics.total': 'correct'}


def means(records: list[dict]) -> dict[str, Any]:
  """Adds up records, and divides once. A CLU metric divides for itself."""
  sums = jax.tree.map(lambda *xs: np.asarray(xs, float).sum(0), *records)
  scores = jax.tree.map(
    lambda x: x.compute() if hasattr(x, 'compute') else x / sums['count'],
    sums['metrics'],
    is_leaf=lambda x: hasattr(x, 'compute'),
  )
  default = type(sums['metrics']).__name__.lower()  # Such as `accuracy`.
  scores = {name or default: np.float64(x) for name, x in named(scores).items()}
  return scores | {'loss': sums['loss'] / sums['count']}


class Run(contextlib.ExitStack):
  """Is told of each update, and of each evaluation."""

  def start(
    self,
    workdir: Any,
    config: Any,
    splits: tuple,
    shapes: dict,
    model: Any,
    optimizer: Any,
  ) -> None:
    """Opens the workdir. To resume, it fills the model and the optimizer."""
    self.config, self.model, self.examples = config, model, len(splits[0])
    self.per_epoch = -(-self.examples // config.batch_size)
    self._state = state = model, optimizer
    self._finite = _finite(checkpoints.take(*state))  # A mask may start at inf.
    self._signal, self._seconds, stored = 0, list[float](), {'updates': -1}
    self.callback(lambda: self._signal and signal.raise_signal(self._signal))

    if jax.process_index():  # The first host keeps the files, for all.
      workdir = self.enter_context(tempfile.TemporaryDirectory())
    try:
      self.path = self.enter_context(workdirs.lock(workdir))
      stored = workdirs.prepare(self.path, config, splits, shapes, state)
    finally:
      self.updates = int(hosts.broadcast_one_to_all(stored.get('updates', 0)))
    if self.updates < 0:
      raise InputError('The first host refused the run.')
    arrays = hosts.broadcast_one_to_all(checkpoints.take(*state))
    checkpoints.put_back(arrays, *state)
    optimizer.step[...] = self.updates
    if hasattr(optimizer.opt_state, 'gradient_step'):  # It is a MultiSteps.
      optimizer.opt_state.gradient_step[...] = self.updates
      optimizer.step[...] = self.updates * config.accum_steps
    self._sums = {name: x for name, x in stored.items() if name[:6] == 'epoch.'}

    self.logs = workdirs.Logs(self.path, self.updates, self.callback)
    self._bar = self.enter_context(
      tqdm(
        total=config.num_epochs * self.per_epoch,
        initial=self.updates,
        unit='update',
        file=sys.stdout,
        leave=False,
        disable=not (sys.stdout.isatty() or 'ipykernel' in sys.modules),
      )
    )
    with contextlib.suppress(ValueError):  # Only the main thread gets signals.
      for x in signal.SIGINT, signal.SIGTERM:
        if signal.getsignal(x) != signal.SIG_IGN:  # As in a background job.
          self.callback(signal.signal, x, signal.signal(x, self._hold))
    say(
      f'{config.accumulation}: {config.batch_size} examples per update, in k '
      f'= {config.accum_steps} micro-batches, on {jax.device_count()} x '
      f'{jax.devices()[0].device_kind}. Updates so far: {self.updates}.'
    )

  def _hold(self, number: int, _: Any) -> None:
    if self._signal:  # A first signal waits until the run is saved.
      raise KeyboardInterrupt
    self._signal = number

  def should_stop(self) -> bool:
    self._since = time.perf_counter()  # The next update starts here.
    return (
      self.updates >= self._bar.total
      or 0 <= self.config.max_updates <= self.updates
      or hosts.process_allgather(self._signal).any()
    )

  def log(self, records: dict) -> None:
    """Counts an update, and adds its records to the epoch's sums."""
    total = jax.tree.map(
      lambda x: np.asarray(x, float).sum(0),
      {x: records[x] for x in ('loss', 'count', 'metrics')},
    )
    self._seconds.append(time.perf_counter() - self._since)
    self.updates += 1
    self._require(np.isfinite(total['loss']), 'the loss')
    if not np.allclose(records.get('divisor', total['count']), total['count']):
      raise InputError('`multisteps_update` must count as `loss_fn` does.')
    sums = {f'epoch.{_STORED_AS.get(x, x)}': y for x, y in named(total).items()}
    self._sums = {x: self._sums.get(x, 0) + y for x, y in sums.items()}
    self._epoch = jax.tree.structure(total).unflatten(self._sums.values())
    self._bar.update()

  def save(self, test: dict[str, Any]) -> None:
    """Logs a finished epoch with these test scores. Saves a checkpoint."""
    self.test, arrays = test, checkpoints.take(*self._state)
    self._require(np.isfinite(test['loss']), 'the test loss')
    self._require(_finite(arrays) >= self._finite, 'a weight or other state')
    epoch, done = divmod(self.updates, self.per_epoch)
    if self._seconds and not done:
      train, speed = means([self._epoch]), 1 / np.median(self._seconds)
      self.logs.add(
        'metrics',
        {
          'epoch': epoch,
          'updates': self.updates,
          'examples': int(self._epoch['count']),
          'examples_seen': epoch * self.examples,
          'examples_per_second': self.config.batch_size * speed,
          **{f'train_{name}': x for name, x in train.items()},
          **{f'test_{name}': x for name, x in test.items()},
        },
      )
      say(f'epoch {epoch}: train {show(train)}; test {show(test)}')
      self._sums, self._seconds = {}, []
    arrays |= self._sums | {'updates': np.array(self.updates, np.int32)}
    saved = (self.path / 'checkpoints' / str(self.updates)).exists()
    if not (saved or jax.process_index()):
      checkpoints.save(self.path, jax.tree.map(np.asarray, arrays))

  def _require(self, finite: Any, what: str) -> None:
    if not finite:
      raise FloatingPointError(
        f'Not saved: at update {self.updates}, {what} is'
        ' not finite. Try a lower learning_rate.'
      )


def show(scores: dict[str, Any]) -> str:
  return ', '.join(
    f'{name}: {x:.2%}' if name == 'accuracy' else f'{name}: {np.round(x, 4)}'
    for name, x in scores.items()
  )


def _finite(arrays: dict) -> set[str]:
  return {name for name, x in arrays.items() if np.isfinite(x).all()}
