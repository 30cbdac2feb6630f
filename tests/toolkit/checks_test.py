"""The checks, on loops that are right and on loops with a known mistake."""

import functools
import re
import tracemalloc

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

from gradaccum import check
from gradaccum import check_training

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
    gradient(W.astype(dtype), piece) / k for piece in np.split(x, k)
  )


@pytest.mark.parametrize('batch', [EVEN, UNEVEN])
def test_a_pass_asks_for_unequal_counts_only_if_they_were_equal(batch):
  report = check(right, batch, 4)
  assert report
  assert report.cause is None
  assert 'Adam' in report.text
  assert ('unequal counts' in report.text) == (batch is EVEN)


def test_equal_counts_hide_a_mean_of_means():
  assert check(mean_of_means, EVEN, 4)


@pytest.mark.parametrize(
  'loop, used, remedy',
  [
    (lambda b, k: sum(means(b, k)), [1] * 4, 'Divide the sum by the count.'),
    (lambda b, k: sum(means(b, k)) / k**2, [1 / 16] * 4, '0.25 times those'),
    (mean_of_means, [0.25] * 4, 'mean of means'),
    (lambda b, k: means(b, k)[-1], [0, 0, 0, 1], 'Some are lost'),
    (lambda b, k: means(b, k)[-1] / k, [0, 0, 0, 0.25], 'cleared too early'),
  ],
)
def test_wrong_weights_are_named(loop, used, remedy):
  report = check(loop, UNEVEN, 4)
  assert not report
  assert report.cause == 'weighting'
  assert report.right == approx([0.4, 0.1, 0.2, 0.3], abs=1e-5)
  assert report.used == approx(used, abs=1e-5)
  assert remedy in report.text


def test_the_sentence():
  assert check(lambda b, k: sum(means(b, k)), EVEN, 4).text == (
    'Fail: k = 4 changes the result by 300%. Your loop weights the '
    '4 micro-batches 1, 1, 1, 1. The whole batch weights them 0.25 each. '
    'Divide the sum by the count.'
  )


def test_a_slight_mean_of_means_is_not_taken_for_rounding():
  batch = X, np.repeat([1, 1.002, 1, 1], 4)
  assert check(mean_of_means, batch, 4).cause == 'weighting'


@pytest.mark.parametrize(
  'loss',
  [
    lambda y: jnp.sin(jax.nn.standardize(y, axis=0)).mean(),  # BatchNorm.
    lambda y: optax.softmax_cross_entropy(  # Contrastive.
      y[:, :3] @ y[:, 3:].T, jnp.eye(len(y))
    ).mean(),
  ],
)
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
  assert report.cause == 'unknown'
  assert 'clipping' in report.text
  assert f'{report.difference:.0%}' in report.text


@pytest.mark.parametrize(
  'g, count, combine, cause, used',
  [
    ([1, 2, 3, 4], [1] * 4, np.mean, None, None),
    ([1, 2, 3, 4], [1] * 4, np.sum, 'weighting', [1, 1]),
    ([8, 9, 9, 0, 0, 0], [1, 0, 0, 1, 1, 1], np.mean, 'weighting', [0.5, 0.5]),
  ],
)
def test_a_model_of_one_weight(g, count, combine, cause, used):
  def loop(batch, k):
    return combine([np.average(g, weights=n) for g, n in pieces(batch, k)])

  report = check(loop, (np.array(g), np.array(count)), 2)
  assert (report.cause, report.used) == (cause, used and approx(used))


def test_one_weight_cannot_hide_coupled_examples():
  def loop(g, k):  # The loss is w * mean(g)**2.
    return np.mean([piece.mean() ** 2 for piece in np.split(g, k)])

  assert check(loop, np.array([0, 0, 2, 2]), 2).cause == 'coupled'


@pytest.mark.parametrize(
  'result, message',
  [
    ({}, 'no arrays'),
    (None, 'no arrays'),
    (np.zeros(3), 'only zeros'),
    (np.array([1, np.nan]), 'NaN'),
  ],
)
def test_it_never_passes_on_nothing(result, message):
  report = check(lambda *_: result, X, 4)
  assert not report
  assert message in report.text


def test_a_nan_from_a_micro_batch_of_padding():
  with np.errstate(invalid='ignore'):
    report = check(mean_of_means, (X, np.arange(16) < 12), 4)
  assert not report
  assert '0 / 0' in report.text


@pytest.mark.parametrize('k, message', [(1, 'k = 2 or more'), (3, 'multiple')])
def test_a_k_that_tests_nothing_is_refused(k, message):
  with pytest.raises(ValueError, match=message):
    check(right, EVEN, k)


@pytest.mark.parametrize('k', [2, 3, 12])
def test_bfloat16_is_not_a_bug_and_hides_none(k):
  x = RNG.normal(size=(24, 12)).astype('f')
  loop = jax_loop(lambda y: jnp.tanh(y).mean(), jnp.bfloat16)
  report = check(loop, x, k)
  assert report
  assert report.difference > 1e-4
  assert check(lambda x, k: k * loop(x, k), x, k).cause == 'weighting'


def test_a_gpus_reduced_precision_is_not_a_bug():
  def loop(batch, k):  # Ten bits of mantissa, as in TensorFloat-32.
    return sum(np.float16(g).astype('f') for g in means(batch, k)) / k

  report = check(loop, EVEN, 4)
  assert report
  assert report.difference > 1e-4


@pytest.mark.parametrize('seed', range(10))
def test_any_weighting_is_recovered(seed):
  rng = np.random.default_rng(seed)
  counts, used = rng.uniform(0.1, 2, 16), rng.uniform(0.1, 1, 4)

  def loop(batch, k):
    return np.tensordot(used if k > 1 else [1], means(batch, k), 1)

  report = check(loop, (X, counts), 4)
  assert report.used == approx(used, abs=1e-5)
  assert report.right == approx(
    counts.reshape(4, 4).sum(1) / counts.sum(), abs=1e-5
  )


def stepped(loop, rate):
  """Returns the weights after SGD, in float32."""
  return lambda batch, k: W - np.float32(rate * loop(batch, k))


def never_divided(batch, k):
  return sum(means(batch, k))


def clipped(loop, limit):
  def clipped_loop(batch, k):
    g = loop(batch, k)
    return g * min(1, limit / np.linalg.norm(g))

  return clipped_loop


@pytest.mark.parametrize('rate', [1e-3, 1e-4])
def test_weights_in_place_of_their_change(rate):
  report = check(stepped(never_divided, rate), EVEN, 4)
  assert not report
  assert 'after minus before' in report.text
  assert check(stepped(mean_of_means, rate), EVEN, 4)


def test_when_the_last_micro_batch_is_padding():
  def loop(batch, k):
    real = [summed(*p) / p[1].sum() for p in pieces(batch, k) if p[1].any()]
    return sum(real) if real else np.nan * W

  assert not check(stepped(loop, 1e-5), (X, np.arange(16) < 12), 4)


def test_with_one_weight():
  def loop(g, k):
    return np.float32(1 - 1e-3 * sum(x.mean() for x in np.split(g, k)))

  report = check(loop, np.arange(1.0, 9), 4)
  assert not report
  assert 'after minus before' in report.text


def test_weights_that_never_move_are_no_pass():
  assert check(stepped(mean_of_means, 1e-12), EVEN, 4).cause == 'unknown'


def test_a_move_that_is_lost_in_rounding_is_not_called_coupled():
  loop = stepped(mean_of_means, 1e-6)
  report = check(lambda b, k: loop(b, k) - W, UNEVEN, 4)
  assert report.cause in ('weighting', 'unknown')
  assert 'BatchNorm' not in report.text


def test_adams_first_move_hides_the_cause():
  def loop(batch, k):
    g = mean_of_means(batch, k)
    return -1e-3 * g / (np.abs(g) + 1e-8)

  report = check(loop, UNEVEN, 4)
  assert report.cause == 'unknown'
  assert 'plain SGD, or use check_training' in report.text


def test_clipping_once_at_the_end_is_not_blamed():
  report = check(clipped(mean_of_means, 0.1), UNEVEN, 4)
  assert not report
  assert 'once' not in report.text
  assert 'mean of means' in report.text


def test_one_weight_that_is_clipped_early_is_not_called_coupled():
  def loop(g, k):
    return np.mean([np.clip(x.mean(), -1, 1) for x in np.split(g, k)])

  assert check(loop, np.array([12, -8]), 2).cause == 'unknown'


@pytest.mark.parametrize(
  'loop, batch',
  [
    (clipped(never_divided, 1), EVEN),
    (clipped(lambda g, k: k * g.mean(), 1), np.arange(1.0, 5)),
  ],
)
def test_a_pass_says_what_clipping_hides(loop, batch):
  report = check(loop, batch, 4)
  assert report
  assert re.search('If the result is clipped.*k times too large', report.text)


def test_a_right_loop_is_never_told_that_it_clips():
  def mean(g, k):
    return np.mean([piece.mean(0) for piece in np.split(g, k)], 0)

  # Every example's gradient has the same largest number, as if it were clipped.
  gradients = np.column_stack([np.full(16, 5.0), X])
  report = check(mean, gradients, 4)
  assert report
  assert re.findall(r'[^.]*clip', report.text) == [' If the result is clip']


def test_a_pass_says_so_if_one_number_never_changes():
  assert 'the same number' in check(lambda *_: 1.0, X, 4).text
  assert 'the same number' not in check(lambda x, k: x.mean(), X, 4).text


def test_the_same_error_at_every_k_needs_a_reference():
  def loop(batch, k):
    return {'w': right(batch, k)['w'] * 18 / 26}

  truth = right(UNEVEN, 1)
  assert check(loop, UNEVEN, 4)
  assert check(right, UNEVEN, 4, reference=truth)
  report = check(loop, UNEVEN, 4, reference=truth)
  assert not report
  assert f'{18 / 26:.3f} times the reference' in report.text


@pytest.mark.parametrize('reference', [X, np.nan * W, 0 * W, W])
def test_any_other_reference_fails(reference):
  assert not check(right, UNEVEN, 4, reference=reference)


@pytest.mark.parametrize('loop', [right, mean_of_means])
@pytest.mark.parametrize('reference', [0 * W, {}])  # PyTorch leaves zeros out.
def test_a_reference_of_zeros_gives_no_percentage(loop, reference):
  report = check(loop, UNEVEN, 4, reference=reference)
  assert report.text.startswith('Fail')
  assert 'The reference has only zeros.' in report.text
  assert 'inf' not in report.text
  assert report.difference is None or np.isfinite(report.difference)


def test_a_reference_that_is_zero_wherever_it_is_sampled():
  def loop(batch, k):
    return np.resize(right(batch, k)['w'], 2**17)

  reference = np.zeros(2**17)
  reference[12345] = 1
  report = check(loop, UNEVEN, 4, reference=reference)
  assert report.difference == approx(np.linalg.norm(loop(UNEVEN, 1)), rel=0.05)


def test_a_tiny_reference_gives_a_short_figure_and_no_false_factor():
  report = check(right, UNEVEN, 4, reference=1e-30 * W)
  assert re.search(r'differs from the reference by [\d.]+e\+3\d%', report.text)


def test_a_whole_batch_of_zeros_gives_no_percentage():
  report = check(lambda batch, k: (k - 1) * W, EVEN, 4)
  assert report.text == "Can't tell: at k = 1 the result has only zeros."


def test_a_small_array_that_is_wrong_is_named():
  def loop(batch, k):
    last = means(batch, k)[-1][0] / k
    return {'dense': mean_of_means(batch, k), 'norm': {'scale': 1e-5 * last}}

  report = check(loop, EVEN, 4)
  assert report.cause == 'weighting'
  assert report.difference < 1e-4
  assert '1 of the 2 arrays: norm.scale.' in report.text


@pytest.mark.parametrize('size, factor', [(1e-7, 4), (1e-5, 1.02), (1e-7, 1)])
def test_an_array_that_is_too_small_to_judge_is_named(size, factor):
  def loop(batch, k):
    g = mean_of_means(batch, k)
    return {'large': g, 'tiny': size * g * (factor if k > 1 else 1)}

  text = check(loop, EVEN, 4).text
  assert ('judge were 1 of the 2 arrays: tiny' in text) == (factor != 1)


def test_one_wrong_number_among_many_does_not_pass():
  def loop(batch, k):
    g = np.resize(mean_of_means(batch, k), 2**17)
    g[12345] += 10 * (k > 1)
    return g

  report = check(loop, EVEN, 4)
  assert not report
  assert report.difference == approx(
    10 / np.linalg.norm(loop(EVEN, 1)), rel=1e-4
  )


def test_an_array_too_small_to_set_against_the_reference_is_named():
  def loop(batch, k, factor=5):
    w = right(batch, k)['w']
    return {'w': w, 'tiny': factor * 1e-8 * w}

  wrong, same = (
    check(loop, UNEVEN, 4, reference=loop(UNEVEN, 1, x)).text for x in (1, 5)
  )
  assert 'Too small to judge were 1 of the 2 arrays: tiny' in wrong
  assert same.startswith('Pass')
  assert 'tiny' not in same


def test_a_sum_divided_by_k_is_told_its_factor():
  def loop(batch, k):
    return {'w': sum(summed(*p) for p in pieces(batch, k)) / k}

  text = check(loop, UNEVEN, 4, reference=right(UNEVEN, 1)).text
  assert 'result is 2.5 times the reference' in text
  assert 'by the count' in text
  assert 'mean is due' not in text


@pytest.mark.parametrize('noise', [1, 1e-3, 0])
@pytest.mark.parametrize('seed', range(8))
def test_at_a_minimum_no_right_loop_fails_and_no_wrong_one_passes(seed, noise):
  rng = np.random.default_rng(seed)
  x = rng.normal(size=[(64, 5), (24, 20), (12, 1), (200, 40)][seed % 4])
  y = x @ rng.normal(size=x.shape[1]) + noise * rng.normal(size=len(x))
  w, *batch = map(np.float32, (np.linalg.lstsq(x, y)[0], x, y))

  def loop(batch, k):
    return sum(x.T @ (x @ w - y) / len(x) for x, y in pieces(batch, k)) / k

  assert not check(loop, batch, 4).text.startswith('Fail')
  assert not check(lambda batch, k: k * loop(batch, k), batch, 4)


def test_rounding_in_terms_that_cancel_is_not_taken_for_a_mean_of_means():
  # In this draw, the rounding errors happen to fit a weighting.
  numbers = np.random.default_rng(117).normal(size=75)[50:]
  x = numbers[:12, None]
  y = x[:, 0] * numbers[12] + 1e-3 * numbers[13:]
  w, *batch = map(np.float32, (np.linalg.lstsq(x, y)[0], x, y))

  def loop(batch, k):
    return sum(x.T @ (x @ w - y) / len(x) for x, y in pieces(batch, k)) / k

  assert not check(loop, batch, 4).text.startswith('Fail')


def test_a_penalty_per_micro_batch_is_not_called_coupled():
  def loop(batch, k):
    return sum(summed(*p) + 0.01 * W for p in pieces(batch, k)) / len(batch[0])

  report = check(loop, EVEN, 4)
  assert report.cause == 'unknown'
  assert 'penalty' in report.text


def test_equal_examples():
  batch = np.tile(X[:1], (12, 1)), np.ones(12)
  assert check(mean_of_means, batch, 3)
  assert not check(never_divided, batch, 3)


def test_an_nnx_state_is_named_by_its_paths():
  def loop(batch, k):
    model = nnx.Linear(12, 6, rngs=nnx.Rngs(0))
    model.kernel[...] = mean_of_means(batch, k)
    model.bias[...] = never_divided(batch, k)[0]
    return nnx.state(model)

  assert '1 of the 2 arrays: bias.' in check(loop, EVEN, 4).text


def test_a_scalar_in_the_batch_is_refused_by_name():
  with pytest.raises(ValueError, match='temperature'):
    check(right, {'x': X, 'temperature': 0.1}, 4)


def one_weight_loop(bug=None, momentum=0, rate=lambda step: 1, drop_last=False):
  """Each example is its own gradient."""

  def train(data, micro_batch_size, k):
    w = accumulator = velocity = updates = 0
    batches = [
      data[i : i + micro_batch_size]
      for i in range(0, len(data), micro_batch_size)
    ]
    batches = [
      x for x in batches if len(x) == micro_batch_size or not drop_last
    ]
    for i, batch in enumerate(batches):
      due = min(k, len(batches) - updates * k)
      accumulator += np.mean(batch) / {'sum': 1, 'over k': k}.get(bug, due)
      if (i + 1) % k == 0 or (i + 1 == len(batches) and bug != 'dropped'):
        velocity = momentum * velocity + accumulator
        w -= rate(i if bug == 'schedule' else updates) * velocity
        accumulator *= bug == 'never cleared'
        updates += 1
    return {'w': w}

  return train


@pytest.mark.parametrize('data', [np.arange(1.0, 9), list(range(1, 15))])
@pytest.mark.parametrize(
  'bug, cause',
  [
    (None, None),
    ('sum', 'first_update'),
    ('never cleared', 'later_updates'),
    ('dropped', 'remainder'),
    ('over k', 'remainder'),
  ],
)
def test_training_says_where_it_first_departs(data, bug, cause):
  assert check_training(one_weight_loop(bug), data, 1, 4).cause == cause


@pytest.mark.parametrize(
  'options',
  [
    {'momentum': 0.9},
    {'momentum': 0.99},
    {'rate': lambda step: step + 1},
    {'rate': lambda step: step},
    {'rate': lambda step: step == 0},
  ],
)
def test_momentum_and_schedules_are_not_taken_for_a_full_accumulator(options):
  assert check_training(one_weight_loop(**options), np.arange(1.0, 13), 1, 4)


@pytest.mark.parametrize('count', [64, 70])
@pytest.mark.parametrize('shuffle', [False, True])
@pytest.mark.parametrize('bug', [None, 'dropped', 'sum'])
def test_drop_last_leaves_the_remainder_unjudged(count, shuffle, bug):
  def train(data, *sizes):
    data = np.random.default_rng(0).permutation(data) if shuffle else data
    return one_weight_loop(bug, 0.5, drop_last=True)(data, *sizes)

  report = check_training(train, np.sin(np.arange(count)), 4, 4)
  assert report.cause == ('first_update' if bug == 'sum' else 'unknown')
  assert bug == 'sum' or re.match("Can't tell.*drop_last", report.text)


def test_a_remainder_that_fills_k_does_not_stand_for_a_short_one():
  def train(flushes, data, size, k):
    starts = range(0, len(data) - (0 if flushes else size * (k - 1)), size * k)
    return functools.reduce(
      lambda w, i: w / 2 + data[i : i + size * k].mean(), starts, 0
    )

  data = np.sin(np.arange(79))
  wrong, right = (
    check_training(functools.partial(train, flushes), data, 4, 4)
    for flushes in (False, True)
  )
  assert wrong.cause == 'remainder'
  assert right
  assert 'after 16, 48, 47, 40 examples' in right.text


def test_a_difference_is_given_as_a_share_of_an_update():
  report = check_training(one_weight_loop('sum'), np.ones(8), 1, 4)
  assert report.difference == 3
  assert '300% of an update' in report.text


def test_a_failure_says_how_much_of_the_data_it_took():
  report = check_training(one_weight_loop('dropped'), np.arange(34.0), 1, 4)
  assert 'after 10 of the 34 examples' in report.text


def test_a_schedule_that_counts_micro_steps():
  train = one_weight_loop('schedule', rate=lambda step: 1 - step // 4 / 8)
  report = check_training(train, np.arange(1.0, 13), 1, 4)
  assert report.cause == 'later_updates'
  assert 'schedule' in report.text


def test_training_that_never_moves_is_no_pass():
  report = check_training(lambda *_: W, X, 2, 2)
  assert report.cause == 'unknown'
  assert 'never updated' in report.text


def test_an_unseeded_shuffle():
  def train(data, *sizes):
    return one_weight_loop(momentum=0.5)(RNG.permutation(data), *sizes)

  assert check_training(train, X[:, 0], 2, 2).cause == 'random'


@pytest.mark.parametrize('size, k', [(4, 1), (4, 4), (0, 2)])
def test_training_that_tests_nothing_is_refused(size, k):
  with pytest.raises(ValueError, match='k = 2 or more, and two superbatches'):
    check_training(one_weight_loop(), X, size, k)


@pytest.mark.parametrize('momentum', [0.995, 0.999])
@pytest.mark.parametrize('data', [np.arange(1.0, 13), X[:12, 0]])
def test_a_high_momentum_is_not_blamed(momentum, data):
  report = check_training(one_weight_loop(momentum=momentum), data, 1, 4)
  assert report.cause in (None, 'unknown')
  assert 'Fail' not in report.text


def test_curvature_does_not_hide_an_accumulator_that_is_never_cleared():
  def train(data, size, k):  # The loss is (w - example)**2 / 2.
    w = accumulator = 0
    for i in range(0, len(data), size * k):
      accumulator += w - data[i : i + size * k].mean()
      w -= 0.005 * accumulator
    return w

  report = check_training(train, np.arange(1.0, 13), 1, 4)
  assert report.cause == 'later_updates'
  assert 'zero_grad' in report.text


def test_a_pass_says_what_a_few_updates_cannot_show():
  train = one_weight_loop('schedule', rate=lambda step: 1 - step / 1e9)
  report = check_training(train, np.arange(1.0, 13), 1, 4)
  assert report.text.startswith('Pass: ')
  assert 'long schedule' in report.text
  assert 'zero_grad' in report.text


def token_mean(sentences):
  return np.concatenate(sentences).mean(0)


def test_a_mean_of_means_fails_on_data_sorted_by_length():
  lengths = np.repeat([1, 2, 5, 9], 24)
  data = [RNG.normal(size=(n, 12)) for n in lengths]

  def train(data, size, k, pool):
    w = 0
    for i in range(0, len(data), size * k):
      batches = [data[j : j + size] for j in range(i, len(data), size)]
      w = w / 2 + pool(batches[:k])
    return w

  wrong = functools.partial(
    train, pool=lambda batches: np.mean([*map(token_mean, batches)], 0)
  )
  right = functools.partial(
    train, pool=lambda batches: token_mean(sum(batches, []))
  )
  assert check_training(wrong, data, 2, 4).cause == 'first_update'
  assert check_training(right, data, 2, 4)


@pytest.mark.parametrize('lengths', [[1, 5, 2, 7, 3, 3, 8, 1], [6] * 8])
def test_a_list_holds_examples(lengths):
  sentences = [RNG.normal(size=(n, 12)) for n in lengths]

  def loop(batch, k):
    size = len(batch) // k
    return np.mean(
      [token_mean(batch[i : i + size]) for i in range(0, len(batch), size)], 0
    )

  cause = 'weighting' if len(set(lengths)) > 1 else None
  assert check(loop, sentences, 4).cause == cause


def test_a_list_of_inputs_and_labels_is_a_pytree():
  assert check(mean_of_means, list(UNEVEN), 4).cause == 'weighting'


@pytest.mark.parametrize('k', [2, 8])
def test_the_search_for_a_cause_takes_a_few_copies_of_the_weights(k):
  x = np.random.default_rng(0).normal(size=(4, 8, 2**19)).astype('f')

  def loop(ids, k):
    return [
      sum(np.tanh(array[g % 8].mean(0)) for g in np.split(ids, k))
      for array in x
    ]

  tracemalloc.start()
  assert not check(loop, np.arange(k), k)
  _, peak = tracemalloc.get_traced_memory()
  tracemalloc.stop()
  assert peak < 8 * x[:, 0].nbytes + k * x[0, 0].nbytes  # The latter is `loop`.


@pytest.mark.parametrize('rows, width', [(64, 16), (4, 2)])
def test_a_long_sum_that_saturates_in_bfloat16_is_not_blamed(rows, width):
  table = jax.random.normal(jax.random.key(0), (rows, width))

  @jax.jit
  @jax.grad
  def gradient(table, tokens):
    return jnp.sin(table.astype('bfloat16')[tokens].astype('float32')).sum()

  def loop(tokens, k):
    return sum(np.array(gradient(table, x)) for x in np.split(tokens, k)) / 1000

  tokens = np.random.default_rng(0).zipf(1.5, size=(16, 256)) % rows
  report = check(loop, tokens, 4)
  assert report.cause == 'rounding'
  assert report.difference > 0.15


def test_bfloat16_does_not_pass_a_small_array_that_is_wrong():
  loop = jax_loop(lambda y: jnp.tanh(y).mean(), jnp.bfloat16)
  assert not check(lambda x, k: (loop(x, k), 1e-3 * k / len(x)), X, 4)


def test_a_few_flipped_signs_are_not_blamed():
  def train(data, size, k):  # As Lion does, if one number rounds differently.
    w = np.zeros(72)
    for i in range(0, len(data), size * k):
      signs = np.sign(summed(data[i : i + size * k], np.ones(1))).ravel()
      signs[0] *= -1 if k > 1 else 1
      w = w / 2 - signs
    return w

  assert check_training(train, X, 2, 2).cause == 'rounding'
