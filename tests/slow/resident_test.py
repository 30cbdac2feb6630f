"""`watch`'s memory limit against what a fresh process really takes."""

import json
import pathlib
import re
import sys

import jax
import jax.numpy as jnp
import pytest

from gradaccum import watch
import helpers

pytestmark = pytest.mark.slow


def resident(field):
  status = pathlib.Path('/proc/self/status').read_text()
  return int(re.search(rf'{field}:\s+(\d+)', status)[1]) / 1024


def measure(arrays, limit):
  """Runs in the subprocess: 300 MiB of weights, under that limit."""
  width = int((75 * 2**20 / arrays) ** 0.5)
  weights = [jnp.full((width, width), 1e-4) for _ in range(arrays)]
  x = jax.random.normal(jax.random.key(0), (8, width))
  jax.block_until_ready(weights)

  def loss_fn(weights, x):
    return sum(jnp.tanh(x @ w).sum() for w in weights), len(x), ()

  before = resident('VmRSS')
  report = watch(loss_fn, weights, x, 2, memory_limit_mb=limit)
  print(json.dumps([str(report), resident('VmHWM') - before]))


# The C library would keep freed arrays of under 32 MiB, and returns the others.
@pytest.mark.skipif(sys.platform != 'linux', reason='It reads /proc.')
@pytest.mark.parametrize(
  'arrays, limit, outcome',
  [(1, 1000, 'Pass'), (12, 1000, 'Pass'), (12, 600, 'Skipped the update')],
)
def test_watch_stays_within_its_limit(arrays, limit, outcome):
  text, growth = json.loads(
    helpers.python(
      __file__,
      arrays,
      limit,
      JAX_PLATFORMS='cpu',
      PYTHONPATH=f'{helpers.ROOT}:{helpers.ROOT / "tests"}',
    ).stdout
  )
  print(f'{text}\nIt grew by {growth:.0f} MiB.')
  assert growth < limit
  assert outcome in text


if __name__ == '__main__':
  measure(*map(int, sys.argv[1:]))
