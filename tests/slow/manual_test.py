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
  r'make (test|benchmark|notebooks)|benchmarks|flax-example|FLAGS|cuda|tpu'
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


def fork(repository, heading):
  """Applies the edits under a heading, and returns what its commands print."""
  section = helpers.page('docs/forking.md').split(f'\n## {heading}\n')[1]
  section = section.split('\n## ')[0]
  for diff in re.findall('```diff\n(.*?)```', section, re.S):
    old, new = helpers.sides_of(diff)
    [path] = [
      path
      for path in map(repository.joinpath, FORKED)
      if old in path.read_text()
    ]
    path.write_text(path.read_text().replace(old, new))

  [commands] = re.findall('```sh\n(.*?)```', section, re.S)
  return shell(
    f'rm -r gradaccum\nexport XLA_FLAGS={helpers.HURRY}\n'
    + commands.replace('python', sys.executable),
    repository,
  )


def test_the_fork_for_images(repository):
  out = fork(repository, 'Images')
  assert 'Updates so far: 10' in out
  assert 'explain' not in out

  workdir = repository / 'runs' / 'fork'
  first, *_, last = helpers.lines(workdir / 'metrics.jsonl')
  assert last['test_error'] < first['train_error'] / 2
  row = helpers.lines(workdir / 'trace.jsonl')[3]
  assert row['difference'] < 1e-5
  assert row['conv_norm'] > 0
  assert len(list(workdir.glob('*.png'))) == 2


def test_the_fork_for_text(repository):
  assert 'explain' not in fork(repository, 'Text')

  workdir = repository / 'runs' / 'text'
  rows = helpers.lines(workdir / 'trace.jsonl')[:4]
  assert len({row['examples'] for row in rows}) > 1
  assert rows[-1]['difference'] < 1e-5
  assert abs(rows[-1]['watched_mean']) > 1e-5

  lines = [line.strip()[:64] for line in helpers.page('LICENSE').splitlines()]
  lines = [line for line in lines if line]
  training_lines = lines[len(lines) // 10 :]
  first, *_, last = helpers.lines(workdir / 'metrics.jsonl')
  assert first['examples'] == sum(map(len, training_lines))
  assert first['examples_seen'] == len(training_lines)
  assert last['test_loss'] < 0.7 * first['train_loss']
