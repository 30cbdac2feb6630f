"""Saves and loads a model and its optimizer as named arrays, through Orbax."""

import contextlib
from pathlib import Path
import shutil
import tempfile
from typing import Any
import warnings
import zlib

from flax import nnx
import jax
import numpy as np
import tensorstore as ts

from support import InputError, named, write


def parts(model: nnx.Module, optimizer: Any = None) -> dict[str, Any]:
  """Returns what is saved, which leaves out what MultiSteps adds."""
  weights, state = nnx.state(model, nnx.Param, ...)
  own = getattr(optimizer, 'opt_state', None)
  variables = jax.tree.leaves(
    getattr(own, 'inner_opt_state', own),
    is_leaf=lambda x: isinstance(x, nnx.Variable),
  )
  return {'params': weights, 'model_state': state, 'opt_state': variables}


def take(*state: Any) -> dict[str, Any]:
  return {
    name: np.array(jax.random.key_data(x) if _is_key(x) else x)
    for name, x in named(parts(*state)).items()
  }


def put_back(arrays: dict, model: nnx.Module, optimizer: Any = None) -> None:
  """Undoes `take`. It refuses the arrays of another model or optimizer."""
  own, old = take(model, optimizer), parts(model, optimizer)
  for name in [*own, *(x for x in arrays if x.startswith(('params', 'model')))]:
    if np.shape(own.get(name, [])) != np.shape(arrays.get(name, [])):
      raise InputError(f'The checkpoint is of another model: {name} differs.')
  new = jax.tree.unflatten(
    jax.tree.structure(old),
    [
      jax.random.wrap_key_data(arrays[name], impl=jax.random.key_impl(x))
      if _is_key(x)
      else jax.device_put(arrays[name])
      for name, x in named(old).items()
    ],
  )
  nnx.update(model, new['params'], new['model_state'])
  for variable, value in zip(old['opt_state'], new['opt_state'], strict=True):
    variable.update_from_state(value)


def finished(workdir: Path) -> list[Path]:
  paths = [x for x in workdir.glob('checkpoints/*') if x.name.isdecimal()]
  return sorted(paths, key=lambda path: int(path.name))


def save(workdir: Path, arrays: dict) -> None:
  """Writes a checkpoint, whole or not at all, and keeps the one before."""
  with warnings.catch_warnings(action='ignore'):  # Of its own use of JAX.
    import orbax.checkpoint as ocp
  arrays = arrays | {'checksum': np.array(_checksum(arrays), np.uint32)}
  unfinished = workdir / 'checkpoints' / 'new.orbax-checkpoint-tmp'
  shutil.rmtree(unfinished, ignore_errors=True)
  # Orbax works elsewhere, as it would read brackets in a path as a pattern.
  with tempfile.TemporaryDirectory() as scratch:
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    with ocp.CheckpointManager(
      scratch,
      options=ocp.CheckpointManagerOptions(
        create=False,
        enable_async_checkpointing=False,
        multiprocessing_options=alone,
      ),
    ) as manager:
      manager.save(0, args=ocp.args.PyTreeSave(arrays), force=True)
    _copy(Path(scratch, '0'), unfinished)
  unfinished.rename(unfinished.with_name(str(arrays['updates'])))
  for path in finished(workdir)[:-2]:
    shutil.rmtree(path)


def load(path: Path) -> dict[str, np.ndarray]:
  """Reads Orbax's store directly, as Orbax spills tracebacks on damage."""
  with tempfile.TemporaryDirectory() as scratch:
    _copy(path / 'default' / 'ocdbt.process_0', Path(scratch))
    with contextlib.suppress(ValueError, KeyError):
      zarr, base = {'driver': 'zarr'}, {'driver': 'file', 'path': scratch}
      store = ts.KvStore.open({'driver': 'ocdbt', 'base': base}).result()
      keys = [key.decode().rpartition('/') for key in store.list().result()]
      arrays = {
        x: np.array(ts.open(zarr, kvstore=store / f'{x}/').result())
        for x, _, file in keys
        if file == '.zarray'
      }
      if arrays.pop('checksum') == _checksum(arrays):
        return arrays
  raise InputError(
    f'The checkpoint {path} is damaged. Move it away to fall '
    'back on the one before, or start anew.'
  )


def _is_key(x: Any) -> bool:
  return jax.dtypes.issubdtype(jax.numpy.result_type(x), jax.dtypes.prng_key)


def _checksum(arrays: dict) -> int:
  return zlib.crc32(b''.join(arrays[name].tobytes() for name in sorted(arrays)))


def _copy(source: Path, target: Path) -> None:
  """Unlike `copytree`, it sets no permissions, which some mounts refuse."""
  for file in filter(Path.is_file, source.rglob('*')):
    write(target / file.relative_to(source), file.read_bytes())
