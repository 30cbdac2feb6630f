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

from flax import nnx
import jax

from configs import quick
import input_pipeline
from support import logs
import train


def run(epochs: int) -> tuple[float, float]:
  """Returns examples/s, and peak resident MiB."""
  with tempfile.TemporaryDirectory() as workdir:
    process = subprocess.Popen(
      [
        sys.executable,
        train.__file__.replace('train.py', 'main.py'),
        '--config=quick',
        f'--config.num_epochs={epochs}',
        f'--workdir={workdir}',
      ],
      stdout=subprocess.DEVNULL,
    )
    peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1024  # Linux counts KiB.
    lines = logs.read(pathlib.Path(workdir), logs.METRICS)
    rate = statistics.median(line['examples_per_second'] for line in lines)
  return rate, peak


def compile_seconds(k: int) -> float:
  config = quick.get_config()
  model = train.create_model(config, (28, 28, 1), 10)
  tx, _ = train.create_optimizer(config, 47)
  optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
  batch = next(input_pipeline.batches(input_pipeline.load('sample')[0], 32 * k))
  jax.clear_caches()
  start = time.perf_counter()
  train.scan_update.lower(
    model, optimizer, input_pipeline.cut(batch, k)
  ).compile()
  return time.perf_counter() - start


def main() -> None:
  for epochs in 2, 20, 2:
    rate, peak = run(epochs)
    print(
      f'{epochs} epochs: {rate:,.0f} examples/s, '
      f'{peak:,.0f} MiB resident at most'
    )
  ratio = statistics.median(
    compile_seconds(128) / compile_seconds(2) for _ in range(5)
  )
  print(f'Compiling the scan for k = 128 takes {ratio:.2f} times as long as 2')


if __name__ == '__main__':
  main()
