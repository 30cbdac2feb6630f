"""Saves and loads the state. Orbax sees to atomic writes and retention."""

from collections.abc import Iterator
import contextlib
import errno
import pathlib
import shutil
import tempfile
from typing import Any
import warnings
import zlib

import jax
import numpy as np

from gradaccum.accumulation import State
from gradaccum.accumulation import Tree
from gradaccum.errors import DivergedError
from gradaccum.errors import InputError
from gradaccum.run import _keys

Arrays = dict[str, np.ndarray]
_METADATA_BYTES = 2**17  # Generous, for Orbax's own files.


def latest(folder: pathlib.Path) -> int | None:
  """Returns the update of the newest finished checkpoint, if there is one."""
  return max(
      (int(path.name) for path in folder.glob('*') if path.name.isdecimal()),
      default=None)


def save(folder: pathlib.Path, state: State, epoch: dict[str, float]) -> None:
  """Saves the state, and the sums of the epoch so far. Keeps the last two."""
  state = jax.device_get(_keys.unwrap(state))
  arrays = dict(zip(_names(state), jax.tree.leaves(state), strict=True))
  if not all(np.isfinite(x).all() for x in arrays.values()):
    raise DivergedError('the weights or state are', int(state.updates))
  arrays |= {f'epoch.{name}': np.array(x, float) for name, x in epoch.items()}
  arrays['checksum'] = np.array(_checksum(arrays), np.uint32)
  ocp = _orbax()
  options = ocp.CheckpointManagerOptions(
      max_to_keep=2, cleanup_tmp_directories=True, create=False,
      enable_async_checkpointing=False, multiprocessing_options=_alone())
  folder.mkdir(exist_ok=True)
  # Orbax would find out too, but in pages of logs from several threads.
  needed = sum(x.nbytes for x in arrays.values()) + _METADATA_BYTES
  disk = shutil.disk_usage(folder)
  if disk.total and disk.free < needed:  # Some mounts report no sizes.
    raise OSError(errno.ENOSPC, 'No space left on device')
  with (
      _plain_path({'checkpoints': folder}) as path,
      ocp.CheckpointManager(path / 'checkpoints', options=options) as manager,
  ):
    manager.save(
        int(state.updates), args=ocp.args.PyTreeSave(arrays), force=True)


def load(folder: pathlib.Path) -> Arrays:
  """Returns the newest checkpoint's arrays, by name."""
  path = folder / str(latest(folder))
  # The first release, given brackets in a path, left the index one level down.
  files = [*path.glob('default/ocdbt.process_0/*'), *path.glob('default/*')]
  ocp = _orbax()

  class OneByOne(ocp.type_handlers.NumpyHandler):  # type: ignore[name-defined]
    """Otherwise the other reads outlive a failed one, and print tracebacks."""

    async def deserialize(self, infos: Any, args: Any) -> list[np.ndarray]:
      read = super().deserialize
      return [
          (await read([info], [arg]))[0]
          for info, arg in zip(infos, args, strict=True)]

  handler = ocp.PyTreeCheckpointHandler(
      multiprocessing_options=_alone(),
      type_handler_registry=ocp.type_handlers.create_type_handler_registry(
          (np.ndarray, OneByOne()),
          (jax.Array, ocp.type_handlers.ArrayHandler())))  # Or it warns.
  with (
      _plain_path({file.name: file for file in files}) as plain,
      ocp.Checkpointer(handler, multiprocessing_options=_alone()) as reader,
  ):
    try:
      arrays = reader.restore(plain)
      if arrays.pop('checksum') != _checksum(arrays):
        raise ValueError('wrong checksum')
    except (MemoryError, PermissionError):  # No fault of the checkpoint's.
      raise
    except Exception as error:  # Orbax raises many kinds, `Exception` included.
      raise InputError(
          f'The checkpoint {path} is damaged. Move that folder away to fall '
          'back on the one before it, or start anew without resume.') from error
  return arrays


def fill(state: State, arrays: Arrays) -> State:
  """Returns a state shaped like `state`, with the checkpoint's values."""
  raw = jax.eval_shape(_keys.unwrap, state)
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
  return _keys.wrap(filled, state)


def epoch_sums(arrays: Arrays) -> dict[str, float]:
  return {
      name.removeprefix('epoch.'): x.tolist()
      for name, x in arrays.items() if name.startswith('epoch.')}


@contextlib.contextmanager
def _plain_path(links: dict[str, pathlib.Path]) -> Iterator[pathlib.Path]:
  """Yields a folder of links. Orbax reads a path as a pattern, or as a URL."""
  with tempfile.TemporaryDirectory() as folder:
    for name, target in links.items():
      pathlib.Path(folder, name).symlink_to(target.absolute())
    yield pathlib.Path(folder)


def _names(state: State) -> list[str]:
  """Names the leaves. Optax's are numbered, as its own names may change."""
  plain: Tree = state._replace(opt_state=jax.tree.leaves(state.opt_state))
  return [
      jax.tree_util.keystr(path, simple=True, separator='.')
      for path, _ in jax.tree.leaves_with_path(plain)]


def _checksum(arrays: Arrays) -> int:
  checksum = 0
  for name in sorted(arrays):
    checksum = zlib.crc32(np.asarray(arrays[name]).tobytes(), checksum)
  return checksum


def _alone() -> Any:
  """The first host does all saving, so hosts need share no disk."""
  return _orbax().options.MultiprocessingOptions(active_processes={0})


def _orbax() -> Any:
  """Imports Orbax when it is first needed: it is slow to load."""
  with warnings.catch_warnings():
    warnings.simplefilter('ignore', DeprecationWarning)  # Its own use of JAX.
    import orbax.checkpoint
  return orbax.checkpoint
