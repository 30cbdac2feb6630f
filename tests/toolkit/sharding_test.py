"""Weights or batches on four devices, in a subprocess that has that many."""

import json
import re

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradaccum
from gradaccum import gradient
from gradaccum.measure import memory
import helpers

SIZE = 4 * 256 * 256  # The weights' bytes.
X = np.random.default_rng(0).normal(size=(16, 256)).astype('f')


def loss_fn(model, x):
  return jnp.tanh(x @ model.w[...]).sum(), len(x), ()


def shares(tree):
  """The fractions of the matrices that lie on one device."""
  return [memory.nbytes(x) / SIZE for x in jax.tree.leaves(tree) if x.ndim == 2]


def measure(kind):
  mesh = jax.make_mesh((4,), ('x',), axis_types=(kind,))
  model = helpers.Weight(np.eye(256))
  whole = nnx.grad(lambda m: loss_fn(m, X)[0] / 16)(model)
  result = {'shares': [], 'gaps': []}
  with jax.set_mesh(mesh):
    rows = jax.device_put(X, jax.P('x'))
    replicated = helpers.Weight(np.eye(256))
    _, grads = gradaccum.value_and_grad(loss_fn, 2)(replicated, rows)
    result['gaps'].append(helpers.gap(grads, whole))

    model.w = nnx.Param(
      jax.device_put(np.eye(256, dtype='f'), jax.P(None, 'x'))
    )
    scanned = gradaccum.value_and_grad(loss_fn, 4)
    for function, batch in [
      (scanned, X),
      (nnx.jit(scanned), X),
      (gradaccum.value_and_grad(loss_fn), [X[:3], X[3:]]),
    ]:
      grads = function(model, batch)[1]
      result['shares'] += shares(grads)
      result['gaps'].append(helpers.gap(grads, whole))

    result['gaps'].append(gradaccum.watch(loss_fn, model, X, 4).difference)
  return result


def auto_mesh():
  return jax.make_mesh((4,), ('x',), axis_types=(jax.sharding.AxisType.Auto,))


def share_out_batch():
  """The batch is sharded on an Auto mesh, and the weights are not."""

  def loss_fn(w, x):
    return jnp.tanh(x @ w).sum(), len(x), x[:, 0]

  def compiled(x):
    return jax.jit(accumulated).lower(w, x).compile()

  accumulated = gradaccum.value_and_grad(loss_fn, 4)
  w, x = np.eye(256, dtype='f'), np.tile(X, (16, 1))
  x[:, 0] = np.arange(256) / 256
  rows = jax.device_put(x, jax.NamedSharding(auto_mesh(), jax.P('x')))
  alone, shared = compiled(x), compiled(rows)
  return {
    'work': shared.cost_analysis()['flops'] / alone.cost_analysis()['flops'],
    'rows': shared(w, rows)[0][1].tolist(),
    'gap': helpers.gap(accumulated(w, rows)[1], alone(w, x)[1]),
  }


def on_each_device(function, how='shard_map'):
  """Gives each device a quarter of the batch, and all of the model."""
  if how == 'pmap':
    return jax.pmap(function, 'x', in_axes=(None, 0), out_axes=None)
  return jax.jit(
    jax.shard_map(
      function,
      mesh=auto_mesh(),
      in_specs=(jax.P(), jax.P('x')),
      out_specs=jax.P(),
      check_vma=how == 'shard_map',
    )
  )


def all_reduces(text):
  """Counts them in a compiled program: in its entry, and in all the rest."""
  rest, entry = text.split('\nENTRY ')
  return [len(re.findall(r' all-reduce\(', part)) for part in (entry, rest)]


def sum_over_devices():
  # One real example with gradient 8, three with 0, and the rest padding.
  batch = helpers.gradients(
    [8, np.nan, 0, 0, np.nan, 0, np.nan, np.nan], [1, 0, 1, 1, 0, 1, 0, 0]
  )
  ways = {'shard_map': {}, 'unchecked': {}, 'pmap': {}, 'stream': {'k': None}}
  if jax.__version_info__ >= (0, 8):
    ways['in place'] = {'in_place': True}

  result = {}
  for name, options in ways.items():

    def step(model, batch, options=options):
      if 'k' in options:
        batch = [jax.tree.map(lambda x, i=i: x[i, None], batch) for i in (0, 1)]
      (loss, _), grads = gradaccum.value_and_grad(
        helpers.linear_loss, **{'k': 2} | options, axis_name='x'
      )(model, batch)
      return loss, grads['w'][...]

    inputs = (
      helpers.Weight(1.0),
      (gradient.split(batch, 4) if name == 'pmap' else batch),
    )
    mapped = on_each_device(step, 'shard_map' if options else name)
    program = mapped.lower(*inputs).compile()
    result[name] = [
      *map(float, program(*inputs)),
      *all_reduces(program.as_text()),
    ]
  return result


def reduce_in_the_loop():
  def step(w, g):
    return jax.lax.scan(lambda w, g: (w + jax.lax.psum(g, 'x'), None), w, g)[0]

  program = on_each_device(step).lower(0.0, X[:, 0]).compile()
  return all_reduces(program.as_text())


def share_state():
  def loss_fn(model, x):
    return model(x).sum(), len(x), ()

  def step(state, x):
    model = nnx.merge(graphdef, state, copy=True)
    gradaccum.value_and_grad(loss_fn, 2, axis_name='x')(model, x)
    norm, dropout = model.layers
    return norm.mean[0], dropout.rngs.count[...]

  graphdef, state = nnx.split(
    nnx.Sequential(
      nnx.BatchNorm(1, momentum=0.9, rngs=nnx.Rngs(0)),
      nnx.Dropout(0.5, rngs=nnx.Rngs(0)),
    )
  )
  x = np.arange(16, dtype='f')[:, None]
  return [*map(float, on_each_device(step)(state, x))]


def refusal(loss_fn, axis_name):
  accumulated = gradaccum.value_and_grad(loss_fn, 2, axis_name=axis_name)
  with pytest.raises(ValueError) as error:
    on_each_device(accumulated)(0.0, X)
  return str(error.value)


@pytest.fixture(scope='module')
def everything():
  return json.loads(
    helpers.python(
      '-W',
      'error',
      __file__,
      JAX_NUM_CPU_DEVICES='4',
      JAX_PLATFORMS='cpu',
      PYTHONPATH=f'{helpers.ROOT}:{helpers.ROOT / "tests"}',
    ).stdout
  )


@pytest.fixture(params=['Auto', 'Explicit'])
def seen(request, everything):
  return everything[request.param]


def test_gradients_are_the_whole_batchs(seen):
  assert len(seen['gaps']) == 5
  assert max(seen['gaps']) < 1e-6


def test_gradients_stay_sharded(seen):
  assert len(seen['shares']) == 3
  assert set(seen['shares']) == {0.25}


def test_devices_share_a_sharded_batch_and_keep_its_rows(everything):
  seen = everything['batch']
  assert seen['work'] < 0.35
  assert seen['gap'] < 1e-6
  assert seen['rows'] == (np.arange(256).reshape(4, 64) / 256).tolist()


def test_axis_name_sums_over_devices_once_and_then_divides(everything):
  assert len(everything['axis']) >= 4
  for name, (loss, grad, outside, inside) in everything['axis'].items():
    assert (loss, grad, outside, inside) == (2, 2, 1, 0), name


def test_control_an_all_reduce_in_a_loop_is_found(everything):
  assert everything['control'] == [0, 1]


def test_statistics_are_averaged_over_devices_and_keys_advance(everything):
  # The devices' first micro-batches average 6.5, and their second ones 8.5.
  assert everything['state'] == pytest.approx([0.09 * 6.5 + 0.1 * 8.5, 2])


def test_a_sum_over_devices_that_is_missing_or_doubled_is_refused(everything):
  assert 'Give that as `axis_name`' in everything['missing']
  assert 'already sums' in everything['doubled']


def loss_summed_over_devices(w, g):
  return jax.lax.psum(helpers.plain_loss(w, g), 'x')


if __name__ == '__main__':
  observations = {
    'Auto': measure(jax.sharding.AxisType.Auto),
    'Explicit': measure(jax.sharding.AxisType.Explicit),
    'batch': share_out_batch(),
    'axis': sum_over_devices(),
    'control': reduce_in_the_loop(),
    'state': share_state(),
    'missing': refusal(helpers.plain_loss, None),
    'doubled': refusal(loss_summed_over_devices, 'x'),
  }
  print(json.dumps(observations))
