"""Times what should be flat: long runs, and compiling.

  python -m benchmarks.scaling
"""

import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import jax

from configs import quick
from gradaccum import accumulation
from gradaccum.measure import memory
from gradaccum.mnist import data
from gradaccum.mnist import models
from gradaccum.run import logs
import train


def run(epochs: int) -> tuple[float, float]:
  """Returns examples/s, and peak resident MiB."""
  with tempfile.TemporaryDirectory() as workdir:
    process = subprocess.Popen(
        [sys.executable, train.__file__.replace('train.py', 'main.py'),
         '--config=quick', f'--config.num_epochs={epochs}',
         f'--workdir={workdir}'], stdout=subprocess.DEVNULL,
        env=os.environ | {'JAX_ENABLE_COMPILATION_CACHE': 'false'})
    peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1024  # Linux counts KiB.
    lines = logs.read_lines(pathlib.Path(workdir, 'metrics.jsonl'))
    rate = statistics.median(line['examples_per_second'] for line in lines)
  return rate, peak


def compile_seconds(name: str, k: int) -> float:
  config = quick.get_config()
  tx, _ = train.create_optimizer(config, 47)
  state = models.abstract_state(config, tx)
  update = memory.Metered(accumulation.STRATEGIES[name], train.loss_fn, tx, k)
  jax.clear_caches()
  start = time.perf_counter()
  update.footprint(state, data.blank_batch(32 * k))
  return time.perf_counter() - start


def main() -> None:
  for epochs in 2, 20, 2:
    rate, peak = run(epochs)
    print(f'{epochs} epochs: {rate:,.0f} examples/s, '
          f'{peak:,.0f} MiB resident at most')
  for name in 'scan', 'multisteps':
    ratio = statistics.median(
        compile_seconds(name, 128) / compile_seconds(name, 2) for _ in range(5))
    print(f'{name}: compiling for k = 128 takes {ratio:.2f} times as long as 2')


if __name__ == '__main__':
  main()
