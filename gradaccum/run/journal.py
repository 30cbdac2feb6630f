"""Adds up, judges, prints and records what it is told about a run."""

from collections.abc import Mapping
import itertools
import math
import pathlib
from typing import Any

from clu import parameter_overview
from clu import platform
import jax
from ml_collections import ConfigDict
import optax

from gradaccum import parallel
from gradaccum.errors import DivergedError
from gradaccum.measure import record
from gradaccum.measure import replay as _replay
from gradaccum.measure.memory import Tree
from gradaccum.measure.tables import prose
from gradaccum.mnist.data import Plan
from gradaccum.run import logs
from gradaccum.run import scores as _scores
from gradaccum.run import snapshot as _snapshot
from gradaccum.run import workdir as _workdir
from gradaccum.run.logs import say

_MOST_PENDING = 20  # Updates between two waits for the device.


class Journal:
  """The console, the logs and the pictures of one run.

  Attributes:
    updates: how many the run has made, counted on the host.
    sums: those of the epoch so far.
  """

  def __init__(
      self, folder: _workdir.Folder, start: _snapshot.Snapshot, batchnorm: bool
  ) -> None:
    """Prints the plan, and picks up a resumed run's logs."""
    self._folder, self._plan = folder, Plan(folder.config, folder.examples)
    self.updates = int(start.updates)
    self.sums = _scores.EpochSums(folder.epoch_sums)
    self._progress = logs.Progress('update', self._plan.total)
    say(describe(folder.config, folder.examples, optax.tree.size(start.params)))
    if self.updates:
      say(f'Resuming after update {self.updates}.')

    path = folder.path
    self._logs = logs.Logs(path)
    self._logs.rewind(self.updates)
    self._logs.open_events()
    self._noise = record.NoiseScale()
    lines = logs.read_lines(path / 'trace.jsonl')
    for _, rows in itertools.groupby(lines, lambda row: row['update']):
      self._noise.add(list(rows))
    self._collapse = _scores.Collapse(_logged_losses(path), batchnorm)
    self._warned = False

    overview = parameter_overview.get_parameter_overview(
        start.params, include_stats=False)
    logs.write_text(path / 'parameters.txt', overview + '\n')
    platform.work_unit().create_artifact(
        platform.ArtifactType.DIRECTORY, str(path), 'workdir')

  def add(self, scores: Tree, state: Tree) -> None:
    """Takes an update's scores, and whatever holds the arrays after it."""
    self.updates += 1
    if self.sums.add(scores) >= _MOST_PENDING:
      self.catch_up(state)

  def catch_up(self, state: Tree) -> None:
    """Waits for the device, and stops a run that has diverged."""
    if pending := self.sums.catch_up():
      _scores.require_finite(pending, jax.tree.leaves(state), self.updates)
      self._collapse.add(pending)
      loss, count = map(sum, zip(*pending, strict=True))
      self._progress.show(self.updates, f'loss {loss / (count or 1):.4f}')

  def trace(self, rows: list[record.Row], rate: float) -> None:
    """Logs the rows of a traced update."""
    seen = self._plan.examples_before(rows[0]['update'])
    for row in rows:
      seen += row['examples']
      row.update(dict.fromkeys(_replay.FIELDS) | row, examples_seen=seen)
    rows[-1].update(learning_rate=rate, noise_scale=self._noise.add(rows))
    self._logs.append('trace', rows)

  def tested(self, test: Mapping[str, Any]) -> None:
    """Takes the test scores. At an epoch's end, logs the epoch."""
    if not math.isfinite(test['loss']):
      raise DivergedError('the test loss is', self.updates)
    self._test = test
    if self.updates % self._plan.per_epoch == 0 and self.sums.examples:
      self._log_epoch()
      self.sums = _scores.EpochSums({})
      warning = self._collapse.warning(self._plan.config)
      # At the last epoch, `finish` is about to say it.
      if warning and not self._warned and self.updates < self._plan.last:
        self._warned = True
        say(prose(warning))
    self._folder.epoch_sums = self.sums.to_store()

  def finish(self, sizes: Mapping[str, Any], table: str) -> None:
    """Takes the run's memory, draws the plots, and says how the run ended."""
    path, test = self._folder.path, self._test
    self._progress.close()
    logs.write_json(path / 'memory.json', sizes)
    say(f'\n{table}\n')
    if parallel.is_first_host():
      from gradaccum.run import plots  # Matplotlib is slow to import.

      plots.save_run(path)

    if warning := self._collapse.warning(self._plan.config):
      say(prose(warning))
    if self.updates < self._plan.total:
      say(f'Stopped and saved at update {self.updates} of {self._plan.total}. '
          'Continue with --config.resume=True.')
    say(f'Test accuracy: {test["accuracy"]:.2%}'
        if isinstance(test.get('accuracy'), float) else
        f'Test loss: {test["loss"]:.4f}')
    say(f'The files are in {path}')

  def close(self) -> None:
    self._progress.close()
    self._logs.close()

  def _log_epoch(self) -> None:
    plan, epoch = self._plan, self.updates // self._plan.per_epoch
    line = {
        'epoch': epoch, 'updates': self.updates,
        'examples': int(self.sums.examples),
        'examples_seen': epoch * plan.examples,
        **{f'train_{name}': x for name, x in self.sums.means().items()},
        **{f'test_{name}': x for name, x in self._test.items()},
        'examples_per_second': plan.examples / self.sums.seconds}
    text = describe_epoch(line, plan.config.num_epochs)
    say(f'\n{text}' if epoch == 1 else text)
    platform.work_unit().set_notes(text)
    self._logs.append('metrics', [line])


def describe(config: ConfigDict, examples: int, weights: int) -> str:
  """Says how the examples will be cut into updates and micro-batches."""
  size, k, devices = config.batch_size, config.accum_steps, jax.device_count()
  per_epoch = Plan(config, examples).per_epoch
  lines = [
      f'accumulation={config.accumulation}: {size} examples per update, as '
      f'k = {k} micro-batches of {size // k}',
      f'{examples:,} training examples: {per_epoch} updates per epoch, the '
      f'last of {examples % size or size} examples; '
      f'num_epochs={config.num_epochs}',
      f'A model with {weights:,} parameters, on {devices} x '
      f'{jax.devices()[0].device_kind}'
      + f' ({size // k // devices} examples each)' * (devices > 1)]
  if config.norm == 'batch':
    lines.append(prose(
        'BatchNorm takes its statistics from each micro-batch, so the result '
        'depends on k. GroupNorm, LayerNorm and RMSNorm are safe: they look at '
        'one example at a time.'))
  return '\n'.join(lines)


def describe_epoch(line: Mapping[str, float], epochs: int) -> str:
  scores = [
      f'{split} ' + ', '.join(
          f'{name} {value:{".2%" if name == "accuracy" else ".4f"}}'
          for key, value in line.items()
          if (name := key.removeprefix(f'{split}_')) != key
          and isinstance(value, float))
      for split in ('train', 'test')]
  return (f'epoch {line["epoch"]}/{epochs}: {"; ".join(scores)}; '
          f'{line["examples_per_second"]:,.0f} examples/s')


def _logged_losses(path: pathlib.Path) -> list[float]:
  """Returns the first micro-step's loss, and then each epoch's."""
  first = itertools.islice(logs.read_lines(path / 'trace.jsonl'), 1)
  epochs = logs.read_lines(path / 'metrics.jsonl')
  return [*(row['loss'] for row in first if row['loss'] is not None),
          *(line['train_loss'] for line in epochs)]
