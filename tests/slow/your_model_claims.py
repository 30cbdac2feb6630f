"""What notebook_test.py checks of your_model.ipynb."""

# Every cell runs, but with these replacements, on less.
SHORTER = {
  'SEEDS = 3': 'SEEDS = 1',
  'sizes = [128, 32, 8, 4, 2]': 'sizes = [128, 2]',
}

# A pattern for the cells that the test of wrong answers leaves out, for time.
SLOW = r'Transformer|try_out|peaks_mib|\.plan\(|_errors\b'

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
divided_by_k = sgd_small[sgd_large.argmin() - 2]  # The rates rise by fours.
assert divided_by_k < sgd_small.min() + 1, sgd_small

batch_norm, layer_norm = (x.mean(1) for x in norm_errors.values())
assert batch_norm[-1] > 2 * batch_norm[0], batch_norm
assert np.ptp(layer_norm) < 0.5, layer_norm

peaks = [size(*x).peak / 2**20 for x in (
    [adam], [optax.MultiSteps(adam, 8)], [optax.MultiSteps(adam, 8), (0, 1)],
    [gradaccum.MultiSteps(adam, 8), (0, 1)])]
assert [peak < BUDGET_MIB for peak in peaks] == [True, False, True, True]

peaks = list(peaks_mib.values())
assert [peak < T4_MIB for peak in peaks] == [False] * 2 + [True] * 4, peaks
assert peaks[:5] == sorted(peaks[:5], reverse=True), peaks

# The transformer's changes keep its gradient. A tiny one shows that.
VOCABULARY, WIDTH, HEADS, DEPTH, LENGTH = 50, 16, 2, 2, 8
tokens = np.random.default_rng(0).integers(50, size=(2, plan.k, LENGTH))
mask = np.greater.outer(np.arange(plan.k) + 1, range(LENGTH))
tiny_batch = {'tokens': tokens[0], 'labels': tokens[1], 'mask': mask}

def gradient(setup):
  accumulate = gradaccum.value_and_grad(setup.loss_fn, setup.k)
  _, grads = nnx.jit(lambda: accumulate(setup.create()[0], tiny_batch))()
  return np.concatenate([np.ravel(x) for x in jax.tree.leaves(grads)])

reference = gradient(at_first)
for setup, tolerance in (chunked, 1e-5), (half_precision, 5e-3):
  error = np.linalg.norm(gradient(setup) - reference)
  assert error < tolerance * np.linalg.norm(reference), (setup, error)
"""

# For each exercise: a part of its answer, and what a learner might write there.
WRONG_ANSWERS = [
  (
    "/ superbatch['mask'].sum()",
    ['', '/ k', '/ 7', "/ superbatch['mask'].size"],
  ),
  ('nnx.LayerNorm', ['partial(nnx.BatchNorm, momentum=0.0)']),
]
