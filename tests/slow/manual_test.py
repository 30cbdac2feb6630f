"""Runs the commands that the README and the docs show, on a fresh clone."""

import json
import re
import sys

import pytest

import helpers
from helpers import shell
import input_pipeline

pytestmark = pytest.mark.slow

# These run in install_test.py, or are this suite, or are timings.
ELSEWHERE = re.compile(
  r'make (test|benchmark|notebooks)|benchmarks|FLAX|COPY|FLAGS|cuda|tpu'
)
FORKED = 'models.py', 'train.py', 'input_pipeline.py'


def test_commands(repository):
  pages = sorted(repository.glob('docs/*.md'))
  commands = [
    line
    for page in pages
    for block in helpers.code_blocks(page, 'sh')
    for line in block.replace('\\\n', '').splitlines()
    if not ELSEWHERE.search(line)
  ]
  first = helpers.code_blocks('README.md', 'sh')[0].splitlines()[0]
  assert first.startswith('make run')  # install_test.py has its other commands.
  out = shell(f'PIP_FLAGS=--no-compile {first}', repository)
  [table] = helpers.code_blocks('README.md', 'text')
  assert all(line in out for line in table.splitlines()[:7])
  workdir = repository / 'runs' / 'quick'
  assert helpers.lines(workdir / 'metrics.jsonl')[-1]['test_accuracy'] >= 0.95

  for command in commands:
    if 'main.py' in command and 'compare' not in command:
      command = command.partition('  #')[0]
      command += ' --config.max_updates=2 --config.trace_every=0'
    elif 'compare' in command:
      command += ' --config.batch_size=4 --config.accum_steps=2'
    shell(
      f'. .venv/bin/activate\nexport XLA_FLAGS={helpers.HURRY}\n{command}',
      repository,
    )
  rows = json.loads((workdir / 'compare.json').read_text())
  assert max(row['max_param_diff'] for row in rows) < 1e-5

  (repository / 'digits.csv').write_text(
    'label'
    + ',pixel' * 784
    + ''.join(f'\n{i % 10}' + f',{i}' * 784 for i in range(20))
  )
  for block in helpers.code_blocks('docs/reference.md', 'python'):
    (repository / 'snippet.py').write_text(block)
    shell('.venv/bin/python snippet.py', repository)
  assert [*map(len, input_pipeline.load(repository / 'digits.npz'))] == [18, 2]


def test_the_fork(repository):
  for diff in helpers.code_blocks('docs/forking.md', 'diff'):
    old, new = (
      ''.join(line[1:] for line in diff.splitlines(True) if line[0] != other)
      for other in '+-'
    )
    [path] = [
      path
      for path in map(repository.joinpath, FORKED)
      if old in path.read_text()
    ]
    path.write_text(path.read_text().replace(old, new))
  [commands] = helpers.code_blocks('docs/forking.md', 'sh')
  out = shell(
    f'rm -r gradaccum\nexport XLA_FLAGS={helpers.HURRY}\n'
    + commands.replace('python', sys.executable),
    repository,
  )
  assert 'Updates so far: 10' in out
  assert 'explain' not in out

  workdir = repository / 'runs' / 'fork'
  first, *_, last = helpers.lines(workdir / 'metrics.jsonl')
  assert last['test_error'] < first['train_error'] / 2
  row = helpers.lines(workdir / 'trace.jsonl')[3]
  assert row['difference'] < 1e-5
  assert row['conv_norm'] > 0
  assert len(list(workdir.glob('*.png'))) == 2
