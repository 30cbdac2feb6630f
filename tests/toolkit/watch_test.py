"""`watch`, on models that are not ours."""

import re

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

from gradaccum import value_and_grad
from gradaccum import watch
from gradaccum.measure import room
import helpers
from helpers import gap
from helpers import gradients
from helpers import linear_loss
from helpers import plain_loss

X = np.random.default_rng(0).normal(size=(512, 8)).astype('f')


def network(*middle):
  rngs = nnx.Rngs(0)
  return nnx.Sequential(
    nnx.Linear(8, 256, rngs=rngs),
    *middle,
    nnx.tanh,
    nnx.Linear(256, 1, rngs=rngs),
  )


def loss_fn(model, x):
  return ((model(x) - 1) ** 2).sum(), len(x), ()


@pytest.fixture(scope='module')
def report():
  return watch(loss_fn, network(), X, 4)


def test_the_table_adds_up_by_eye():
  batch = gradients([8, 99, 1, 3], count=[1, 0, 1, 1])
  report = watch(linear_loss, helpers.Weight(2.0), batch, 2, learning_rate=0.5)
  verdict, table = str(report).split('\n\n')
  assert verdict.startswith('Pass: ')
  lines = [line.split() for line in table.splitlines()]
  assert [line[:6] for line in lines[3:5]] == [
    ['1/2', '1', '16.0000', '+8.0000', '+8.0000', '2.000000'],
    ['2/2', '2', '8.0000', '+4.0000', '+12.0000', '0.000000'],
  ]
  assert lines[5] == ['sum', '3', '24.0000', '+12.0000']
  assert lines[6] == ['sum', '/', 'count', '8.0000', '+4.0000']
  assert lines[7][:4] == ['whole', 'batch', '8.0000', '+4.0000']
  assert 'moves it by SGD at rate 0.5' in words(report)


def test_rows_and_difference(report):
  whole = nnx.grad(lambda m: loss_fn(m, X)[0] / 512)(network())
  flat = np.concatenate([np.ravel(x) for x in jax.tree.leaves(whole)])
  assert report.rows[-1]['accum_norm'] == approx(np.linalg.norm(flat), rel=1e-5)
  assert abs(report.rows[-1]['watched_mean']) == approx(abs(flat).max(), 1e-5)
  assert 0 < report.difference < 1e-6
  assert str(report).startswith('Pass: all 2,561 gradients match')
  assert max(map(len, str(report).splitlines())) <= 100


def test_memory_rises_with_the_activations_and_falls_after(report):
  def rise(row, when):
    return row[f'bytes_after_{when}'] - row['bytes_before']

  first, whole = report.rows[0], report.rows[-1]['whole_batch']
  assert rise(first, 'forward') >= 128 * 256 * 4
  assert rise(whole, 'forward') == approx(4 * rise(first, 'forward'), rel=0.01)
  assert rise(first, 'backward') == 4 * 2561  # The gradient.
  assert first['bytes_before'] - whole['bytes_before'] == 4 * 2561
  assert len({row['bytes_after_forward'] for row in report.rows}) == 1


def test_weights_are_not_counted_as_activations():
  model = nnx.Sequential(
    nnx.Linear(8, 512, rngs=nnx.Rngs(0)),
    nnx.LoRALinear(512, 512, lora_rank=1, rngs=nnx.Rngs(0)),
    nnx.Linear(512, 512, rngs=nnx.Rngs(0)),
  )
  report = watch(loss_fn, model, X[:4], 2, wrt=nnx.LoRAParam)
  row = report.rows[0]
  assert row['bytes_after_forward'] - row['bytes_before'] < 2**16
  assert 'lora_b' in report.weight  # That of lora_a starts at 0.


def test_the_picture(report, tmp_path):
  split, whole = (axes.lines[0].get_ydata() for axes in report.plot().axes)
  assert (len(split), len(whole)) == (12, 3)
  assert max(whole) > 3 * max(split)
  watch(plain_loss, 0.0, X[:4, 0], 2, picture=tmp_path / 'a.png')
  assert (tmp_path / 'a.png').read_bytes().startswith(b'\x89PNG')


def test_it_changes_nothing_and_explains_batchnorm():
  def make():
    rngs = nnx.Rngs(0)
    return network(nnx.BatchNorm(256, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

  def arrays(model):
    return nnx.state(model, nnx.Not(nnx.RngKey))

  model = make()
  report = watch(loss_fn, model, X[:32], 4)
  assert gap(arrays(model), arrays(make())) == 0
  assert report.difference > 0.01
  assert re.match(
    r"Can't tell.*expected with BatchNorm \(model.layers.1\)"
    '.*dropout',
    words(report),
  )
  assert report.verdict.cause == 'coupled'
  assert 'match' not in str(report)
  assert 'frozen' not in str(report)


@pytest.mark.parametrize('batches, k', [(X[:8], 2), ([X[:4], X[4:8]], None)])
def test_it_explains_a_mean_where_a_sum_was_due(batches, k):
  report = watch(
    lambda w, x: (jnp.sin(x @ w).mean(), len(x), ()), X[9], batches, k
  )
  assert report.difference == approx(1, rel=1e-4)
  assert re.match('Fail.*a mean where a sum is due', words(report))
  assert 'reference' not in str(report)


def test_a_plain_pytree_a_stream_and_extra_arguments():
  report = watch(
    lambda p, g, scale: plain_loss(p['a'][1] * scale, g),
    {'a': jnp.ones(2)},
    (np.float32(g) for g in ([1], [2, 3], [4, 5])),
    None,
    2.0,
  )
  assert (report.weight, report.difference) == ('a[1]', approx(0, abs=1e-7))
  assert [row['watched_accumulator'] for row in report.rows] == [2, 12, 30]


def test_different_lengths_have_no_whole_batch():
  report = watch(plain_loss, 0.0, [X[:2, :3], X[:2]])
  assert report.difference is None
  assert 'different lengths' in str(report)


def test_a_chosen_weight_and_wrong_ones():
  model = nnx.Linear(8, 2, rngs=nnx.Rngs(0))
  report = watch(loss_fn, model, X, 2, weight='kernel[7, 1]')
  assert report.rows[0]['watched_value'] == model.kernel[7, 1]
  for weight, message in ('w', 'bias, kernel'), ('bias[2]', r'shape \(2,\)'):
    with pytest.raises(ValueError, match=message):
      watch(loss_fn, model, X, 2, weight=weight)


def test_what_is_over_the_limit_is_skipped(report):
  limit = report.rows[-1]['whole_batch']['bytes_after_forward'] / 2**20 - 0.01
  limited = watch(loss_fn, network(), X, 4, memory_limit_mb=limit)
  assert limited.difference is None
  assert limited.rows[0]['bytes_before']
  assert re.search('Skipped the whole batch.*memory_limit_mb', str(limited))
  assert 'fewer examples' in words(limited)
  assert 'fewer' not in str(report)
  limited = watch(loss_fn, network(), X, 4, memory_limit_mb=0.01)
  assert limited.rows[0]['bytes_before'] is None
  assert limited.rows[0]['grad_norm'] == report.rows[0]['grad_norm']


@pytest.mark.parametrize('limit', [0, 1e-6])
def test_it_follows_the_largest_gradient_even_without_the_replay(limit):
  weights = {'idle': jnp.ones(2), 'busy': jnp.ones(3)}

  def loss(weights, x):
    return (x * weights['busy'][1]).sum(), len(x), ()

  report = watch(loss, weights, jnp.ones(4), 2, memory_limit_mb=limit)
  assert report.weight == 'busy[1]'
  assert (report.rows[0]['bytes_before'] is None) == bool(limit)


def test_an_update_that_is_over_the_limit_is_skipped():
  weights = jnp.zeros(2**22)  # 16 MiB.
  report = watch(
    lambda w, x: (jnp.sin(w * x).sum(), 1, ()),
    weights,
    jnp.ones(2),
    2,
    memory_limit_mb=1,
  )
  assert report.rows == []
  assert report.difference is None
  assert re.match("Can't tell.*Skipped the update: it needs", words(report))


def test_a_whole_batch_that_runs_out_of_memory_is_skipped_but_a_bug_shows():
  def fragile(w, g, message):
    if len(g) > 2:
      raise jax.errors.JaxRuntimeError(message)
    return plain_loss(w, g)

  report = watch(fragile, 0.0, X[:4, 0], 2, 'RESOURCE_EXHAUSTED')
  assert re.match("Can't tell.*whole batch: RESOURCE", words(report))
  with pytest.raises(jax.errors.JaxRuntimeError, match='a bug'):
    watch(fragile, 0.0, X[:4, 0], 2, 'a bug')


def words(report):
  return ' '.join(str(report).split())


@pytest.mark.parametrize(
  'reduce, count, passes',
  [
    (jnp.sum, 4, True),
    (lambda x: x.sum() / 8, 0.5, True),
    (jnp.mean, 1, True),
    (lambda x: x.mean() * 4, 4, False),
    (lambda x: x.sum() + 4 * x[0], 4, False),
    (jnp.mean, 4, False),
  ],
)
def test_a_constant_count_is_never_blamed(reduce, count, passes):
  report = watch(
    lambda w, x: (reduce(jnp.sin(x @ w)), count, ()), X[9], X[:8], 2
  )
  assert (report.verdict is None) == (report.difference < 1e-6) == passes
  assert re.match('Pass' if passes else "Can't tell.*constant", words(report))
  assert f'counts add up to {2 * count:g}, but' in words(report)
  assert 'reference' not in str(report)


@pytest.mark.parametrize('noise', [1, 0])
def test_a_minimum_is_not_blamed(noise):
  x = X[:24]
  y = x @ X[30] + noise * X[32:35].ravel()
  report = watch(
    lambda w, b: (((b[0] @ w - b[1]) ** 2).sum(), len(b[0]), ()),
    np.linalg.lstsq(x, y)[0],
    (x, y),
    4,
  )
  assert re.match("Pass|Can't tell.*minimum", words(report))


def test_no_line_is_over_100_columns():
  def loss(weights, x):
    return -9e6 * weights['layer' * 9].sum() * x.mean(), 1234567 * len(x), ()

  report = watch(loss, {'layer' * 9: jnp.full(1, -1234567.0)}, np.ones(2), 2)
  assert max(map(len, str(report).splitlines())) <= 100
  assert str(report).count('1/2 ') == 2  # The memory went below.


def test_frozen_batchnorm_is_named():
  model = network(nnx.BatchNorm(256, rngs=nnx.Rngs(0)))
  model.eval()
  assert re.search(
    'BatchNorm was frozen.*In training', words(watch(loss_fn, model, X, 4))
  )


def test_the_count_is_not_called_examples():
  tokens = gradients([1] * 4, count=[9, 3, 6, 4])
  text = words(watch(linear_loss, helpers.Weight(), tokens, 2))
  assert '2 micro-batches of 2' in text
  assert 'sum 22' in text
  assert 'micro-step count' in text
  assert 'examples' not in text


def test_a_batch_that_is_split_already_shows_in_its_shape():
  report = watch(loss_fn, network(), X[:16].reshape(2, 8, 8), 2)
  assert 'The loss received batch of shape [1, 8, 8].' in words(report)


def test_many_micro_steps_are_cut_short():
  report = watch(plain_loss, 0.0, X[:64, 0], 64)
  assert len(report.rows) == 64
  assert len(str(report).splitlines()) < 26
  assert '1/64' in str(report)
  assert '64/64' in str(report)


def test_zero_gradients_prove_nothing():
  report = watch(plain_loss, 0.0, np.zeros(4, 'f'), 2)
  assert report.difference is None
  assert "Can't tell" in str(report)


def test_a_whole_batch_of_zeros_gives_no_percentage():
  def loss(w, x):  # Only the whole batch has a mean of 0.
    return w * len(x) * x.mean() ** 2, len(x), ()

  report = watch(loss, 1.0, np.float32([1, 1, -1, -1]), 2)
  assert report.headline == "Can't tell: at k = 1 the result has only zeros."
  assert report.difference is None


@pytest.mark.parametrize(
  'batches', [[X[:2, :3], X[:2]], [np.zeros(2, 'f'), np.zeros(2, 'f')]]
)
def test_only_a_pass_has_no_verdict(batches):
  assert watch(plain_loss, 0.0, batches).verdict.cause == 'unknown'


def test_it_shows_the_gradient_that_trains_when_the_count_has_one():
  def gated(w, x):
    gates = jax.nn.sigmoid(w * x)
    return (gates * x**2).sum(), gates.sum(), ()

  report = watch(gated, 0.5, X[:8, 0], 4)
  trains = value_and_grad(gated, 4)(0.5, X[:8, 0])[1]
  assert report.rows[-1]['watched_mean'] == approx(float(trains), rel=1e-6)
  assert words(report).startswith('Pass')


@pytest.mark.parametrize(
  'size, verdict',
  [(1e-3, 'Fail.*arrays: small'), (1e-7, 'Pass: the.*too small.*: small')],
)
def test_one_small_array_that_is_wrong_is_named(size, verdict):
  def loss(weights, x):
    penalty = size * weights['small']  # Added once per micro-batch.
    return (x @ weights['large']).sum() * 10 + penalty, len(x), ()

  weights = {'large': jnp.ones(8), 'small': jnp.ones(())}
  report = watch(loss, weights, X[:24], 2)
  assert report.difference < 1e-4
  assert re.match(verdict, words(report), re.I)


def test_a_difference_that_there_is_no_room_to_judge_is_not_blamed():
  def loss(w, x):
    if len(x) > 8:
      raise MemoryError
    return jnp.sin(x @ w).mean(), len(x), ()

  text = words(watch(loss, X[9], X[:8], 2))
  assert re.match("Can't tell.*by 100%.*Skipped judging", text)


def test_dropout_is_named_and_batchnorm_is_not():
  report = watch(loss_fn, network(nnx.Dropout(0.5, rngs=nnx.Rngs(0))), X[:8], 2)
  assert re.match("Can't tell.*dropout", words(report))
  assert 'BatchNorm' not in str(report)


def test_state_that_moves_k_times_is_named():
  def averaging(model, x):
    model.average[...] = 0.9 * model.average[...] + 0.1
    return plain_loss(model.w[...], x)

  model = helpers.Weight()
  model.average = nnx.Variable(jnp.zeros(()))
  assert re.match(
    'Pass.*4 times: model.average. It left 0.3439 where the whole batch '
    'leaves 0.1',
    words(watch(averaging, model, X[:4, 0], 4)),
  )


@pytest.mark.parametrize('edges', [3, 4])  # As many as the nodes, or not.
def test_micro_batches_that_do_not_join_are_not_blamed(edges):
  def graph_loss(w, graph):
    messages = jnp.sin(graph['nodes'][graph['edges']] @ w)
    return messages.sum(), len(messages), ()

  graphs = [
    {'nodes': x, 'edges': np.array([1, 2, 0, 2])[:edges]}
    for x in (X[:4], X[4:8])
  ]
  text = words(watch(graph_loss, X[9], graphs))
  assert re.match("Can't tell.*joining", text)
  assert 'BatchNorm' not in text


@pytest.mark.parametrize('divisor, word', [(1, 'Pass'), (None, 'Fail')])
def test_bfloat16_is_not_blamed_and_does_not_hide_a_gross_fault(divisor, word):
  def coarse(w, x):
    y = jnp.tanh(x.astype('bfloat16') @ w.astype('bfloat16')).astype('float32')
    return y.sum() / (divisor or len(x)), len(x), ()

  report = watch(coarse, X[:32].T / 3, X[:64], 4)
  assert report.headline.startswith(word)
  assert report.difference > 1e-4


def test_a_gradient_that_is_rounded_to_bfloat16_weights_is_not_blamed():
  def loss(w, x):
    return ((x.astype('bfloat16') @ w - x[:, 0]) ** 2).sum(), len(x), ()

  report = watch(loss, jnp.asarray(X[99], 'bfloat16'), X[:16], 4)
  assert report.headline.startswith('Pass')


@pytest.mark.parametrize(
  'files',
  [
    ('memory.max', 'memory.current', 'memory.stat'),
    (
      'memory/memory.limit_in_bytes',
      'memory/memory.usage_in_bytes',
      'memory/memory.stat',
    ),
  ],
)
def test_a_containers_limit_bounds_what_is_free(files, tmp_path, monkeypatch):
  monkeypatch.setattr(room, '_CGROUP', tmp_path)
  (tmp_path / 'memory').mkdir()
  cache = 'anon 500\ninactive_file 30\nactive_file 20\ntotal_active_file 20\n'
  for name, text in zip(files, ('1000\n', '700\n', cache), strict=True):
    (tmp_path / name).write_text(text)
  assert room.free_on_host() == 350
  (tmp_path / files[0]).write_text('max\n')
  assert room.free_on_host() > 10**6
