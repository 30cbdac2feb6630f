"""The predicted peak against what a fresh process really takes."""

import json
import pathlib
import re
import sys

from flax import nnx
import jax
import optax
import pytest

import gradaccum
from gradaccum.measure import sizing
from gradaccum.mnist import data
from gradaccum.mnist import models
from gradaccum.run import sizes
import helpers
import train

pytestmark = pytest.mark.slow


def resident(field):
  status = pathlib.Path('/proc/self/status').read_text()
  return 1024 * int(re.search(rf'{field}:\s+(\d+)', status)[1])


def measure(name):
  """Runs in the subprocess: three updates of a 109-million-weight MLP."""
  tx, batch = optax.adam(1e-3), data.blank_batch(128)
  model = nnx.eval_shape(lambda: models.MLP(nnx.Rngs(0), width=10_000))
  update, tx = train.strategies(tx, 4)[name]
  size, _ = sizes.of_update(
      update, model, sizing.abstract_optimizer(model, tx), batch, 4)
  before = resident('VmRSS')
  # Constant weights: drawing random ones takes more memory than an update.
  model = jax.jit(lambda: optax.tree.full_like(model, 1e-4))()
  optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
  for _ in range(3):
    update(model, optimizer, batch, 4, sizes.unobserved)
  jax.block_until_ready(model)
  print(json.dumps([size.peak, resident('VmHWM') - before]))


def watch(limit):
  """Runs in the subprocess: 256 MiB of weights, under that limit."""
  weights = [jax.numpy.full((2048, 2048), 1e-4 * i) for i in range(1, 17)]

  def loss_fn(weights, x):
    for w in weights:
      x = jax.numpy.tanh(x @ w)
    return x.sum(), len(x), ()

  x, watch = jax.block_until_ready(weights)[0][:64], gradaccum.watch
  before = resident('VmRSS')
  report = watch(loss_fn, weights, x, 4, memory_limit_mb=limit)
  print(json.dumps([str(report), resident('VmHWM') - before]))


def in_a_fresh_process(name, **env):
  if sys.platform != 'linux':
    pytest.skip('reads /proc')
  return json.loads(helpers.python(
      __file__, name, JAX_PLATFORMS='cpu', **env,
      PYTHONPATH=f'{helpers.ROOT}:{helpers.ROOT / "tests"}').stdout)


@pytest.mark.parametrize('name', helpers.ALL)
def test_prediction_is_within_a_fifth_of_reality(name):
  predicted, measured = in_a_fresh_process(name)
  print(f'{name}: {predicted / 2**20:.0f} MiB, really {measured / 2**20:.0f}')
  assert predicted == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize('limit, outcome', [
    (900, "the whole batch's"), (600, 'Skipped the update')])
def test_watch_stays_within_its_limit(limit, outcome):
  # By default glibc keeps freed arrays of this size: 170 to 330 MiB of them.
  text, growth = in_a_fresh_process(
      str(limit), MALLOC_MMAP_THRESHOLD_='1000000')
  print(f'{text}\nIt grew by {growth / 2**20:.0f} MiB.')
  assert growth < limit * 2**20 and outcome in text


if __name__ == '__main__':
  watch(int(sys.argv[1])) if sys.argv[1].isdigit() else measure(sys.argv[1])
