"""The README's step is right, or loud, as readers adapt it."""

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import helpers


@pytest.fixture(scope='module')
def readme():
  [code], scope = helpers.code_blocks('README.md', 'python'), {}
  assert 'gradaccum' not in code
  exec(code, scope)
  assert scope['optimizer'].step[...] == 1
  return scope


def make_batch(mask):
  rng = np.random.default_rng(0)
  return {
    'x': rng.normal(size=(*mask.shape, 3)).astype('f'),
    'y': rng.integers(2, size=mask.shape),
    'mask': mask,
  }


def start(tx=None, **options):
  model = nnx.Linear(3, 2, rngs=nnx.Rngs(0), **options)
  return model, nnx.Optimizer(model, tx or optax.sgd(1.0), wrt=nnx.Param)


@pytest.mark.parametrize(
  'k, mask',
  [
    (1, np.arange(8) < 5),
    (4, np.array([1, 1, 1, 0, 0, 0, 1, 1])),
    (4, np.full(8, 0.02, 'f')),
    (4, np.ones((64, 1100), np.float16)),
  ],
)
def test_it_makes_the_whole_batchs_update(readme, k, mask):
  batch, (first, _), (model, optimizer) = make_batch(mask), start(), start()
  whole = nnx.value_and_grad(
    lambda m: readme['loss_fn'](m, batch) / mask.sum(dtype=float)
  )(first)
  loss = readme['train_step'](model, optimizer, batch, k)
  moved = optax.tree.sub(nnx.state(first), nnx.state(model))
  assert helpers.gap((loss, moved), whole) < 1e-5


def test_it_is_train_pys_step(readme):
  def loss_fn(model, batch):
    return readme['loss_fn'](model, batch), batch['mask'].sum(), ()

  batch, tx = make_batch(np.arange(8) < 5), optax.adam(0.1)
  model, optimizer = start(tx)
  steps = helpers.Steps('scan', loss_fn, tx, 4, model)
  steps(batch)
  readme['train_step'](model, optimizer, batch, 4)
  assert helpers.gap((model, optimizer), (steps.model, steps.optimizer)) < 1e-7


def test_padding_alone_moves_nothing(readme):
  model, optimizer = start()
  batch = make_batch(np.zeros(8, int))
  assert readme['train_step'](model, optimizer, batch, 4) == 0
  assert not model.bias[...].any()


@pytest.mark.parametrize('rows, extra', [(16, 12), (10, 10)])
def test_what_does_not_cut_into_k_is_an_error(readme, rows, extra):
  batch = make_batch(np.ones(rows)) | {'class_weights': np.ones(extra)}
  with pytest.raises(TypeError, match='cannot reshape'):
    readme['train_step'](*start(), batch, 4)


@pytest.mark.parametrize('losses, mask', [((8,), (8, 1)), ((8, 5), (8, 1))])
def test_a_mask_that_would_broadcast_is_an_error(readme, losses, mask):
  batch = make_batch(np.ones(losses)) | {'mask': np.ones(mask)}
  with pytest.raises(AssertionError):
    readme['train_step'](*start(), batch, 4)


def test_bfloat16_moments_keep_their_type(readme):
  model, optimizer = start(optax.adam(0.1), param_dtype=jnp.bfloat16)
  before = [x.dtype for x in jax.tree.leaves((model, optimizer))]
  readme['train_step'](model, optimizer, make_batch(np.ones(8)), 4)
  assert [x.dtype for x in jax.tree.leaves((model, optimizer))] == before


def test_it_carries_the_models_state(readme):
  rngs = nnx.Rngs(0)
  model = nnx.Sequential(
    nnx.BatchNorm(3, momentum=0.0, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
  )
  optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
  batch, (norm, dropout) = make_batch(np.ones(8)), model.layers
  keys = int(dropout.rngs.count[...])
  readme['train_step'](model, optimizer, batch, 4)
  assert dropout.rngs.count[...] == keys + 4
  assert helpers.gap(norm.mean[...], batch['x'][6:].mean(0)) < 1e-6
