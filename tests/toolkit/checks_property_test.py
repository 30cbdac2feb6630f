"""No broken loop passes and no right one fails, over seeded random models."""

import functools
import os

import numpy as np
import pytest

from gradaccum import check
from gradaccum import check_training

SEEDS = range(int(os.environ.get('CHECK_SEEDS', 8)))


def exact(x):
  return np.asarray(x, 'f')


def bfloat16(x):
  """Rounds to 8 bits, but keeps the type, so that it can only be measured."""
  fraction, exponent = np.frexp(exact(x))
  return np.ldexp(np.round(fraction * 256) / 256, exponent)


class Problem:
  """A classifier, its data, and a k. `shift` has a true gradient of zero."""

  def __init__(self, seed, rounded=exact, superbatches=1):
    rng = np.random.default_rng(seed)
    self.k, self.m = int(rng.choice([2, 3, 4, 8])), int(rng.choice([2, 3, 8]))
    inputs, hidden, classes = rng.integers([4, 8, 3], [24, 48, 10])
    self.rounded = rounded
    self.weights = {
      name: rounded(x)
      for name, x in {
        'first': rng.normal(size=(inputs, hidden)) / inputs**0.5,
        'scale': np.ones(hidden),
        'shift': np.zeros(1),
        'last': rng.normal(size=(hidden, classes)) / hidden**0.5,
        'bias': np.zeros(classes),
      }.items()
    }

    # Each superbatch starts with a micro-batch that counts more than the rest.
    rows = superbatches * self.k * self.m
    heavy = np.arange(rows) % (self.k * self.m) < self.m
    self.data = {
      'x': rounded(rng.normal(size=(rows, inputs))),
      'y': rng.integers(classes, size=rows),
      'count': exact(rng.integers(1, 4, rows) + 4 * heavy),
    }

  def gradient(self, w, batch, divisor):
    r, x = self.rounded, batch['x']
    hidden = r(np.tanh(r(x @ w['first'])))
    scaled = r(hidden * w['scale'])
    odds = np.exp(r(scaled @ w['last'] + w['bias'] + w['shift']))
    error = odds / odds.sum(1, keepdims=True)
    error[np.arange(len(x)), batch['y']] -= 1
    error = r(error * r(batch['count'][:, None] / divisor))
    back = r(error @ w['last'].T)
    return {
      'first': r(x.T @ r(back * w['scale'] * (1 - hidden**2))),
      'scale': r((back * hidden).sum(0)),
      'shift': r(error.sum().reshape(1)),
      'last': r(scaled.T @ error),
      'bias': r(error.sum(0)),
    }

  def accumulate(self, w, batch, k, bug, total=None):
    total = total or dict.fromkeys(w, 0)
    for start in range(0, len(batch['x']), size := -(-len(batch['x']) // k)):
      piece = {name: x[start : start + size] for name, x in batch.items()}
      divisor = {
        'mean of means': piece['count'].sum() * k,
        'never divided': piece['count'].sum(),
        'divided twice': batch['count'].sum() * k,
      }.get(bug, batch['count'].sum())
      for name, g in self.gradient(w, piece, divisor).items():
        lost = bug == 'last only' or (bug, name) == ('one array', 'scale')
        total[name] = g if lost else self.rounded(total[name] + g)
    return total


def clipped(grads, limit):
  norm = np.sqrt(sum((g**2).sum() for g in grads.values()))
  return {name: g * min(1, limit / norm) for name, g in grads.items()}


def each(f):
  return lambda w, grads: {name: f(w[name], grads[name]) for name in w}


def weights(rate):
  return each(lambda w, g: w - exact(rate) * g)


def move(rate, over=1):
  return each(lambda w, g: ((w - exact(rate) * g) - w) / exact(over))


FORMS = {
  'gradient': lambda w, g: g,
  'clipped': lambda w, g: clipped(g, 0.05),
  'clipped at times': lambda w, g: clipped(g, 1.5),
  'clipped by value': each(lambda w, g: np.clip(g, -0.02, 0.02)),
  'adam': each(lambda w, g: (w - exact(1e-3) * g / (abs(g) + 1e-8)) - w),
  'move over rate': move(1e-2, over=1e-2),
  **{f'move at {rate}': move(rate) for rate in (1, 1e-3, 1e-6)},
  **{f'weights at {rate}': weights(rate) for rate in (1, 1e-2, 1e-4, 1e-6)},
}
BUGS = [
  'mean of means',
  'never divided',
  'divided twice',
  'last only',
  'one array',
]
# Adam's epsilon lets a little of a wrong scale through; bfloat16 has 8 bits.
LOST = {exact: 1e-4, bfloat16: 2**-6}


def distance(result, right):
  return max(
    np.abs(result[name] - x).sum() / (np.abs(x).sum() or 1)
    for name, x in right.items()
    if name != 'shift'
  )


@pytest.mark.parametrize(
  'form, rounded',
  [
    *((form, exact) for form in FORMS),
    *((form, bfloat16) for form in ('gradient', 'clipped', 'move at 1')),
  ],
)
def test_check(form, rounded):
  for seed in SEEDS:
    p = Problem(seed, rounded)
    for bug in None, *BUGS:

      def loop(batch, k, p=p, bug=bug):
        return FORMS[form](p.weights, p.accumulate(p.weights, batch, k, bug))

      report, where = check(loop, p.data, p.k), (seed, bug)
      if bug and report:
        # Clipping and Adam hide a wrong scale, and a tiny rate may hide all.
        # Then the bug must leave the result as a right loop would return it.
        right = loop(p.data, p.k, bug=None)
        assert distance(loop(p.data, p.k), right) <= LOST[rounded], where
        assert 'wrong scale' in report.text
        continue
      assert bool(report) == (bug is None), (where, report)
      assert report.cause not in ('coupled', 'random'), (where, report)
      if report.cause == 'rounding':  # Only where the form hides the fault.
        is_clipped = bug == 'one array' and form.startswith('clip')
        assert is_clipped or form == 'adam' or '1e-06' in form, (where, report)
      if bug and form in ('gradient', 'move at 1'):
        assert report.cause == 'weighting', (where, report)


def test_a_move_of_a_few_last_bits_is_not_called_coupled():
  p = Problem(seed=17)  # Few draws come this close.

  def loop(batch, k):
    return move(1e-6)(p.weights, p.accumulate(p.weights, batch, k, 'one array'))

  assert check(loop, p.data, p.k).cause == 'unknown'


def train(p, optimizer, bug, data, micro_batch_size, k):
  """One epoch, with a seeded shuffle, a schedule and clipping."""
  w, size = dict(p.weights), micro_batch_size * k
  first, second, total = dict.fromkeys(w, 0), dict.fromkeys(w, 0), None
  order = np.random.default_rng(0).permutation(len(data['x']))
  for update, start in enumerate(range(0, len(order), size)):
    rows = order[start : start + size]
    pieces = -(-len(rows) // micro_batch_size)
    if pieces < k and bug == 'dropped':
      break

    batch = {name: x[rows] for name, x in data.items()}
    total = p.accumulate(
      w, batch, pieces, bug, total if bug == 'kept' and k > 1 else None
    )
    share = pieces / k if bug == 'remainder over k' else 1
    grads = clipped({name: g * share for name, g in total.items()}, 100)
    rate = 1 - update * (k if bug == 'schedule' else 1) / 40
    for name, g in grads.items():
      if optimizer == 'adam':
        first[name] = 0.9 * first[name] + 0.1 * g
        second[name] = 0.99 * second[name] + 0.01 * g**2
        g = first[name] / (np.sqrt(second[name]) + 1e-8)
      w[name] = w[name] - exact(rate * RATES[optimizer]) * g
  return w


RATES = {'sgd': 0.1, 'slow sgd': 1e-4, 'adam': 1e-3}
STAGES = {
  None: None,
  'last only': 'first_update',
  'one array': 'first_update',
  'kept': 'later_updates',
  'schedule': 'later_updates',
  'dropped': 'remainder',
  'remainder over k': 'remainder',
}


@pytest.mark.parametrize(
  'optimizer, rounded',
  [*((name, exact) for name in RATES), ('sgd', bfloat16), ('adam', bfloat16)],
)
def test_check_training(optimizer, rounded):
  for seed in SEEDS:
    p = Problem(seed, rounded, superbatches=3)
    for bug, cause in STAGES.items():
      if rounded is bfloat16 and bug == 'schedule':
        continue  # It changes the rate by a few percent, as bfloat16 does.
      report = check_training(
        lambda *args, p=p, bug=bug: train(p, optimizer, bug, *args),
        p.data,
        p.m,
        p.k,
      )
      # In bfloat16 only a gross difference fails, and one update may make none.
      allowed = [cause]
      if rounded is bfloat16 and cause == 'first_update':
        allowed.append('later_updates')
      if rounded is bfloat16 and bug in (None, 'one array', 'remainder over k'):
        allowed.append('rounding')
      assert report.cause in allowed, (seed, bug, report)


def test_under_adam_a_mean_of_means_is_put_down_to_the_first_update():
  for seed in SEEDS:
    p = Problem(seed, superbatches=3)
    loop = functools.partial(train, p, 'adam', 'mean of means')
    assert check_training(loop, p.data, p.m, p.k).cause == 'first_update', seed


@pytest.mark.slow
@pytest.mark.parametrize(
  'optimizer, dtype',
  [('AdamW', 'bfloat16'), ('Muon', 'float32'), (None, 'bfloat16')],
)
def test_coarse_arithmetic_is_not_blamed_on_a_transformer(optimizer, dtype):
  verdicts = pytest.importorskip('benchmarks.verdicts')
  judge = verdicts.check
  if optimizer:
    judge = functools.partial(verdicts.check_training, optimizer)
  for seed in range(4):
    assert judge('right', dtype, seed).cause in (None, 'rounding')
    assert judge('last only', dtype, seed).text.startswith('Fail: ')
