"""Prints and records what it is told about a run."""

from collections.abc import Mapping
import itertools
import pathlib
from typing import Any

from clu import parameter_overview
from clu import platform
import optax

from gradaccum import parallel
from gradaccum.accumulation import Tree
from gradaccum.measure import _report
from gradaccum.measure import memory
from gradaccum.measure import trace
from gradaccum.measure.tables import mib
from gradaccum.measure.tables import prose
from gradaccum.mnist._plan import Plan
from gradaccum.run import budget
from gradaccum.run import logs
from gradaccum.run import tables
from gradaccum.run.logs import say
from gradaccum.run.progress import Progress


class Reporter:
  """The console, the logs and the pictures of one run."""

  def __init__(self, path: pathlib.Path, plan: Plan) -> None:
    self._path, self._plan = path, plan
    self._logs = logs.Logs(path)
    self._progress = Progress('update', plan.total)
    self._noise = trace.NoiseScale()

  def start(self, weights: Tree, updates: int) -> None:
    """Prints the plan, and picks up a resumed run's logs."""
    plan, path = self._plan, self._path
    say(tables.plan(plan.config, plan.examples, optax.tree.size(weights)))
    if updates:
      say(f'Resuming after update {updates}.')
    self._logs.rewind(updates)
    lines = logs.read_lines(path / 'trace.jsonl')
    for _, rows in itertools.groupby(lines, lambda row: row['update']):
      self._noise.add(list(rows))
    logs.write_text(
        path / 'parameters.txt', parameter_overview.get_parameter_overview(
            weights, include_stats=False) + '\n')
    platform.work_unit().create_artifact(
        platform.ArtifactType.DIRECTORY, str(path), 'workdir')

  def open_events(self) -> None:
    self._logs.open_events()

  def progress(self, updates: int, loss: float) -> None:
    self._progress.show(updates, f'loss {loss:.4f}')

  def trace(
      self, rows: list[trace.Row], account: budget.Account, rate: float
  ) -> None:
    seen = self._plan.examples_before(rows[0]['update'])
    for row, sizes in zip(rows, account.micro_steps(), strict=True):
      seen += row['examples']
      row.update(_report.UNMEASURED | row | sizes, examples_seen=seen)
    rows[-1].update(learning_rate=rate, noise_scale=self._noise.add(rows))
    self._logs.append('trace', rows)

  def epoch(
      self, updates: int, count: float, seconds: float,
      train: Mapping[str, Any], test: Mapping[str, Any],
  ) -> None:
    plan, epoch = self._plan, updates // self._plan.per_epoch
    line = {
        'epoch': epoch, 'updates': updates, 'examples': int(count),
        'examples_seen': epoch * plan.examples,
        **{f'train_{name}': x for name, x in train.items()},
        **{f'test_{name}': x for name, x in test.items()},
        'examples_per_second': plan.examples / seconds}
    say(tables.epoch(line, plan.config.num_epochs))
    platform.work_unit().set_notes(tables.epoch(line, plan.config.num_epochs))
    self._logs.append('metrics', [line])

  def memory(self, account: budget.Account) -> None:
    logs.write_json(self._path / 'memory.json', account.to_json())

  def finish(
      self, updates: int, test: Mapping[str, Any], account: budget.Account,
      warning: str | None,
  ) -> None:
    """Draws the plots, and says how the run ended and where its files are."""
    self._progress.close()
    self.memory(account)
    say(f'\n{account.table()}')
    if measured := memory.device_stat('peak_bytes_in_use'):
      say(f"The device's peak_bytes_in_use, replays included: {mib(measured)}.")
    if parallel.is_first_host():
      from gradaccum.run import plots  # Matplotlib is slow to import.

      plots.save_run(self._path)
    say('')
    if warning:
      say(prose(warning))
    if updates < self._plan.total:
      say(f'Stopped and saved at update {updates} of {self._plan.total}. '
          'Continue with --config.resume=True.')
    say(f'Test accuracy: {test["accuracy"]:.2%}'
        if isinstance(test.get('accuracy'), float) else
        f'Test loss: {test["loss"]:.4f}')
    say(f'The files are in {self._path}')

  def close(self) -> None:
    self._progress.close()
    self._logs.close()
