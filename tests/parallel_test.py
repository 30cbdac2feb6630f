"""Several devices. Their number is fixed at start-up, hence the subprocess."""

import json
import re

from flax import nnx
import jax
import optax
import pytest

from gradaccum import parallel
from gradaccum.errors import InputError
from gradaccum.mnist import data
from gradaccum.mnist import models
from gradaccum.run import sizes
from gradaccum.run import validation
import helpers
import train

SGD = optax.sgd(0.05)


def program(name, model, optimizer, batch):
  """Returns the compiled text of the call that takes a gradient."""
  update, _ = helpers.strategy(name, train.loss_fn, SGD, 4)
  graphdef, state = nnx.split((model, optimizer))
  k, rows = (1, 8) if name in ('loop', 'multisteps') else (4, 32)

  def run(state, batch):
    pair = nnx.merge(graphdef, state, copy=True)
    update(*pair, batch, k, sizes.unobserved)
    return nnx.state(pair)

  batch = jax.tree.map(lambda x: x[:rows], batch)
  return jax.jit(run).lower(state, batch).compile().as_text()


def measure():
  """Runs in the subprocess. A narrow MLP keeps the compiling short."""
  split = data.load('sample')[0]
  batch = next(
      data.batches(data.Split(split.images[:19], split.labels[:19]), 32))
  result = {'gaps': {}, 'programs': {}}
  for norm in 'none', 'batch':
    model = models.MLP(nnx.Rngs(0), norm, dropout_rate=0.5, width=16)
    # Under this loss, nothing deals rows out: all runs on the first device.
    one = helpers.Steps('loop', train.loss_fn.__wrapped__, SGD, 4, model)
    one(batch)
    assert len(one.model.dense2.bias.sharding.device_set) == 1

    for name in helpers.ALL if norm == 'none' else ['scan']:
      many = helpers.Steps(name, train.loss_fn, SGD, 4, model)
      pair = many.model, many.optimizer
      nnx.update(pair, parallel.replicate(nnx.state(pair)))
      text = program(name, *pair, batch)
      many(batch)
      result['gaps'][f'{name} {norm}'] = helpers.gap(one.state, many.state)
      result['programs'][f'{name} {norm}'] = {
          'reductions': helpers.reductions(text),
          'rows': sorted({int(n) for n in re.findall(
              r'f32\[(\d+),16\]\S* (?:dot|fusion)\(', text)} - {16, 784})}
  try:
    validation.check_sizes(12, 4)
  except InputError as error:
    result['refusal'] = str(error)
  print(json.dumps(result))


@pytest.fixture(scope='module', params=[2, 4])
def seen(request):
  result = helpers.python(
      '-W', 'error', __file__, JAX_NUM_CPU_DEVICES=str(request.param),
      JAX_PLATFORMS='cpu', PYTHONPATH=str(helpers.ROOT))
  return {'devices': request.param, **json.loads(result.stdout)}


def test_updates_equal_one_devices(seen):
  assert len(seen['gaps']) == 5
  assert all(gap < 1e-6 for gap in seen['gaps'].values()), seen['gaps']


def test_each_device_takes_a_share_of_every_micro_batch(seen):
  for name in helpers.SPLITTING:
    rows = seen['programs'][f'{name} none']['rows']
    assert 8 // seen['devices'] in rows and 8 not in rows


def test_scan_reduces_once_outside_the_loop(seen):
  assert seen['programs']['scan none']['reductions'] == [0, 1]


def test_control_finds_the_reduction_inside_the_loop(seen):
  assert seen['programs']['scan batch']['reductions'] == [1, 0]


def test_other_strategies_reduce_once_per_call(seen):
  for name in 'none', 'loop', 'multisteps':
    assert seen['programs'][f'{name} none']['reductions'] == [0, 1]


def test_sizes_that_do_not_divide_are_refused(seen):
  assert f'among {seen["devices"]} devices' in seen['refusal']
  assert 'accum_steps=3' in seen['refusal']
  assert 'batch_size=16' in seen['refusal']


if __name__ == '__main__':
  measure()
