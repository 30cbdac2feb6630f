"""What notebook_test.py checks of gradient_accumulation.ipynb."""

# Every cell runs, but with these replacements, on less.
SHORTER = {'NUM_EPOCHS = 3': 'NUM_EPOCHS = 1', 'num_epochs=3': 'num_epochs=1'}

# A pattern for the cells that the test of wrong answers leaves out, for time.
SLOW = r'\bcnn\b|(?<!\.)\brun\(|Draw the scan|_errors\b'

# What the prose says of the results. It runs as a last cell.
CONCLUSIONS = """
(whole, scan, multisteps), lines = zip(*(
    [json.loads((path / name).read_text()) for name in
     ('memory.json', 'metrics.jsonl')] for path in runs['sample'].values()))
assert scan['peak'] < multisteps['peak'] < whole['peak'] > 2 * scan['peak']
assert np.ptp([line['train_loss'] for line in lines]) < 0.01
assert (sum(means) / 3, sum(sums) / 8) == (5.5, 5)
mean = nnx.grad(mean_loss)(model, pieces(full, 4)[0])
assert np.isclose(norms[0], 32 * optax.tree.norm(mean))
try:
  jax.lax.scan(lambda _, x: (0, nnx.grad(loss_fn)(model, x)), 0, cut(full, 4))
except ValueError as error:
  quoted = 'Cannot extract graph node from different trace level' in str(error)
assert quoted
"""

# For each exercise: a part of its answer, and what a learner might write there.
WRONG_ANSWERS = [('1 / count', ['1', '1 / k', "1 / len(superbatch['mask'])"])]
