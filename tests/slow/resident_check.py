"""The predicted peak against what a fresh process really takes."""

import json
import pathlib
import re
import sys

from flax import nnx
import jax
import optax
import pytest

from gradaccum import accumulation
from gradaccum.measure import memory
from gradaccum.mnist import data
from gradaccum.mnist import models
import helpers
import train


def resident(field):
  status = pathlib.Path('/proc/self/status').read_text()
  return 1024 * int(re.search(rf'{field}:\s+(\d+)', status)[1])


def measure(name):
  """Runs in the subprocess: three updates of a 109-million-weight MLP."""
  tx, batch = optax.adam(1e-3), data.blank_batch(128)
  model = nnx.eval_shape(lambda: models.MLP(nnx.Rngs(0), width=10_000))
  size = memory.estimate(model, train.loss_fn, tx, batch, 4, name)
  before = resident('VmRSS')
  # Constant weights: drawing random ones takes more memory than an update.
  state = jax.jit(lambda: accumulation.init(
      optax.tree.full_like(model, 1e-4), tx))()
  update = accumulation.STRATEGIES[name](train.loss_fn, tx, 4)
  for _ in range(3):
    state, _, _ = update(state, batch)
  jax.block_until_ready(state)
  print(json.dumps([size.peak, resident('VmHWM') - before]))


@pytest.mark.skipif(sys.platform != 'linux', reason='reads /proc')
@pytest.mark.parametrize('name', helpers.ALL)
def test_prediction_is_within_a_fifth_of_reality(name):
  result = helpers.python(
      __file__, name, JAX_PLATFORMS='cpu',
      PYTHONPATH=f'{helpers.ROOT}:{helpers.ROOT / "tests"}')
  predicted, measured = json.loads(result.stdout)
  print(f'{name}: {predicted / 2**20:.0f} MiB, really {measured / 2**20:.0f}')
  assert predicted == pytest.approx(measured, rel=0.2)


if __name__ == '__main__':
  measure(sys.argv[1])
