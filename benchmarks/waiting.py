"""Times whole commands against the last release's, in alternating turns.

  python -m benchmarks.waiting [--tables=N] [STRATEGY ...]

Both run at once, but each is stopped while the other has its quarter second,
so that a noisy machine slows both alike. It downloads MNIST, and needs this
repository's history and a system with SIGSTOP.
"""

import argparse
import os
import pathlib
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import pairs
from gradaccum.mnist import download
from gradaccum.run import logs

ROOT = pathlib.Path(__file__).parents[1]
RELEASE = '7fe40d1'
TURN = 0.25  # Seconds.


class Command:
  """A run of main.py with an empty cache, stopped between its turns."""

  def __init__(
      self, code: pathlib.Path, scratch: str, flags: list[str], until: str
  ) -> None:
    self.workdir = pathlib.Path(tempfile.mkdtemp(dir=scratch))
    self.seconds, self.done, self._until = 0.0, False, until
    env = os.environ | {'XDG_CACHE_HOME': str(self.workdir)}
    env.pop('JAX_COMPILATION_CACHE_DIR', None)
    with (self.workdir / 'out').open('w') as out:
      self._process = subprocess.Popen(
          [sys.executable, 'main.py', f'--workdir={self.workdir}', *flags],
          cwd=code, env=env, stdout=out)
    self._process.send_signal(signal.SIGSTOP)

  def turn(self) -> None:
    """Takes as long when it is done, so that the other's turns stay alike."""
    start = time.perf_counter()
    self._process.send_signal(signal.SIGCONT)
    time.sleep(TURN)
    self._process.send_signal(signal.SIGSTOP)
    if self.done:
      return

    self.seconds += time.perf_counter() - start
    if self._process.poll():
      raise RuntimeError(f'{self._process.args!r} failed.')
    printed = (self.workdir / 'out').read_text()
    if self._process.poll() == 0 or (self._until and self._until in printed):
      self.done = True
      self._process.kill()


def race(scratch: str, flags: list[str], until: str = '') -> list[Command]:
  """Runs ours and the release's to their exits, or until they print a text."""
  commands = [Command(code, scratch, flags, until)
              for code in (ROOT, pathlib.Path(scratch, RELEASE))]
  while not all(command.done for command in commands):
    for command in commands:
      command.turn()
  return commands


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--tables', type=int, default=3)
  parser.add_argument('strategies', nargs='*', default=['scan', 'multisteps'])
  args = parser.parse_args()
  download.fetch('mnist')
  print(f'{pairs.machine()}\nOurs over {RELEASE}', flush=True)

  with tempfile.TemporaryDirectory() as scratch:
    # Matplotlib's list of fonts is the machine's, and no run's, to make.
    os.environ['MPLCONFIGDIR'] = scratch
    subprocess.run(
        [sys.executable, '-c', 'import matplotlib.figure'], check=True)
    release = f'{scratch}/{RELEASE}'
    subprocess.run(
        ['git', 'archive', '-o', f'{release}.tar', RELEASE], check=True)
    shutil.unpack_archive(f'{release}.tar', release)

    tables = [
        [x.seconds for x in race(scratch, ['--config=quick'], 'update 1:')]
        for _ in range(args.tables)]
    if tables:
      ours, theirs = zip(*tables, strict=True)
      print(f'The first table, after {statistics.median(ours):.1f} s:',
            pairs.ratio(ours, theirs), flush=True)

    for name in args.strategies:
      new, old = race(
          scratch, ['--config.num_epochs=2', f'--config.accumulation={name}'])
      epochs = [list(logs.read_lines(command.workdir / 'metrics.jsonl'))
                for command in (new, old)]
      # Each one's clock also ran while it was stopped, which cancels here.
      speeds = ' and '.join(
          f'{a["examples_per_second"] / b["examples_per_second"]:.2f}'
          for a, b in zip(*epochs, strict=True))
      print(f'{name}: two epochs take {new.seconds:.0f} s, or '
            f'{new.seconds / old.seconds:.2f}; speed while training {speeds}; '
            f'test accuracy {epochs[0][-1]["test_accuracy"]:.2%}', flush=True)


if __name__ == '__main__':
  main()
