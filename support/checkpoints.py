"""Saves and loads named arrays, in Orbax's format.

Orbax only ever works in a temporary folder, and we copy its files from there.
Otherwise it would read brackets in the workdir's name as a pattern.
"""

import functools
import logging
from pathlib import Path
import shutil
import sys
import tempfile
import warnings

import numpy as np
import tensorstore

from support import files, InputError, trees
from support.types import NamedArrays

_HOW_MANY_TO_KEEP = 2


def finished(workdir: Path) -> list[Path]:
  """Returns the checkpoints, oldest first. Each is named for its update."""
  paths = workdir.glob('checkpoints/*')
  numbered = [path for path in paths if path.name.isdecimal()]
  return sorted(numbered, key=lambda path: int(path.name))


def save(workdir: Path, step: int, arrays: NamedArrays) -> None:
  """Writes a checkpoint, whole or not at all, and deletes the older ones."""
  checksum = np.array(_checksum(arrays), np.uint32)
  unfinished = workdir / 'checkpoints' / 'new.orbax-checkpoint-tmp'
  shutil.rmtree(unfinished, ignore_errors=True)  # A kill may have left one.

  # After a failure, other writes may still add files during the clean-up.
  with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
    written = _save_with_orbax(Path(scratch), arrays | {'checksum': checksum})
    files.copy_folder(written, unfinished)
  unfinished.rename(workdir / 'checkpoints' / str(step))

  for path in finished(workdir)[:-_HOW_MANY_TO_KEEP]:
    shutil.rmtree(path)


def load(path: Path) -> NamedArrays:
  """Returns a checkpoint's arrays, or says that it is damaged."""
  damaged = InputError(
    f'The checkpoint {path} is damaged. Move it away to fall back on the one '
    'before, or start anew.'
  )
  with tempfile.TemporaryDirectory() as scratch:
    files.copy_folder(path / 'default' / 'ocdbt.process_0', Path(scratch))
    try:
      arrays = _read_store(scratch)
    except ValueError as error:
      raise damaged from error

  stored_checksum = arrays.pop('checksum', None)
  if stored_checksum != _checksum(arrays):
    raise damaged
  return arrays


def _save_with_orbax(scratch: Path, arrays: NamedArrays) -> Path:
  """Returns the folder that Orbax wrote."""
  with warnings.catch_warnings(action='ignore'):  # Of its own use of JAX.
    import orbax.checkpoint as ocp

  options = ocp.CheckpointManagerOptions(
    create=False,
    enable_async_checkpointing=False,
    # The first host saves alone.
    multiprocessing_options=ocp.options.MultiprocessingOptions(
      active_processes={0}
    ),
  )
  _silence_abandoned_writes()
  logging.disable(logging.ERROR)  # Orbax would log a failure many times over.
  try:
    with ocp.CheckpointManager(scratch, options=options) as manager:
      manager.save(0, args=ocp.args.PyTreeSave(arrays), force=True)
  except (OSError, ValueError) as error:  # A full disk may give either.
    reason = str(error).partition(' [')[0]  # Source locations follow.
    raise InputError(
      f'Cannot write a checkpoint in the temporary folder {scratch.parent}: '
      f'{reason}\nMake room there, or set TMPDIR. Then resume=True goes on '
      'from the last checkpoint.'
    ) from error
  finally:
    logging.disable(logging.NOTSET)
  return scratch / '0'


@functools.cache  # Once is enough.
def _silence_abandoned_writes() -> None:
  """Drops the tracebacks that would follow a failed write, one for each array.

  Orbax gives up at the first failure, but its other writes go on in threads.
  They may end at any later time, so these two filters stay.
  """
  usual_hook = sys.unraisablehook

  def skip_closed_loop(report: 'sys.UnraisableHookArgs') -> None:
    if str(report.exc_value) != 'Event loop is closed':
      usual_hook(report)

  def is_not_from_orbax(record: logging.LogRecord) -> bool:
    return 'orbax-checkpoint-tmp' not in record.getMessage()

  sys.unraisablehook = skip_closed_loop
  logging.getLogger('asyncio').addFilter(is_not_from_orbax)


def _read_store(folder: str) -> NamedArrays:
  """Reads the arrays with TensorStore, since Orbax is noisy about damage."""
  spec = {'driver': 'ocdbt', 'base': {'driver': 'file', 'path': folder}}
  store = tensorstore.KvStore.open(spec).result()

  arrays = {}
  for key in store.list().result():
    name, _, file_name = key.decode().rpartition('/')
    if file_name == '.zarray':  # Each array has one such header.
      opening = tensorstore.open({'driver': 'zarr'}, kvstore=store / f'{name}/')
      arrays[name] = np.array(opening.result())
  return arrays


def _checksum(arrays: NamedArrays) -> int:
  return trees.checksum(arrays[name] for name in sorted(arrays))
