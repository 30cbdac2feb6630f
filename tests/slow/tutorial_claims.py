"""What notebook_test.py checks of gradient_accumulation.ipynb."""

# Every cell runs, but with these replacements, on less.
SHORTER = {'NUM_EPOCHS = 3': 'NUM_EPOCHS = 1', 'num_epochs=3': 'num_epochs=1'}

# A pattern for the cells that the test of wrong answers leaves out, for time.
SLOW = r'(?<!\.)\brun\(|first_update|Draw the scan|draw_gradients'

# What the prose says of the results. It runs as a last cell.
CONCLUSIONS = """
assert (sum(means) / 3, sum(sums) / 8) == (5.5, 5)
assert np.allclose(right, whole, atol=1e-6)
assert np.linalg.norm(wrong - whole) > 0.1 * np.linalg.norm(whole)

quarter = activations_mib(pieces(full, 4)[0])
assert 0.24 < quarter / activations_mib(full) < 0.3
assert mib(model) < quarter

mean = nnx.grad(mean_loss)(model, pieces(full, 4)[0])
assert np.isclose(norms[0], 32 * optax.tree.norm(mean))
try:
  jax.lax.scan(lambda _, x: (0, nnx.grad(loss_fn)(model, x)), 0, cut(full, 4))
except ValueError as error:
  quoted = 'Cannot extract graph node from different trace level' in str(error)
assert quoted

peaks = []
losses = []
for workdir in runs['sample'].values():
  peaks.append(json.loads((workdir / 'memory.json').read_text())['peak'])
  epoch = json.loads((workdir / 'metrics.jsonl').read_text())
  losses.append(epoch['train_loss'])
whole_peak, scan_peak, multisteps_peak = peaks
assert scan_peak < multisteps_peak < 0.6 * whole_peak
assert np.ptp(losses) < 0.01

with (runs['sample']['scan, 4 x 32'] / 'trace.jsonl').open() as trace:
  row = json.loads(trace.readline())
assert round(row['bytes_before'] / 2**20, 2) == 9.53
assert round(row['bytes_after_forward'] / 2**20, 2) == 21.28
assert row['bytes_after_forward'] < scan_peak
"""

# For each exercise: a part of its answer, and what a learner might write there.
WRONG_ANSWERS = [('1 / count', ['1', '1 / k', "1 / len(superbatch['mask'])"])]
