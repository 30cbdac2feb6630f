"""`plan`, against XLA's figures for the step that a reader writes."""

import dataclasses
import io
import re
import sys

from flax import nnx
from flax.training import train_state
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import gradaccum
from gradaccum.measure import advice, memory, tables
import helpers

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
  assert report.k == 4
  assert report.rows[1]['peak'] <= 7 * 2**20
  assert 'k = 4 is the smallest' in words(report)
  assert 'Leave room for the runtime' in words(report)


def test_the_table_says_by_how_much_the_k_before_missed(report):
  assert report.missed['k'] == 2
  assert report.missed['peak'] == approx(
    readers_peak('scan', 2, True), rel=0.01
  )

  mib = report.missed['peak'] / 2**20
  line = f'2 8 - {mib:.2f} MiB {mib - 7:.2f} MiB over ({mib / 7 - 1:.0%})'
  assert line in words(report)


def test_the_table_says_when_a_step_only_just_fits(report):
  limit_mb = report.rows[1]['peak'] / 2**20 + 0.125
  assert 'only just' not in words(
    dataclasses.replace(report, memory_limit_mb=99)
  )
  tight = dataclasses.replace(report, memory_limit_mb=limit_mb)
  assert 'only just: 0.12 MiB to spare' in words(tight)


def test_the_advice_gives_the_share_of_the_weights_and_their_cure(report):
  row = report.rows[1]
  size = row['params'] + row['model_state'] + row['optimizer_state']
  assert (
    f'{size / row["peak"]:.0%} ({size / 2**20:.2f} MiB) is the weights and '
    f'the optimizer\'s state. See "{advice.WEIGHTS}".'
  ) in words(report)


@pytest.mark.parametrize(
  'name',
  ['DONATE', 'SPLIT', 'RECOMPUTE', 'CHUNKS', 'HALF_PRECISION', 'WEIGHTS'],
)
def test_each_section_that_the_advice_names_is_in_the_manual(name):
  assert f'## {getattr(advice, name)}\n' in helpers.page('docs/memory.md')


def pasted(report, **names):
  """Returns the step that the report's last lines define."""
  code = str(report).partition('The step to paste:')[2]
  scope = {'gradaccum': gradaccum, 'nnx': nnx, 'optax': optax, **names}
  exec(code, scope)
  return scope['step']


def test_the_pasted_step_has_the_peak_in_the_table(report):
  model = language_model()
  optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
  step = pasted(report, loss_fn=loss_fn)
  peak = memory.peak_of(step, model, optimizer, TOKENS)
  assert peak == report.rows[1]['peak']


def test_the_pasted_step_takes_wrt_and_extra_arguments():
  def scaled_loss(model, x, scale, mode):
    assert mode == 'train'
    return scale * (model(x) ** 2).sum(), len(x), ()

  model = nnx.LoRALinear(3, 2, lora_rank=1, rngs=nnx.Rngs(0))
  optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.LoRAParam)
  inputs = np.ones((4, 3), 'f'), jnp.float32(2), 'train'
  weights = nnx.state(model, nnx.LoRAParam)
  grads = nnx.grad(lambda model: scaled_loss(model, *inputs)[0] / 4)(model)
  expected = optax.tree.sub(weights, nnx.state(grads, nnx.LoRAParam))

  report = gradaccum.plan(
    scaled_loss, model, optimizer, *inputs, memory_limit_mb=1
  )
  pasted(report, scaled_loss=scaled_loss)(model, optimizer, *inputs)
  assert helpers.gap(nnx.state(model, nnx.LoRAParam), expected) < 1e-6


@pytest.mark.parametrize(
  'tx',
  [
    optax.scale(-1.0),  # It would refuse `value=`, and the next one needs it.
    optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau()),
  ],
)
def test_the_pasted_step_trains_a_plain_pytree(tx):
  step = pasted(dense(2, 4, tx, limit=1), dense_loss=dense_loss, tx=tx)
  weights = {'w': jnp.zeros((2, 2))}
  weights, *_ = step(weights, tx.init(weights), np.full((4, 2), 3, 'f'))
  np.testing.assert_allclose(weights['w'], -3)


class Terminal(io.StringIO):
  def isatty(self):
    return True


class NotebookOutput(io.StringIO):
  __module__ = 'ipykernel.iostream'


@pytest.mark.parametrize(
  'name, stream', [('stderr', Terminal), ('stdout', NotebookOutput)]
)
def test_a_waiting_reader_sees_each_compile(monkeypatch, name, stream):
  monkeypatch.setattr(sys, name, stream())
  dense(2, 2, limit=1)
  shown = getattr(sys, name).getvalue()
  assert 'Compiling step 1: the whole batch' in shown
  assert 'Compiling step 2: the whole batch, not donated' in shown


def test_a_log_file_gets_no_progress(capsys):
  dense(2, 2, limit=1)
  assert capsys.readouterr() == ('', '')


def test_it_prints_narrow(report):
  assert max(map(len, str(report).splitlines())) <= 100


def test_it_draws_each_line_of_its_table_and_the_limit(report):
  (axes,) = report.plot().axes
  assert len(axes.get_yticklabels()) == 5
  assert axes.lines[0].get_xdata() == [7, 7]
  assert 'for one CPU' in axes.get_xlabel()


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


def test_where_weights_dominate_they_come_first_in_the_advice():
  report = dense(2**17, 3)  # The weights take 65,536 MiB.
  assert report.k is None
  assert report.code is None
  assert 'saves less than 10%' in words(report)
  assert 'memory.md: - 75% (196,608.00 MiB) is the weights' in words(report)
  assert 'Pad the superbatch' in words(report)


def test_a_hopeless_limit_is_answered_without_compiling(monkeypatch):
  monkeypatch.setattr(memory, 'peak_of', None)
  report = dense(2**17, 8, limit=1000)
  assert (report.k, report.rows) == (None, [])
  assert 'No k fits 1,000 MiB' in str(report)
  assert 'float32[131072, 131072] 3 196,608.00 MiB' in words(report)


def test_a_gpus_limit_is_what_jax_claims_unless_one_is_given():
  assert 'for one T4. No k fits 11,188 MiB' in words(dense(2**17, 8, gpu='T4'))
  assert dense(2**17, 8, limit=50, gpu='h100').memory_limit_mb == 50


@pytest.mark.slow
def test_where_the_gradient_does_not_fit_activations_are_not_blamed():
  report = dense(1024, 2, optax.chain(optax.clip_by_global_norm(1), ADAM), 14)
  assert report.k is None
  assert 'is temporaries in the shapes of arguments' in words(report)
  assert 'activations' not in str(report)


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
  assert report.k is None
  assert len(report.rows) == 1
  first_advice = words(report).split(' - ')[1]
  assert re.search(r'^9\d% .* float32\[4096, 32768\]', first_advice)
  assert f'If it holds logits, see "{advice.CHUNKS}"' in first_advice
  assert 'nnx.remat' not in str(report)


def test_a_superbatch_too_large_for_the_scan_fits_a_micro_batch_at_a_time():
  report = dense(2**20, 2, optax.sgd(0.1), limit=19, outputs=1)
  assert report.k is None and 'fits at k = 2' in words(report)


def test_the_advice_accounts_for_the_accumulator_and_the_batch():
  report = dense(2**20, 8, optax.sgd(0.1), limit=5, outputs=1)
  percentages = re.findall(r'^- (\d+)%', str(report), re.MULTILINE)
  assert sum(map(int, percentages)) == approx(100, abs=2)
  assert 'is the batch itself' in words(report)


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


# The worked example of docs/memory.md. slow/gpu_test.py checks its peaks.


@pytest.fixture(scope='module')
def example():
  helpers.page('docs/memory.md')
  return pytest.importorskip('benchmarks.memory')


def small_gradient(example, source):
  source = example.replace(source, '32000, 512, 8, 6, 512', '50, 16, 2, 2, 8')
  source = source.replace('chunk_size = LENGTH', 'chunk_size = LENGTH // 2')
  return example.gradient(example.run(source))


@pytest.fixture(scope='module')
def first_gradient(example):
  return small_gradient(example, example.programs()['At first'])


@pytest.mark.slow
@pytest.mark.parametrize(
  'heading, tolerance',
  [
    (advice.DONATE, 1e-5),
    (advice.SPLIT, 1e-5),
    (advice.RECOMPUTE, 1e-5),
    (advice.CHUNKS, 1e-5),
    (advice.HALF_PRECISION, 5e-3),  # float16 has about three digits.
  ],
)
def test_each_change_in_the_manual_keeps_the_gradient(
  example, first_gradient, heading, tolerance
):
  grads = small_gradient(example, example.programs()[heading])
  assert example.difference(grads, first_gradient) < tolerance


@pytest.mark.slow
def test_chunks_that_forget_the_mask_would_be_noticed(example, first_gradient):
  source = example.replace(
    example.programs()[advice.CHUNKS],
    "batch['mask'].reshape",
    "jnp.ones_like(batch['mask']).reshape",
  )
  grads = small_gradient(example, source)
  assert example.difference(grads, first_gradient) > 0.1


@pytest.mark.slow
def test_the_count_of_arithmetic_agrees_with_a_count_by_hand(example):
  # For one token's forward pass. The backward pass takes twice as many.
  blocks = 6 * (12 * 512**2 + 2 * 512 * 512)
  logits = 512 * 32000
  last_layers = 6 * 4 * 512**2  # No gradient needs their results again.
  at_first = 3 * (blocks + logits)
  recomputed = at_first + blocks - last_layers
  by_hand = [at_first] * 3 + [recomputed] + [recomputed + logits] * 2

  programs = map(example.run, example.programs().values())
  counted = [example.arithmetic(program) / (64 * 512) for program in programs]
  assert counted == by_hand
