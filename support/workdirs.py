"""The workdir: its lock, the files that describe a run, and earlier runs."""

from collections.abc import Iterator, Sequence
import contextlib
import errno
import itertools
import json
from pathlib import Path
import tempfile
from typing import NamedTuple

import filelock
from ml_collections import ConfigDict

from support import (
  checkpoints,
  console,
  events,
  files,
  hosts,
  InputError,
  settings,
)
from support.types import DataInfo, Folder, NamedArrays

_FORMAT_VERSION = 1
# What a run of any release may have written. The checkpoints come first, so
# that a run which was only half moved aside can't be resumed.
_RUN_FILES = [
  'checkpoints',
  'config.json',
  'run.json',
  'metrics.jsonl',
  'trace.jsonl',
  'memory.json',
  'parameters.txt',
  'curves.png',
  'trace.png',
  'memory.png',
  'rewound.txt',
  events.FILE_PATTERN,
]
# How a mount says that it has no locks.
_NO_LOCKS = errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS


class StoredRun(NamedTuple):
  config: ConfigDict
  data: DataInfo
  arrays: NamedArrays  # Of its newest checkpoint.


@contextlib.contextmanager
def use(workdir: Folder) -> Iterator[Path]:
  """Creates the workdir, and keeps other runs out of it during the block."""
  try:
    with contextlib.ExitStack() as at_exit:
      if not hosts.is_first():  # Only the first host's files are kept.
        workdir = at_exit.enter_context(tempfile.TemporaryDirectory())
      with hosts.fail_together():
        path = _local_path(workdir)
        lock = _acquire_lock(path)
        at_exit.callback(lock.release)
      yield path
  except OSError as error:
    raise InputError(
      f'Cannot write to {workdir}, or read from it: {error}\n'
      'Once that is mended, resume=True goes on from the last checkpoint.'
    ) from error


def _local_path(workdir: Folder) -> Path:
  if not str(workdir) or '://' in str(workdir):
    raise InputError(f"The workdir '{workdir}' must be a local folder.")
  return files.expand(workdir)


def _acquire_lock(path: Path) -> filelock.BaseFileLock:
  """Locks the folder, which it creates if need be."""
  lock = filelock.FileLock(
    path / '.gradaccum.lock', timeout=0, fallback_to_soft=False
  )
  try:
    lock.acquire()
  except filelock.Timeout as error:
    raise InputError(f'Another run is using the workdir {path}.') from error
  except OSError as error:
    if error.errno not in _NO_LOCKS:
      raise
    console.say(
      f"{path} can't be locked, so nothing keeps a second run out of it."
    )
  return lock


def start_anew(path: Path, data: DataInfo) -> None:
  """Moves any earlier run aside, and writes run.json."""
  move_aside(path, _RUN_FILES)
  description = {
    'format_version': _FORMAT_VERSION,
    'data_checksum': data.checksum,
    'image_shape': data.image_shape,
    'num_classes': data.num_classes,
  }
  files.write_json(path / 'run.json', description)


def move_aside(path: Path, patterns: Sequence[str]) -> None:
  """Moves the matching files to the first free one of run_1, run_2, ..."""
  matches: list[Path] = []
  for pattern in patterns:
    matches.extend(path.glob(pattern))
  if not matches:
    return

  for number in itertools.count(1):
    folder = path / f'run_{number}'
    if not folder.exists():
      break
  folder.mkdir()
  for match in matches:
    match.rename(folder / match.name)
  console.say(f'Moved the earlier run to {folder}')


def read(workdir: Folder) -> StoredRun:
  """Returns the run that a workdir holds. It changes nothing there."""
  path = files.expand(workdir)
  saved = checkpoints.finished(path)
  if not saved:
    raise InputError(f'{path} has no checkpoint.')

  with _reading(path / 'run.json') as description:
    version = description['format_version']
    if version > _FORMAT_VERSION:
      raise ValueError(f'format version {version} needs a newer gradaccum')
    data = DataInfo(
      # The first releases knew only MNIST, and stored no shapes.
      image_shape=tuple(description.get('image_shape', (28, 28, 1))),
      num_classes=description.get('num_classes', 10),
      checksum=description['data_checksum'],
    )
  with _reading(path / 'config.json') as stored_config:
    config = settings.with_defaults(stored_config)
  return StoredRun(config, data, checkpoints.load(saved[-1]))


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[dict[str, files.Json]]:
  """Yields a file's JSON object. Names the file if the block then fails."""
  try:
    contents = json.loads(file.read_bytes())
    if not isinstance(contents, dict):
      raise ValueError('it must hold a JSON object, in {braces}')
    yield contents
  except KeyError as error:
    raise InputError(f'{file} is unreadable: it lacks {error}.') from error
  except (OSError, ValueError, TypeError) as error:
    raise InputError(f'{file} is unreadable: {error}.') from error
