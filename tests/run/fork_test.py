"""The first edits that people make. slow/manual_test.py has the docs' own."""

import re

from clu import metrics
import flax
from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

from configs import default
import gradaccum
from gradaccum import run
from gradaccum.errors import InputError
import helpers
from helpers import gap
from helpers import lines
from helpers import make_config
import train


def create_model(config, image_shape, num_classes):
  rngs = nnx.Rngs(config.seed)
  return nnx.Sequential(
      nnx.Linear(np.prod(image_shape), 8, rngs=rngs),
      nnx.Dropout(0.2, rngs=rngs), nnx.Linear(8, num_classes, rngs=rngs))


def loss_fn(model, batch):
  mask, labels = batch['mask'], batch['label']
  logits = model(batch['image'].reshape(len(mask), -1) / 255)
  losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
  sums = {'even': (labels % 2 == 0).sum(where=mask),
          'pair': jnp.array([1, 2]) * mask.sum()}
  return losses.sum(where=mask), mask.sum(), sums


@pytest.fixture(scope='module')
def colours(tmp_path_factory):
  """47 classes of 9 x 10 colour images."""
  path = tmp_path_factory.mktemp('data') / 'colours.npz'
  x = np.random.default_rng(0).integers(256, size=(47, 9, 10, 3), dtype='u1')
  np.savez(path, x_train=x, y_train=range(47), x_test=x[:5], y_test=range(5))
  return str(path)


def weights(model):
  return nnx.state(model, nnx.Param)


def test_own_model_with_stock_dropout_and_a_dict_of_metrics(
    colours, tmp_path, capsys):
  train = helpers.fork(create_model=create_model, loss_fn=loss_fn)
  unbroken = train.train_and_evaluate(make_config(colours), tmp_path / 'a')
  out = capsys.readouterr().out
  assert 'one weight, layers.2.bias[3]' in out
  assert "Can't tell" in out and 'dropout' in out and 'BatchNorm' not in out
  for limit in 4, -1:
    model = train.train_and_evaluate(
        make_config(colours, resume=True, max_updates=limit), tmp_path)
  assert gap(weights(model), weights(unbroken)) == 0
  assert gap(weights(train.load_model(tmp_path)), weights(model)) == 0
  last = lines(tmp_path / 'metrics.jsonl')[-1]
  assert (last['train_even'], last['test_even']) == approx((24 / 47, 3 / 5))
  assert last['train_pair'] == [1, 2]
  norms = lines(tmp_path / 'trace.jsonl')[0]['layer_grad_norms']
  assert set(norms) == {'layers.0', 'layers.2'}
  assert len(list(tmp_path.glob('*.png'))) == 3


def test_k_may_not_change_under_a_forks_own_batchnorm(colours, tmp_path):
  def normalised(*args):
    norm = nnx.BatchNorm(270, rngs=nnx.Rngs(0))
    return nnx.Sequential(norm, create_model(*args))

  train = helpers.fork(loss_fn=loss_fn, create_model=normalised)
  config = make_config(colours, max_updates=1, trace_every=0, resume=True)
  train.train_and_evaluate(config, tmp_path)
  config.accum_steps = 2
  with pytest.raises(InputError, match='with accum_steps'):
    train.train_and_evaluate(config, tmp_path)


def test_the_cnn_takes_its_sizes_from_the_data(colours, tmp_path):
  config = make_config(colours, max_updates=1, trace_every=0)
  train.train_and_evaluate(config, tmp_path)
  logits = jax.eval_shape(train.load_model(tmp_path), jnp.ones((2, 9, 10, 3)))
  assert logits.shape == (2, 47)


@pytest.mark.usefixtures('small_model')
def test_a_new_key_has_a_default_and_is_compared(tiny, tmp_path, monkeypatch):
  old = make_config(tiny, max_updates=1, trace_every=0, resume=True)
  train.train_and_evaluate(old, tmp_path)
  defaults = default.get_config()
  defaults.widths = 1, 2
  changed = make_config(tiny, resume=True, widths=(3,))
  monkeypatch.setattr(default, 'get_config', lambda: defaults)
  with pytest.raises(InputError, match=r'widths \(was \[1, 2\], now \[3\]'):
    train.train_and_evaluate(changed, tmp_path)
  train.train_and_evaluate(old, tmp_path)
  assert 'widths' in (tmp_path / 'config.json').read_text()


def test_metrics_of_every_kind_are_kept():
  @flax.struct.dataclass
  class Both(metrics.Collection):
    square: metrics.Average.from_fun(lambda x: x**2)
    mean: metrics.Average.from_output('x')

  def score(x):
    x = jnp.float32(x)
    return x.sum(), len(x), {
        'clu': Both.single_from_model_output(x=x), 'loss': 2 * x.sum()}

  assert run.means([score([1]), score([3, 5, 7])]) == approx({
      'loss': 4, 'metric_loss': 8, 'clu.mean': 4, 'clu.square': 21})


def first_table(tiny, path, capsys, name='scan', **replaced):
  fork = helpers.fork(create_model=helpers.small_model, **replaced)
  config = make_config(tiny, accumulation=name, max_updates=1)
  fork.train_and_evaluate(config, path)
  return capsys.readouterr().out


@pytest.mark.parametrize('name', ['scan', 'multisteps'])
def test_a_mistake_in_a_step_shows_in_the_table(tiny, tmp_path, capsys, name):
  out = first_table(tiny, tmp_path, capsys, name, divide=lambda x, *_: x)
  assert 'Fail: ' in out and 'Pass' not in out
  assert 'not what it got' in ' '.join(out.split())
  last = lines(tmp_path / 'trace.jsonl')[-1]
  assert last['difference'] == approx(15, rel=1e-4)
  assert last['watched_mean'] == approx(last['watched_accumulator'])


def test_the_table_shows_the_move_of_a_forks_optimizer(tiny, tmp_path, capsys):
  out = first_table(tiny, tmp_path, capsys, create_optimizer=lambda *_: (
      optax.adam(0.25), optax.constant_schedule(0.25)))
  assert re.search('moved the weight by [+-]0.2500,.*Plain SGD would',
                   ' '.join(out.split()))


def test_a_fork_may_leave_out_choose_k(tiny, tmp_path, capsys):
  def fit(**overrides):
    config = make_config(tiny, max_updates=1, **overrides)
    with run.begin(config, tmp_path, default.get_config()) as job:
      model = helpers.small_model(job.config, job.image_shape, job.num_classes)
      tx, schedule = train.create_optimizer(job.config, job.updates_per_epoch)
      optimizer = nnx.Optimizer(model, job.watched(tx), wrt=nnx.Param)
      job.start(model, optimizer, train.scan_update, train.loss_fn, schedule)
      for epoch in job.epochs():
        for batch in epoch:
          observe = job.observer(batch)
          job.log(train.scan_update(model, optimizer, batch, 4, observe))
        job.end_epoch(train.evaluate(nnx.clone(model), job.test_set, 4))

  fit()
  assert re.search('(?s)Pass: .*scan, 4 x 4.*Test acc', capsys.readouterr().out)
  with pytest.raises(InputError, match='over memory_limit_mb'):
    fit(memory_limit_mb=0.01)


def test_a_forks_stock_convolution_gets_quick_conv(colours, tmp_path):
  def convolutional(config, image_shape, num_classes):
    return nnx.Sequential(nnx.Conv(1, 47, (270,), padding='VALID',
                                   rngs=nnx.Rngs(0)))

  def conv_loss(model, batch):
    return loss_fn(lambda x: model(x[..., None])[:, 0], batch)

  fork = helpers.fork(create_model=convolutional, loss_fn=conv_loss)
  config = make_config(colours, max_updates=1, trace_every=0)
  [layer] = fork.train_and_evaluate(config, tmp_path).layers
  assert layer.conv_general_dilated is gradaccum.quick_conv


def test_an_infinity_that_was_there_from_the_start_is_no_divergence(
    tiny, tmp_path):
  def masked(*args):
    model = helpers.small_model(*args)
    model.mask = nnx.Variable(jnp.array([0, -jnp.inf]))
    return model

  def remembering(config, updates):
    tx, schedule = train.create_optimizer(config, updates)
    best = optax.GradientTransformation(
        lambda _: jnp.array(jnp.inf, 'f'), lambda x, best, _: (x, best))
    return optax.chain(tx, best), schedule

  fork = helpers.fork(create_model=masked, create_optimizer=remembering)
  for updates in 1, 2:
    fork.train_and_evaluate(make_config(
        tiny, max_updates=updates, resume=True, trace_every=0), tmp_path)
  assert fork.load_model(tmp_path).mask[1] == -np.inf


@pytest.mark.parametrize('chosen', [None, 'bfloat16'])
def test_the_table_uses_the_highest_precision_unless_one_was_chosen(
    tiny, tmp_path, capsys, chosen):
  def as_on_a_tpu(model, batch):
    """Rounds in a way that depends on the batch's size, as tiling does."""
    precision = jax.config.jax_default_matmul_precision
    seen.add(precision)
    loss, *rest = train.loss_fn(model, batch)
    error = 0 if precision == 'highest' else 0.01 * len(batch['mask'])
    return loss * (1 + error), *rest

  seen = set()
  with jax.default_matmul_precision(chosen):
    out = first_table(tiny, tmp_path, capsys, loss_fn=as_on_a_tpu)
    assert jax.config.jax_default_matmul_precision == chosen
  assert seen == ({chosen} if chosen else {None, 'highest'})
  assert ('Pass: all' in out) == (chosen is None)
