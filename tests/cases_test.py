"""Mistakes from public bug reports, each cut down to arithmetic.

Each runs through train.py's steps. The toolkit's tests have the others.
"""

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

from helpers import ALL
from helpers import estimator
from helpers import fork
from helpers import gradients
from helpers import linear_loss
from helpers import make_config
from helpers import moves
from helpers import SPLITTING
from helpers import Steps
from helpers import Weight
import input_pipeline
import models
from support import scores
import train

SGD, STILL = optax.sgd(1.0), optax.sgd(0.0)
every = pytest.mark.parametrize('name', ALL)
splitting = pytest.mark.parametrize('name', SPLITTING)


def plain_moves(tx, grads):
  """The control: how far an optimizer alone moves the weight in all."""
  w = jnp.zeros(())
  state = tx.init(w)
  for g in grads:
    change, state = tx.update(jnp.float32(g), state, w)
    w += change
  return -float(w)


@every
def test_the_sum_is_divided(name):
  assert moves(name, SGD, 4, [gradients([1, 2, 3, 4])])[0] == [2.5]


@every
def test_no_mean_of_means(name):
  batch = gradients([8, 99, 99, 0, 0, 0], count=[1, 0, 0, 1, 1, 1])
  assert moves(name, SGD, 2, [batch])[0] == [2]
  assert plain_moves(optax.MultiSteps(SGD, 2), [8, 0]) == 4


@every
def test_last_superbatch_has_its_true_size(name):
  split = input_pipeline.Split(np.arange(1.0, 11), np.zeros(10))
  batches = [
    gradients(batch['image'], batch['mask'])
    for batch in input_pipeline.batches(split, 4)
  ]
  assert moves(name, SGD, 4, batches)[0] == [2.5, 6.5, 9.5]
  assert plain_moves(optax.MultiSteps(SGD, 4), range(1, 11)) == 2.5 + 6.5


@every
def test_micro_batch_of_padding(name):
  g = np.random.default_rng(0).normal(size=128)
  batch = gradients(g, np.arange(128) < 96)
  assert moves(name, SGD, 4, [batch])[0] == approx([g[:96].mean()], abs=1e-7)


@every
def test_schedule_counts_updates(name):
  tx = optax.sgd(optax.linear_schedule(1.0, 0.0, 4))
  moved, _ = moves(name, tx, 3, [gradients([1, 1, 1])] * 4)
  assert moved == approx([1, 0.75, 0.5, 0.25])


@every
def test_the_configs_schedule_counts_updates(name):
  config = make_config('sample', learning_rate=1.0, momentum=0.0)
  tx, _ = train.create_optimizer(config, updates_per_epoch=5)
  moved, _ = moves(name, tx, 4, [gradients([1] * 4)] * 10)
  cosine = (1 + np.cos(np.pi * np.arange(8) / 8)) / 2
  assert moved == approx([0.1, 0.55, *cosine], abs=3e-6)


@every
@pytest.mark.parametrize('optimizer', ['adamw', 'sgd'])
def test_weight_decay_acts_once(name, optimizer):
  tx, _ = train.create_optimizer(
    make_config(
      'sample',
      optimizer=optimizer,
      schedule='constant',
      learning_rate=0.1,
      weight_decay=0.1,
    ),
    1,
  )
  _, state = moves(name, tx, 4, [gradients([0] * 4)], Weight(1.0))
  assert state['params.w'] == approx(0.99)
  assert {int(x) for x in state.values() if x.dtype == 'int32'} == {1}


@every
def test_clipping_sees_the_mean(name):
  tx, _ = train.create_optimizer(
    make_config(
      'sample', schedule='constant', learning_rate=1.0, clip_norm=1.0
    ),
    1,
  )
  assert moves(name, tx, 2, [gradients([12, -8])])[0] == approx([1])


@every
def test_logged_loss(name):
  steps = Steps(name, linear_loss, SGD, 4, Weight(1.0))
  records = steps(gradients([1, 2, 3, 6]))
  rows = [jax.tree.map(lambda x, i=i: x[i], records) for i in range(steps.k)]
  assert scores.average(rows) == {'loss': 3}


@splitting
def test_logged_norms(name):
  steps = Steps(name, linear_loss, SGD, 2, Weight([0.0] * 2))
  records = steps(gradients([[3, 4], [-3, 4]]))
  assert records['observed'].grad_norm.tolist() == [5, 5]
  assert records['observed'].accumulator_norm.tolist() == [5, 2 * 4]  # A sum.


class Dropped(nnx.Module):
  """Its gradient is its dropout mask."""

  def __init__(self, dropout):
    self.w, self.dropout = nnx.Param(jnp.ones((1, 64))), dropout


@splitting
@pytest.mark.parametrize('stock', [True, False])
def test_each_micro_batch_has_its_own_mask(name, stock):
  def loss_fn(model, batch):
    keys = {} if stock else {'keys': batch['key']}
    kept = model.dropout(model.w[...], **keys)
    return kept.sum(), 1, kept != 0

  same_image = input_pipeline.Split(np.ones(8), np.zeros(8))

  def masks(seed):
    dropout = (
      nnx.Dropout(0.5, rngs=nnx.Rngs(seed)) if stock else models.Dropout(0.5)
    )
    steps, result = Steps(name, loss_fn, STILL, 4, Dropped(dropout)), []
    for batch in input_pipeline.batches(same_image, 4, seed):
      result += [mask.tobytes() for mask in steps(batch)['metrics']]
    return result

  assert masks(0) == masks(0)
  assert len({*masks(0), *masks(1)}) == 16


@every
def test_batchnorm_state_survives(name):
  model = nnx.BatchNorm(1, momentum=0.9, rngs=nnx.Rngs(0))
  steps = Steps(name, lambda m, b: (m(b['x']).sum(), 2, ()), SGD, 2, model)
  steps(np.float32([[0], [2], [10], [12]]))
  assert steps.model.mean[0] == approx(0.6 if 'none' in name else 1.19)


@every
def test_bfloat16_accumulates_in_float32(name):
  tx, model = optax.sgd(1.0, momentum=0.9), Weight(dtype=jnp.bfloat16)
  batch = gradients([1] * 512, dtype=jnp.bfloat16)
  moved, state = moves(name, tx, 512, [batch], model)
  assert moved == [1.0]
  assert {x.dtype for x in state.values()} == {jnp.dtype(jnp.bfloat16)}


@every
def test_adam_sees_one_gradient(name):
  adam = optax.adam(0.1)
  moved, _ = moves(name, adam, 2, [gradients([3, -1])])
  assert moved == approx([0.1], abs=1e-5)
  chained = optax.chain(optax.apply_every(2), adam)
  assert plain_moves(chained, [3, -1]) == approx(0.074, abs=1e-3)


def deep_loss(model, batch):
  x = batch['image']
  return jnp.tanh(model(jnp.tanh(model(x)))).sum(), len(x), ()


@splitting
def test_temporaries_stay_flat(name):
  model, found = nnx.Linear(32, 32, rngs=nnx.Rngs(0)), []
  split = input_pipeline.Split(np.zeros((1, 32), 'f'), np.zeros(1))
  for k in 2, 8, 32:
    switch = fork(loss_fn=deep_loss).switch
    sizes = estimator(switch, model, SGD, k * 256, split).sizes(name, k)
    found.append(sizes['temporaries'])
  assert found[1:] == approx([found[0]] * 2, rel=0.02)


def test_control_the_gradient_outside_the_scan_grows():
  model = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
  outside = jax.jit(
    jax.grad(
      lambda m, xs: jax.lax.map(
        lambda x: deep_loss(m, {'image': x})[0], xs
      ).sum()
    )
  )
  small, large = (
    outside.lower(model, np.zeros((k, 256, 32), 'f'))
    .compile()
    .memory_analysis()
    .temp_size_in_bytes
    for k in (2, 32)
  )
  assert large > 5 * small


@splitting
def test_programs_do_not_grow_with_k(name):
  def size(k):
    steps = Steps(name, linear_loss, SGD, k, Weight())
    graphdef, state = nnx.split((steps.model, steps.optimizer))

    def run(state):
      pair = nnx.merge(graphdef, state, copy=True)
      steps.update(*pair, steps.cut(gradients([1] * k)))

    calls = [x.params.get('jaxpr') for x in jax.make_jaxpr(run)(state).eqns]
    return str(next(filter(None, calls))).count(' = ')

  assert size(64) == approx(size(2), rel=0.05)
  # That nothing compiles after the first epoch is in train_test.py.


@every
def test_forward_passes_see_micro_batches(name):
  rows = set()

  def loss_fn(model, batch):
    rows.add(len(batch['g']))
    return linear_loss(model, batch)

  Steps(name, loss_fn, SGD, 4, Weight())(gradients([1] * 128))
  assert rows == {128 if 'none' in name else 32}
