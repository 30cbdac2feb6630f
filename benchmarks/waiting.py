"""Times what a reader waits for: from start to exit, and the first table.

  python -m benchmarks.waiting [--rounds=N]

It downloads MNIST, and needs PyTorch and this repository's history.
"""

import argparse
import collections
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import pairs
from gradaccum.mnist import download

ROOT = pathlib.Path(__file__).parents[1]
RELEASE = '43d93a8'


def seconds(
    *command: object, cwd: pathlib.Path, cache: str = '', until: str = ''
) -> float:
  """Runs Python to its exit or, with `until`, to a line that starts so."""
  env = os.environ | {'XDG_CACHE_HOME': cache}
  env.pop('JAX_COMPILATION_CACHE_DIR', None)
  start = time.perf_counter()
  with subprocess.Popen(
      [sys.executable, *map(str, command)], cwd=cwd, env=env, text=True,
      stdout=subprocess.PIPE) as process:
    for line in process.stdout or ():
      if until and line.startswith(until):
        process.kill()
        return time.perf_counter() - start
  if process.returncode or until:
    raise RuntimeError(f'{command} failed.')
  return time.perf_counter() - start


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--rounds', type=int, default=3)
  rounds = parser.parse_args().rounds
  files = [path for _, path in sorted(download.fetch('mnist').items())]
  times = collections.defaultdict(list)
  with tempfile.TemporaryDirectory() as folder:
    # Matplotlib's list of fonts is the machine's, and no run's, to make.
    os.environ['MPLCONFIGDIR'] = folder
    seconds('-c', 'import matplotlib.figure', cwd=ROOT)
    release = pathlib.Path(folder, 'release')
    subprocess.run(
        ['git', 'archive', '-o', f'{release}.tar', RELEASE], check=True)
    shutil.unpack_archive(f'{release}.tar', release)
    ours = 'main.py', f'--workdir={folder}/run'

    for i in range(rounds):
      for name in ['first run', 'PyTorch', 'second run'] if i % 2 else [
          'PyTorch', 'first run', 'second run']:
        command = (
            ('benchmarks/pytorch_loop.py', 2, *files) if name == 'PyTorch' else
            (*ours, '--config.num_epochs=2'))
        times[name].append(seconds(*command, cwd=ROOT, cache=f'{folder}/{i}'))
    for i in range(3 * rounds):
      for name, cwd in ('table', ROOT), ('table, released', release):
        times[name].append(seconds(
            *ours, '--config=quick', cwd=cwd, cache=f'{folder}/table{i}',
            until='update 1:'))

  print(f'{pairs.machine()}\nMedians (quartiles) of paired ratios')
  for name, values in times.items():
    print(f'{name}: {statistics.median(values):.1f} s')
  for name in 'first run', 'second run':
    print(f'Start to exit, two epochs, speed against PyTorch, {name}:',
          pairs.ratio(times['PyTorch'], times[name]))
  print(f'Time to the first table, over that of {RELEASE}:',
        pairs.ratio(times['table'], times['table, released']))


if __name__ == '__main__':
  main()
