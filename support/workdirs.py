"""The workdir's files: the lock, the logs, earlier runs, and what resumes."""

from collections.abc import Callable, Iterator
import contextlib
import errno
import json
from pathlib import Path
from typing import Any
import zlib

import filelock
from flax import nnx

from support import checkpoints, InputError, named, say, settings, write

try:  # Its usual writer has a thread, whose death on a full disk hangs the run.
  from tensorboardX import event_file_writer as events
except ImportError:
  events = None

_EVENTS = 'events.out.tfevents.*.gradaccum'
_LOGS = {'metrics': 'updates', 'trace': 'update'}  # And their counters.
# Checkpoints move first, so that a run half moved can't be resumed.
_RUN_FILES = (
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
  _EVENTS,
)


@contextlib.contextmanager
def lock(workdir: Any) -> Iterator[Path]:
  """Creates the workdir and holds it. Names it if the disk then fails."""
  if not str(workdir) or '://' in str(workdir):
    raise InputError(f'The workdir {workdir!r} must be a local folder.')
  path = Path(workdir).expanduser()
  held = filelock.FileLock(path / '.gradaccum.lock', 0, fallback_to_soft=False)
  try:
    try:
      held.acquire()
    except OSError as error:
      if error.errno not in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS):
        raise
      say(f"{path} can't be locked, so nothing keeps a second run out of it.")
    yield path
  except filelock.Timeout as error:
    raise InputError(f'Another run is using the workdir {path}.') from error
  except OSError as error:
    raise InputError(
      f'Cannot write to {path}: {error}\nOnce that is mended, '
      'resume=True goes on from the last checkpoint.'
    ) from error
  finally:
    held.release()


def move_aside(path: Path, patterns: tuple) -> None:
  """Moves the matching files to the first free one of run_1, run_2, ..."""
  if files := [file for pattern in patterns for file in path.glob(pattern)]:
    folders = (path / f'run_{i}' for i in range(1, 10**9))
    (folder := next(x for x in folders if not x.exists())).mkdir()
    for file in files:
      file.rename(folder / file.name)
    say(f'Moved the earlier run to {folder}')


def prepare(
  path: Path, config: Any, splits: tuple, shapes: dict, state: tuple
) -> dict:
  """Restores the run that is there and returns its arrays, or moves it away."""
  data = (x.tobytes() for split in splits for x in vars(split).values())
  checksum, arrays = zlib.crc32(b''.join(data)), {}
  if config.resume and checkpoints.finished(path):
    # These keys leave the weights as they are. Data is compared by content.
    free = {
      'accumulation',
      'memory_limit_mb',
      'max_updates',
      'trace_every',
      'resume',
      'dataset',
      config.schedule == 'constant' and 'num_epochs',
      not nnx.state(state[0], nnx.BatchStat) and 'accum_steps',
    }
    stored, _, stored_checksum, arrays = read(path)
    old, new = json.loads(
      json.dumps([stored.to_dict(), config.to_dict()], default=str)
    )
    changes = [
      f'{key} (was {old.get(key)}, now {x})'
      for key, x in new.items()
      if key not in free and old.get(key) != x
    ]
    if changes or checksum != stored_checksum:
      raise InputError(
        f'Cannot resume {path}: the result would change with '
        f'{", ".join(changes) or "this dataset"}.'
      )
    checkpoints.put_back(arrays, *state)
    arrays.setdefault('epoch.metrics.count', arrays.get('epoch.examples', 0.0))
  else:
    move_aside(path, _RUN_FILES)
    write(
      path / 'run.json',
      {'format_version': 1, 'data_checksum': checksum, **shapes},
    )
  write(path / 'config.json', config.to_dict())
  return arrays


def read(workdir: Any) -> tuple:
  """Returns a run's config, its data's shapes and checksum, and its arrays."""
  path = Path(workdir).expanduser()
  try:
    newest = checkpoints.finished(path)[-1]
    run, config = (
      json.loads((path / name).read_bytes())
      for name in ('run.json', 'config.json')
    )
    if (version := run.pop('format_version')) > 1:
      raise ValueError(f'format version {version} needs a newer gradaccum')
    checksum, _ = run.pop('data_checksum'), run.pop('own_model', None)
  except (OSError, ValueError, LookupError, TypeError) as error:
    raise InputError(
      f'{path} has no checkpoint, or its run.json or config.json'
      f' is unreadable: {error}'
    ) from error
  return settings.with_defaults(config), run, checksum, checkpoints.load(newest)


def read_log(path: Path, name: str) -> Iterator[tuple[bytes, dict[str, Any]]]:
  """Yields a log's lines, each with its fields, or none if it is a user's."""
  for file in path.glob(f'{name}.jsonl'):
    for text in file.read_bytes().splitlines(keepends=True):
      fields = {}
      with contextlib.suppress(ValueError, TypeError):
        fields = dict(json.loads(text))
      yield text, fields if {_LOGS[name], 'examples_seen'} <= {*fields} else {}


class Logs:
  """metrics.jsonl and trace.jsonl, and the same figures for TensorBoard."""

  def __init__(self, path: Path, updates: int, at_exit: Callable) -> None:
    self._path, prefix = path, f'{path.absolute()}/events'
    for file in path.glob(_EVENTS):  # They start over, so that none is doubled.
      file.unlink()
    self._events = events and events.EventsWriter(prefix, '.gradaccum')
    if self._events:
      at_exit(self._events.close)
    for name, counter in _LOGS.items():
      kept = []  # Lines that are torn, or that the run will repeat, go aside.
      for text, fields in read_log(path, name):
        torn = not fields and text[:1] == b'{' and text[-1:] != b'\n'
        text = text.removesuffix(b'\n') + b'\n'
        if torn or fields.get(counter, 0) > updates:
          with (path / 'rewound.txt').open('ab') as aside:
            aside.write(text)
        else:
          kept.append(text)
          self._mirror(name, fields)
      write(path / f'{name}.jsonl', b''.join(kept))

  def add(self, name: str, fields: dict[str, Any]) -> None:
    text = json.dumps(fields, default=lambda array: array.tolist())
    fields = json.loads(text, parse_constant=lambda _: None)  # NaN is no JSON.
    with (self._path / f'{name}.jsonl').open('ab') as file:
      file.write(f'{json.dumps(fields)}\n'.encode())
    self._mirror(name, fields)

  def _mirror(self, name: str, fields: dict[str, Any]) -> None:
    if self._events and fields:
      values = [
        {'tag': 'trace/' * (name == 'trace') + tag, 'simple_value': x}
        for tag, x in named(fields).items()
        if not isinstance(x, str)
      ]
      self._events.write_event(
        events.event_pb2.Event(
          step=int(fields['examples_seen']), summary={'value': values}
        )
      )
      if name == 'metrics':
        self._events.flush()
