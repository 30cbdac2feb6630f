"""What the released strategies promise for any model, optimizer and batch."""

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gradaccum import accumulation
from gradaccum import gradient
from gradaccum.accumulation import STRATEGIES
from gradaccum.measure import trace
import helpers
from helpers import gap
from helpers import gradients
from helpers import linear_loss
from helpers import Weight

pytestmark = pytest.mark.slow

SGD = optax.sgd(1.0)
every = pytest.mark.parametrize('name', helpers.ALL)
splitting = pytest.mark.parametrize('name', helpers.SPLITTING)


def moves(name, tx, k, superbatches, model=None):
  """Returns how far each update lowers the weight, and the last state."""
  update = STRATEGIES[name](linear_loss, tx, k)
  state = accumulation.init(model or Weight(), tx)
  values = [float(state.params['w'])]
  for superbatch in superbatches:
    state, _, _ = update(state, superbatch)
    values.append(float(state.params['w']))
  return list(-np.diff(values)), state


@every
def test_sequence_model_with_unequal_token_counts(name):
  rngs = nnx.Rngs(0)
  embed = nnx.Embed(11, 8, rngs=rngs)
  model = nnx.Sequential(
      embed, nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs),
      nnx.LayerNorm(8, rngs=rngs), nnx.Linear(8, 11, rngs=rngs))
  model.tied = embed  # One variable under two names.
  tokens = np.random.default_rng(0).integers(11, size=(6, 7))
  mask = np.arange(6)[None] < np.array([6, 5, 1, 0, 2, 3])[:, None]

  def losses(model, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(
        model(tokens[:, :-1]), tokens[:, 1:])

  def loss_fn(model, batch):
    tokens, (mask,) = batch
    metrics = {'rows': len(tokens), 'any': mask.any()}
    return losses(model, tokens).sum(where=mask), mask.sum(), metrics

  state, totals, _ = STRATEGIES[name](loss_fn, SGD, 3)(
      accumulation.init(model, SGD), [tokens, (mask,)])
  grads = nnx.jit(nnx.grad(lambda m: losses(m, tokens).mean(where=mask)))(model)
  expected = optax.tree.sub(nnx.state(model), grads)
  assert gap(nnx.state(accumulation.to_model(state)), expected) < 1e-6
  assert (totals.count, totals.metrics['rows']) == (17, 6)


@every
def test_fractional_counts(name):
  batch = gradients([4, 8], count=[0.125, 0.375])
  assert moves(name, SGD, 2, [batch])[0] == [7]


@every
def test_superbatch_of_padding_changes_nothing(name):
  tx = optax.adamw(0.1, weight_decay=0.1)
  real, padding = gradients([1, 2]), gradients([np.nan, 3], count=[0, 0])
  _, before = moves(name, tx, 2, [real])
  _, after = moves(name, tx, 2, [real, padding])
  assert gap(before, after) == 0


@splitting
def test_nans_in_a_micro_batch_of_padding_are_dropped(name):
  assert moves(name, SGD, 2, [gradients([np.nan, 3], [0, 1])])[0] == [3]


@every
def test_optimizer_that_would_choke_on_a_partial_sum(name):
  tx = optax.stateless(lambda g, _: jax.tree.map(lambda x: -x / abs(x), g))
  assert moves(name, tx, 2, [gradients([0, 3])])[0] == [1]


@every
def test_optimizer_that_keeps_the_parameters_in_its_state(name):
  tx = optax.contrib.schedule_free_sgd(0.5)
  moved, _ = moves(name, tx, 2, [gradients([1, 3])] * 2)
  assert moved == pytest.approx(moves('none', tx, 1, [gradients([2])] * 2)[0])
  assert moved[0] == pytest.approx(1)


@every
def test_the_optimizer_gets_gradients_of_the_weights_type(name):
  tx = optax.apply_if_finite(optax.sgd(1.0, momentum=0.9), 1)
  batch = gradients([1, 3], dtype=jnp.bfloat16)
  assert moves(name, tx, 2, [batch], Weight(dtype=jnp.bfloat16))[0] == [2]


@every
def test_float64_stays_float64(name):
  with helpers.x64():
    batch = gradients([1, 1, 1 + 1e-12], dtype=float)
    moved, _ = moves(name, SGD, 3, [batch], Weight(dtype=float))
  assert moved[0] == pytest.approx(1 + 1e-12 / 3, abs=1e-15)


@every
def test_state_is_donated_but_the_model_is_not(name):
  model, tx = Weight([1.0, 2.0]), optax.adam(1.0)
  state = accumulation.init(model, tx)
  STRATEGIES[name](linear_loss, tx, 2)(state, gradients([[1, 1]] * 2))
  assert all(x.is_deleted() for x in jax.tree.leaves(state))
  assert model.w[...].tolist() == [1, 2]


@splitting
def test_whole_trees(name):
  update = STRATEGIES[name](linear_loss, SGD, 3, trace.whole_trees)
  _, _, seen = update(accumulation.init(Weight(), SGD), gradients([1, 2, 4]))
  assert seen['gradient']['w'].tolist() == [1, 2, 4]
  assert seen['accumulator']['w'].tolist() == [1, 3, 7]
  assert seen['count_so_far'].tolist() == [1, 2, 3]


def test_multisteps_is_optaxs_own():
  update = accumulation.multisteps(
      linear_loss, SGD, 3, lambda state, *_: state.opt_state)
  state = accumulation.init(Weight(), SGD)
  for _ in range(2):
    state, _, seen = update(state, gradients([1, 2, 4]))
  assert isinstance(seen, optax.MultiStepsState)
  assert seen.acc_grads['w'].tolist() == [1, 3, 0]
  assert seen.mini_step.tolist() == [1, 2, 0]
  assert seen.gradient_step.tolist() == [1, 1, 2]


@splitting
@pytest.mark.parametrize('k, batch', [
    (2, gradients([1, 2, 3])), (0, gradients([1, 2])), (2, gradients([])),
    (2, gradients([1, 2], count=[1, 1, 1, 1])),
    (2, {**gradients([1, 2]), 'scalar': jnp.ones(())})])
def test_superbatch_that_cannot_be_split_is_refused_unharmed(name, k, batch):
  state = accumulation.init(Weight(), SGD)
  with pytest.raises(ValueError, match='Cannot split'):
    STRATEGIES[name](linear_loss, SGD, k)(state, batch)
  assert state.params['w'] == 0


def test_loop_without_k_reads_a_generator_of_any_shapes():
  ragged = (gradients(g) for g in ([1], [2, 3], [4, 5]))
  assert moves('loop', SGD, None, [ragged])[0] == [3]


@pytest.mark.parametrize('model', [nnx.Dropout(0.5), {'params': {'w': 1.0}}])
def test_init_refuses_a_model_with_nothing_to_train(model):
  with pytest.raises(ValueError, match='Nothing to train.*value_and_grad'):
    accumulation.init(model, SGD)


@pytest.mark.skipif(
    not hasattr(nnx.Variable, 'get_value'), reason='needs a newer Flax')
@every
def test_variables_that_override_get_value_keep_their_values(name):
  def doubled(kind):
    class Doubled(kind):
      def get_value(self, **options):
        return 2 * super().get_value(**options)
    return Doubled(jnp.float32(2))

  model = Weight()
  model.w, model.other = doubled(nnx.Param), doubled(nnx.BatchStat)
  moved, state = moves(name, SGD, 2, [gradients([1, 1])], model)
  assert moved == [2]
  assert jax.tree.leaves(accumulation.to_model(state)) == [2, 0]


@every
def test_each_strategy_runs_the_one_micro_step(name, monkeypatch):
  def doubled(*args, micro_step=gradient.micro_step):
    state, (grads, *sums), aux = micro_step(*args)
    return state, (optax.tree.scale(2, grads), *sums), aux

  monkeypatch.setattr(gradient, 'micro_step', doubled)
  update = STRATEGIES[name](lambda *args: linear_loss(*args), SGD, 2)
  state, _, _ = update(accumulation.init(Weight(), SGD), gradients([1, 3]))
  assert state.params['w'] == -4
