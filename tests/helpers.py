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
from support import arrays, checkpoints, sizes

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
  return (ROOT / name).read_text()


def code_blocks(name, language):
  return re.findall(f'```{language}\n(.*?)```', page(name), re.S)


def sides_of(diff):
  """Returns the code before and after a diff."""
  sides = []
  for other_side in '+-':
    kept = [line[1:] for line in diff.splitlines() if line[:1] != other_side]
    sides.append('\n'.join(kept) + '\n')
  return sides


def dead_links(path):
  """Returns the links of a page or a notebook that lead to no file."""
  targets = re.findall(r'\]\((?!http)([^)#]+)', path.read_text())
  return [target for target in targets if not (path.parent / target).exists()]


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


class Normalising(nnx.Module):
  """Writes its kernel in the forward pass, as `nnx.WeightNorm` does."""

  def __init__(self, inputs, outputs):
    large = nnx.initializers.normal(3.0)
    self.linear = nnx.Linear(
      inputs, outputs, kernel_init=large, rngs=nnx.Rngs(0)
    )

  def __call__(self, x):
    kernel = self.linear.kernel[...]
    self.linear.kernel[...] = kernel / jnp.linalg.norm(
      kernel, axis=0, keepdims=True
    )
    return self.linear(x)


class MaskedBatchNorm(nnx.Module):
  """Stock layers, which give 0 / 0 if the mask is all false."""

  def __init__(self):
    self.linear = nnx.Linear(5, 3, rngs=nnx.Rngs(0))
    self.norm = nnx.BatchNorm(3, momentum=0.9, rngs=nnx.Rngs(0))

  def __call__(self, x, mask):
    return self.norm(self.linear(x), mask=mask[:, None])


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
def _switch(loss_fn):
  return fork(loss_fn=loss_fn).switch


@functools.cache  # The same optimizer again compiles nothing.
def strategy(name, loss_fn, tx, k):
  """Returns train.py's update and optimizer."""
  chosen = _switch(loss_fn)(name, tx, k)
  return chosen.update, chosen.tx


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
    return arrays.extract(self.model, self.optimizer)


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


def estimator(switch, model, tx, batch_size, split=None):
  split = split or input_pipeline.load('sample')[0]
  example = input_pipeline.one_example(split)
  return sizes.Estimator(switch, model, tx, example, batch_size)


def newest(workdir):
  """Returns the update of the newest checkpoint, or 0."""
  return max((int(x.name) for x in checkpoints.finished(workdir)), default=0)


def xla_peak(function, *args):
  """XLA's own figure for one call that may overwrite its first argument."""
  program = jax.jit(function, donate_argnums=0, keep_unused=True)
  return peak_of(program.lower(*args))


def peak_of(lowered):
  analysis = lowered.compile().memory_analysis()
  return (
    analysis.argument_size_in_bytes
    + analysis.temp_size_in_bytes
    + analysis.output_size_in_bytes
    - analysis.alias_size_in_bytes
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
  example = flax / 'examples' / 'gradaccum'
  shell(f'make flax-example PYTHON={sys.executable} DEST={example}', repository)
  return example


def overlay(folder):
  """Makes `folder/env`, which has our packages and takes more of its own."""
  shell(f'{sys.executable} -m venv --without-pip env', folder)
  [packages] = folder.glob('env/lib/*/site-packages')
  (packages / 'outer.pth').write_text(sysconfig.get_path('purelib'))
  return packages
