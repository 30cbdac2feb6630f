"""Several devices. Their number is fixed at start-up, hence the subprocess."""

import json
import re
import sys

from flax import nnx
import optax
import pytest

import helpers
import input_pipeline
import models
from support import InputError, settings
import tracing
import train

SGD = optax.sgd(0.05)


def measure():
  """Runs in the subprocess. A narrow MLP keeps the compiling short."""
  split = input_pipeline.load('sample')[0]
  batch = next(
    input_pipeline.batches(
      input_pipeline.Split(split.images[:19], split.labels[:19]), 32
    )
  )
  result, share = {'gaps': {}}, input_pipeline.over_devices
  for norm in 'none', 'batch':
    model = models.MLP(nnx.Rngs(0), norm, dropout_rate=0.5, width=16)
    input_pipeline.over_devices = lambda batch: batch
    one = helpers.Steps('loop', lambda *x: train.loss_fn(*x), SGD, 4, model)
    one(batch)
    assert len(one.model.dense2.bias.sharding.device_set) == 1

    input_pipeline.over_devices = share
    for name in helpers.ALL if norm == 'none' else ['scan']:
      many = helpers.Steps(name, train.loss_fn, SGD, 4, model)
      many(batch)
      assert len(many.model.dense2.bias.sharding.device_set) == 4
      result['gaps'][f'{name} {norm}'] = helpers.gap(one.state, many.state)
  text = (
    many.update.lower(many.model, many.optimizer, many.cut(batch))
    .compile()
    .as_text()
  )
  result['rows'] = re.findall(r'f32\[(\d+),16\]\S* (?:dot|fusion)\(', text)

  model = helpers.small_model(helpers.make_config())
  unsharded = tracing.without_sharding(train.loss_fn)
  for rows in 1, 4:  # One device's share of a micro-batch, and of all four.
    part = {name: array[:rows] for name, array in batch.items()}
    reading = tracing.passes(unsharded, model, part, held=0).memory
    result[f'activations of {rows}'] = reading['bytes_after_forward']

  train.create_model = helpers.small_model
  train.train_and_evaluate(
    helpers.make_config(max_updates=2, accumulation='loop'), sys.argv[1]
  )
  try:
    settings.check({'batch_size': 12})
  except InputError as error:
    result['refusal'] = str(error)
  print(json.dumps(result))


@pytest.fixture(scope='module')
def seen(tmp_path_factory):
  path = tmp_path_factory.mktemp('run')
  out = helpers.python(
    '-W',
    'error',
    __file__,
    path,
    JAX_NUM_CPU_DEVICES='4',
    PYTHONPATH=str(helpers.ROOT),
  ).stdout
  trace = helpers.lines(path / 'trace.jsonl')
  result = json.loads(out.splitlines()[-1])
  return result | {'out': out, 'trace': trace}


def test_a_run_shows_its_tables(seen):
  assert 'on 4 x cpu' in seen['out']
  assert "XLA's estimate" in seen['out']
  assert seen['trace'][3]['difference'] < 1e-6


def test_updates_equal_one_devices(seen):
  assert len(seen['gaps']) == 5
  assert all(gap < 1e-6 for gap in seen['gaps'].values()), seen['gaps']


def test_each_device_takes_a_share_of_every_micro_batch(seen):
  assert '2' in seen['rows']
  assert '8' not in seen['rows']


def test_the_first_tables_memory_is_one_devices(seen):
  def activations(row):
    return row['bytes_after_forward'] - row['bytes_before']

  row = seen['trace'][3]
  assert activations(row) == seen['activations of 1']
  assert activations(row['whole_batch']) == seen['activations of 4']


def test_sizes_that_do_not_divide_are_refused(seen):
  assert 'accum_steps=4 times the devices' in seen['refusal']


if __name__ == '__main__':
  measure()
