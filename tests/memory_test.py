"""Compiled sizes, and the limit that chooses k from them."""

import json

from flax import nnx
import jax
import numpy as np
import optax
import pytest

from gradaccum import parallel
from gradaccum.accumulation import scan
from gradaccum.errors import InputError
from gradaccum.measure import memory
from gradaccum.mnist import data
from gradaccum.mnist import models
from gradaccum.run import budget
from helpers import make_config
import train

CNN = nnx.eval_shape(lambda: models.CNN(nnx.Rngs(0)))
MLP = nnx.eval_shape(lambda: models.MLP(nnx.Rngs(0)))
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))
SGD = optax.sgd(0.1, 0.9)


def size(model, tx, rows, k, name):
  return memory.estimate(
      model, train.loss_fn, tx, data.blank_batch(rows), k, name)


def test_where_activations_dominate_accumulation_wins():
  whole = size(CNN, SGD, 1024, 1, 'none')
  assert whole.peak > 8 * size(CNN, SGD, 1024, 32, 'scan').peak


@pytest.mark.parametrize('tx', [ADAM, optax.adam(1e-3), SGD])
def test_where_parameters_dominate_it_costs_one_copy(tx):
  one, ours = size(MLP, tx, 32, 1, 'none'), size(MLP, tx, 256, 8, 'scan')
  assert 0 < ours.peak - one.peak <= 1.05 * ours.params + ours.batch


@pytest.mark.parametrize('name', ['loop', 'multisteps'])
def test_what_stays_between_calls_is_counted(name):
  batch = data.blank_batch(4096)
  host = memory.estimate(MLP, train.loss_fn, ADAM, batch, 512, name)
  device = memory.estimate(
      MLP, train.loss_fn, ADAM, jax.eval_shape(lambda x: x, batch), 512, name)
  assert device.peak - host.peak == 512 * host.batch == memory.nbytes(batch)
  assert host.micro_step_peak >= 4 * host.params
  assert host.peak == host.resident + host.temporaries


def test_evaluation_needs_less_than_training():
  needs = memory.peak_of(
      jax.jit(parallel.shared(train.loss_fn)), CNN, data.blank_batch(32))
  assert needs < size(CNN, SGD, 32, 1, 'none').peak


def test_sampling_prefers_the_devices_own_figure(monkeypatch):
  live = jax.numpy.asarray(np.ones(1000, 'f'))
  assert memory.bytes_in_use() >= live.nbytes
  monkeypatch.setattr(memory, 'device_stat', {'bytes_in_use': 123}.get)
  assert memory.bytes_in_use() == 123


def test_limit_picks_the_smallest_k_that_fits(tiny, tmp_path, capsys):
  config = make_config(
      tiny, batch_size=64, accum_steps=7, trace_every=0, max_updates=0)
  tx, _ = train.create_optimizer(config, 1)
  peak = size(CNN, tx, 64, 2, 'scan').peak
  config.memory_limit_mb = peak / 2**20
  train.train_and_evaluate(config, tmp_path)
  assert 'chose accum_steps=2' in capsys.readouterr().out
  assert json.loads((tmp_path / 'config.json').read_text())['accum_steps'] == 2
  assert json.loads((tmp_path / 'memory.json').read_text())['peak'] == peak
  config.memory_limit_mb -= 0.001
  assert budget.choose_k(config, scan, train.loss_fn, tx) == 4


def test_limit_that_nothing_meets_names_the_floor(tiny, tmp_path):
  config = make_config(
      tiny, model='mlp', batch_size=2, memory_limit_mb=30.0)
  with pytest.raises(InputError, match='floor is.*parameters.*optimizer state'):
    train.train_and_evaluate(config, tmp_path / 'run')
  assert not list(tmp_path.iterdir())
