"""What can be known of GPUs and TPUs without one."""

import jax
import optax
import pytest

import gradaccum
from gradaccum import accumulation
from gradaccum.measure import trace
from gradaccum.mnist import data
from gradaccum.mnist import models
import helpers
import train

SGD = optax.sgd(0.05, 0.9)
PLATFORMS = 'cuda', 'tpu'


@pytest.fixture
def stock_state(monkeypatch):
  """The first state, with the convolution that accelerators get."""
  with monkeypatch.context() as patch:
    patch.setattr(jax, 'default_backend', lambda: 'gpu')
    return models.init_state(helpers.make_config('sample'), SGD)


def lowered(function, *args):
  traced = jax.jit(function).trace(*args)
  return [
      traced.lower(lowering_platforms=(name,)).as_text() for name in PLATFORMS]


@pytest.mark.parametrize('observe', [None, trace.observe])
@pytest.mark.parametrize('name', helpers.ALL)
def test_every_update_lowers(stock_state, name, observe):
  update = accumulation.STRATEGIES[name](train.loss_fn, SGD, 2, observe)
  for text in lowered(update, stock_state, data.blank_batch(8)):
    assert 'stablehlo.convolution' in text


def test_the_function_evaluation_and_initialisation_lower(stock_state):
  model, batch = accumulation.to_model(stock_state), data.blank_batch(8)
  for function in train.loss_fn, gradaccum.value_and_grad(train.loss_fn, 2):
    assert all('convolution' in x for x in lowered(function, model, batch))
  config = helpers.make_config('sample')
  assert all(lowered(lambda: accumulation.init(models.create(config), SGD)))


def test_stock_convolutions_train_as_ours_do(stock_state):
  ours = models.init_state(helpers.make_config('sample'), SGD)
  update, losses = accumulation.loop(train.loss_fn, SGD, 2), []
  batch = next(data.batches(data.load('sample')[0], 16))
  ours, stock = update(ours, batch)[0], update(stock_state, batch)[0]
  assert helpers.gap(ours.params, stock.params) < 1e-6
  for _ in range(8):
    stock, totals, _ = update(stock, batch)
    losses.append(totals.loss)
  assert losses[-1] < 0.8 * losses[0]
