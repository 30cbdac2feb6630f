"""What can be known of GPUs and TPUs without one."""

import json

from flax import nnx
import jax
import optax
import pytest

import gradaccum
from gradaccum.measure import memory
from gradaccum.mnist import data
from gradaccum.run import console
from gradaccum.run import diagnostics
from gradaccum.run import sizes
import helpers
import train

SGD = optax.sgd(0.05, 0.9)
PLATFORMS = 'cuda', 'tpu'
GIB = 2**30


@pytest.fixture(scope='module')
def stock():
  """The CNN, with the convolution that accelerators get."""
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(jax, 'default_backend', lambda: 'gpu')
    return helpers.create_model(helpers.make_config('sample'))


def lowered(function, *args):
  traced = jax.jit(function).trace(*args)
  return [
      traced.lower(lowering_platforms=(name,)).as_text() for name in PLATFORMS]


@pytest.mark.parametrize('traced', [False, True])
@pytest.mark.parametrize('name', helpers.ALL)
def test_every_update_lowers(stock, name, traced):
  steps = helpers.Steps(name, train.loss_fn, SGD, 2, stock)
  observe = (
      diagnostics.Recorder(stock, 10).observe if traced else sizes.unobserved)
  graphdef, state = nnx.split((steps.model, steps.optimizer))

  def update(state, batch):
    pair = nnx.merge(graphdef, state, copy=True)
    return steps.update(*pair, batch, 2, observe), nnx.state(pair)

  for text in lowered(update, state, data.blank_batch(8)):
    assert 'stablehlo.convolution' in text


def test_the_function_and_evaluation_lower(stock, monkeypatch):
  monkeypatch.setattr(jax, 'default_backend', lambda: 'gpu')
  for function in train.loss_fn, gradaccum.value_and_grad(train.loss_fn, 2):
    for text in lowered(function, stock, data.blank_batch(8)):
      assert 'convolution' in text


def test_stock_convolutions_train_as_ours_do(stock):
  ours, theirs = (
      helpers.Steps('loop', train.loss_fn, SGD, 2, model)
      for model in (helpers.create_model(helpers.make_config('sample')), stock))
  batch = next(data.batches(data.load('sample')[0], 16))
  ours(batch), theirs(batch)
  assert helpers.gap(ours.state, theirs.state) < 1e-6
  losses = [sum(scores[0] for scores, _ in theirs(batch)) for _ in range(8)]
  assert losses[-1] < 0.8 * losses[0]


def pretend(monkeypatch, **statistics):
  monkeypatch.setattr(memory, 'device_stat', statistics.get)


@pytest.mark.usefixtures('small_model')
def test_a_tpus_temporaries_are_counted(tiny, tmp_path, monkeypatch, capsys):
  pretend(monkeypatch, peak_bytes_in_use=3 * GIB, peak_bytes_reserved=27 * GIB)
  config = helpers.make_config(tiny, max_updates=0, trace_every=0)
  train.train_and_evaluate(config, tmp_path)
  assert 'the device: at most 30,720.00 MiB' in capsys.readouterr().out
  sizes = json.loads((tmp_path / 'memory.json').read_text())
  assert sizes['peak_bytes_reserved'] == 27 * GIB


def test_a_gpu_keeps_no_temporaries_apart(monkeypatch):
  pretend(monkeypatch, peak_bytes_in_use=3 * GIB, peak_bytes_reserved=0)
  [line] = console.describe_device_peaks()
  assert 'the device: 3,072.00 MiB' in line and 'reserved' not in line


def test_the_columns_mean_the_same_on_a_gpu(monkeypatch):
  def rows():
    batch = helpers.gradients([1, 2])
    return gradaccum.watch(helpers.linear_loss, helpers.Weight(), batch, 2).rows

  on_a_cpu, in_use = rows(), iter(range(GIB, 99 * GIB, GIB))
  monkeypatch.setattr(memory, 'device_stat', lambda name: next(in_use))
  assert rows() == on_a_cpu
