"""Every strategy makes the whole batch's update, from less memory."""

import json

from flax import nnx
import jax
import numpy as np
import optax
import pytest

from configs import quick
import input_pipeline
import models
import train

SGD = optax.sgd(1.0)  # It moves the weights by exactly the gradient.


def small_model():
  return models.MLP(nnx.Rngs(0), width=16)


def weights(model):
  arrays = jax.tree.leaves(nnx.state(model, nnx.Param))
  return np.concatenate(arrays, axis=None)


@pytest.fixture
def superbatch():
  """Returns 11 digits in 16 rows. At k = 4, the counts are 4, 4, 3 and 0."""
  digits, _ = input_pipeline.load('sample')
  eleven = input_pipeline.Split(digits.images[:11], digits.labels[:11])
  return next(input_pipeline.batches(eleven, rows=16))


@pytest.mark.parametrize('accumulation', ['scan', 'multisteps', 'loop'])
def test_unequal_counts_give_the_whole_batchs_update(accumulation, superbatch):
  def mean_loss(model):
    loss, count, _ = train.loss_fn(model, superbatch)
    return loss / count

  model = small_model()
  strategy = train.switch(accumulation, SGD, k=4)
  optimizer = nnx.Optimizer(model, strategy.tx, wrt=nnx.Param)
  with jax.default_matmul_precision('highest'):
    expected = weights(model) - weights(nnx.grad(mean_loss)(model))
    strategy.update(model, optimizer, input_pipeline.cut(superbatch, k=4))

  np.testing.assert_allclose(weights(model), expected, atol=1e-6)


def test_multisteps_moves_the_weights_only_in_its_last_call(superbatch):
  model = small_model()
  strategy = train.switch('multisteps', SGD, k=4)
  optimizer = nnx.Optimizer(model, strategy.tx, wrt=nnx.Param)

  has_moved = []
  for batch in input_pipeline.unstack(input_pipeline.cut(superbatch, k=4)):
    train.multisteps_turn(model, optimizer, batch, superbatch['mask'].sum())
    has_moved.append(bool((weights(model) != weights(small_model())).any()))

  assert has_moved == [False, False, False, True]


def test_accumulating_lowers_the_cnns_peak(tmp_path):
  config = quick.get_config()
  config.max_updates = 1
  config.trace_every = 0
  train.train_and_evaluate(config, tmp_path)

  sizes = json.loads((tmp_path / 'memory.json').read_text())
  assert sizes['peak'] < 0.6 * sizes['whole_batch']['peak']
