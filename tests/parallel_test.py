"""Several devices. Their number is fixed at start-up, hence the subprocess."""

import json
import re

from flax import nnx
import jax
import jax.numpy as jnp
import optax
import pytest

from gradaccum import accumulation
from gradaccum import parallel
from gradaccum.errors import InputError
from gradaccum.mnist import data
from gradaccum.mnist import models
from gradaccum.run import validation
import helpers
import train

SGD = optax.sgd(0.05)


def reductions(program):
  """Counts all-reduces of a 784-row gradient: inside a loop, and outside."""
  bodies = dict(
      re.findall(r'^(?:ENTRY )?(%\S+) .*{\n((?s:.*?))^}', program, re.M))
  looped = set(re.findall(r'body=(%[\w.-]+)', program))
  for _ in bodies:  # Whatever a loop's body calls is in the loop too.
    looped |= {
        callee for name in looped
        for callee in re.findall(r'%[\w.-]+', bodies[name]) if callee in bodies}
  found = [
      name for name, body in bodies.items() for line in body.splitlines()
      if re.search(r'f32\[[\d,]*784.* all-reduce(-start)?\(', line)]
  inside = sum(name in looped for name in found)
  return inside, len(found) - inside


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
          'reductions': reductions(text),
          'rows': sorted({int(n) for n in re.findall(
              r'f32\[(\d+),16\]\S* (?:dot|fusion)\(', text)} - {16, 784})}
  try:
    validation.check(helpers.make_config('sample', batch_size=12), '.')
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
