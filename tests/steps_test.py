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
        model(tokens[:, :-1]), tokens[:, 1:])

  def loss_fn(model, batch):
    tokens, (mask,) = batch
    return losses(model, tokens).sum(where=mask), mask.sum(), {'a': mask.any()}

  steps = Steps(name, loss_fn, SGD, 3, model)
  steps([tokens, (mask,)])
  grads = nnx.jit(nnx.grad(lambda m: losses(m, tokens).mean(where=mask)))(model)
  expected = optax.tree.sub(nnx.state(model), grads)
  assert gap(nnx.state(steps.model), expected) < 1e-6


@every
def test_fractional_counts(name):
  batch = gradients([4, 8], count=[0.125, 0.375])
  assert moves(name, SGD, 2, [batch])[0] == [7]


@every
def test_a_superbatch_of_padding_has_the_gradient_0(name):
  assert moves(name, SGD, 2, [gradients([np.nan, 3], count=[0, 0])])[0] == [0]


@splitting
def test_nans_in_a_micro_batch_of_padding_are_dropped(name):
  assert moves(name, SGD, 2, [gradients([np.nan, 3], [0, 1])])[0] == [3]


@every
@pytest.mark.parametrize('w', [0.0, 1.0])  # At 0, every loss is 0 too.
def test_a_loss_that_comes_with_a_count_of_0_is_kept(name, w):
  def positives_only(model, batch):
    return (batch['g'] * model.w[...]).sum(), batch['count'].sum(), ()

  steps = Steps(name, positives_only, SGD, 4, Weight(w))
  steps(gradients([1, 2, 3, 4], count=[1, 0, 0, 0]))
  assert steps.model.w[...] == w - 10


class Doubling(Weight):
  """Its forward pass writes to its weight, as `nnx.WeightNorm`'s does."""

  def __call__(self, g):
    self.w[...] = 2 * self.w[...]
    return g * self.w[...]**2


@every
def test_a_written_weight_starts_each_micro_step_alike_and_is_kept_once(name):
  def loss_fn(model, batch):
    return (model(batch['g']) * batch['count']).sum(), batch['count'].sum(), ()

  tx = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.125))
  batch = gradients([1, 2, 3, 9], count=[1, 1, 1, 0])
  model = Doubling(1.0)
  steps = Steps(name, loss_fn, tx, 4, model)
  steps(batch)
  assert steps.model.w[...] == 2 - 0.125 * (8 * 2 + 0.5 * 2)


@pytest.mark.parametrize('name', ['scan', 'multisteps'])
def test_both_steps_return_stacked_scores_with_names(name):
  steps = Steps(name, linear_loss, SGD, 2, Weight(1.0))
  scores, seen = steps.update(
      steps.model, steps.optimizer, gradients([1, 2, 3, 4]), 2,
      lambda model, grads, _: grads['w'][...])
  assert (scores.loss.tolist(), scores.count.tolist()) == ([3, 7], [2, 2])
  assert seen.tolist() == [3, 7]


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
  assert len(old) >= 5 and all(x.is_deleted() for x in old)


def test_multisteps_is_optaxs_own():
  def snapshot(model, grads, held):
    return jax.tree.map(jnp.copy, held)

  steps = Steps('multisteps', linear_loss, SGD, 3, Weight())
  for _ in range(2):
    rows = steps(gradients([1, 2, 4]), snapshot)
  held = [seen for _, seen in rows]
  assert type(steps.optimizer.tx) is optax.MultiSteps
  assert all(isinstance(x, optax.MultiStepsState) for x in held)
  assert [x.acc_grads['w'][...] for x in held] == [0, 1, 3]
  assert [x.mini_step[...] for x in held] == [0, 1, 2]
  assert steps.optimizer.opt_state.gradient_step[...] == 2
  assert steps.optimizer.step[...] == 6


@every
def test_each_strategy_runs_train_pys_micro_step(name):
  fork = helpers.fork(loss_fn=linear_loss)

  def doubled(*args, micro_step=fork.micro_step):
    grads, scores = micro_step(*args)
    return optax.tree.scale(2, grads), scores

  fork.micro_step, model = doubled, Weight()
  update, tx = fork.strategies(SGD, 2)[name]
  optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
  update(model, optimizer, gradients([1, 3]), 2, lambda *_: None)
  assert model.w[...] == -4


@pytest.mark.skipif(
    not hasattr(nnx, 'set_graph_updates'), reason='needs a newer Flax')
@pytest.mark.parametrize('name', ['scan', 'multisteps'])
def test_tree_mode_gives_the_same_model(name):
  def trained():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs))
    # A new loss gets a new train.py, which reads the mode as it is imported.
    steps = Steps(name, lambda m, x: (m(x).max(), len(x), ()), SGD, 2, model)
    for _ in range(2):
      steps(np.eye(8, 2, dtype='f') + np.arange(8, dtype='f')[:, None])
    return steps.state

  with nnx.set_graph_updates(False), nnx.set_graph_mode(False):
    as_trees = trained()
  assert gap(as_trees, trained()) < 1e-6
