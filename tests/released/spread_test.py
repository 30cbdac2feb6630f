"""`parallel.spread`, in a subprocess that has two devices."""

import json
import re

from flax import nnx
import jax
import jax.numpy as jnp
import optax
import pytest

from gradaccum import accumulation
from gradaccum import parallel
from gradaccum.mnist import data
from gradaccum.mnist import models
import helpers
import train

pytestmark = pytest.mark.slow

SGD = optax.sgd(0.05)


def measure():
  """Runs in the subprocess. A narrow MLP keeps the compiling short."""
  split = data.load('sample')[0]
  batch = next(
      data.batches(data.Split(split.images[:19], split.labels[:19]), 32))
  result = {'gaps': {}, 'programs': {}}
  for norm in 'none', 'batch':
    model = models.MLP(nnx.Rngs(0), norm, dropout_rate=0.5, width=16)
    first = accumulation.init(model, SGD)
    for name in helpers.ALL if norm == 'none' else ['scan']:
      strategy, texts = accumulation.STRATEGIES[name], {}

      def jit(function, texts=texts):
        program = accumulation.donating_jit(function)

        def call(*args):
          texts[function.__name__] = program.lower(*args).compile().as_text()
          return program(*args)
        return call

      one = strategy(train.loss_fn, SGD, 4)(
          jax.tree.map(jnp.copy, first), batch)
      many = parallel.spread(strategy)(train.loss_fn, SGD, 4, jit=jit)(
          parallel.replicate(jax.device_get(first)), batch)
      text = texts.get('update') or texts['micro_step']
      result['gaps'][f'{name} {norm}'] = helpers.gap(one[0], many[0])
      result['programs'][f'{name} {norm}'] = {
          'reductions': helpers.reductions(text),
          'rows': sorted({int(n) for n in re.findall(
              r'f32\[(\d+),16\]\S* (?:dot|fusion)\(', text)} - {16, 784})}
  print(json.dumps(result))


@pytest.fixture(scope='module', params=[2])
def seen(request):
  result = helpers.python(
      '-W', 'error', __file__, JAX_NUM_CPU_DEVICES=str(request.param),
      JAX_PLATFORMS='cpu',
      PYTHONPATH=f'{helpers.ROOT}:{helpers.ROOT / "tests"}')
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


if __name__ == '__main__':
  measure()
