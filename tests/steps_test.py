"""What train.py's steps promise for any model, optimizer and batch."""

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import helpers
from helpers import gap
from helpers import gradients
from helpers import linear_loss
from helpers import moves
from helpers import Steps
from helpers import Weight
from support import InputError

SGD = optax.sgd(1.0)
every = pytest.mark.parametrize('name', helpers.ALL)
splitting = pytest.mark.parametrize('name', helpers.SPLITTING)


@every
def test_sequence_model_with_unequal_token_counts(name):
  rngs = nnx.Rngs(0)
  embed = nnx.Embed(11, 8, rngs=rngs)
  model = nnx.Sequential(embed, nnx.tanh, nnx.Linear(8, 11, rngs=rngs))
  model.tied = embed  # One variable under two names.
  tokens = np.random.default_rng(0).integers(11, size=(6, 7))
  mask = np.arange(6)[None] < np.array([6, 5, 1, 0, 2, 3])[:, None]

  def losses(model, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(
      model(tokens[:, :-1]), tokens[:, 1:]
    )

  def loss_fn(model, batch):
    mask = batch['mask']
    return losses(model, batch['tokens']).sum(where=mask), mask.sum(), {}

  steps = Steps(name, loss_fn, SGD, 3, model)
  steps({'tokens': tokens, 'mask': mask})
  grads = nnx.jit(nnx.grad(lambda m: losses(m, tokens).mean(where=mask)))(model)
  expected = optax.tree.sub(nnx.state(model), grads)
  assert gap(nnx.state(steps.model), expected) < 1e-6


@every
def test_fractional_counts(name):
  batch = gradients([4, 8], count=[0.125, 0.375])
  assert moves(name, SGD, 2, [batch])[0] == [7]


@every
def test_a_superbatch_of_padding_has_the_gradient_0(name):
  assert moves(name, SGD, 2, [gradients([1, 3], count=[0, 0])])[0] == [0]


@every
@pytest.mark.parametrize('w', [0.0, 1.0])  # At 0, every loss is 0 too.
def test_a_loss_that_comes_with_a_count_of_0_is_kept(name, w):
  def positives_only(model, batch):
    return (batch['g'] * model.w[...]).sum(), batch['count'].sum(), ()

  steps = Steps(name, positives_only, SGD, 4, Weight(w))
  steps(gradients([1, 2, 3, 4], count=[1, 0, 0, 0]))
  assert steps.model.w[...] == w - 10


@splitting
def test_a_step_returns_its_records_stacked(name):
  records = Steps(name, linear_loss, SGD, 2, Weight(1.0))(
    gradients([1, 2, 3, 4])
  )
  assert records['loss'].tolist() == [3, 7]
  assert records['count'].tolist() == [2, 2]
  assert records['observed'].grads.tolist() == [[3], [7]]
  assert records['observed'].accumulator.tolist() == [[3], [10]]
  assert records['observed'].weights.tolist() == [[1], [1]]


@every
def test_optimizer_that_would_choke_on_a_partial_sum(name):
  tx = optax.stateless(lambda g, _: jax.tree.map(lambda x: -x / abs(x), g))
  assert moves(name, tx, 2, [gradients([0, 3])])[0] == [1]


@every
def test_the_optimizer_gets_gradients_of_the_weights_type(name):
  tx = optax.apply_if_finite(optax.sgd(1.0, momentum=0.9), 1)
  batch = gradients([1, 3], dtype=jnp.bfloat16)
  assert moves(name, tx, 2, [batch], Weight(dtype=jnp.bfloat16))[0] == [2]


@every
def test_float64_stays_float64(name):
  with helpers.x64():
    batch = gradients([1, 1, 1 + 1e-12], dtype=float)
    moved, _ = moves(name, optax.sgd(1.0), 3, [batch], Weight(dtype=float))
  assert moved[0] == pytest.approx(1 + 1e-12 / 3, abs=1e-15)


@every
def test_the_model_and_the_optimizer_are_donated(name):
  steps = Steps(name, linear_loss, optax.adam(1.0), 2, Weight([1.0, 2.0]))
  old = jax.tree.leaves((steps.model, steps.optimizer))
  steps(gradients([[1, 1]] * 2))
  assert len(old) >= 5
  assert all(x.is_deleted() for x in old)


def test_multisteps_is_optaxs_own():
  steps = Steps('multisteps', linear_loss, SGD, 3, Weight())
  for _ in range(2):
    records = steps(gradients([1, 2, 4]))
  assert type(steps.optimizer.tx) is optax.MultiSteps
  assert steps.optimizer.tx.inner_opt is SGD
  assert records['mini_step'].tolist() == [1, 2, 0]
  assert records['gradient_step'].tolist() == [1, 1, 2]


@splitting
def test_each_strategy_runs_train_pys_micro_step(name):
  fork = helpers.fork(loss_fn=linear_loss)

  def doubled(*args, micro_step=fork.micro_step):
    grads, scores = micro_step(*args)
    return optax.tree.scale(2, grads), scores

  fork.micro_step, model = doubled, Weight()
  update, tx, _ = fork.switch(name, SGD, 2)
  optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
  batch = gradients([[1], [3]], [[1], [1]])
  update(model, optimizer, batch | {'mask': batch['count']})
  assert model.w[...] == -4


@pytest.mark.skipif(
  not hasattr(nnx, 'set_graph_updates'), reason='needs a newer Flax'
)
@pytest.mark.parametrize('name', ['scan', 'multisteps'])
def test_tree_mode_gives_the_same_model(name):
  def trained():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
      nnx.Linear(2, 3, rngs=rngs),
      nnx.BatchNorm(3, rngs=rngs),
      nnx.Dropout(0.5, rngs=rngs),
    )
    # A new loss gets a new train.py, which reads the mode as it is imported.
    steps = Steps(name, lambda m, b: (m(b['x']).max(), 4, ()), SGD, 2, model)
    for _ in range(2):
      records = steps(np.eye(8, 2, dtype='f') + np.arange(8.0)[:, None])
    return steps.state, records

  with nnx.set_graph_updates(False), nnx.set_graph_mode(False):
    as_trees = trained()
  assert gap(as_trees, trained()) < 1e-6


def squares(model, batch):
  mask = batch['mask']
  return (model(batch['x']) ** 2).sum(1).sum(where=mask), mask.sum(), ()


ROWS = np.random.default_rng(0).normal(size=(16, 5)).astype('f')


@every
@pytest.mark.parametrize(
  'wrap', [lambda f: f, nnx.remat], ids=['bare', 'remat']
)
def test_a_layer_that_writes_its_weights_is_refused_by_name(name, wrap):
  model = helpers.Normalising(5, 3)
  steps = Steps(name, wrap(squares), SGD, 4, model)
  with pytest.raises(
    InputError, match='linear.kernel.*gradaccum.value_and_grad'
  ):
    steps(ROWS)
  assert gap(steps.model, model) == 0


@pytest.mark.skipif(not hasattr(nnx, 'WeightNorm'), reason='needs a newer Flax')
def test_flaxs_weight_norm_is_refused():
  rngs = nnx.Rngs(0)
  model = nnx.WeightNorm(nnx.Linear(5, 3, rngs=rngs), rngs=rngs)
  with pytest.raises(InputError, match='layer_instance.kernel'):
    Steps('scan', squares, SGD, 4, model)(ROWS)


class Stacked(nnx.Module):
  """Two layers under a scan, each of which is recomputed."""

  def __init__(self):
    keys = jax.random.split(jax.random.key(0), 2)
    self.layers = nnx.vmap(lambda key: nnx.Linear(5, 5, rngs=nnx.Rngs(key)))(
      keys
    )

  def __call__(self, x):
    layer = nnx.remat(lambda layer, x: layer(x))
    return nnx.scan(layer, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(
      self.layers, x
    )


@pytest.mark.parametrize('wrap', [nnx.remat, nnx.jit])
def test_weights_that_a_transform_hands_back_are_not_written(wrap):
  steps = Steps('scan', wrap(squares), SGD, 4, Stacked())
  steps(ROWS)
  grads = nnx.grad(lambda model: (model(ROWS) ** 2).sum() / 16)(Stacked())
  expected = optax.tree.sub(nnx.state(Stacked()), nnx.state(grads))
  assert gap(nnx.state(steps.model), expected) < 1e-5


@splitting
@pytest.mark.parametrize('real', [slice(0, 8), slice(8, 16)])
def test_micro_batches_of_padding_change_neither_sum_nor_state(name, real):
  def loss_fn(model, batch):
    mask = batch['mask']
    losses = (model(batch['x'], mask) ** 3).sum(1)
    return (losses * mask).sum(), mask.sum(), {'sum': (losses * mask).sum()}

  mask = np.zeros(16, bool)
  mask[real] = True
  padded = Steps(name, loss_fn, SGD, 4, helpers.MaskedBatchNorm())
  records = padded({'x': ROWS, 'mask': mask})
  unpadded = Steps(name, loss_fn, SGD, 2, helpers.MaskedBatchNorm())
  expected = unpadded(ROWS[real])
  assert gap(padded.state, unpadded.state) < 1e-6
  assert records['loss'].sum() == pytest.approx(expected['loss'].sum())
  assert np.isfinite(records['metrics']['sum']).all()


@splitting
def test_a_nan_among_real_examples_is_not_hidden(name):
  steps = Steps(name, linear_loss, SGD, 2, Weight())
  steps(gradients([np.nan, 1]))
  assert np.isnan(steps.model.w[...])
