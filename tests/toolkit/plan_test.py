"""`plan`, against XLA's figures for the step that a reader writes."""

import re

from flax import nnx
from flax.training import train_state
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import gradaccum
from gradaccum.measure import memory, tables

ADAM = optax.adam(1e-3)
TOKENS = jax.ShapeDtypeStruct((16, 64), 'int32')
WRAPPERS = {
  'multisteps': optax.MultiSteps,
  'gradaccum.MultiSteps': gradaccum.MultiSteps,
}


def language_model():
  rngs = nnx.Rngs(0)
  return nnx.Sequential(
    nnx.Embed(1000, 64, rngs=rngs),
    nnx.Dropout(0.1, rngs=rngs),
    nnx.LoRALinear(64, 1000, lora_rank=2, rngs=rngs),
  )


def loss_fn(model, tokens, scale=1.0):
  losses = optax.softmax_cross_entropy_with_integer_labels(
    scale * model(tokens), tokens
  )
  return losses.sum(), losses.size, ()


def readers_peak(method, k, donate):
  model, tokens = language_model(), np.zeros(TOKENS.shape, 'int32')
  tx = WRAPPERS[method](ADAM, k) if method in WRAPPERS else ADAM
  optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

  def step(model, optimizer, tokens):
    if method == 'scan':
      accumulate = gradaccum.value_and_grad(loss_fn, k)
      (loss, _), grads = accumulate(model, tokens)
    else:
      graphdef, weights, rest = nnx.split(model, nnx.Param, ...)
      loss, grads = jax.value_and_grad(
        lambda weights: (
          loss_fn(nnx.merge(graphdef, weights, rest, copy=True), tokens)[0]
          / tokens.size
        )
      )(weights)
    optimizer.update(model, grads)
    return loss

  program = nnx.jit(step, donate_argnums=(0, 1) if donate else ())
  tokens = tokens[: len(tokens) // k] if method in WRAPPERS else tokens
  sizes = program.lower(model, optimizer, tokens).compile().memory_analysis()
  return (
    sizes.argument_size_in_bytes
    + sizes.temp_size_in_bytes
    + sizes.output_size_in_bytes
    - sizes.alias_size_in_bytes
  )


@pytest.fixture(scope='module')
def report():
  return gradaccum.plan(
    loss_fn, nnx.eval_shape(language_model), ADAM, TOKENS, memory_limit_mb=7
  )


def words(report):
  return ' '.join(str(report).split())


@pytest.mark.parametrize(
  'key, donate',
  [
    ('peak', True),
    pytest.param('peak_not_donated', False, marks=pytest.mark.slow),
  ],
)
def test_peaks_are_those_of_a_readers_step(report, key, donate):
  assert [(x['method'], x['k'], x['examples']) for x in report.rows] == [
    ('none', 1, 16),
    ('scan', 4, 4),
    ('gradaccum.MultiSteps', 4, 4),
    ('multisteps', 4, 4),
  ]
  for row in report.rows:
    theirs = readers_peak(row['method'], row['k'], donate)
    assert row[key] == approx(theirs, rel=0.05), row['method']
    assert row['peak'] == sum(row[part] for part in tables.PARTS)


def test_k_is_the_smallest_that_fits(report):
  assert report.k == 4 and 'k = 4 is the smallest' in str(report)
  assert 'Leave room for the runtime' in words(report)
  assert report.rows[1]['peak'] <= 7 * 2**20 < readers_peak('scan', 2, True)


def test_it_prints_narrow_and_draws(report):
  assert max(map(len, str(report).splitlines())) <= 100
  (axes,) = report.plot().axes
  assert len(axes.get_yticklabels()) == 4
  assert axes.lines[0].get_xdata() == [7, 7]  # The limit.
  assert 'for one CPU' in axes.get_xlabel() and 'for one CPU' in str(report)


def test_an_nnx_optimizer_is_unwrapped_and_says_what_it_trains():
  model = language_model()
  optimizer = nnx.Optimizer(model, optax.MultiSteps(ADAM, 4), wrt=nnx.LoRAParam)
  (row,) = gradaccum.plan(
    loss_fn,
    model,
    optimizer,
    TOKENS,
    jax.ShapeDtypeStruct((), 'f'),
    memory_limit_mb=1000,
  ).rows
  assert row['params'] == 4 * 2 * (64 + 1000)
  assert row['optimizer_state'] == approx(2 * row['params'], abs=16)


def dense_loss(weights, x):
  return (x @ weights['w']).sum(), len(x), ()


def dense(width, examples, tx=ADAM, limit=0, outputs=None, gpu=None):
  weights = {'w': jax.ShapeDtypeStruct((width, outputs or width), 'f')}
  return gradaccum.plan(
    dense_loss,
    weights,
    tx,
    jax.ShapeDtypeStruct((examples, width), 'f'),
    memory_limit_mb=limit,
    gpu=gpu,
  )


def test_a_batch_that_fits_has_one_row_and_no_accumulator():
  report = dense(8, 4, limit=1)
  (row,) = report.rows
  assert (report.k, row['method'], row['accumulator']) == (1, 'none', 0)
  assert "don't accumulate" in str(report)


def test_where_weights_dominate_it_points_to_the_remedies():
  report = dense(2**17, 3)  # The weights take 65,536 MiB.
  assert report.k is None and 'saves less than 10%' in words(report)
  assert 'docs/memory.md has remedies' in words(report)
  assert 'Pad the superbatch' in words(report)


def test_a_hopeless_limit_is_answered_without_compiling(monkeypatch):
  monkeypatch.setattr(memory, 'peak_of', None)
  report = dense(2**17, 8, limit=1000)
  assert (report.k, report.rows) == (None, [])
  assert 'No k fits 1000 MiB' in str(report)
  assert 'float32[131072, 131072] 3 196,608.00 MiB' in words(report)


def test_a_gpus_limit_is_what_jax_claims_unless_one_is_given():
  assert 'for one T4. No k fits 11188 MiB' in words(dense(2**17, 8, gpu='T4'))
  assert dense(2**17, 8, limit=50, gpu='h100').memory_limit_mb == 50


@pytest.mark.slow
def test_one_example_is_not_blamed_where_the_accumulator_does_not_fit():
  report = dense(1024, 2, optax.chain(optax.clip_by_global_norm(1), ADAM), 14)
  assert report.k is None and 'One example' not in str(report)


@pytest.mark.parametrize(
  'wrap',
  [
    lambda tx: optax.MultiSteps(tx, 4),
    lambda tx: gradaccum.MultiSteps(tx, 4),
    lambda tx: train_state.TrainState.create(apply_fn=None, params={}, tx=tx),
  ],
)
def test_a_wrapped_optimizer_is_sized_as_the_bare_one(wrap):
  assert 'alone take 12.00 MiB' in words(dense(1024, 8, wrap(ADAM), limit=1))


def test_an_optimizer_that_wants_the_loss_gets_it():
  tx = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau())
  assert all(row['peak'] for row in dense(2, 2, tx).rows)


def test_where_logits_fill_the_memory_it_shows_them():
  def loss_fn(weights, tokens):
    losses = optax.softmax_cross_entropy_with_integer_labels(
      weights[tokens] @ weights.T, tokens
    )
    return losses.sum(), losses.size, ()

  report = gradaccum.plan(
    loss_fn,
    jax.ShapeDtypeStruct((32768, 64), 'f'),
    ADAM,
    jax.ShapeDtypeStruct((1, 4096), 'i'),
    memory_limit_mb=400,
  )
  assert report.k is None and len(report.rows) == 1
  assert 'together float32[4096, 32768]' in words(report)
  assert re.search(
    'one example at a time, the temp.*memory.md.*footprint', words(report)
  )
  assert not re.search('remat|accumulator', str(report))


def test_a_superbatch_too_large_for_the_scan_fits_a_micro_batch_at_a_time():
  report = dense(2**20, 2, optax.sgd(0.1), limit=19, outputs=1)
  assert report.k is None and 'fits at k = 2' in words(report)


def test_for_a_prime_number_of_examples_it_advises_padding():
  def loss_fn(w, x):
    return jnp.sort(jnp.outer(x, w)).sum(), len(x), ()

  report = gradaccum.plan(
    loss_fn,
    jax.ShapeDtypeStruct((2**16,), 'f'),
    optax.sgd(0.1),
    jax.ShapeDtypeStruct((11,), 'f'),
    memory_limit_mb=7,
  )
  assert report.k == 11
  assert 'No smaller k splits 11 examples evenly. Pad' in words(report)


@pytest.mark.parametrize(
  'changes, message',
  [
    ({'limit': -1}, 'memory_limit_mb=-1'),
    ({'limit': np.nan}, 'memory_limit_mb=nan'),
    ({'gpu': 'tpu', 'limit': 1}, "gpu='tpu' is unknown"),
    ({'examples': 0}, r'shapes \[\(0, 2\)\]'),
    ({'tx': optax.adam}, 'not a function'),
    ({'tx': optax.lbfgs()}, 'size your own step'),
    ({'tx': optax.chain(gradaccum.MultiSteps(ADAM, 2))}, 'MultiSteps inside'),
  ],
)
def test_bad_input_is_told_what_to_pass(changes, message):
  with pytest.raises((TypeError, ValueError), match=message):
    dense(**{'width': 2, 'examples': 2} | changes)
