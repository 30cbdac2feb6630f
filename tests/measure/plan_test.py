"""`plan`, against XLA's figures for the step that a reader writes."""

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import gradaccum
from gradaccum.measure import memory

ADAM = optax.adam(1e-3)
TOKENS = jax.ShapeDtypeStruct((16, 64), 'int32')


def language_model():
  rngs = nnx.Rngs(0)
  return nnx.Sequential(
      nnx.Embed(1000, 64, rngs=rngs), nnx.Dropout(0.1, rngs=rngs),
      nnx.LoRALinear(64, 1000, lora_rank=2, rngs=rngs))


def loss_fn(model, tokens, scale=1.0):
  losses = optax.softmax_cross_entropy_with_integer_labels(
      scale * model(tokens), tokens)
  return losses.sum(), losses.size, ()


def plan(limit=0, **options):
  return gradaccum.plan(
      loss_fn, nnx.eval_shape(language_model), ADAM, TOKENS,
      memory_limit_mb=limit, **options)


def readers_peak(method, k, donate, wrt=nnx.Param):
  model, tokens = language_model(), np.zeros(TOKENS.shape, 'int32')
  tx = optax.MultiSteps(ADAM, k) if method == 'multisteps' else ADAM
  optimizer = nnx.Optimizer(model, tx, wrt=wrt)

  def step(model, optimizer, tokens):
    if method == 'scan':
      accumulate = gradaccum.value_and_grad(loss_fn, k, wrt=wrt)
      (loss, _), grads = accumulate(model, tokens)
    else:
      loss, grads = nnx.value_and_grad(
          lambda model: loss_fn(model, tokens)[0] / tokens.size,
          argnums=nnx.DiffState(0, wrt))(model)
    optimizer.update(model, grads)
    return loss

  program = nnx.jit(step, donate_argnums=(0, 1) if donate else ())
  tokens = tokens[:len(tokens) // k] if method == 'multisteps' else tokens
  sizes = program.lower(model, optimizer, tokens).compile().memory_analysis()
  return (sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
          + sizes.output_size_in_bytes - sizes.alias_size_in_bytes)


@pytest.fixture(scope='module')
def report():
  return plan(7)


def test_peaks_are_those_of_a_readers_step(report):
  assert [(x['method'], x['k'], x['examples']) for x in report.rows] == [
      ('none', 1, 16), ('scan', 4, 4), ('multisteps', 4, 4)]
  for row in report.rows:
    for key, donate in ('peak', True), ('peak_not_donated', False):
      theirs = readers_peak(row['method'], row['k'], donate)
      assert row[key] == approx(theirs, rel=0.05), (row['method'], key)


def test_k_is_the_smallest_that_fits(report):
  assert report.k == 4 and 'k = 4 is the smallest' in str(report)
  assert report.rows[1]['peak'] <= 7 * 2**20 < readers_peak('scan', 2, True)


def test_it_prints_narrow_and_draws(report):
  assert max(map(len, str(report).splitlines())) <= 100
  assert len(report.plot().axes[0].get_yticklabels()) == 3


def test_without_a_limit_there_is_no_k_and_lora_keeps_little():
  report = plan(wrt=nnx.LoRAParam)
  *_, scan, _ = report.rows
  assert report.k is None and scan['accumulator'] == 4 * 2 * (64 + 1000)
  assert scan['peak'] == approx(
      readers_peak('scan', scan['k'], True, nnx.LoRAParam), rel=0.05)


def test_a_batch_that_fits_needs_no_accumulation():
  report = gradaccum.plan(
      loss_fn, language_model(), ADAM, TOKENS,
      jax.ShapeDtypeStruct((), 'f'), memory_limit_mb=1000)
  assert report.k == 1 and "don't accumulate" in str(report)
  assert {row['method'] for row in report.rows if row['k'] == 1} == {
      'none', 'scan', 'multisteps'}


def dense_loss(weights, x):
  return jnp.tanh(x @ weights['w']).sum(), len(x), ()


HUGE = {'w': jax.ShapeDtypeStruct((2**17, 2**17), 'f')}  # 64 GiB.
ROWS = jax.ShapeDtypeStruct((8, 2**17), 'f')


def test_where_weights_dominate_it_says_what_would_help():
  text = ' '.join(str(gradaccum.plan(dense_loss, HUGE, ADAM, ROWS)).split())
  assert "accumulation won't help" in text and 'Adafactor' in text


def test_a_hopeless_limit_is_answered_without_compiling(monkeypatch):
  monkeypatch.setattr(memory, 'peak_of', None)
  report = gradaccum.plan(dense_loss, HUGE, ADAM, ROWS, memory_limit_mb=1000)
  assert report.k is None and 'No k fits 1000 MiB' in str(report)


@pytest.mark.parametrize('limit', [-1, np.nan])
def test_a_senseless_limit_is_refused(limit):
  with pytest.raises(ValueError, match='memory_limit_mb'):
    plan(limit)
