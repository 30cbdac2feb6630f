"""Saves and loads the state. Orbax sees to atomic writes and retention."""

import pathlib
import sys
import time
from typing import Any
import warnings
import zlib

import jax
import numpy as np

from gradaccum.accumulation import State
from gradaccum.accumulation import Tree
from gradaccum.errors import DivergedError
from gradaccum.errors import InputError

Arrays = dict[str, np.ndarray]


def latest(folder: pathlib.Path) -> int | None:
  """Returns the update of the newest finished checkpoint, if there is one."""
  return max(
      (int(path.name) for path in folder.glob('*') if path.name.isdecimal()),
      default=None)


def save(folder: pathlib.Path, state: State, epoch: dict[str, float]) -> None:
  """Saves the state, and the sums of the epoch so far. Keeps the last two."""
  state = jax.device_get(state)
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
  with ocp.CheckpointManager(folder.absolute(), options=options) as manager:
    manager.save(
        int(state.updates), args=ocp.args.PyTreeSave(arrays), force=True)


def load(folder: pathlib.Path) -> Arrays:
  """Returns the newest checkpoint's arrays, by name."""
  path = folder / str(latest(folder))
  ocp = _orbax()
  # After one read fails, the others finish with tracebacks that help nobody.
  hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
  try:
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=_alone())
    with ocp.Checkpointer(handler, multiprocessing_options=_alone()) as reader:
      arrays = reader.restore(path.absolute() / 'default')
    if arrays.pop('checksum') != _checksum(arrays):
      raise ValueError('wrong checksum')
  except Exception as error:  # Orbax raises many kinds, `Exception` included.
    time.sleep(0.5)
    raise InputError(
        f'The checkpoint {path} is damaged. Move that folder away to fall back '
        'on the one before it, or start anew without resume.') from error
  finally:
    sys.unraisablehook = hook
  return arrays


def fill(state: State, arrays: Arrays) -> State:
  """Returns a state shaped like `state`, with the checkpoint's values."""
  return jax.tree.unflatten(
      jax.tree.structure(state), [arrays[name] for name in _names(state)])


def epoch_sums(arrays: Arrays) -> dict[str, float]:
  return {
      name.removeprefix('epoch.'): float(x)
      for name, x in arrays.items() if name.startswith('epoch.')}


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
