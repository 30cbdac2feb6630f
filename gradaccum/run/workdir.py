"""The workdir: one run at a time, earlier runs kept, and resuming."""

from collections.abc import Callable, Iterator, Sequence
import contextlib
import dataclasses
import errno
import itertools
import json
import os
import pathlib
import tempfile
from typing import Any
import zlib

import filelock
from flax import nnx
from ml_collections import ConfigDict

from gradaccum import parallel
from gradaccum.errors import InputError
from gradaccum.mnist import data
from gradaccum.mnist import models
from gradaccum.run import checkpoints
from gradaccum.run import logs
from gradaccum.run import snapshot as _snapshot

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
_NO_LOCKS = errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS


@dataclasses.dataclass
class Folder:
  """The locked workdir of a training run."""

  path: pathlib.Path
  config: ConfigDict
  examples: int  # In an epoch.
  epoch_sums: dict[str, float] = dataclasses.field(default_factory=dict)
  saved: checkpoints.Arrays | None = None

  def restore(self, state: checkpoints.State) -> checkpoints.State:
    """Returns the saved state, or else this one, on all devices."""
    if self.saved:
      self.epoch_sums = checkpoints.epoch_sums(self.saved)
      state, self.saved = checkpoints.fill(state, self.saved), None
    return _snapshot.replicate(state)

  def save(self, state: checkpoints.State) -> None:
    folder, updates = self.path / 'checkpoints', int(state.updates)
    if parallel.is_first_host() and checkpoints.latest(folder) != updates:
      checkpoints.save(folder, state, self.epoch_sums)


@contextlib.contextmanager
def open_folder(
    path: pathlib.Path, config: ConfigDict, splits: Sequence[data.Split],
    defaults: ConfigDict | None, model: nnx.Module | None = None,
    optimizer: nnx.Optimizer | None = None,
) -> Iterator[Folder]:
  """Locks the workdir, then resumes the run there or moves it aside.

  A key that the stored config lacks counts as having its value in `defaults`.
  """
  folder, checksum = Folder(path, config, len(splits[0])), 0
  for split in splits:
    for array in split.images, split.labels:
      checksum = zlib.crc32(array.tobytes(), checksum)
  facts: dict[str, Any] = {
      'format_version': FORMAT_VERSION, 'data_checksum': checksum}
  if model is not None:  # What loading it will need to know.
    facts['image_shape'], facts['num_classes'] = sizes_of(splits)
    facts['own_model'] = type(model) not in (models.CNN, models.MLP)

  with contextlib.ExitStack() as stack:
    with parallel.together():
      if parallel.is_first_host():
        stack.enter_context(lock(path))
        saves = path / 'checkpoints'
        if config.resume and checkpoints.latest(saves) is not None:
          _check_resumable(path, config, checksum, defaults, model)
          folder.saved = checkpoints.load(saves)
          if model is not None:  # Refuses another before anything is written.
            checkpoints.fill(_snapshot.take(model, optimizer, 0), folder.saved)
        else:
          move_aside(path, _RUN_FILES)
          logs.write_json(path / 'run.json', facts)
        logs.write_json(path / 'config.json', config.to_dict())
    yield folder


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

  sizes = tuple(run.get('image_shape', (28, 28, 1))), run.get('num_classes', 10)
  create = create_model or models.create
  model = nnx.eval_shape(lambda: create(ConfigDict(config), *sizes))
  saved = checkpoints.fill(
      _snapshot.take(model, None, 0), checkpoints.load(path / 'checkpoints'))
  _snapshot.put_back(_snapshot.replicate(saved), model, None)
  model.eval()
  return model


def sizes_of(splits: Sequence[data.Split]) -> tuple[tuple, int]:
  """Returns the shape of an image, and the number of classes."""
  image_shape = splits[0].images.shape[1:]
  classes = 1 + max(int(split.labels.max()) for split in splits)
  if image_shape == (28, 28, 1):  # An excerpt of MNIST may lack the 9.
    classes = max(classes, 10)
  return image_shape, classes


@contextlib.contextmanager
def lock(path: pathlib.Path) -> Iterator[None]:
  """Creates the workdir and holds it. A process that dies lets go of it."""
  held: Any = contextlib.nullcontext()
  try:
    path.mkdir(parents=True, exist_ok=True)
    # A soft lock is a mere file, which a killed run would leave behind.
    held = filelock.FileLock(
        path / '.gradaccum.lock', timeout=0, fallback_to_soft=False).acquire()
  except filelock.Timeout as error:
    raise InputError(
        f'Another run is using the workdir {path}. Wait for it, or choose '
        'another.') from error
  except OSError as error:
    if error.errno not in _NO_LOCKS:
      raise InputError(
          f'Cannot write to the workdir {path}: {error.strerror}. Choose '
          'another.') from error
    logs.say(f"Warning: {path} can't be locked ({error.strerror}), so nothing "
             'keeps a second run out of it.')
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


def check_writable(workdir: str | os.PathLike[str]) -> None:
  remedy = 'Give --workdir a local folder that you can write to.'
  if not os.fspath(workdir) or '://' in os.fspath(workdir):
    raise InputError(f'The workdir {workdir!r} is not a path. {remedy}')
  path = pathlib.Path(os.path.expanduser(workdir)).absolute()
  try:
    existing = next(p for p in (path, *path.parents) if os.path.lexists(p))
    with (full_disk_explained(path),
          tempfile.TemporaryFile(dir=existing) as file):
      file.write(b'A full disk takes an empty file, but not this.')
  except OSError as error:
    raise InputError(
        f'Cannot write to the workdir {workdir}: {error.strerror}. {remedy}'
    ) from error


@contextlib.contextmanager
def full_disk_explained(workdir: pathlib.Path) -> Iterator[None]:
  """Names a full disk as the cause, whichever library ran into it."""
  signs = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
  try:
    yield
  except Exception as error:  # Orbax has only the system's words, no errno.
    if not any(sign in str(error) for sign in signs):
      raise
    folder = workdir / 'checkpoints'
    latest = checkpoints.latest(folder)
    safe = (
        f'{workdir} has no checkpoint. Free some space, and run again.'
        if latest is None else
        f'The checkpoint {folder / str(latest)} is safe. Free some space, and '
        'continue with --config.resume=True.')
    raise InputError(f'The disk is full. {safe}') from error


def with_defaults(config: Any, defaults: Any) -> dict[str, Any]:
  """Fills in missing keys at any depth, and makes tuples of stored tuples."""
  values = {**defaults, **config}
  for key, default in defaults.items():
    if hasattr(default, 'items') and hasattr(values[key], 'items'):
      values[key] = with_defaults(values[key], default)
    elif isinstance(default, tuple) and isinstance(values[key], list):
      values[key] = tuple(values[key])
  return values


def as_json(value: Any) -> Any:
  """Returns what would be read back. A nested `ConfigDict` becomes a dict."""
  return json.loads(json.dumps(value, default=lambda x: x.to_dict()))


def _read_run(
    path: pathlib.Path, defaults: ConfigDict | None
) -> tuple[dict[str, Any], dict[str, Any]]:
  """Returns run.json, and the run's config."""
  try:
    run = json.loads((path / 'run.json').read_bytes())
    if run['format_version'] <= FORMAT_VERSION:
      config = dict(json.loads((path / 'config.json').read_bytes()))
      run['data_checksum'] = int(run['data_checksum'])
      return run, with_defaults(config, defaults or {})
  except (OSError, ValueError, KeyError, TypeError) as error:
    raise InputError(
        f'run.json or config.json in {path} is missing or damaged. Restore it, '
        'or start anew without resume.') from error
  raise InputError(
      f'{path} has format version {run["format_version"]}, but this gradaccum '
      f'reads up to {FORMAT_VERSION}. Upgrade gradaccum.')


def _check_resumable(
    path: pathlib.Path, config: ConfigDict, checksum: int,
    defaults: ConfigDict | None, model: nnx.Module | None,
) -> None:
  run, old = _read_run(path, defaults)
  old, new = map(as_json, (old, config.to_dict()))
  free = set(_FREE_KEYS)
  if config.schedule == 'constant':
    free.add('num_epochs')
  # BatchNorm's statistics depend on the split.
  if config.norm == 'batch' or (model and nnx.state(model, nnx.BatchStat)):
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
