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
from gradaccum.run import scores
from gradaccum.run import snapshot
from gradaccum.run.console import say

FORMAT_VERSION = 1
# Checkpoints move first, so that a run half moved can't be resumed.
_RUN_FILES = (
    'checkpoints', 'config.json', 'run.json', 'metrics.jsonl', 'trace.jsonl',
    'memory.json', 'parameters.txt', 'curves.png', 'trace.png', 'memory.png',
    logs.EVENTS, logs.REWOUND)
# Keys that leave the weights as they are. The data is compared by content.
_FREE_KEYS = {
    'accumulation', 'accum_steps', 'memory_limit_mb', 'max_updates',
    'trace_every', 'resume', 'dataset'}
_NO_LOCKS = errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS
_NO_SPACE = {
    errno.ENOSPC: ('The disk is full.', 'Free some space'),
    errno.EDQUOT: ('The disk is full.', 'Free some space'),
    errno.EFBIG: ('A file is too large for the disk, or for `ulimit -f`.',
                  'Raise that limit or move to another disk')}


@dataclasses.dataclass
class Folder:
  """The locked workdir of a training run."""

  saves: pathlib.Path  # Its folder of checkpoints.
  k: int
  saved: checkpoints.Arrays | None  # If the run resumes.

  def restore(self, model: nnx.Module,
              optimizer: nnx.Optimizer) -> tuple[int, scores.EpochSums]:
    """Fills both from the checkpoint, if any, and puts them on all devices.

    Returns:
      The number of updates so far, and the sums of the epoch so far.
    """
    state, sums = snapshot.take(model, optimizer, 0), {}
    if self.saved:
      state = checkpoints.fill(state, self.saved)
      sums, self.saved = checkpoints.epoch_sums(self.saved), None
    state = snapshot.replicate(state)
    snapshot.put_back(state, model, optimizer, self.k)
    # What no checkpoint holds, such as an accumulator, goes to the devices too.
    nnx.update(optimizer, snapshot.replicate(nnx.state(optimizer)))
    return int(state.updates), scores.EpochSums(sums)

  def save(self, model: nnx.Module, optimizer: nnx.Optimizer, updates: int,
           sums: scores.EpochSums) -> None:
    state = snapshot.take(model, optimizer, updates)
    if parallel.is_first_host() and checkpoints.latest(self.saves) != updates:
      checkpoints.save(self.saves, state, sums.to_store())


@contextlib.contextmanager
def open_folder(
    path: pathlib.Path, config: ConfigDict, splits: Sequence[data.Split],
    defaults: ConfigDict, model: nnx.Module, optimizer: nnx.Optimizer,
) -> Iterator[Folder]:
  """Locks the workdir, then resumes the run there or moves it aside.

  A key that the stored config lacks counts as having its value in `defaults`.
  """
  folder, checksum = Folder(path / 'checkpoints', config.accum_steps, None), 0
  for split in splits:
    for array in split.images, split.labels:
      checksum = zlib.crc32(array.tobytes(), checksum)
  image_shape, num_classes = sizes_of(splits)

  with contextlib.ExitStack() as stack:
    with parallel.together():
      if parallel.is_first_host():
        stack.enter_context(lock(path))
        if config.resume and checkpoints.latest(folder.saves) is not None:
          _check_resumable(path, config, checksum, defaults, model)
          folder.saved = checkpoints.load(folder.saves)
          # This refuses another model before anything is written.
          checkpoints.fill(snapshot.take(model, optimizer, 0), folder.saved)
        else:
          move_aside(path, _RUN_FILES)
          logs.write_json(path / 'run.json', {
              'format_version': FORMAT_VERSION, 'data_checksum': checksum,
              'image_shape': image_shape, 'num_classes': num_classes,
              'own_model': type(model) not in (models.CNN, models.MLP)})
        logs.write_json(path / 'config.json', config.to_dict())
    yield folder


def load_model(workdir: str | os.PathLike[str], create_model: Callable,
               defaults: ConfigDict) -> Any:
  """Returns the model of a workdir's newest checkpoint, in eval mode.

  Args:
    workdir: that of a run.
    create_model: `train.create_model`.
    defaults: the default config, for keys added since the run.
  """
  path = pathlib.Path(workdir).expanduser()
  if checkpoints.latest(path / 'checkpoints') is None:
    raise InputError(f'{path} holds no checkpoint. Name the workdir of a run.')
  run, config = _read_run(path, defaults)

  # The first release stored no sizes, since it took only MNIST's.
  sizes = tuple(run.get('image_shape', (28, 28, 1))), run.get('num_classes', 10)
  model = nnx.eval_shape(lambda: create_model(ConfigDict(config), *sizes))
  saved = checkpoints.fill(
      snapshot.take(model, None, 0), checkpoints.load(path / 'checkpoints'))
  snapshot.put_back(snapshot.replicate(saved), model, None)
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
    say(f"Warning: {path} can't be locked ({error.strerror}), so nothing "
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
    say(f'Moved the earlier run to {folder}')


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
  """Names a lack of space as the cause, whichever library ran into it."""
  try:
    yield
  except Exception as error:  # Orbax has only the system's words, no errno.
    for code, (cause, remedy) in _NO_SPACE.items():
      if os.strerror(code) in str(error):
        folder = workdir / 'checkpoints'
        latest = checkpoints.latest(folder)
        raise InputError(
            f'{cause} {workdir} has no checkpoint. {remedy}, and run again.'
            if latest is None else
            f'{cause} The checkpoint {folder / str(latest)} is safe. {remedy}, '
            'and continue with --config.resume=True.') from error
    raise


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


def _read_run(path: pathlib.Path, defaults: ConfigDict) -> tuple[dict, dict]:
  """Returns run.json, and the run's config."""
  try:
    run = json.loads((path / 'run.json').read_bytes())
    if run['format_version'] <= FORMAT_VERSION:
      config = dict(json.loads((path / 'config.json').read_bytes()))
      run['data_checksum'] = int(run['data_checksum'])
      return run, with_defaults(config, defaults)
  except (OSError, ValueError, KeyError, TypeError) as error:
    raise InputError(
        f'run.json or config.json in {path} is missing or damaged. Restore it, '
        'or start anew without resume.') from error
  raise InputError(
      f'{path} has format version {run["format_version"]}, but this gradaccum '
      f'reads up to {FORMAT_VERSION}. Upgrade gradaccum.')


def _check_resumable(
    path: pathlib.Path, config: ConfigDict, checksum: int,
    defaults: ConfigDict, model: nnx.Module,
) -> None:
  run, old = _read_run(path, defaults)
  old, new = map(as_json, (old, config.to_dict()))
  free = set(_FREE_KEYS)
  if config.schedule == 'constant':
    free.add('num_epochs')
  # BatchNorm's statistics depend on the split.
  if nnx.state(model, nnx.BatchStat):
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
