"""Weights sharded over four devices, in a subprocess that has that many."""

import json

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradaccum
from gradaccum import accumulation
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
  model, tx = helpers.Weight(np.eye(256)), optax.adam(0.1)
  whole = nnx.grad(lambda m: loss_fn(m, X)[0] / 16)(model)
  result = {'shares': [], 'gaps': []}
  with jax.set_mesh(mesh):
    rows = jax.device_put(X, jax.P('x'))
    result['gaps'].append(helpers.gap(whole, gradaccum.value_and_grad(
        loss_fn, 2)(helpers.Weight(np.eye(256)), rows)[1]))

    model.w = nnx.Param(
        jax.device_put(np.eye(256, dtype='f'), jax.P(None, 'x')))
    scanned = gradaccum.value_and_grad(loss_fn, 4)
    for function, batch in [
        (scanned, X), (nnx.jit(scanned), X),
        (gradaccum.value_and_grad(loss_fn), [X[:3], X[3:]])]:
      grads = function(model, batch)[1]
      result['shares'] += shares(grads)
      result['gaps'].append(helpers.gap(grads, whole))

    def jit(function):
      def call(*args):
        outputs = accumulation.donating_jit(function)(*args)
        result['shares'] += shares(outputs)
        return outputs
      return call

    for strategy in accumulation.STRATEGIES.values():
      state = accumulation.init(model, tx)
      result['shares'] += shares(state)
      strategy(loss_fn, tx, 2, jit=jit)(state, X)

    size = memory.estimate(model, loss_fn, tx, X, 4)
    result['parts'] = [size.params, size.optimizer_state, size.accumulator]
    result['peaks'] = size.peak, helpers.xla_peak(
        accumulation.scan(loss_fn, tx, 4), accumulation.init(model, tx), X)
    result['gaps'].append(gradaccum.watch(loss_fn, model, X, 4).difference)
  return result


@pytest.fixture(scope='module')
def everything():
  return json.loads(helpers.python(
      '-W', 'error', __file__, JAX_NUM_CPU_DEVICES='4', JAX_PLATFORMS='cpu',
      PYTHONPATH=str(helpers.ROOT)).stdout)


@pytest.fixture(params=['Auto', 'Explicit'])
def seen(request, everything):
  return everything[request.param]


def test_gradients_are_the_whole_batchs(seen):
  assert len(seen['gaps']) == 5 and max(seen['gaps']) < 1e-6


def test_weights_moments_and_accumulator_stay_sharded(seen):
  assert len(seen['shares']) > 40 and set(seen['shares']) == {0.25}


def test_the_estimate_is_for_one_device(seen):
  assert seen['parts'] == pytest.approx([SIZE / 4, SIZE / 2, SIZE / 4], abs=8)
  assert seen['peaks'][0] == pytest.approx(seen['peaks'][1], rel=0.05)


if __name__ == '__main__':
  print(json.dumps({
      name: measure(getattr(jax.sharding.AxisType, name))
      for name in ('Auto', 'Explicit')}))
