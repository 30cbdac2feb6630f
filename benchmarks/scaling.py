"""Times what should be short or flat: start-up, long runs, and compiling.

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


def run(epochs: int) -> tuple[float, float, float]:
  """Returns seconds to the first table, examples/s, and peak resident MiB."""
  with tempfile.TemporaryDirectory() as workdir:
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, train.__file__.replace('train.py', 'main.py'),
         '--config=quick', f'--config.num_epochs={epochs}',
         f'--workdir={workdir}'], stdout=subprocess.PIPE, text=True)
    [first_table] = [
        time.perf_counter() - start
        for line in process.stdout or () if line.startswith('update 1:')]
    peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1024  # Linux counts KiB.
    lines = logs.read_lines(pathlib.Path(workdir, 'metrics.jsonl'))
    rate = statistics.median(line['examples_per_second'] for line in lines)
  return first_table, rate, peak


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
    seconds, rate, peak = run(epochs)
    print(f'{epochs} epochs: first table after {seconds:.1f} s, '
          f'{rate:,.0f} examples/s, {peak:,.0f} MiB resident at most')
  for name in 'scan', 'multisteps':
    ratio = statistics.median(
        compile_seconds(name, 128) / compile_seconds(name, 2) for _ in range(5))
    print(f'{name}: compiling for k = 128 takes {ratio:.2f} times as long as 2')


if __name__ == '__main__':
  main()
