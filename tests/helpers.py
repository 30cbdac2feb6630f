"""What several test files use."""

import contextlib
import copy
import functools
import importlib.util
import json
import os
import pathlib
import re
import shutil
import struct
import subprocess
import sys
import sysconfig

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from configs import default
import input_pipeline
import models
from support import checkpoints

ROOT = pathlib.Path(__file__).parents[1]
SPLITTING = ['loop', 'multisteps', 'scan']
ALL = ['none', *SPLITTING]
HURRY = '--xla_backend_optimization_level=0'  # As XLA_FLAGS.


def make_config(dataset='sample', **overrides):
  config = default.get_config()
  config.update(
    dataset=dataset,
    batch_size=16,
    num_epochs=2,
    learning_rate=0.05,
    trace_every=2,
  )
  with config.ignore_type():
    config.update(overrides)
  return config


def flags(config):
  return [f'--config.{key}={value}' for key, value in config.items()]


def python(*args, cwd=ROOT, check=True, **env):
  result = subprocess.run(
    [sys.executable, *map(str, args)],
    cwd=cwd,
    env=os.environ | env,
    capture_output=True,
    text=True,
    timeout=900,
  )
  assert not (check and result.returncode), result.stdout + result.stderr
  return result


def lines(path):
  """Reads a .jsonl file strictly: a torn line or a NaN is an error."""
  return [
    json.loads(line, parse_constant=pytest.fail)
    for line in path.read_text().splitlines()
  ]


def snapshot(folder):
  return {
    path: path.read_bytes()
    for path in folder.rglob('*')
    if path.is_file() and path.suffix != '.lock'
  }


def gap(a, b):
  """The largest difference between two trees; NaN if either has one."""
  pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
  return np.max(
    [
      np.abs(np.asarray(x, float) - np.asarray(y, float)).max()
      for x, y in pairs
    ]
  )


def page(name):
  if not (ROOT / name).exists():
    pytest.skip(f'{name} was not copied')
  return (ROOT / name).read_text()


def code_blocks(name, language):
  return re.findall(f'```{language}\n(.*?)```', page(name), re.S)


def run_snippets(name, capsys):
  """Runs a page's Python, and checks each `print(...)  # output`."""
  scope = {}
  for block in code_blocks(name, 'python'):
    exec(block, scope)
    printed = capsys.readouterr().out.splitlines()
    if promised := re.findall(r'print\(.*\)  # (.*)', block):
      assert printed == promised
  return scope


class Weight(nnx.Module):
  """Under `linear_loss`, each example's gradient is its `g`."""

  def __init__(self, value=0.0, dtype=jnp.float32):
    self.w = nnx.Param(jnp.array(value, dtype))


def linear_loss(model, batch):
  g = batch['g'].reshape(len(batch['g']), -1)
  losses = (g * model.w[...].reshape(1, -1)).sum(1)
  return (losses * batch['count']).sum(), batch['count'].sum(), ()


def plain_loss(w, g):
  """The same, for a bare weight and an array of gradients."""
  return (w * g).sum(), len(g), ()


def gradients(g, count=None, dtype=np.float32):
  count = np.ones(len(g)) if count is None else count
  return {'g': np.array(g, dtype), 'count': np.array(count, dtype)}


def fork(**replaced):
  """Returns a new copy of train.py, with other functions under some names."""
  spec = importlib.util.spec_from_file_location('train', ROOT / 'train.py')
  module = importlib.util.module_from_spec(spec)
  spec.loader.exec_module(module)
  vars(module).update(replaced)
  return module


@functools.cache
def _strategies(loss_fn):
  return fork(loss_fn=loss_fn).strategies


@functools.cache  # The same optimizer again compiles nothing.
def strategy(name, loss_fn, tx, k):
  """Returns train.py's update and optimizer."""
  return _strategies(loss_fn)(tx, k)[name]


class Steps:
  """A strategy at work on a copy of a model."""

  def __init__(self, name, loss_fn, tx, k, model):
    self.k, self.model = 1 if name == 'none' else k, copy.deepcopy(model)
    self.update, tx = strategy(name, loss_fn, tx, self.k)
    self.optimizer = nnx.Optimizer(self.model, tx, wrt=nnx.Param)

  def cut(self, superbatch):
    """Takes a batch, a batch whose mask is called `count`, or a bare array."""
    if not isinstance(superbatch, dict):
      superbatch = {'x': superbatch, 'mask': np.ones(len(superbatch), bool)}
    superbatch = {'mask': superbatch.get('count')} | superbatch
    return input_pipeline.cut(superbatch, self.k)

  def __call__(self, superbatch):
    """Makes one update, and returns its records."""
    return self.update(self.model, self.optimizer, self.cut(superbatch))

  @property
  def state(self):
    """The arrays that a checkpoint would hold, by name."""
    return checkpoints.take(self.model, self.optimizer)


def moves(name, tx, k, superbatches, model=None):
  """Returns how far each update lowers the weight, and the last state."""
  steps = Steps(name, linear_loss, tx, k, model or Weight())
  values = [float(steps.model.w[...])]
  for superbatch in superbatches:
    steps(superbatch)
    values.append(float(steps.model.w[...]))
  return list(-np.diff(values)), steps.state


def copy_example(folder, sample):
  """Copies the example without the toolkit, and gives it another sample."""
  for name in 'configs', 'support':
    shutil.copytree(ROOT / name, folder / name)
  for path in ROOT.glob('*.py'):
    shutil.copy(path, folder)
  shutil.copy(sample, folder / 'support' / 'sample.npz')
  return folder


def newest(workdir):
  """Returns the update of the newest checkpoint, or 0."""
  return max((int(x.name) for x in checkpoints.finished(workdir)), default=0)


def xla_peak(function, *args):
  """XLA's own figure for one call that may overwrite its first argument."""
  program = jax.jit(function, donate_argnums=0, keep_unused=True)
  sizes = program.lower(*args).compile().memory_analysis()
  return (
    sizes.argument_size_in_bytes
    + sizes.temp_size_in_bytes
    + sizes.output_size_in_bytes
    - sizes.alias_size_in_bytes
  )


@contextlib.contextmanager
def x64():
  jax.config.update('jax_enable_x64', True)
  try:
    yield
  finally:
    jax.config.update('jax_enable_x64', False)


def small_model(config, image_shape=(28, 28, 1), num_classes=10):
  """Stands in for `train.create_model` where any model will do."""
  return models.MLP(
    nnx.Rngs(config.seed),
    config.norm,
    config.dropout_rate,
    width=16,
    image_shape=image_shape,
    num_classes=num_classes,
  )


def idx(array):
  """Returns a uint8 array as the bytes of an IDX file."""
  header = struct.pack(f'>HBB{array.ndim}I', 0, 8, array.ndim, *array.shape)
  return header + array.tobytes()


def events(folder):
  """Returns each tag's (examples seen, value), as TensorBoard reads them."""
  module = pytest.importorskip(
    'tensorboard.backend.event_processing.event_accumulator'
  )
  reader = module.EventAccumulator(str(folder), purge_orphaned_data=False)
  return {
    tag: [(event.step, event.value) for event in reader.Scalars(tag)]
    for tag in reader.Reload().Tags()['scalars']
  }


def repeatable_logs(folder):
  """Returns both logs, less the figures that differ from run to run."""
  return [
    line | {'examples_per_second': None}
    for name in ('metrics.jsonl', 'trace.jsonl')
    for line in lines(folder / name)
  ]


def shell(command, cwd):
  """Runs a command as a user would: outside this make, pytest and path."""
  env = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(('MAKE', 'PYTEST', 'PYTHON', 'ARGS', 'VENV'))
  }
  result = subprocess.run(
    ['bash', '-ec', command],
    cwd=cwd,
    env=env,
    capture_output=True,
    text=True,
    timeout=2400,
  )
  assert not result.returncode, result.stdout[-8000:] + result.stderr[-8000:]
  return result.stdout


def copy_for_flax(repository, flax):
  """Copies the example into a checkout of Flax, as the manual says to."""
  blocks = code_blocks('docs/reference.md', 'sh')
  [commands] = [block for block in blocks if 'FLAX' in block]
  shell(f'FLAX={flax}\n{commands}', repository)
  return flax / 'examples' / 'gradaccum'


def overlay(folder):
  """Makes `folder/env`, which has our packages and takes more of its own."""
  shell(f'{sys.executable} -m venv --without-pip env', folder)
  [packages] = folder.glob('env/lib/*/site-packages')
  (packages / 'outer.pth').write_text(sysconfig.get_path('purelib'))
  return packages
