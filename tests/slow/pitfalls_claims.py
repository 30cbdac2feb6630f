"""What notebook_test.py checks of pitfalls.ipynb.

frameworks_test.py runs the notebook's two PyTorch loops.
"""

# Every cell runs, but with these replacements, on less.
SHORTER = {}

# What the prose says of the results. It runs as a last cell.
CONCLUSIONS = """
from numpy.testing import assert_allclose
import gradaccum


def first_step(tx, gradient):
  return tx.update(gradient, tx.init(first_weights))[0]


def through(tx, superbatch):
  state = tx.init(first_weights)
  for batch in split(superbatch, 4):
    change, state = tx.update(jax.grad(mean_loss)(first_weights, batch), state)
  return change


# 1. The gradient is k times too large, and Adam hides that.
too_large = never_divided(even, 4)
true_gradient = jax.grad(mean_loss)(first_weights, even)
assert_allclose(too_large, 4 * true_gradient, atol=1e-5)
adam = optax.adam(1.0)
assert_allclose(
  first_step(adam, too_large), first_step(adam, true_gradient), atol=1e-3
)

# 2. The counts are as told, and Optax's MultiSteps takes a mean of means.
assert [batch['mask'].sum() for batch in split(uneven, 4)] == [4, 1, 2, 3]
plain = optax.MultiSteps(optax.identity(), 4)
assert_allclose(through(plain, uneven), divided_by_k(uneven, 4), atol=1e-5)
assert check(divided_by_k, uneven, 4).cause == 'weighting'

# 3. Every gradient is clipped, and their mean is shorter than the limit.
for batch in split(even, 4):
  assert jnp.linalg.norm(jax.grad(mean_loss)(first_weights, batch)) > 0.1
assert jnp.linalg.norm(clipped_early(even, 4)) < 0.09
assert min(check(clipped_early, even, 4).right) > 0.25
clips_inside = optax.MultiSteps(optax.clip_by_global_norm(0.1), 4)
assert_allclose(through(clips_inside, even), clipped_once(even, 1), atol=1e-6)

# 4. One key repeats the patterns, and `check` fails new keys just the same.
assert len(np.unique(one_key(even, 4), axis=0)) == 4
assert len(np.unique(new_keys(even, 4), axis=0)) == 16
for patterns in one_key, new_keys:

  def with_dropout(superbatch, k):
    dropped = superbatch['x'] * patterns(superbatch, k)
    return divided_by_k(superbatch | {'x': dropped}, k)

  assert check(with_dropout, even, 4).text.startswith('Fail')

# 5. No weighting of the micro-batches mends BatchNorm.
assert check(with_batch_norm, even, 4).cause == 'coupled'

# 6 to 8. The first update is right, and each fault is found where it begins.
for train, cause in [
  (drops_the_end, 'remainder'),
  (never_cleared, 'later_updates'),
  (counts_micro_steps, 'later_updates'),
]:
  move = (first_weights - train(even, 4, 4)) / RATE
  assert_allclose(move, true_gradient, atol=1e-3)
  assert check_training(train, data, 4, 4).cause == cause
assert 'after 38 of the 134' in check_training(drops_the_end, data, 4, 4).text


# 7. With Adam, a loop that never clears its accumulator passes.
def never_cleared_with_adam(data, micro_batch_size, k):
  weights = first_weights
  adam = optax.adam(RATE)
  state = adam.init(weights)
  accumulator = 0
  for superbatch in batches_of(data, micro_batch_size * k):
    for batch in batches_of(superbatch, micro_batch_size):
      accumulator += jax.grad(summed_loss)(weights, batch)
    change, state = adam.update(accumulator / superbatch['mask'].sum(), state)
    weights += change
  return weights


assert check_training(never_cleared_with_adam, data, 4, 4)

# The three shapes in the picture.
assert list(moves(drops_the_end, 4, 4) > 0) == [True] * 8 + [False]
assert (np.diff(moves(never_cleared, 4, 4)) > 0).all()
assert list(moves(counts_micro_steps, 4, 4) > 0) == [True] * 3 + [False] * 6
assert (moves(counts_updates, 16, 1) > 0).all()

# 9. A long sum in bfloat16 stops growing, but a short one passes.
assert mean_in_own_type(ones) == 0.5
assert mean_in_float32(ones) == 1


def summed_in_bfloat16(superbatch, k):
  gradients = [divided_by_k(batch, 1) for batch in split(superbatch, k)]
  return mean_in_own_type(jnp.array(gradients, jnp.bfloat16))


assert check(summed_in_bfloat16, even, 4)

# 10. The NaN stays in Optax's accumulator, and not in ours.
assert keeps_the_nan(one_bad_update) == [0, 0, 0]
assert starts_from_zero(one_bad_update) == [0, 2, 2]
tx = gradaccum.MultiSteps(guarded_sgd, 2)  # `keeps_the_nan` now uses this.
assert keeps_the_nan(one_bad_update) == [0, 2, 2]

# 11. The gradient outside the scan takes far more memory.
assert peak_mib(grad_outside) > 10 * peak_mib(grad_inside)
"""
