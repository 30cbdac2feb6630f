"""Saves a run, and resumes it if that gives the result of an unbroken one."""

import json
from pathlib import Path
import textwrap

from flax import nnx
from ml_collections import ConfigDict
import numpy as np
import optax

from support import (
  arrays,
  checkpoints,
  files,
  hosts,
  InputError,
  scores,
  settings,
  workdirs,
)
from support.types import DataInfo, NamedArrays, Scores

# A checkpoint has the epoch's sums under `epoch.NAME`. Two have other names.
_STORED_NAMES = {'count': 'examples', 'metrics.total': 'correct'}
_TALLY_NAMES = {stored: name for name, stored in _STORED_NAMES.items()}


class Checkpointer:
  """Saves one model and its optimizer in one workdir."""

  def __init__(
    self, path: Path, model: nnx.Module, optimizer: nnx.Optimizer
  ) -> None:
    self._path = path
    self._model = model
    self._optimizer = optimizer
    # Some arrays, such as an attention mask, hold infinities on purpose.
    self._infinite_from_the_start = _not_finite(
      arrays.extract(model, optimizer)
    )

  def start(
    self, config: ConfigDict, k: int, data: DataInfo
  ) -> tuple[int, scores.Tally]:
    """Starts a run or, if asked to, restores the model and the optimizer.

    Returns:
      How many updates have been made, and the sums of the unfinished epoch.
    """
    new_config = json.loads(settings.to_json(config))
    new_config['accum_steps'] = k
    step = 0
    sums = {}

    with hosts.fail_together():
      if config.resume and checkpoints.finished(self._path):
        run = workdirs.read(self._path)
        self._require_same_result(run, new_config, data)
        arrays.restore(run.arrays, self._model, self._optimizer)
        step = int(run.arrays['updates'])
        sums = _read_sums(run.arrays)
      else:
        workdirs.start_anew(self._path, data)
      files.write_json(self._path / 'config.json', new_config)

    # Only the first host has the files, so it hands on what it found.
    own_arrays = arrays.extract(self._model, self._optimizer)
    arrays.restore(hosts.from_first(own_arrays), self._model, self._optimizer)
    step = int(hosts.from_first(step))

    _set_counters(self._optimizer, step, k)
    return step, scores.Tally(sums)

  def save(self, step: int, tally: scores.Tally, test_scores: Scores) -> None:
    """Writes this update's checkpoint, unless it exists or is not finite."""
    test_loss = test_scores['loss']
    if not np.isfinite(test_loss):
      raise FloatingPointError(
        f'Training stopped. After update {step}, the test loss is {test_loss}. '
        'This update was not saved.'
      )
    named_arrays = arrays.extract(self._model, self._optimizer)
    spoilt = _not_finite(named_arrays) - self._infinite_from_the_start
    if spoilt:
      raise FloatingPointError(
        f'Training stopped. After update {step}, {min(spoilt)} is not finite. '
        'This update was not saved.'
      )

    named_arrays['updates'] = np.array(step, np.int32)
    for name, value in tally.sums.items():
      stored_name = _STORED_NAMES.get(name, name)
      named_arrays[f'epoch.{stored_name}'] = value

    is_saved = (self._path / 'checkpoints' / str(step)).exists()
    if hosts.is_first() and not is_saved:
      checkpoints.save(self._path, step, named_arrays)

  def _require_same_result(
    self,
    run: workdirs.StoredRun,
    new_config: dict[str, files.Json],
    data: DataInfo,
  ) -> None:
    """Refuses a change to the data, or to a key that the result depends on."""
    may_change = {
      'accumulation',
      'dataset',  # Its contents are compared instead.
      'max_updates',
      'memory_limit_mb',
      'resume',
      'trace_every',
    }
    if new_config['schedule'] == 'constant':
      may_change.add('num_epochs')
    if not nnx.state(self._model, nnx.BatchStat):  # It has no BatchNorm.
      may_change.add('accum_steps')

    old_config = json.loads(files.to_json(run.config.to_dict()))
    changes = []
    for key in old_config | new_config:
      old_value = old_config.get(key)
      new_value = new_config.get(key)
      if key not in may_change and old_value != new_value:
        changes.append(
          f'{key} (was {_brief(old_value)}, now {_brief(new_value)})'
        )
    if run.data.checksum != data.checksum:
      changes.append('this dataset')
    if not changes:
      return

    message = (
      f'Cannot resume {self._path}: the result would change with '
      f'{", ".join(changes)}.'
    )
    if (
      'num_epochs' not in may_change
      and old_config['num_epochs'] != new_config['num_epochs']
    ):
      message += (
        ' The schedule depends on the number of epochs. A run that was started '
        'with schedule=constant can be given more.'
      )
    raise InputError(message)


def _brief(value: files.Json) -> str:
  """Returns a value as text, without the rest of a long list."""
  return textwrap.shorten(str(value), width=200, placeholder=' ...')


def _read_sums(stored: NamedArrays) -> NamedArrays:
  sums = {}
  for name, value in stored.items():
    if name.startswith('epoch.'):
      name = name.removeprefix('epoch.')
      sums[_TALLY_NAMES.get(name, name)] = value

  if 'count' in sums:  # Before 0.2.0, the accuracy had no count of its own.
    sums.setdefault('metrics.count', sums['count'])
  return sums


def _set_counters(optimizer: nnx.Optimizer, step: int, k: int) -> None:
  """Sets the counters that checkpoints leave out: they follow from `step`."""
  if isinstance(optimizer.tx, optax.MultiSteps):
    optimizer.opt_state.gradient_step[...] = step
    optimizer.step[...] = step * k  # It is called in every micro-step.
  else:
    optimizer.step[...] = step


def _not_finite(named_arrays: NamedArrays) -> set[str]:
  return {
    name for name, array in named_arrays.items() if not np.isfinite(array).all()
  }
