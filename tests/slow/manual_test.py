"""Runs the commands that the README and the docs show, on a fresh clone."""

import json
import re
import sys

import pytest

from gradaccum.mnist import data
import helpers
from helpers import shell

pytestmark = pytest.mark.slow

# These run in install_test.py, or are this suite, or are timings.
ELSEWHERE = re.compile(
    r'make (test|benchmark|notebooks)|benchmarks|FLAX|FLAGS|cuda|tpu')
FORKED = 'train.py', 'configs/default.py'


def test_commands(repository):
  pages = ['README.md', *sorted(repository.glob('docs/*.md'))]
  commands = [
      line for page in pages for block in helpers.code_blocks(page, 'sh')
      for line in block.replace('\\\n', '').splitlines()
      if not ELSEWHERE.search(line)]
  assert commands[0].startswith('make run')
  shell(f'PIP_FLAGS=--no-compile {commands[0]}', repository)
  workdir = repository / 'runs' / 'quick'
  assert helpers.lines(workdir / 'metrics.jsonl')[-1]['test_accuracy'] >= 0.95

  for command in commands[1:]:
    if 'main.py' in command and 'compare' not in command:
      command = command.partition('  #')[0]
      command += ' --config.dataset=sample --config.max_updates=2'
    shell(f'. .venv/bin/activate\nexport XLA_FLAGS={helpers.HURRY}\n{command}',
          repository)
  rows = json.loads((workdir / 'compare.json').read_text())
  assert max(row['max_param_diff'] for row in rows) < 1e-5

  (repository / 'digits.csv').write_text('label' + ',pixel' * 784 + ''.join(
      f'\n{i % 10}' + f',{i}' * 784 for i in range(20)))
  for block in helpers.code_blocks('docs/reference.md', 'python'):
    (repository / 'snippet.py').write_text(block)
    shell('.venv/bin/python snippet.py', repository)
  assert list(map(len, data.load(str(repository / 'digits.npz')))) == [18, 2]


def test_the_fork(repository):
  for diff in helpers.code_blocks('docs/forking.md', 'diff'):
    old, new = (
        ''.join(line[1:] for line in diff.splitlines(True) if line[0] != other)
        for other in '+-')
    [path] = [
        path for path in map(repository.joinpath, FORKED)
        if old in path.read_text()]
    path.write_text(path.read_text().replace(old, new))
  make_data, load = helpers.code_blocks('docs/forking.md', 'python')
  helpers.python('-c', make_data, cwd=repository)
  [commands] = helpers.code_blocks('docs/forking.md', 'sh')
  out = shell(
      f'export XLA_FLAGS={helpers.HURRY}\n'
      + commands.replace('python', sys.executable), repository)
  out = ' '.join(out.split())
  assert 'Resuming after update 10' in out and 'as dropout does' in out
  assert re.search('=lean.*update 1: .* lean, 4 x 32', out)

  workdir = repository / 'runs' / 'fork'
  first, *_, last = helpers.lines(workdir / 'metrics.jsonl')
  assert last['test_top2'] >= last['test_accuracy'] > 0.2
  assert first['train_top2'] > first['train_accuracy']  # Both end at 1.
  rows = json.loads((workdir / 'compare.json').read_text())
  assert 'lean' in {row['accumulation'] for row in rows if row['peak']}
  assert json.loads((workdir / 'config.json').read_text())['rms_decay']
  assert len(list(workdir.glob('*.png'))) == 4
  assert len(helpers.python('-c', load, cwd=repository).stdout.split()) >= 5
