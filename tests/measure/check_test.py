"""`check`, on loops that are right and on loops with a known mistake."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

from gradaccum import check

RNG = np.random.default_rng(0)
W = RNG.normal(size=(12, 6)).astype('f') / 3
X = RNG.normal(size=(16, 12)).astype('f')
MASK = (np.arange(4)[None] < np.array([4, 1, 2, 3])[:, None]).ravel()
UNEVEN, EVEN = (X, MASK), (X, np.ones(16, bool))


def pieces(batch, k):
  return zip(*(np.split(x, k) for x in batch), strict=True)


def summed(x, mask):
  """The gradient of a summed loss, in NumPy."""
  return x.T @ (np.tanh(x @ W) * mask[:, None])


def means(batch, k):
  return [summed(x, mask) / mask.sum() for x, mask in pieces(batch, k)]


def right(batch, k):
  return {'w': sum(summed(*p) for p in pieces(batch, k)) / batch[1].sum()}


def mean_of_means(batch, k):
  return sum(means(batch, k)) / k


def jax_loop(loss, dtype=jnp.float32):
  gradient = jax.jit(jax.grad(lambda w, x: loss(x.astype(dtype) @ w)))
  return lambda x, k: sum(
      gradient(W.astype(dtype), piece) / k for piece in np.split(x, k))


@pytest.mark.parametrize('batch', [EVEN, UNEVEN])
def test_a_correct_loop_passes_and_hears_what_that_cannot_show(batch):
  report = check(right, batch, 4)
  assert report and report.cause is None
  assert 'mean of means' in report.text and 'Adam' in report.text


def test_equal_counts_hide_a_mean_of_means():
  assert check(mean_of_means, EVEN, 4)


@pytest.mark.parametrize('loop, used, remedy', [
    (lambda b, k: sum(means(b, k)), [1] * 4, 'Divide the sum by the count.'),
    (lambda b, k: sum(means(b, k)) / k**2, [1 / 16] * 4, 'too often'),
    (mean_of_means, [0.25] * 4, 'mean of means'),
    (lambda b, k: means(b, k)[-1], [0, 0, 0, 1], 'Clear the accumulator'),
    (lambda b, k: means(b, k)[-1] / k, [0, 0, 0, 0.25], 'Clear the accum')])
def test_wrong_weights_are_named(loop, used, remedy):
  report = check(loop, UNEVEN, 4)
  assert not report and report.cause == 'weighting'
  assert report.right == approx([0.4, 0.1, 0.2, 0.3], abs=1e-5)
  assert report.used == approx(used, abs=1e-5)
  assert remedy in report.text


def test_the_sentence():
  assert check(lambda b, k: sum(means(b, k)), EVEN, 4).text == (
      'Your loop weights the 4 micro-batches 1, 1, 1, 1. The whole batch '
      'weights them 0.25 each. Divide the sum by the count.')


def test_a_slight_mean_of_means_is_not_taken_for_rounding():
  batch = X, np.repeat([1, 1.002, 1, 1], 4)
  assert check(mean_of_means, batch, 4).cause == 'weighting'


@pytest.mark.parametrize('loss', [
    lambda y: jnp.sin(jax.nn.standardize(y, axis=0)).mean(),  # BatchNorm.
    lambda y: optax.softmax_cross_entropy(  # Contrastive.
        y[:, :3] @ y[:, 3:].T, jnp.eye(len(y))).mean()])
def test_coupled_examples(loss):
  assert check(jax_loop(loss), X, 4).cause == 'coupled'


def test_unseeded_dropout():
  def loop(batch, k):
    return right((batch[0] * RNG.integers(2, size=(16, 12)), batch[1]), k)

  assert check(loop, EVEN, 4).cause == 'random'


def test_clipping_each_micro_batch_by_its_norm():
  def loop(batch, k):
    return sum(g / np.linalg.norm(g) for g in means(batch, k)) / k

  assert 'clipped' in check(loop, EVEN, 4).text


def test_a_difference_that_no_weighting_explains():
  def loop(batch, k):
    total = sum(means(batch, k)) / k
    return total if k == 1 else np.clip(total, -0.1, 0.1)

  report = check(loop, EVEN, 4)
  assert report.cause == 'unknown' and 'clipping' in report.text
  assert f'{report.difference:.2g}' in report.text


@pytest.mark.parametrize('g, count, combine, cause, used', [
    ([1, 2, 3, 4], [1] * 4, np.mean, None, None),
    ([1, 2, 3, 4], [1] * 4, np.sum, 'weighting', [1, 1]),
    ([8, 9, 9, 0, 0, 0], [1, 0, 0, 1, 1, 1], np.mean, 'weighting', [0.5, 0.5])])
def test_a_model_of_one_weight(g, count, combine, cause, used):
  def loop(batch, k):
    return combine([np.average(g, weights=n) for g, n in pieces(batch, k)])

  report = check(loop, (np.array(g), np.array(count)), 2)
  assert (report.cause, report.used) == (cause, used and approx(used))


def test_one_weight_cannot_hide_coupled_examples():
  def loop(g, k):  # The loss is w * mean(g)**2.
    return np.mean([piece.mean()**2 for piece in np.split(g, k)])

  assert check(loop, np.array([0, 0, 2, 2]), 2).cause == 'coupled'


@pytest.mark.parametrize('result, message', [
    ({}, 'no arrays'), (None, 'no arrays'), (np.zeros(3), 'only zeros'),
    (np.array([1, np.nan]), 'NaN')])
def test_it_never_passes_on_nothing(result, message):
  report = check(lambda *_: result, X, 4)
  assert not report and message in report.text


def test_a_nan_from_a_micro_batch_of_padding():
  with np.errstate(invalid='ignore'):
    report = check(mean_of_means, (X, np.arange(16) < 12), 4)
  assert not report and '0 / 0' in report.text


@pytest.mark.parametrize('k, message', [(1, 'k = 2 or more'), (3, 'multiple')])
def test_a_k_that_tests_nothing_is_refused(k, message):
  with pytest.raises(ValueError, match=message):
    check(right, EVEN, k)


@pytest.mark.parametrize('k', [2, 3, 12])
def test_bfloat16_is_not_a_bug_and_hides_none(k):
  x = RNG.normal(size=(24, 12)).astype('f')
  loop = jax_loop(lambda y: jnp.tanh(y).mean(), jnp.bfloat16)
  report = check(loop, x, k)
  assert report and report.difference > 1e-4
  assert check(lambda x, k: k * loop(x, k), x, k).cause == 'weighting'


def test_a_gpus_reduced_precision_is_not_a_bug():
  def loop(batch, k):  # Ten bits of mantissa, as in TensorFloat-32.
    return sum(np.float16(g).astype('f') for g in means(batch, k)) / k

  report = check(loop, EVEN, 4)
  assert report and report.difference > 1e-4


@pytest.mark.parametrize('seed', range(10))
def test_any_weighting_is_recovered(seed):
  rng = np.random.default_rng(seed)
  counts, used = rng.uniform(0.1, 2, 16), rng.uniform(0.1, 1, 4)

  def loop(batch, k):
    return np.tensordot(used if k > 1 else [1], means(batch, k), 1)

  report = check(loop, (X, counts), 4)
  assert report.used == approx(used, abs=1e-5)
  assert report.right == approx(
      counts.reshape(4, 4).sum(1) / counts.sum(), abs=1e-5)


def test_a_pytorch_loop():
  torch = pytest.importorskip('torch')
  torch.manual_seed(0)
  model = torch.nn.Sequential(
      torch.nn.Linear(12, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 3))
  batch = torch.tensor(X), torch.arange(16) % 3

  def loop(batch, k, divide=True):
    model.zero_grad()
    for x, y in zip(*(x.chunk(k) for x in batch), strict=True):
      loss = torch.nn.functional.cross_entropy(model(x), y)
      (loss / k if divide else loss).backward()
    return [p.grad for p in model.parameters()]

  assert check(loop, batch, 4).cause == 'random'
  model.eval()
  assert check(loop, batch, 4)
  report = check(lambda b, k: loop(b, k, divide=False), batch, 4)
  assert report.used == approx([1] * 4, abs=1e-4)
  model, batch = model.bfloat16(), (batch[0].bfloat16(), batch[1])
  assert check(loop, batch, 4)
