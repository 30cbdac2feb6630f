"""The first edits that people make, and the manual's own."""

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
import helpers
from helpers import gap
from helpers import lines
from helpers import make_config
import input_pipeline
from support import InputError, scores
import train

pytestmark = pytest.mark.usefixtures('tiny_sample')
# As a reader would edit the files, to predict the log of each image's ink.
# Padding with zeros would give that loss a NaN.
REGRESSION = [
  (
    'input_pipeline.py',
    'labels.astype(np.int32))',
    'images.mean((1, 2, 3), "f") / 12)',
  ),
  ('models.py', '(width, num_classes, rngs', '(width, 1, rngs'),
  ('models.py', 'width: int = 2048', 'width: int = 16'),
  (
    'train.py',
    'optax.softmax_cross_entropy_with_integer_labels(logits, labels)',
    '(logits[:, 0] - jnp.log(labels))**2',
  ),
  (
    'train.py',
    'metrics.Accuracy.from_model_output(\n'
    '    logits=logits, labels=labels, mask=mask\n  )',
    "{'error': (losses**0.5).sum(where=mask)}",
  ),
  ('train.py', "  # record['largest']", "  record['largest']"),
]


def test_a_regression_shows_its_tables_and_resumes(tiny, tmp_path):
  helpers.copy_example(tmp_path, tiny)
  for name, old, new in REGRESSION:
    text = (tmp_path / name).read_text()
    assert text.count(old) == 1, old
    (tmp_path / name).write_text(text.replace(old, new))
  config = make_config(model='mlp', learning_rate=0.005, num_epochs=4)
  out = helpers.python(
    '-W',
    'error',
    '-c',
    (
      'import train\n'
      'for path, stop in ("unbroken", -1), ("broken", 4), ("broken", -1):\n'
      f'  train.train_and_evaluate({config.to_dict()} | '
      '{"max_updates": stop, "resume": True}, path)'
    ),
    cwd=tmp_path,
  ).stdout

  assert 'one weight, dense2.bias[0]' in out
  assert 'explain' not in out
  assert out.count("XLA's estimate") == 3
  assert 'Updates so far: 4' in out
  broken, unbroken = tmp_path / 'broken', tmp_path / 'unbroken'
  assert helpers.repeatable_logs(broken) == helpers.repeatable_logs(unbroken)
  first, *_, last = lines(broken / 'metrics.jsonl')
  assert last['train_error'] < first['train_error'] / 2
  row = lines(broken / 'trace.jsonl')[3]
  assert row['difference'] < 1e-6
  assert row['largest'] > 0


def create_model(config, image_shape, num_classes):
  rngs = nnx.Rngs(config.seed)
  model = nnx.Sequential(
    nnx.Linear(np.prod(image_shape), 10, rngs=rngs),
    nnx.Dropout(0.2, rngs=rngs) if config.dropout_rate else nnx.tanh,
    nnx.Linear(10, 10, rngs=rngs),
    nnx.Linear(10, 10, rngs=rngs),
  )
  model.layers[3].kernel = model.layers[2].kernel  # Tied.
  return model


def loss_fn(model, batch):
  mask, labels = batch['mask'], batch['label']
  logits = model(batch['image'].reshape(len(mask), -1) / 255)
  losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
  sums = {
    'even': (labels % 2 == 0).sum(where=mask),
    'pair': jnp.array([1, 2]) * mask.sum(),
  }
  return losses.sum(where=mask), mask.sum(), sums


def weights(model):
  return nnx.state(model, nnx.Param)


def test_own_model_with_stock_dropout_and_a_dict_of_metrics(tmp_path, capsys):
  train = helpers.fork(create_model=create_model, loss_fn=loss_fn)
  config = make_config(dropout_rate=0.2, resume=True)
  unbroken = train.train_and_evaluate(config, tmp_path / 'unbroken')
  out = capsys.readouterr().out
  assert 'explain that: dropout, whose masks depend on the split.' in out
  assert not re.search('Fail|mistake|BatchNorm', out)
  for config.max_updates in 4, -1:
    model = train.train_and_evaluate(config, tmp_path)
  assert gap(weights(model), weights(unbroken)) == 0
  assert gap(weights(train.load_model(tmp_path)), weights(model)) == 0
  last = lines(tmp_path / 'metrics.jsonl')[-1]
  labels = input_pipeline.load('sample')[0].labels
  assert last['train_even'] == approx(np.mean(labels % 2 == 0))
  assert last['train_pair'] == [1, 2]


def test_a_new_key_has_a_default_and_is_compared(
  tmp_path, monkeypatch, small_model
):
  old = make_config(max_updates=1, trace_every=0, resume=True)
  train.train_and_evaluate(old, tmp_path)
  defaults = default.get_config()
  defaults.update(widths=(1, 2), dtype='bfloat16')
  changed = make_config(resume=True, widths=(3,))
  monkeypatch.setattr(default, 'get_config', lambda: defaults)
  with pytest.raises(InputError, match=r'with widths \(was \[1, 2\], now \[3'):
    train.train_and_evaluate(changed, tmp_path)
  for _ in range(2):
    train.train_and_evaluate(old, tmp_path)
  assert 'bfloat16' in (tmp_path / 'config.json').read_text()


def test_metrics_of_every_kind_are_kept():
  @flax.struct.dataclass
  class Both(metrics.Collection):
    square: metrics.Average.from_fun(lambda x: x**2)
    mean: metrics.Average.from_output('x')

  def record(x):
    x = jnp.float32(x)
    return {
      'loss': x.sum(),
      'count': len(x),
      'metrics': {
        'clu': Both.single_from_model_output(x=x),
        'twice': 2 * x.sum(),
      },
    }

  assert scores.average([record([1]), record([3, 5, 7])]) == approx(
    {'loss': 4, 'twice': 8, 'clu.mean': 4, 'clu.square': 21}
  )


def first_update(path, name='scan', **replaced):
  fork = helpers.fork(**{'create_model': helpers.small_model, **replaced})
  fork.train_and_evaluate(make_config(accumulation=name, max_updates=1), path)
  return lines(path / 'trace.jsonl')[-1]


@pytest.mark.parametrize('name', ['scan', 'multisteps'])
def test_a_mistake_in_a_step_shows_in_the_table(tmp_path, capsys, name):
  row = first_update(tmp_path, name, divide=lambda x, *_, **__: x)
  assert 'explain that: a mistake' in capsys.readouterr().out
  assert row['difference'] == approx(15, rel=1e-4)


def test_multisteps_refuses_a_count_that_is_not_the_masks(tmp_path):
  def pixels(model, batch):
    loss, count, sums = train.loss_fn(model, batch)
    return loss, 784 * count, sums

  with pytest.raises(InputError, match='must count as `loss_fn` does'):
    first_update(tmp_path, 'multisteps', loss_fn=pixels)
  assert not helpers.newest(tmp_path)


def test_tied_weights_match_the_whole_batch(tmp_path):
  row = first_update(tmp_path, create_model=create_model, loss_fn=loss_fn)
  assert row['difference'] < 1e-6


def test_an_infinity_that_was_there_from_the_start_is_no_divergence(tmp_path):
  def masked(*args, **shapes):
    model = helpers.small_model(*args, **shapes)
    model.mask = nnx.Variable(jnp.array([0, -jnp.inf]))
    return model

  assert first_update(tmp_path, create_model=masked)['difference'] < 1e-6
  assert helpers.fork(create_model=masked).load_model(tmp_path).mask[1] < -1e38


def test_losses_that_would_broadcast_against_the_mask_are_an_error(monkeypatch):
  monkeypatch.setattr(
    optax,
    'softmax_cross_entropy_with_integer_labels',
    lambda logits, _: logits[:, :1] ** 2,
  )
  batch = next(input_pipeline.batches(input_pipeline.load('sample')[0], 4))
  with pytest.raises(AssertionError):
    train.loss_fn(helpers.small_model(make_config()), batch)


def test_a_mean_loss_is_not_put_down_to_dropout_that_is_off(tmp_path, capsys):
  def idle(_, **shapes):
    model = create_model(make_config(dropout_rate=0.2), **shapes)
    model.layers[1].rate = 0.0
    return model

  def mean(model, batch):
    loss, count, sums = loss_fn(model, batch)
    return loss / count, count, sums

  first_update(tmp_path, create_model=idle, loss_fn=mean)
  assert 'explain that: a mistake' in capsys.readouterr().out


class Coarse(nnx.Module):
  """It computes in bfloat16, and holds an array that is no variable."""

  def __init__(self, *_, **__):
    self.dense = nnx.Linear(784, 10, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    self.table = nnx.data(jnp.linspace(0, 1, 784))

  def __call__(self, x, *_):
    return self.dense(x.reshape(len(x), -1) + self.table.reshape(1, -1))


def test_bfloat16_logits_and_a_bare_array(tmp_path):
  assert first_update(tmp_path, create_model=Coarse)['difference'] < 0.02
  model = helpers.fork(create_model=Coarse).load_model(tmp_path)
  assert gap(model.table, Coarse().table) == 0 < gap(model, Coarse())


class Attention(nnx.Module):
  """Its smallest array, by name, is the key's bias, whose gradient is 0."""

  def __init__(self, *_, **__):
    rngs = nnx.Rngs(0)
    self.embed = nnx.Linear(28, 8, rngs=rngs)
    self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
    self.head = nnx.Linear(8, 10, rngs=rngs)

  def __call__(self, x, *_):
    return self.head(self.attention(self.embed(x[..., 0])).mean(1))


def test_the_table_watches_a_weight_that_moves(tmp_path):
  row = first_update(tmp_path, create_model=Attention)
  assert row['watched'] == 'attention.out.bias[3]'
  assert abs(row['watched_mean']) > 1e-3
  assert row['watched_mean'] == approx(
    row['whole_batch']['watched_grad'], rel=1e-4
  )


def test_a_model_that_writes_its_weights_is_never_saved(tmp_path):
  with pytest.raises(InputError, match='writes the weight linear.kernel'):
    first_update(
      tmp_path,
      create_model=lambda *_, **__: helpers.Normalising(784, 10),
      loss_fn=loss_fn,
    )
  assert not helpers.newest(tmp_path)


@pytest.mark.parametrize('name', ['scan', 'multisteps'])
@pytest.mark.parametrize(
  'spoil, seen',
  [
    (lambda loss: loss * jnp.nan, 'the loss is nan'),
    (
      lambda loss: jnp.sqrt(loss * 0),
      r'the loss is finite \(0\), but .* gradient is nan',
    ),
  ],
)
def test_a_nan_is_described_and_not_blamed_on_the_rate(
  tmp_path, name, spoil, seen
):
  def spoilt(model, batch):
    loss, count, sums = train.loss_fn(model, batch)
    is_chosen = (batch['key'] == chosen_key[None]).all(1).any()
    return jax.lax.cond(is_chosen, spoil, lambda loss: loss, loss), count, sums

  first_batch = next(
    input_pipeline.superbatches(input_pipeline.load('sample')[0], 16, 0, 0)
  )
  chosen_key = first_batch['key'][9]
  where = 'update 1, micro-step 3 of 4, whose count is 4'
  with pytest.raises(FloatingPointError, match=f'{where}, {seen}') as error:
    first_update(tmp_path, name, loss_fn=spoilt)
  assert 'learning_rate' not in str(error.value)
