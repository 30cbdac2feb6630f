"""`memory.estimate` and `memory.Metered`."""

from flax import nnx
import jax
import numpy as np
import optax
import pytest

import gradaccum
from gradaccum import accumulation
from gradaccum import parallel
from gradaccum.measure import memory
from gradaccum.measure import trace
from gradaccum.mnist import data
from gradaccum.mnist import models
from gradaccum.run import budget
import helpers
import train

pytestmark = pytest.mark.slow

CNN = nnx.eval_shape(lambda: models.CNN(nnx.Rngs(0)))
MLP = nnx.eval_shape(lambda: models.MLP(nnx.Rngs(0)))
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))
SGD = optax.sgd(0.1, 0.9)


def size(model, tx, rows, k, name):
  return memory.estimate(
      model, train.loss_fn, tx, data.blank_batch(rows), k, name)


def test_where_activations_dominate_accumulation_wins():
  whole = size(CNN, SGD, 1024, 1, 'none')
  assert whole.peak > 8 * size(CNN, SGD, 1024, 32, 'scan').peak


@pytest.mark.parametrize('tx', [ADAM, optax.adam(1e-3), SGD])
def test_where_parameters_dominate_it_costs_one_copy(tx):
  one, ours = size(MLP, tx, 32, 1, 'none'), size(MLP, tx, 256, 8, 'scan')
  assert 0 < ours.peak - one.peak <= 1.05 * ours.params + ours.batch


@pytest.mark.parametrize('name', ['loop', 'multisteps'])
def test_what_stays_between_calls_is_counted(name):
  batch = data.blank_batch(4096)
  host = memory.estimate(MLP, train.loss_fn, ADAM, batch, 512, name)
  device = memory.estimate(
      MLP, train.loss_fn, ADAM, jax.eval_shape(lambda x: x, batch), 512, name)
  assert device.peak - host.peak == 512 * host.batch == memory.nbytes(batch)
  assert host.micro_step_peak >= 4 * host.params
  assert host.peak == host.resident + host.temporaries


def test_evaluation_needs_less_than_training():
  needs = memory.peak_of(
      jax.jit(parallel.shared(train.loss_fn)), CNN, data.blank_batch(32))
  assert needs < size(CNN, SGD, 32, 1, 'none').peak


def test_a_wrapped_strategy_is_sized_by_what_it_does():
  state = accumulation.init(helpers.Weight([0.0] * 100), SGD)
  batch = helpers.gradients(np.ones((8, 100)))
  for name, strategy in accumulation.STRATEGIES.items():
    ours, wrapped = (
        memory.Metered(f, helpers.linear_loss, SGD, 4).footprint(state, batch)
        for f in (strategy, lambda *args, f=strategy: f(*args)))
    assert wrapped == ours
    assert wrapped.accumulator == (0 if name == 'none' else 400)


def test_observed_rows_do_not_pile_up_on_the_device():
  """Each sample counts all live arrays, so they would cost k * k."""
  update = memory.Metered(
      accumulation.loop, helpers.linear_loss, SGD, 16, trace.whole_trees)
  update(accumulation.init(helpers.Weight(), SGD), helpers.gradients([1] * 16))
  assert len(update.samples) == 16 and update.samples[-1] <= update.samples[1]


def squares(model, x):
  return (jax.numpy.tanh(model(x))**2).sum(), len(x), ()


def test_estimate_of_lora_counts_gradients_for_the_adapters_alone():
  model = nnx.LoRALinear(512, 512, lora_rank=2, rngs=nnx.Rngs(0))
  x = np.zeros((256, 512), 'f')
  size = memory.estimate(model, squares, ADAM, x, 4, wrt=nnx.LoRAParam)
  assert size.accumulator == size.params == 4 * 2 * 2 * 512

  def update(carry, x):
    model, opt_state = carry
    _, grads = gradaccum.value_and_grad(squares, 4, wrt=nnx.LoRAParam)(model, x)
    change, opt_state = ADAM.update(grads, opt_state)
    adapters = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, optax.apply_updates(adapters, change))
    return model, opt_state

  carry = model, ADAM.init(nnx.state(model, nnx.LoRAParam))
  assert size.peak == pytest.approx(helpers.xla_peak(update, carry, x), 0.05)


def dense_loss(weights, x):
  return squares(lambda x: x @ weights['w'], x)


def test_estimate_of_a_plain_pytree_of_shapes():
  weights = {'w': jax.ShapeDtypeStruct((256, 512), 'f')}
  x, tx = np.zeros((512, 256), 'f'), optax.masked(ADAM, {'w': True})

  def update(carry, x):
    loss, grads = gradaccum.value_and_grad(dense_loss, 4)(carry[0], x)
    change, opt_state = tx.update(grads, carry[1])
    return optax.apply_updates(carry[0], change), opt_state, loss

  carry = weights, jax.eval_shape(tx.init, weights)
  assert memory.estimate(weights, dense_loss, tx, x, 4).peak == pytest.approx(
      helpers.xla_peak(update, carry, x), rel=0.05)


def test_estimate_of_different_shapes_follows_the_largest():
  weights, tx = {'w': np.zeros((64, 512), 'f')}, optax.sgd(0.1)
  batches = [np.zeros((n, 64), 'f') for n in (8, 1024, 100)]

  def add(carry, x):
    loss, grads = jax.value_and_grad(lambda w: dense_loss(w, x)[0])(carry[0])
    return carry[0], optax.tree.add(carry[1], grads), loss

  size = memory.estimate(weights, dense_loss, tx, iter(batches))
  assert size.peak == pytest.approx(
      helpers.xla_peak(add, (weights, weights), batches[1]), rel=0.05)


def test_choose_k_picks_the_smallest_that_fits():
  config = helpers.make_config('sample', batch_size=64, trace_every=0)
  config.memory_limit_mb = size(CNN, SGD, 64, 2, 'scan').peak / 2**20
  assert budget.choose_k(config, accumulation.scan, train.loss_fn, SGD) == 2
