"""Saves and loads the state, in Orbax's format.

Orbax never sees the workdir's path. It would read brackets and stars in it as a
pattern, and TensorStore, which holds its arrays, refuses some folder names.
"""

from collections.abc import Iterator
import errno
import os
import pathlib
import shutil
import tempfile
import warnings
import zlib

import jax
import numpy as np
import tensorstore as ts

from gradaccum.errors import InputError
from gradaccum.run import snapshot

Arrays = dict[str, np.ndarray]
_METADATA_BYTES = 2**17  # Generous, for Orbax's own files.
_UNFINISHED = '.orbax-checkpoint-tmp'


def latest(folder: pathlib.Path) -> int | None:
  """Returns the update of the newest finished checkpoint, if there is one."""
  return max(_finished(folder), default=None)


def save(folder: pathlib.Path, state: snapshot.Snapshot, epoch: dict) -> None:
  """Saves the state, and the sums of the epoch so far. Keeps the last two."""
  state = jax.device_get(snapshot.unwrap_keys(state))
  arrays = dict(zip(_names(state), jax.tree.leaves(state), strict=True))
  arrays |= {f'epoch.{name}': np.array(x, float) for name, x in epoch.items()}
  arrays['checksum'] = np.array(_checksum(arrays), np.uint32)

  folder.mkdir(exist_ok=True)
  for leftover in list(folder.glob(f'*{_UNFINISHED}*')):
    shutil.rmtree(leftover)

  # The rename is atomic, so a checkpoint is either whole or absent.
  update, earlier = int(state.updates), _finished(folder)
  unfinished = folder / f'{update}{_UNFINISHED}'
  unfinished.mkdir()
  with tempfile.TemporaryDirectory() as scratch:
    _copy_to_disk(_write(scratch, update, arrays), unfinished)
  unfinished.rename(folder / str(update))
  for old in earlier[:-1]:
    shutil.rmtree(folder / str(old))


def load(folder: pathlib.Path) -> Arrays:
  """Returns the newest checkpoint's arrays, by name."""
  path = folder / str(latest(folder))
  try:
    arrays = _read(path / 'default')
    if arrays.pop('checksum') != _checksum(arrays):
      raise ValueError('wrong checksum')
  except PermissionError:  # No fault of the checkpoint's.
    raise
  except (OSError, ValueError, KeyError) as error:
    raise InputError(
        f'The checkpoint {path} is damaged. Move that folder away to fall '
        'back on the one before it, or start anew without resume.') from error
  return arrays


def fill(state: snapshot.Snapshot, arrays: Arrays) -> snapshot.Snapshot:
  """Returns a state shaped like `state`, with the checkpoint's values."""
  raw = jax.eval_shape(snapshot.unwrap_keys, state)
  wanted = dict(zip(_names(raw), jax.tree.leaves(raw), strict=True))
  stored = {name for name in arrays if name.startswith(('params.', 'model_'))}
  for name in sorted(stored | set(wanted)):
    was, now = (
        x[name].shape if name in x else 'absent' for x in (arrays, wanted))
    if was != now:
      raise InputError(
          f'The checkpoint is of another model or optimizer: {name} was {was}, '
          f'and is now {now}. Put the code back, or start anew without resume.')
  filled = jax.tree.unflatten(
      jax.tree.structure(raw), [arrays[name] for name in wanted])
  return snapshot.wrap_keys(filled, state)


def epoch_sums(arrays: Arrays) -> dict[str, float]:
  return {
      name.removeprefix('epoch.'): x.tolist()
      for name, x in arrays.items() if name.startswith('epoch.')}


def _finished(folder: pathlib.Path) -> list[int]:
  return sorted(int(p.name) for p in folder.glob('*') if p.name.isdecimal())


def _write(scratch: str, update: int, arrays: Arrays) -> pathlib.Path:
  """Has Orbax write a checkpoint under `scratch`, and returns its folder."""
  # Orbax would report a lack of space in pages of logs, so look first.
  needed = sum(x.nbytes for x in arrays.values()) + _METADATA_BYTES
  disk = shutil.disk_usage(scratch)
  if disk.total and disk.free < needed:  # Some mounts report no sizes.
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), scratch)
  with tempfile.TemporaryFile() as file:
    file.truncate(needed)  # This fails where files may not be so large.

  with warnings.catch_warnings():
    warnings.simplefilter('ignore', DeprecationWarning)  # Its own use of JAX.
    import orbax.checkpoint as ocp  # Only now, because it is slow to load.

  # The first host does all saving, so hosts need share no disk.
  alone = ocp.options.MultiprocessingOptions(active_processes={0})
  options = ocp.CheckpointManagerOptions(
      create=False, enable_async_checkpointing=False,
      multiprocessing_options=alone)
  with ocp.CheckpointManager(scratch, options=options) as manager:
    manager.save(update, args=ocp.args.PyTreeSave(arrays), force=True)
  return pathlib.Path(scratch, str(update))


def _copy_to_disk(source: pathlib.Path, target: pathlib.Path) -> None:
  """Unlike `copytree`, syncs, and sets no permissions, which mounts may bar."""
  for name, body in _files(source):
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    with (target / name).open('wb') as file:
      file.write(body)
      file.flush()
      os.fsync(file.fileno())


def _read(folder: pathlib.Path) -> Arrays:
  """Reads Orbax's OCDBT store of Zarr arrays, from a copy in memory."""
  # Given brackets in a path, Orbax leaves the index one level down.
  if 'manifest.ocdbt' not in os.listdir(folder):
    folder /= 'ocdbt.process_0'
  context = ts.Context()
  memory = ts.KvStore.open('memory://', context=context).result()
  for name, body in _files(folder):
    memory[name] = body

  spec = {'driver': 'ocdbt', 'base': 'memory://'}
  store = ts.KvStore.open(spec, context=context).result()
  arrays = {}
  for key in store.list().result():
    name, _, file = key.decode().rpartition('/')
    if file == '.zarray':
      array = ts.open({'driver': 'zarr'}, kvstore=store / f'{name}/').result()
      arrays[name] = array.read().result()
  return arrays


def _files(folder: pathlib.Path) -> Iterator[tuple[str, bytes]]:
  """Yields each file's relative path and contents. Skips nothing unreadable."""
  for path in folder.iterdir():
    if path.is_dir():
      yield from ((f'{path.name}/{name}', body) for name, body in _files(path))
    else:
      yield path.name, path.read_bytes()


def _names(state: snapshot.Snapshot) -> list[str]:
  """Names the leaves. Optax's are numbered, as its own names may change."""
  plain = state._replace(opt_state=jax.tree.leaves(state.opt_state))
  return [
      jax.tree_util.keystr(path, simple=True, separator='.')
      for path, _ in jax.tree.leaves_with_path(plain)]


def _checksum(arrays: Arrays) -> int:
  checksum = 0
  for name in sorted(arrays):
    checksum = zlib.crc32(np.asarray(arrays[name]).tobytes(), checksum)
  return checksum
