"""What notebook_test.py checks of your_model.ipynb."""

# Every cell runs, but with these replacements, on less.
SHORTER = {
  'SEEDS = 3': 'SEEDS = 1',
  'sizes = [128, 32, 8, 4, 2]': 'sizes = [128, 2]',
}

# A pattern for the cells that the test of wrong answers leaves out, for time.
SLOW = r'\bcnn\b|(?<!\.)\brun\(|Draw the scan|_errors\b'

# What the prose says of the results. It runs as a last cell.
CONCLUSIONS = """
sgd_large, sgd_split, sgd_small = (x.mean(1) for x in sgd_errors.values())
adam_large, adam_split, *adam_small = (x.mean(1) for x in adam_errors.values())
for large, split, small in [
    (sgd_large, sgd_split, sgd_small),
    *((adam_large, adam_split, x) for x in adam_small)]:
  assert abs(split - large)[:large.argmin() + 1].max() < 0.5, (split, large)
  assert small.min() < large.min() + 0.5, (small, large)
  assert small[-1] > 2 * large[-1], (small, large)
assert sgd_small[sgd_large.argmin()] > 2 * sgd_large.min(), sgd_small

batch_norm, layer_norm = (x.mean(1) for x in norm_errors.values())
assert batch_norm[-1] > 2 * batch_norm[0], batch_norm
assert np.ptp(layer_norm) < 0.5, layer_norm

peaks = [size(*x).peak / 2**20 for x in (
    [adam], [optax.MultiSteps(adam, 8)], [optax.MultiSteps(adam, 8), (0, 1)],
    [gradaccum.MultiSteps(adam, 8), (0, 1)])]
assert [peak < BUDGET_MIB for peak in peaks] == [True, False, True, True]
"""

# For each exercise: a part of its answer, and what a learner might write there.
WRONG_ANSWERS = [
  (
    "/ superbatch['mask'].sum()",
    ['', '/ k', '/ 7', "/ superbatch['mask'].size"],
  ),
  ('nnx.LayerNorm', ['partial(nnx.BatchNorm, momentum=0.0)']),
]
