"""The workdir: one run at a time, earlier runs kept, and resuming."""

from collections.abc import Callable, Iterator, Sequence
import contextlib
import dataclasses
import itertools
import json
import os
import pathlib
from typing import Any
import zlib

import filelock
from ml_collections import ConfigDict
import optax

from gradaccum import accumulation
from gradaccum import parallel
from gradaccum.errors import InputError
from gradaccum.mnist import data
from gradaccum.mnist import models
from gradaccum.run import _keys
from gradaccum.run import _stored
from gradaccum.run import checkpoints
from gradaccum.run import logs
from gradaccum.run._blueprint import Blueprint
from gradaccum.run._blueprint import has_batchnorm

FORMAT_VERSION = 1
# Checkpoints move first, so that a run half moved can't be resumed.
_RUN_FILES = (
    'checkpoints', 'config.json', 'run.json', 'metrics.jsonl', 'trace.jsonl',
    'memory.json', 'parameters.txt', 'curves.png', 'trace.png', 'memory.png',
    logs.EVENTS)
# Keys that leave the weights as they are. The data is compared by content.
_FREE_KEYS = {
    'accumulation', 'accum_steps', 'memory_limit_mb', 'max_updates',
    'trace_every', 'resume', 'dataset'}


@dataclasses.dataclass
class Run:
  """A training run in a locked workdir."""

  path: pathlib.Path
  config: ConfigDict
  examples: int  # In an epoch.
  epoch_sums: dict[str, float] = dataclasses.field(default_factory=dict)
  saved: checkpoints.Arrays | None = None

  def restore(self, state: accumulation.State) -> accumulation.State:
    """Returns the saved state, or else this one, on all devices."""
    if self.saved:
      self.epoch_sums = checkpoints.epoch_sums(self.saved)
      state, self.saved = checkpoints.fill(state, self.saved), None
    return _keys.wrap(parallel.replicate(_keys.unwrap(state)), state)

  def save(self, state: accumulation.State) -> None:
    folder, updates = self.path / 'checkpoints', int(state.updates)
    if parallel.is_first_host() and checkpoints.latest(folder) != updates:
      checkpoints.save(folder, state, self.epoch_sums)


@contextlib.contextmanager
def open_run(
    workdir: str | os.PathLike[str], config: ConfigDict,
    train_set: data.Split, test_set: data.Split,
    defaults: ConfigDict | None = None, blueprint: Blueprint | None = None,
) -> Iterator[Run]:
  """Locks the workdir, then resumes the run there or moves it aside.

  A key that the stored config lacks counts as having its value in `defaults`.
  """
  run = Run(pathlib.Path(workdir).expanduser(), config, len(train_set))
  checksum = 0
  for split in train_set, test_set:
    for array in split.images, split.labels:
      checksum = zlib.crc32(array.tobytes(), checksum)
  with contextlib.ExitStack() as stack:
    with parallel.together():
      if parallel.is_first_host():
        stack.enter_context(lock(run.path))
        folder = run.path / 'checkpoints'
        if config.resume and checkpoints.latest(folder) is not None:
          _check_resumable(run.path, config, checksum, defaults, blueprint)
          run.saved = checkpoints.load(folder)
          if blueprint:  # Refuses another model before anything is written.
            checkpoints.fill(blueprint.shapes, run.saved)
        else:
          move_aside(run.path, _RUN_FILES)
          logs.write_json(run.path / 'run.json', {
              'format_version': FORMAT_VERSION, 'data_checksum': checksum,
              **(blueprint.to_json() if blueprint else {})})
        logs.write_json(run.path / 'config.json', config.to_dict())
    yield run


def load_model(
    workdir: str | os.PathLike[str], create_model: Callable | None = None,
    defaults: ConfigDict | None = None,
) -> Any:
  """Returns the model of a workdir's newest checkpoint, in eval mode.

  Args:
    workdir: that of a run.
    create_model: a fork's `train.create_model`.
    defaults: a fork's default config, for keys added since the run.
  """
  path = pathlib.Path(workdir).expanduser()
  if checkpoints.latest(path / 'checkpoints') is None:
    raise InputError(f'{path} holds no checkpoint. Name the workdir of a run.')
  run, config = _read_run(path, defaults)
  if not create_model and run.get('own_model'):
    raise InputError(
        f'{path} holds a model of your own. Load it with train.load_model, or '
        'pass create_model.')
  blueprint = Blueprint(
      create_model or models.create, ConfigDict(config), optax.identity(),
      tuple(run.get('image_shape', (28, 28, 1))), run.get('num_classes', 10))
  state = checkpoints.fill(
      blueprint.shapes, checkpoints.load(path / 'checkpoints'))
  model = accumulation.to_model(Run(path, blueprint.config, 0).restore(state))
  model.eval()
  return model


@contextlib.contextmanager
def lock(path: pathlib.Path) -> Iterator[None]:
  """Creates the workdir and holds it. A process that dies lets go of it."""
  try:
    path.mkdir(parents=True, exist_ok=True)
    held = filelock.FileLock(path / '.gradaccum.lock', timeout=0).acquire()
  except filelock.Timeout as error:
    raise InputError(
        f'Another run is using the workdir {path}. Wait for it, or choose '
        'another.') from error
  except OSError as error:
    raise InputError(
        f'Cannot write to the workdir {path}: {error.strerror}. Choose another.'
    ) from error
  with held:
    yield


def move_aside(path: pathlib.Path, patterns: Sequence[str]) -> None:
  """Moves the matching files to the first free one of run_1, run_2, ..."""
  files = [file for pattern in patterns for file in path.glob(pattern)]
  if files:
    folders = (path / f'run_{i}' for i in itertools.count(1))
    folder = next(folder for folder in folders if not os.path.lexists(folder))
    folder.mkdir()
    for file in files:
      file.rename(folder / file.name)
    logs.say(f'Moved the earlier run to {folder}')


def _read_run(
    path: pathlib.Path, defaults: ConfigDict | None
) -> tuple[dict[str, Any], dict[str, Any]]:
  """Returns run.json, and the run's config."""
  try:
    run = json.loads((path / 'run.json').read_bytes())
    if run['format_version'] <= FORMAT_VERSION:
      config = dict(json.loads((path / 'config.json').read_bytes()))
      run['data_checksum'] = int(run['data_checksum'])
      return run, _stored.with_defaults(config, defaults or {})
  except (OSError, ValueError, KeyError, TypeError) as error:
    raise InputError(
        f'run.json or config.json in {path} is missing or damaged. Restore it, '
        'or start anew without resume.') from error
  raise InputError(
      f'{path} has format version {run["format_version"]}, but this gradaccum '
      f'reads up to {FORMAT_VERSION}. Upgrade gradaccum.')


def _check_resumable(
    path: pathlib.Path, config: ConfigDict, checksum: int,
    defaults: ConfigDict | None, blueprint: Blueprint | None,
) -> None:
  run, old = _read_run(path, defaults)
  old, new = map(_stored.as_json, (old, config.to_dict()))
  free = set(_FREE_KEYS)
  if config.schedule == 'constant':
    free.add('num_epochs')
  # BatchNorm's statistics depend on the split.
  if config.norm == 'batch' or (blueprint and has_batchnorm(blueprint.shapes)):
    free.remove('accum_steps')
  changes = [
      f'{key} (was {old.get(key)}, now {value})'
      for key, value in new.items()
      if key not in free and old.get(key) != value]
  if checksum != run['data_checksum']:
    changes.append(f'dataset (its examples are not those of {old["dataset"]})')
  if changes:
    raise InputError(
        f'Cannot resume {path}: the result would change with '
        f'{", ".join(changes)}.\nPut that back, or start anew without resume.')
