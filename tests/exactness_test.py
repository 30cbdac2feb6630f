"""One SGD update of the real models on real digits, however it is split."""

import functools

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import gap
from helpers import make_config
from helpers import SPLITTING
from helpers import Steps
import input_pipeline
import train

SGD = optax.sgd(0.05)


@functools.cache
def first_model(**overrides):
  return train.create_model(make_config('sample', **overrides))


def after(name, k, model, batch):
  steps = Steps(name, train.loss_fn, SGD, k, model)
  steps(batch)
  return steps.model


def weights(model):
  return nnx.to_pure_dict(nnx.state(model, nnx.Param))


def digits(real, rows):
  split = input_pipeline.load('sample')[0]
  head = input_pipeline.Split(split.images[:real], split.labels[:real])
  return input_pipeline.batches(head, rows)


def test_strategies_agree_at_every_point_of_an_epoch():
  model = first_model()
  for batch in digits(4 * 128 + 96, 128):
    whole = after('none', 1, model, batch)
    assert gap(whole, model) > 1e-3
    for name in SPLITTING:
      assert gap(after(name, 4, model, batch), whole) < 1e-6, name
    model = whole


@pytest.mark.parametrize('kind', ['cnn', 'mlp'])
def test_dropout_and_groupnorm_do_not_depend_on_the_split(kind):
  model = first_model(model=kind, norm='group', dropout_rate=0.5)
  batch = next(digits(11, 16))
  whole = after('none', 1, model, batch)
  for name, k in ('loop', 8), ('multisteps', 4), ('scan', 2):
    assert gap(after(name, k, model, batch), whole) < 1e-6, name
  other_masks = after('none', 1, model, batch | {'key': batch['key'] + 1})
  assert gap(other_masks, whole) > 1e-3


def ghost_loss(params, images, labels, groups):
  """The CNN in stock operations, normalising each group of rows by itself."""
  x, statistics = images / 255, {}
  for conv, norm in ('conv1', 'norm1'), ('conv2', 'norm2'):
    x = jax.lax.conv_general_dilated(
      x,
      params[conv]['kernel'],
      (1, 1),
      'SAME',
      dimension_numbers=('NHWC', 'HWIO', 'NHWC'),
    )
    running_mean, running_var, parts = 0.0, 1.0, []
    for part in jnp.split(x, groups):
      mean, var = (f((0, 1, 2), keepdims=True) for f in (part.mean, part.var))
      parts.append((part - mean) / jnp.sqrt(var + 1e-5))
      running_mean = 0.9 * running_mean + 0.1 * mean.ravel()
      running_var = 0.9 * running_var + 0.1 * var.ravel()
    statistics[norm] = running_mean, running_var
    scale, bias = (
      params[norm]['batch'][p][None, None, None] for p in ('scale', 'bias')
    )
    x = nnx.relu(jnp.concatenate(parts) * scale + bias)
    x = nnx.avg_pool(x, (2, 2), (2, 2))
  x, one, two = x.reshape(len(x), -1), params['dense1'], params['dense2']
  x = nnx.relu(x @ one['kernel'] + one['bias'][None])
  logits = x @ two['kernel'] + two['bias'][None]
  return -nnx.log_softmax(logits)[np.arange(len(x)), labels].mean(), statistics


def test_batchnorm_is_ghost_batch_norm_and_never_sees_padding():
  model, batch = first_model(norm='batch'), next(digits(11, 16))
  batch['image'][11:] = 200  # 4 + 4 + 3 + 0 real rows; the padding is bright.
  grads, statistics = jax.jit(
    jax.grad(
      lambda params: ghost_loss(
        params, batch['image'][:11], batch['label'][:11], [4, 8]
      ),
      has_aux=True,
    )
  )(weights(model))
  expected = optax.tree.add_scale(weights(model), -0.05, grads)
  for name in SPLITTING:
    new = after(name, 4, model, batch)
    assert gap(weights(new), expected) < 1e-6, name
    assert gap(nnx.state(new, nnx.BatchStat), statistics) < 1e-6, name
  assert gap(weights(after('none', 1, model, batch)), expected) > 1e-4


@pytest.mark.parametrize('name', SPLITTING)
def test_the_records_tell_the_truth(name):
  model, batch = first_model(), next(digits(100, 128))
  records, so_far = Steps(name, train.loss_fn, SGD, 4, model)(batch), 0
  for i in range(4):
    own = batch['mask'] & (np.arange(128) // 32 == i)
    moved = after('none', 1, model, batch | {'mask': own})
    g = (
      own.sum()
      / 0.05
      * np.concatenate(
        [np.ravel(x) for x in jax.tree.leaves(optax.tree.sub(model, moved))]
      )
    )
    so_far = so_far + g.astype(float)
    assert records['count'][i] == own.sum()
    observed = records['observed']
    assert observed.grad_norm[i] == pytest.approx(
      np.linalg.norm(g.astype(float)), rel=1e-4
    )
    assert observed.accumulator_norm[i] == pytest.approx(
      np.linalg.norm(so_far), rel=1e-4
    )


def test_stock_convolutions_train_as_ours_do(monkeypatch):
  batch = next(digits(16, 16))
  ours = after('loop', 2, first_model(), batch)
  monkeypatch.setattr(jax, 'default_backend', lambda: 'gpu')
  stock = Steps('loop', lambda *x: train.loss_fn(*x), SGD, 2, first_model())
  assert 'conv_general' in str(jax.make_jaxpr(stock.model)(batch['image'] / 1))
  stock(batch)
  assert gap(ours, stock.model) < 1e-6


def test_dropout_needs_keys_until_eval_mode():
  model = nnx.clone(first_model(model='mlp', norm='group', dropout_rate=0.5))
  images = np.zeros((2, 28, 28, 1), 'f')
  with pytest.raises(ValueError, match='keys'):
    jax.eval_shape(lambda: model(images))
  model.eval()
  assert jax.eval_shape(lambda: model(images)).shape == (2, 10)
