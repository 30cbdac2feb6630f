"""The gradient noise scale, on gradients of known variance."""

import numpy as np
import pytest

from gradaccum.measure import record


def rows(rng, counts):
  """Examples' gradients have |G|^2 = 10 and a total variance of 250."""
  sums = [rng.normal(1, 5, (count, 10)).sum(0) for count in counts]
  whole = np.linalg.norm(sum(sums)) / sum(counts)
  return [
      {'examples': count, 'accum_norm': whole,
       'grad_norm': np.linalg.norm(g) / count if count else None}
      for g, count in zip(sums, counts, strict=True)]


@pytest.mark.parametrize('counts', [[8, 8, 8, 8], [16, 3, 0]])
def test_noise_scale(counts):
  rng, scale = np.random.default_rng(0), record.NoiseScale(decay=0.999)
  for _ in range(3000):
    value = scale.add(rows(rng, counts))
  assert value == pytest.approx(25, rel=0.1)


def test_noise_scale_is_unavailable_at_k_1():
  assert record.NoiseScale().add(rows(np.random.default_rng(0), [32])) is None
