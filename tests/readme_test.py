"""The README's step is right, or loud, as readers adapt it."""

import copy

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import helpers
import input_pipeline


@pytest.fixture(scope='module')
def readme():
  code = '\n'.join(helpers.code_blocks('README.md', 'python'))
  scope = {}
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


def whole_batch_update(readme, model, batch):
  """Returns the model after one plain `nnx.grad` step of SGD."""
  model = copy.deepcopy(model)
  optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
  grads = nnx.grad(readme['loss_fn'])(model, batch)
  optimizer.update(model, optax.tree.scale(1 / batch['mask'].sum(), grads))
  return model


def scanned(readme, model, batch, k):
  """Returns the model after the README's step of SGD, and the loss."""
  model = copy.deepcopy(model)
  optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
  loss = readme['train_step'](model, optimizer, batch, k)
  return model, loss


def test_the_plain_loop_makes_the_whole_batchs_update(readme):
  batch = make_batch(np.arange(8) < 5)
  model, optimizer = start()
  expected = whole_batch_update(readme, model, batch)
  micro_batches = input_pipeline.unstack(input_pipeline.cut(batch, 4))
  readme['loop_step'](model, optimizer, micro_batches)
  assert helpers.gap(model, expected) < 1e-6


def test_both_sides_of_the_multisteps_diff_make_the_same_update(readme):
  [diff] = helpers.code_blocks('README.md', 'diff')
  batch = make_batch(np.arange(8) < 5)
  micro_batches = input_pipeline.unstack(input_pipeline.cut(batch, 4))
  for code in helpers.sides_of(diff):
    model, _ = start()
    expected = whole_batch_update(readme, model, batch)
    names = {
      'model': model,
      'k': 4,
      'superbatch': batch,
      'micro_batches': micro_batches,
    }
    # Adam would hide a wrong scale.
    exec(code.replace('adam(1e-3)', 'sgd(1.0)'), readme | names)
    assert helpers.gap(model, expected) < 1e-6


def test_a_layer_that_writes_its_weights_does_so_once(readme):
  model = helpers.Normalising(3, 2)
  batch = make_batch(np.ones(16))
  trained, _ = scanned(readme, model, batch, k=4)
  assert helpers.gap(trained, whole_batch_update(readme, model, batch)) < 1e-6


def test_the_extra_forward_pass_is_compiled_away(readme):
  def count_products(step):
    lowered = step.lower(*start(), make_batch(np.ones(8)), 4)
    return lowered.as_text().count('dot_general')

  [code] = [
    block
    for block in helpers.code_blocks('README.md', 'python')
    if 'lax.scan' in block
  ]
  assert code.count('\n  loss_fn(model') == 1
  control = dict(readme)
  exec(code.replace('\n  loss_fn(model', '\n  # '), control)
  assert count_products(readme['train_step']) == count_products(
    control['train_step']
  )


class IgnoresBlankRows(helpers.MaskedBatchNorm):
  def __call__(self, x):
    return super().__call__(x, mask=x.any(axis=1))


def test_micro_batches_of_padding_change_neither_sum_nor_state(readme):
  real = make_batch(np.ones(8)) | {
    'x': np.random.default_rng(0).normal(size=(8, 5))
  }
  padded = jax.tree.map(lambda x: np.concatenate([x, 0 * x]), real)
  ours = scanned(readme, IgnoresBlankRows(), padded, k=4)
  expected = scanned(readme, IgnoresBlankRows(), real, k=2)
  assert helpers.gap(ours, expected) < 1e-6


@pytest.mark.parametrize('dtype', [bool, np.int32, np.float32])
def test_labels_of_minus_100_are_ignored(readme, dtype):
  batch = make_batch((np.arange(8) < 5).astype(dtype))
  ignoring = batch | {'y': np.where(batch['mask'], batch['y'], -100)}
  model, _ = start()
  ours = scanned(readme, model, ignoring, k=4)
  assert helpers.gap(ours, scanned(readme, model, batch, k=4)) == 0
